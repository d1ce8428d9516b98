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
    """A sampler's draws, with the study that gives them their meaning.

    Attributes:
        study: The model and its data, with the ranges that the priors left.
        params: The vector in each draw.
        offsets: Each subject's D standard normal offsets in each draw, if there are random effects.
    """

    study: Study
    params: Float[np.ndarray, "chains draws P"]
    offsets: Float[np.ndarray, "chains draws N D"] | None

    @property
    def population(self) -> Population:
        """The study as a population, which has a single class if the study is pooled."""
        if isinstance(self.study, Population):
            return self.study
        return Population(self.study.classes, (), {}, (), False, None)

    def by_class(self, unit: np.ndarray) -> Float[np.ndarray, "chains draws units C"]:
        """Return each unit's log-likelihood in each draw, were they of each class.

        `unit` has the number of each episode's unit.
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
        """Return the log of each subject's chance of each class in each draw, before their data."""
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
    """Run NUTS, and return its draws and the number of them that diverged.

    Args:
        study: The model and its data.
        key: A random key.
        priors: The caller's priors by name.
        sizes: NumPyro's `num_samples`, `num_warmup` and `num_chains`.
        progress: Whether to show a progress bar.
    """
    from numpyro import infer

    chains, shape = sizes["num_chains"], None
    if isinstance(study, Population) and study.varying:
        shape = len(study.weights), study.dimensions
    size = 32.0 * chains * sizes["num_samples"] * (study.space.size + np.prod(shape or 0))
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
    has_own_prior = any(f"[{label}]" in name for label in study.classes for name in priors)
    if isinstance(study, Population) and len(study.classes) > 1 and not has_own_prior:
        params = np.apply_along_axis(study.in_order, -1, params)
    return Chains(study, params, drawn.get(_OFFSETS)), divergences


def _narrowed_and_mode(
    study: Study, priors: Mapping[str, Any], report: Report
) -> tuple[Study, np.ndarray]:
    """Return the study within the supports of the priors, and a vector near its maximum."""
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
    """Return the NumPyro model, in which each subject has offsets of this `shape`, if any."""
    import numpyro

    objective: Any = study.objective
    owner, dtype = None, study.settings.dtype
    if shape is not None:
        assert isinstance(study, Population)
        objective, owner = _mixture(study, study.owner)
    objective = cast(objective.sized(1), dtype)

    def model() -> None:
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
    """Return the likelihood by `unit`, given each subject's offsets, and each pattern's subject."""
    (distinct, pattern), owner = population.covariates, population.owner
    whose = owner if population.varying else np.zeros(len(owner))
    rows, pattern = patterns([whose[:, None], distinct[pattern]], len(owner))
    return Mixture.of(population, rows[:, 1:], pattern, unit), rows[:, 0].astype(int)


def _by_class(mixture: Mixture, owner: Array, params: Array, z: Array | None) -> Array:
    """Return `mixture.by_class` under each of a chain's draws."""

    def under(draw: tuple[Array, Array | None]) -> Array:
        return mixture.by_class(draw[0], None if draw[1] is None else draw[1][owner])

    return lax.map(under, (params, z))
