"""Draws from the posterior of a study, by NumPyro's NUTS.

The likelihood is the one that a fit maximises. A subject's class is summed out, and their random
effects are sampled as standard normal offsets, which all classes share.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float
from scipy import special

from irlnx import compiling, memory
from irlnx.errors import ConvergenceError
from irlnx.estimation.maximum import estimate
from irlnx.estimation.population.search import local_maxima
from irlnx.estimation.priors import Site, sites, within_priors
from irlnx.likelihood.population.covariates import patterns
from irlnx.likelihood.population.mixture import Mixture
from irlnx.likelihood.population.population import Population
from irlnx.likelihood.study import Study
from irlnx.progress import Progress, Report
from irlnx.pytree import cast

_OFFSETS = "the subjects' offsets"

_STEPS_TO_MODE = 200
"""The most steps of the fit near whose end the chains start."""

_DENSE = 50
"""The most parameters for which the sampler learns a full mass matrix."""


class Chains(NamedTuple):
    """The MCMC draws from a posterior, with the model and data that they belong to.

    Attributes:
        study: The model and its data, with each range cut to the support of its prior.
        params: The parameter vector in each draw.
        offsets: The standard normal variables behind each of N subjects' D random effects in each
            draw, or None if there are no random effects.
    """

    study: Study
    params: Float[np.ndarray, "chains draws P"]
    offsets: Float[np.ndarray, "chains draws N D"] | None

    @property
    def population(self) -> Population:
        """The study as a `Population`. One whose subjects are all alike is given a single class."""
        if isinstance(self.study, Population):
            return self.study
        return Population(self.study.classes, (), {}, (), False, None)

    def by_class(self, unit: np.ndarray) -> Float[np.ndarray, "chains draws units C"]:
        """Return each subject's or episode's log-likelihood in each draw, under each latent class.

        `unit` gives each episode the index of the unit that it is summed into, such as its subject.
        Random effects take their values in that draw.
        """
        population = self.population
        what = f"The likelihoods of {unit.max() + 1:,} episodes or subjects under each draw"
        size = 32.0 * (unit.max() + 1) * len(population.classes) * self.params[..., 0].size
        memory.require(size, what, "Lower draws.", host=True)
        mixture, owner = _mixture(population, unit)
        work, found = mixture.hints.work * self.params.shape[1], []
        with population.settings.precision():
            for i, params in enumerate(self.params):
                z = None if self.offsets is None else self.offsets[i]
                arguments = cast((mixture, owner, params, z), population.settings.dtype)
                found.append(compiling.run(_by_class, *arguments, work=work))
        return np.array(found, np.float64)

    def log_priors(self) -> Float[np.ndarray, "chains draws N C"]:
        """Return each subject's log-probability of each latent class, in each posterior draw.

        It follows from the classes' shares and any covariates, without the subject's own decisions.
        """
        return np.apply_along_axis(self.population.shares.log_priors, -1, self.params)

    def pointwise(self) -> Float[np.ndarray, "episodes chains draws"]:
        """Return each episode's log-likelihood in each draw, given its subject's other episodes."""
        owner = self.population.owner
        own = self.by_class(np.arange(len(owner)))
        if own.shape[-1] == 1:
            return np.moveaxis(own[..., 0], -1, 0)
        joint = self.log_priors()
        np.add.at(np.moveaxis(joint, 2, 0), owner, np.moveaxis(own, 2, 0))
        joint = joint[:, :, owner]
        return np.moveaxis(special.logsumexp(joint, -1) - special.logsumexp(joint - own, -1), -1, 0)


def sample(
    study: Study,
    key: Array,
    priors: Mapping[str, Any],
    sizes: Mapping[str, int],
    progress: bool | None,
) -> tuple[Chains, int]:
    """Sample a study's posterior by NUTS, and return the chains and how many draws diverged.

    The chains start near the maximum of the likelihood. Latent classes of one model are sorted in
    each draw, unless a prior or a fixed value tells them apart.

    Args:
        study: The model and its data.
        key: A random key.
        priors: The caller's priors by name.
        sizes: NumPyro's `num_samples`, `num_warmup` and `num_chains`.
        progress: Whether to show a progress bar.
    """
    from numpyro import infer

    chains = sizes["num_chains"]
    shape = None
    numbers_per_draw = study.space.size
    if isinstance(study, Population) and study.varying:
        shape = len(study.weights), study.dimensions
        numbers_per_draw += len(study.weights) * study.dimensions
    size = 32.0 * chains * sizes["num_samples"] * numbers_per_draw
    memory.require(size, "The draws", "Lower draws= or chains=.", host=True)
    with study.settings.precision():
        with Progress(progress) as report:
            study, mode = _narrowed_and_mode(study, priors, report)
        named, (first, rest) = sites(study, priors), jax.random.split(key)
        rng = np.random.default_rng(int(jax.random.bits(first, dtype=jnp.uint32)))
        starts = {name: site.starts(first, mode, chains, rng) for name, site in named.items()}
        if shape is not None:
            starts[_OFFSETS] = 0.1 * rng.normal(size=(chains, *shape))
        dense = [tuple(named)] if study.space.estimated.sum() <= _DENSE else False
        kernel = infer.NUTS(_model(study, named, shape), dense_mass=dense, target_accept_prob=0.9)
        sampler = infer.MCMC(
            kernel, **sizes, chain_method="vectorized", progress_bar=bool(progress)
        )
        initial = {name: jnp.asarray(x if chains > 1 else x[0]) for name, x in starts.items()}
        sampler.run(rest, init_params=initial)
        drawn = jax.device_get(sampler.get_samples(group_by_chain=True))
        divergences = int(sampler.get_extra_fields()["diverging"].sum())
    params = np.tile(study.space.start, (chains, sizes["num_samples"], 1))
    for name, site in named.items():
        params[..., site.entries] = drawn[name] / site.unit
    params = np.clip(params, study.space.low, study.space.high)
    # A prior that names a class tells it from the others. Otherwise their labels may have switched.
    if isinstance(study, Population) and len(study.classes) > 1 and not study.names_a_class(priors):
        params = np.apply_along_axis(study.in_order, -1, params)
    return Chains(study, params, drawn.get(_OFFSETS)), divergences


def _narrowed_and_mode(
    study: Study, priors: Mapping[str, Any], report: Report
) -> tuple[Study, np.ndarray]:
    """Prepare a study for MCMC: cut its ranges to the priors' supports, and fit it roughly.

    Returns:
        The study with those ranges, and a parameter vector near the maximum of the likelihood,
        around which the chains start.
    """
    settings = study.settings._replace(covariance=None, max_steps=_STEPS_TO_MODE)
    classes, start = {}, np.array(study.space.start)
    for (label, spec), at in zip(study.classes.items(), study.places, strict=True):
        (mode,) = estimate([spec.objective], settings, report)
        if np.isnan(mode.log_likelihood):
            raise ConvergenceError(mode.notes[0])
        own = dict(priors) | {
            k.removesuffix(f"[{label}]"): x for k, x in priors.items() if k.endswith(f"[{label}]")
        }
        classes[label], start[at] = within_priors(spec, mode, own), mode.params
    if not isinstance(study, Population):
        return classes[""], start
    study = dataclasses.replace(study, classes=classes)
    start = np.where(study.is_spread & study.space.estimated, 0.4, start)
    start = np.clip(start, study.space.low, study.space.high)
    if len(classes) > 1:
        (start, *_), _ = local_maxima(study, study.objective, start, settings, report)
        start = study.in_order(start)
    return study, start


def _model(study: Study, named: Mapping[str, Site], shape: tuple[int, int] | None) -> Any:
    """Build a study's NumPyro model: a function that samples the priors and adds the likelihood.

    `named` has each parameter's sample site. `shape` is (subjects, random effects) for the standard
    normal variables behind the random effects, or None if there are none.
    """
    import numpyro

    objective: Any = study.objective
    owner, dtype = None, study.settings.dtype
    if shape is not None:
        assert isinstance(study, Population)
        objective, owner = _mixture(study, study.owner)
    objective = cast(objective.sized(1), dtype)

    def model() -> None:
        """Sample the parameters and any random effects, and add the penalised log-likelihood."""
        params = objective.space.start
        for name, site in named.items():
            value = numpyro.sample(name, site.prior) / site.unit
            params = params.at[site.entries].set(value.astype(dtype))
        # A prior may reach a margin further than the range does.
        params = jnp.clip(params, objective.space.low, objective.space.high)
        if shape is None:
            total = objective.log_likelihood(params)
        else:
            z = numpyro.sample(_OFFSETS, numpyro.distributions.Normal().expand(shape).to_event(2))
            total = objective.log_probabilities(params, z[owner].astype(dtype)).sum()
        if objective.penalty is not None:
            total -= objective.penalty(params)
        numpyro.factor("the evidence", total)

    return model


def _mixture(population: Population, unit: np.ndarray) -> tuple[Mixture, np.ndarray]:
    """Build a population's likelihood given its random effects, summed by subject or by episode.

    `unit` gives each episode the index of the unit that it is summed into. Episodes share a solve
    if they have the same pattern: the same covariates and, with random effects, the same subject.

    Returns:
        The likelihood, and the index of each pattern's subject, which is 0 without random effects.
    """
    (distinct, pattern), owner = population.covariates, population.owner
    whose = owner if population.varying else np.zeros(len(owner))
    rows, pattern = patterns([whose[:, None], distinct[pattern]], len(owner))
    return population.mixture(rows[:, 1:], pattern, unit), rows[:, 0].astype(int)


def _by_class(mixture: Mixture, owner: Array, params: Array, z: Array | None) -> Array:
    """Return each subject's or episode's log-likelihood under each latent class, for many draws.

    `params` [draws, P] has the parameters, and `z` [draws, subjects, D] the standard normal
    variables behind any random effects. `owner` has the subject of each of the mixture's covariate
    patterns. The result is [draws, units, classes].
    """

    def under(draw: tuple[Array, Array | None]) -> Array:
        """Return the log-likelihoods [units, classes] under one draw of (parameters, z)."""
        return mixture.by_class(draw[0], None if draw[1] is None else draw[1][owner])

    return lax.map(under, (params, z))
