"""Pictures of results. Each function draws on `ax`, or on a new figure, and returns the axes."""

from irlnx.plots.fits import choices, discount, reward, weights
from irlnx.plots.grids import path
from irlnx.plots.sweeps import sweep

__all__ = ["choices", "discount", "path", "reward", "sweep", "weights"]
