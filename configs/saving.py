"""The model of saving.toml: each period, spend a share of wealth and income, and save the rest."""

import numpy as np

import irlnx

RETIREMENT = 8
PENSION = 0.3
RICHEST = 12.0

variables = {
    "wealth": irlnx.Grid(np.linspace(0, RICHEST, 49)),
    "wage": irlnx.Markov([0.7, 1.3], [[0.8, 0.2], [0.2, 0.8]]),
}
actions = [0.2, 0.35, 0.5, 0.65, 0.8, 1.0]  # The share that is spent.
initial = {"wealth": [0.0, 0.0], "wage": [0.7, 1.3]}


def cash(x):
    """Return what there is to spend."""
    return x["wealth"] + np.where(x["time"] < RETIREMENT, x["wage"], PENSION)


def step(x, share):
    """Save what is not spent, at 4% interest."""
    return {"wealth": np.minimum(1.04 * (1 - share) * cash(x), RICHEST)}


def features(x, share):
    """Give log utility for what is spent."""
    return {"consumption": np.log(share * cash(x))}


def final(x):
    """Give log utility for what is left at the end."""
    return {"bequest": np.log1p(x["wealth"])}
