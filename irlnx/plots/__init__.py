"""Pictures of fits. Each function draws on `ax`, or on a new figure, and returns the axes."""

from irlnx.plots.fits import choices, discount, reward, weights

__all__ = ["choices", "discount", "reward", "weights"]
