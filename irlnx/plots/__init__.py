"""Pictures of results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from irlnx.plots.fits import choices, discount, profile, reward, weights
from irlnx.plots.grids import path, policy_map, reward_map
from irlnx.plots.learning import learning_curve, trajectories
from irlnx.plots.sweeps import sweep

__all__ = [
    "choices",
    "discount",
    "learning_curve",
    "path",
    "policy_map",
    "profile",
    "reward",
    "reward_map",
    "sweep",
    "trajectories",
    "weights",
]
