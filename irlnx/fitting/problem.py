"""A likelihood that a user can evaluate, differentiate, maximise or sample."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Float

from irlnx import compiling
from irlnx.errors import ConvergenceError, ConvergenceWarning, InputError, check_count
from irlnx.estimation import sampling
from irlnx.estimation.maximum import estimate_pooled
from irlnx.estimation.population.search import estimate_population
from irlnx.fitting.studies import check_all_used, rereadable, study_of
from irlnx.likelihood.links import Link
from irlnx.likelihood.options import Options, by_name
from irlnx.likelihood.parameters import with_entries
from irlnx.likelihood.population.population import Population
from irlnx.likelihood.population.random_effects import RandomEffects, block_size
from irlnx.likelihood.specification import Specification
from irlnx.likelihood.study import Study
from irlnx.likelihood.units import is_weighted
from irlnx.planning.arguments import as_key
from irlnx.progress import Progress, Report
from irlnx.pytree import as_floats, cast
from irlnx.results import integration
from irlnx.results.finding import Finding
from irlnx.results.maximum import Maximum
from irlnx.results.pooled import PooledMaximum
from irlnx.results.population import PopulationMaximum
from irlnx.results.posterior import Sample
from irlnx.results.result import FitResult
from irlnx.tables.reader import Source


class Problem:
    """A model with its evidence: the likelihood that `fit` maximises and `posterior` samples.

    It checks its arguments, and fits nothing until it is asked to. `log_likelihood` and
    `log_density` work under `jit`, `vmap`, `grad` and `hessian`, so any optimiser or sampler can
    take them. They compute in float32 unless JAX's x64 mode is on.

    Args:
        mdp: The world, or a list with one for each set of evidence.
        demos: `Demonstrations`, `Preferences`, an `Evidence`, or a list. The log-likelihoods add.
        model: A reward model or a known reward, or a list with one for each set. For classes it may
            be a mapping, as for `fit_population`.
        agent: The agent; a list, as for `fit_shared`; or a mapping of classes.
        learn: As for `fit_population`.
        varying: As for `fit_population`.
        correlated: As for `fit_population`.
        covariates: As for `fit_population`.
        subjects: As for `fit_population`.
        trials: As for `fit_population`.
        shared: As for `fit_population`.
        draws: As for `fit_population`.
        switching: As for `fit_population`.
        **options: The other keywords of `fit`, such as `fixed` and `penalty`.

    >>> import irlnx
    >>> gym = irlnx.envs.gym()
    >>> agent = irlnx.Agent(irlnx.discounts.Hyperbolic(k=1.0))
    >>> demos = irlnx.simulate(0, gym.mdp, gym.reward, agent, episodes=100)
    >>> problem = Problem(gym.mdp, demos, gym.reward, agent, learn=["k"])
    >>> bool(problem.log_likelihood({"k": 1.0}) > problem.log_likelihood({"k": 0.1}))
    True
    """

    def __init__(
        self,
        mdp: Any,
        demos: Any,
        model: Any,
        agent: Any,
        *,
        learn: Iterable[str] | Mapping[str, Iterable[str]] = (),
        varying: Iterable[str] = (),
        correlated: bool = False,
        covariates: Mapping[str, str] | None = None,
        subjects: Source | None = None,
        trials: Source | None = None,
        shared: Iterable[str] = (),
        draws: int | None = None,
        switching: Any = False,
        **options: Unpack[Options],
    ) -> None:
        """Check the arguments and build the likelihood, without fitting it."""
        keywords = dict(
            options,
            varying=varying,
            correlated=correlated,
            covariates=covariates,
            subjects=subjects,
            trials=trials,
            shared=shared,
            draws=draws,
            switching=switching,
        )
        learn, keywords = rereadable(learn), rereadable(keywords)
        self._study = study_of(mdp, demos, model, agent, learn, keywords)
        check_all_used([self._study], learn, keywords)
        self._objectives: dict[Any, Any] = {}

    def __repr__(self) -> str:
        sets = ", ".join(map(repr, self._study.evidence))
        return f"Problem({len(self.names):,} parameters; {sets})"

    @property
    def names(self) -> pd.Index:
        """The name of each estimated number, in the order of a position such as `start`."""
        return self._study.names[self._study.space.estimated]

    @property
    def start(self) -> Float[np.ndarray, " K"]:
        """The position, a vector with no bounds, at which a fit starts. `params` decodes it.

        A parameter that would start on a bound is moved just inside.
        """
        space = self._study.space
        return self._position(space.constrain(space.unconstrain(space.start)))

    def params(self, position: Float[Array, " K"]) -> dict[str, Any]:
        """Return the parameters by name at a position, as a result's `params` has them.

        A position is a vector with no bounds: a parameter with one bound is on a log scale there,
        one with two on a logit scale, and a weight in units of its feature's size.

        Args:
            position: A vector with an entry for each of `names`.

        >>> problem = irlnx.Problem(task.mdp, demos, model, agent, learn=["k"])
        >>> print(problem.params(problem.start)["k"])
        1.0
        """
        study = self._study
        return study.by_name(study.report(self._vector(position))) | study.constants

    def position(self, params: Mapping[str, Any]) -> Float[Array, " K"]:
        """Convert parameters by name to a vector with no bounds. It is the inverse of `params`.

        Args:
            params: The value of each parameter, by name.

        >>> problem = irlnx.Problem(task.mdp, demos, model, agent, learn=["k"])
        >>> problem.position(result.params).shape
        (4,)
        """
        return self._position(self._study.vector_of(by_name("params", params), "params"))

    def log_likelihood(self, params: Mapping[str, Any]) -> Float[Array, ""]:
        """Return the log-likelihood at these parameters by name, or NaN if they are out of range.

        A population's is the marginal one. Its integral has `draws` points, or else the number
        with which a fit starts, and they are placed anew on each subject's posterior at each call.

        Args:
            params: The value of each parameter. Those that `fixed=` holds may be left out.

        >>> problem = irlnx.Problem(task.mdp, demos, model, agent, learn=["k"])
        >>> round(float(problem.log_likelihood(result.params))) == round(result.log_likelihood)
        True
        """
        vector = self._study.vector_of(by_name("params", params), "params")
        total = self._evaluated(vector, penalised=False)
        if isinstance(self._study, Population):  # In the vector, the sign of a spread is free.
            return jnp.where((vector[self._study.is_spread] < 0).any(), jnp.nan, total)
        return total

    def log_density(
        self, position: Float[Array, " K"], *, jacobian: bool = True
    ) -> Float[Array, ""]:
        """Return the log-likelihood less any penalty, at a position: a vector with no bounds.

        By default the log-Jacobian of the map to the parameters is added, as a sampler needs.

        Args:
            position: A vector like `start`. `params` says what it stands for.
            jacobian: Whether to add the log of the derivative of the map from the position to the
                parameters. A sampler needs that, and then has a flat prior but for the penalty.
                Pass False for an optimiser, whose maximum is then that of `fit`.

        >>> problem = irlnx.Problem(task.mdp, demos, model, agent, learn=["k"])
        >>> import jax
        >>> jax.grad(problem.log_density)(problem.start).shape
        (4,)
        """
        vector = self._vector(jnp.asarray(position, float))
        total = self._evaluated(vector, penalised=True)
        if not jacobian:
            return total
        slopes = self._units * self._link.slope(vector[self._study.space.estimated])
        return total + jnp.log(slopes).sum()

    def fit(
        self, start: Mapping[str, Any] | None = None, *, progress: bool | None = None
    ) -> FitResult:
        """Maximise the likelihood, and return the estimates with their errors.

        Args:
            start: Parameters by name to start from, such as those at which another optimiser ended.
            progress: As for `irlnx.fit`.

        >>> problem = irlnx.Problem(task.mdp, demos, model, agent, learn=["k"])
        >>> problem.fit(start={"k": 2.0}).converged
        True
        """
        return self._fit(start, progress)

    def _fit(self, start: Mapping[str, Any] | None, progress: bool | None) -> FitResult:
        """Maximise the likelihood from any values in `start`, and return the result.

        It warns if the fit did not converge, and raises ConvergenceError if the likelihood is NaN.
        `Problem.fit` and functions such as `irlnx.fit` each call it directly, so that its warnings
        point at the user's line.
        """
        study = self._study
        clusters = study.clusters()
        if clusters is not None and clusters.size < 2:
            raise InputError(
                "covariance='cluster' needs several subjects, or episodes, and there is one. Use "
                "'sandwich'."
            )
        with Progress(progress) as report:
            finding = maximised(study, report, None if start is None else by_name("start", start))
        if np.isnan(finding.estimate.log_likelihood):
            raise ConvergenceError(finding.estimate.notes[0])
        if not finding.converged:
            warnings.warn(finding.estimate.notes[0], ConvergenceWarning, stacklevel=3)
        for note in finding.doubts() + integration.notes(finding.study, finding.action_error):
            warnings.warn(note, stacklevel=3)
        return result_of(finding)

    def sample(
        self,
        key: Array | int,
        *,
        priors: Mapping[str, Any] | None = None,
        draws: int = 1000,
        warmup: int = 500,
        chains: int = 4,
        progress: bool | None = None,
    ) -> FitResult:
        """Draw from the posterior by NUTS, and return its means with their uncertainty.

        Args:
            key: A JAX random key, or a seed.
            priors: As for `irlnx.posterior`.
            draws: For each chain, after `warmup`.
            warmup: Draws that tune the sampler.
            chains: How many.
            progress: Whether to show NumPyro's progress bar.

        >>> problem = irlnx.Problem(task.mdp, demos, model, agent)
        >>> len(problem.sample(0, draws=400, warmup=200).draws)
        1600
        """
        return self._sample(key, priors, (draws, warmup, chains), progress)

    def _sample(
        self, key: Any, priors: Any, counts: tuple[int, int, int], progress: bool | None
    ) -> FitResult:
        """Draw from the posterior by NUTS, and return the result. Warn if it did not converge.

        `counts` has the numbers of draws, of warm-up draws and of chains. Raise InputError if
        NumPyro is missing, the data have sampling weights, or the problem has `batch_size` or
        `held_out`.
        """
        try:
            import numpyro  # noqa: F401
        except ImportError:
            raise InputError("posterior needs NumPyro: pip install 'irlnx[numpyro]'.") from None
        if is_weighted(self._study.evidence):
            raise InputError(
                "A posterior cannot allow for sampling weights, and would be too narrow. Use "
                "irlnx.fit or irlnx.fit_population, or read the data without weight=."
            )
        if self._study.settings.stops_early:
            raise InputError(
                "A posterior needs all the data at each step. Drop batch_size= and held_out=."
            )
        sizes = {
            "num_samples": check_count("draws", counts[0], 4, 10**7),
            "num_warmup": check_count("warmup", counts[1], most=10**7),
            "num_chains": check_count("chains", counts[2], most=10**4),
        }
        study = self._study
        if integration.applies(
            study
        ):  # A fit finds how many nodes the integral over actions needs.
            with Progress(progress) as report:
                study = maximised(study, report).study
        drawn = sampling.sample(study, as_key(key), by_name("priors", priors), sizes, progress)
        finding = Sample.of(*drawn)
        if not finding.converged:
            warnings.warn(" ".join(finding.doubts), ConvergenceWarning, stacklevel=3)
        return result_of(finding)

    @functools.cached_property
    def _link(self) -> Link:
        """The map from each estimated parameter's range onto the whole line, such as a log."""
        space = self._study.space
        return Link(space.low[space.estimated], space.high[space.estimated])

    @functools.cached_property
    def _units(self) -> np.ndarray:
        """The unit of each coordinate of a position: an unbounded parameter's scale, and else 1."""
        space = self._study.space
        return np.where(self._link.has_end, 1, space.scale[space.estimated])

    def _position(self, vector: Any) -> Any:
        """Return the estimated entries of the vector of all parameters, on unbounded scales."""
        return self._link.unbounded(vector[self._study.space.estimated]) / self._units

    def _vector(self, position: Any) -> Any:
        """Convert a position, which has no bounds, to the vector of all parameters, fixed ones too.

        Raise InputError if it has the wrong shape.
        """
        space = self._study.space
        position = as_floats(position)
        if position.shape != self._units.shape:
            raise InputError(
                f"A position has shape {self._units.shape}, one number for each of .names, and not "
                f"{position.shape}. For a batch of them use jax.vmap."
            )
        values = self._link.bounded(position * self._units)
        return with_entries(space.start, np.flatnonzero(space.estimated), values)

    def _evaluated(self, vector: Any, penalised: bool) -> Array:
        """Return the log-likelihood at the vector of all parameters, less a penalty if asked.

        It is NaN outside their ranges. The objective is built once for each dtype, and then reused.
        """
        study = self._study
        dtype = jax.dtypes.canonicalize_dtype(float)
        if dtype not in self._objectives:
            with jax.ensure_compile_time_eval():
                # With goals or unknown dynamics, a solver works only in the dtype it was made for.
                if any(x.evidence._has_goals or x.world._parameters for x in study.conditions):
                    study = study.in_precision(dtype)
                objective: Any = study.objective
                if isinstance(study, Population) and study.varying:
                    points = block_size(study) * (4 if study.dimensions >= 3 else 1)
                    objective = RandomEffects.of(study, study.draws or points)
                objective = objective._with(space=self._study.space)
                self._objectives[dtype] = cast(jax.device_get(objective), dtype)
        objective = self._objectives[dtype]
        vector = jnp.asarray(vector, dtype)
        options: Any = {"work": objective.hints.work, "repeated": True, "penalised": penalised}
        return compiling.run(_total, objective, vector, **options)


