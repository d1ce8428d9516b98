"""Worlds that are given by named variables and a step function."""
