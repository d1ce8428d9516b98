"""Maximum likelihood, and how far to trust it."""

from irlnx.fitting.compare import Comparison, compare
from irlnx.fitting.populations import fit_population
from irlnx.fitting.posterior import Posterior, posterior
from irlnx.fitting.verbs import fit, fit_many, fit_shared
from irlnx.results.batch import FitBatch
from irlnx.results.fit import FitResult
from irlnx.results.population import PopulationResult
from irlnx.results.sampled import SampledResult
from irlnx.results.tabulated import ResultsTable, side_by_side

__all__ = [
    "Comparison",
    "FitBatch",
    "FitResult",
    "PopulationResult",
    "Posterior",
    "ResultsTable",
    "SampledResult",
    "compare",
    "fit",
    "fit_many",
    "fit_population",
    "fit_shared",
    "posterior",
    "side_by_side",
]