def _total(objective: Any, params: Array, penalised: bool) -> Array:
    """Return an objective's log-likelihood at `params`, less its penalty if `penalised`.

    It is NaN if an estimated parameter is out of range. With random effects, the quadrature points
    are first placed on each subject's posterior.
    """
    if isinstance(objective, RandomEffects):
        objective = objective.placed_at(params)
    total = objective.penalised(params) if penalised else objective.log_likelihood(params)
    space = objective.space
    outside = space.estimated & ((params < space.low) | (params > space.high))
    return jnp.where(outside.any(), jnp.nan, total)


def maximised(study: Study, report: Report, start: Mapping[str, Any] | None = None) -> Maximum:
    """Maximise a study's likelihood, and return the estimate with its standard errors.

    `start` has any parameters by name to start from, and `report` takes reports of progress. If
    the integral over continuous actions is too rough at the estimate, it is refined, and the fit
    goes on from there.
    """
    finding = _maximised_once(study, report, start)
    if not integration.applies(study):
        return finding
    while finer := integration.refined(finding.study, finding.typical(), finding.action_error):
        report(f"Fitting again with {integration.nodes(finer)}; action_points= would fix those")
        finding = _maximised_once(finer, report, finding.params)
    return finding


def _maximised_once(study: Study, report: Report, start: Mapping[str, Any] | None) -> Maximum:
    """Maximise a study's likelihood as it stands. The arguments are those of `maximised`."""
    if isinstance(study, Population):
        vector = None
        if start is not None:
            vector = np.asarray(study.vector_of(start, "start", whole=False), np.float64)
            vector = np.clip(vector, study.space.low, study.space.high)
        return PopulationMaximum(study, estimate_population(study, report, start=vector))
    assert isinstance(study, Specification)
    if start is not None:
        study = dataclasses.replace(study, start={**study.start, **start})
    return PooledMaximum(study, *estimate_pooled(study, report))


def result_of(finding: Finding) -> FitResult:
    """Wrap an estimate or a posterior sample as a `FitResult`.

    With several sets of evidence, the result's `mdp`, `demos` and predictions are those of the
    first that is `Demonstrations`, or failing that of the first of all.
    """
    of_decisions = [x._is_choices for x in finding.study.evidence]
    return FitResult(finding, int(np.argmax(of_decisions)))
