"""The verbs that fit a model to evidence, and the `Problem` that they all solve."""

from irlnx.fitting.compare import Comparison, compare
from irlnx.fitting.many import fit_many
from irlnx.fitting.problem import Problem
from irlnx.fitting.verbs import fit, fit_population, fit_shared, posterior

__all__ = [
    "Comparison",
    "Problem",
    "compare",
    "fit",
    "fit_many",
    "fit_population",
    "fit_shared",
    "posterior",
]
