"""Pictures of results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from irlnx.plots.discounts import discount
from irlnx.plots.estimates import subjects, weights
from irlnx.plots.fits import choices, profile, reward
from irlnx.plots.grids import path, policy_map, reward_map
from irlnx.plots.learning import learning_curve, trajectories
from irlnx.plots.modes import modes
from irlnx.plots.sweeps import sweep

__all__ = [
    "choices",
    "discount",
    "learning_curve",
    "modes",
    "path",
    "policy_map",
    "profile",
    "reward",
    "reward_map",
    "subjects",
    "sweep",
    "trajectories",
    "weights",
]
