"""Maximising or sampling a likelihood, and measuring how far the answer can be trusted."""
