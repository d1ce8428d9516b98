"""Maximum likelihood, and how far to trust it."""

from irlnx.fitting.estimate import fit
from irlnx.fitting.result import FitResult

__all__ = ["FitResult", "fit"]
