"""Worlds known only by samples: logged transitions, and a regression on them."""
