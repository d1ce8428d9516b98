"""The prior of each parameter: the caller's, or a default that suits its range and its scale."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from irlnx.errors import InputError, check_choice
from irlnx.estimation.diagnosis import Estimate
from irlnx.likelihood.parameters import flattened
from irlnx.likelihood.population.population import Population
from irlnx.likelihood.specification import Specification, Support
from irlnx.likelihood.study import Study

_NEAR_A_BOUND = 8.0
"""On the unbounded scale of a flat prior with a bound, chains start no further out than this."""


class Site(NamedTuple):
    """A NumPyro sample site: some entries of the parameter vector that have the same prior.

    Attributes:
        entries: Their indices in the vector.
        prior: The distribution of the array of them.
        unit: What each entry is multiplied by to give the number that has the prior.
        step: The size of a step that matters, on the scale on which the prior has no bounds.
    """

    entries: np.ndarray
    prior: Any
    unit: np.ndarray
    step: np.ndarray

    def starts(self, key: Any, params: np.ndarray, chains: int, rng: Any) -> np.ndarray:
        """Return a starting value of this site for each MCMC chain, as [chains, entries].

        The values are on NumPyro's unconstrained scale. They are the site's entries of the vector
        `params`, clipped to where the prior has mass, plus a little noise from the NumPy generator
        `rng`. The JAX `key` is for sampling the prior.
        """
        from numpyro.distributions import biject_to

        unconstrain = biject_to(self.prior.support).inv
        centre = np.asarray(unconstrain(params[self.entries] * self.unit))
        try:
            typical = np.asarray(unconstrain(self.prior.sample(key, (1000,))))
            low, middle, high = np.nanquantile(typical, [0.02, 0.3, 0.98], 0)
        except NotImplementedError:  # A flat prior cannot be sampled.
            middle = np.where(np.isfinite(centre), centre, 0)
            if np.isfinite(_bounds(self.prior)).any():
                middle = np.clip(middle, -_NEAR_A_BOUND, _NEAR_A_BOUND)
            low, high = middle - 2 * self.step, middle + 2 * self.step
        centre = np.clip(np.where(np.isnan(centre), middle, centre), low, high)
        return centre + 0.03 * (high - low) * rng.normal(size=(chains, len(centre)))


def within_priors(spec: Specification, mode: Estimate, priors: Mapping[str, Any]) -> Specification:
    """Return a copy of `spec` in which each parameter's range is cut to the support of its prior.

    Subjects then differ on the scale on which the prior has no bounds. A parameter that is not
    named in `priors` keeps its range. Each parameter also takes its scale from `mode`, a
    maximum-likelihood fit of `spec`.
    """
    supports, space = {}, spec.space
    has_box = any(x.world._box is not None for x in spec.conditions)
    for name, positions in spec.layout.positions.items():
        at = flattened(positions)
        if (at := at[space.estimated[at]]).size and mode.scale is not None:
            low, high = -np.inf, np.inf
            if name in priors:
                low, high = _checked_bounds(name, priors[name], space, at[0], spec.settings.margin)
            scale = float(mode.scale[at[0]])
            if has_box and at[0] in space.weights:
                # That scale is of features over the whole box, of which a policy may use little.
                scale = max(scale, float(np.abs(mode.params[at]).max()))
            supports[name] = Support(low, high, scale)
    return dataclasses.replace(spec, supports=supports)


def sites(study: Study, priors: Mapping[str, Any]) -> dict[str, Site]:
    """Return the NumPyro sample site of each estimated parameter, by name.

    A site has the user's prior from `priors`, or else a default that suits the parameter's range
    and scale. `priors` may name a parameter in one latent class, as in `"k[naive]"`, or in all of
    them, as in `"k"`. Raise InputError for an unknown name, or for a prior that exceeds the range.
    """
    space, found, known = study.space, {}, dict[str, None]()
    entries = study.entries if isinstance(study, Population) else None
    positions = {name: flattened(at) for name, at in study.positions.items()}
    if isinstance(study, Population):  # The log-odds are sampled, and the shares follow from them.
        log_odds = [*study.shares.places.flat, *study.switch_intercepts]
        positions |= {study.names[i]: np.array([i]) for i in log_odds}
    positive = {name for spec in study.classes.values() for name in spec.positive}
    for name, at in positions.items():
        at = at[at < space.size]
        if not (at := at[space.estimated[at]]).size:
            continue
        stem, unit = (entries[at[0]].stem, entries[at[0]].unit) if entries else (name, 1.0)
        low, high = entries[at[0]].link[:2] if entries else (space.low[at[0]], space.high[at[0]])
        scale = space.scale[at[0]] * unit
        is_spread = isinstance(study, Population) and study.is_spread[at[0]]
        known.update({name: None, stem: None})
        if (prior := priors.get(name, priors.get(stem))) is not None:
            limits = space._with(low=np.where(is_spread, 0, space.low))
            _checked_bounds(name, prior, limits, at[0], study.settings.margin)
        elif is_spread or stem in positive:
            prior = _default(0, high, scale if is_spread else 5 * scale, folded=True)
        else:
            is_difference = not any(at[0] in places for places in study.places)
            prior = _default(low, high, scale if is_difference else 5 * scale, folded=False)
        step = 1.0 if np.isfinite(_bounds(prior)).any() else scale
        found[name] = Site(at, prior.expand([len(at)]).to_event(1), np.array(unit), np.array(step))
    for name in priors:
        if name not in known and any(name in x.agent.params for x in study.conditions):
            raise InputError(f"{name!r} is in priors=, so add it to learn= too.")
        check_choice("parameter in priors=", name, known)
    return found


def _default(low: float, high: float, width: float, folded: bool) -> Any:
    """Return the default NumPyro prior for a parameter that ranges from `low` to `high`.

    It is uniform if both bounds are finite. Otherwise it is half-normal with the scale `width` if
    `folded`, and normal with that scale if there is no bound. With one bound and not `folded`, the
    distance from the bound is LogNormal(0, 1.5).
    """
    from numpyro import distributions

    if np.isfinite([low, high]).all():
        return distributions.Uniform(low, high)
    if folded:
        return distributions.HalfNormal(width)
    if np.isinf([low, high]).all():
        return distributions.Normal(0.0, width)
    end, side = (float(low), 1.0) if np.isfinite(low) else (float(high), -1.0)
    shift = distributions.transforms.AffineTransform(end, side, distributions.constraints.positive)
    return distributions.TransformedDistribution(distributions.LogNormal(0.0, 1.5), shift)


def _bounds(prior: Any) -> tuple[float, float]:
    """Return the least and the greatest value that a prior for one number allows."""
    support = prior.support
    while hasattr(support, "base_constraint"):  # A flat prior, or one for an array, wraps it.
        support = support.base_constraint
    return float(getattr(support, "lower_bound", -np.inf)), float(
        getattr(support, "upper_bound", np.inf)
    )


def _checked_bounds(
    name: str, prior: Any, space: Any, entry: int, margin: float
) -> tuple[float, float]:
    """Check the user's prior for the parameter `name`, and return the two ends of its support.

    Raise InputError unless it is a continuous NumPyro distribution of one number, whose support
    lies within the range of entry number `entry` of `space`, give or take twice `margin`.
    """
    from numpyro import distributions

    if not isinstance(prior, distributions.Distribution) or prior.is_discrete or prior.shape():
        raise InputError(f"The prior of {name!r} must be NumPyro's, for one real number.")
    (least, most), low, high = _bounds(prior), space.low[entry], space.high[entry]
    # A range may have been drawn in by the margin, as that of gamma is from 1.
    if least < low - 2 * margin or most > high + 2 * margin:
        raise InputError(
            f"The prior of {name!r} reaches from {least:g} to {most:g}, but {name} must lie from "
            f"{low:.10g} to {high:.10g}. Choose another, or truncate it."
        )
    return least, most
