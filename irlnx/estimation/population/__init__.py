"""The search for the best fit of a population, and its tests."""
