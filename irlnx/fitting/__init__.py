"""Maximum likelihood, and how far to trust it."""

from irlnx.fitting.inference.compare import Comparison, compare
from irlnx.fitting.inference.posterior import Posterior, posterior
from irlnx.fitting.population.verb import fit_population
from irlnx.fitting.results.batch import FitBatch
from irlnx.fitting.results.fit import FitResult
from irlnx.fitting.results.population import PopulationResult
from irlnx.fitting.results.sampled import SampledResult
from irlnx.fitting.results.tabulated import ResultsTable, side_by_side
from irlnx.fitting.verbs import fit, fit_many, fit_shared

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
