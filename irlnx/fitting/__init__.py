"""Maximum likelihood, and how far to trust it."""

from irlnx.fitting.comparison import Comparison, compare
from irlnx.fitting.estimate import fit, fit_shared
from irlnx.fitting.many import FitBatch, fit_many
from irlnx.fitting.result import FitResult
from irlnx.fitting.sampling import Posterior, posterior

__all__ = [
    "Comparison",
    "FitBatch",
    "FitResult",
    "Posterior",
    "compare",
    "fit",
    "fit_many",
    "fit_shared",
    "posterior",
]
