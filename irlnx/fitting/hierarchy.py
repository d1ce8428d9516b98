"""The NumPyro model of a fit: its priors, and how subjects differ."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from irlnx import compiling, memory
from irlnx.errors import InputError, check_choice
from irlnx.likelihood.choices import ChoiceModel
from irlnx.likelihood.population.covariates import patterns
from irlnx.likelihood.population.formulas import Design
from irlnx.likelihood.population.mixture import Cells
from irlnx.likelihood.specification import Specification
from irlnx.planning.running import sized
from irlnx.pytree import cast, member

_NEAR_A_BOUND = 8.0
"""On the unbounded scale of a flat prior with a bound, chains start no further out than this."""


@dataclasses.dataclass(frozen=True, eq=False)
class Chains:
    """A sampler's draws, with all that gives their likelihoods. A file can hold it.

    Attributes:
        spec: The world, the decisions and the model.
        mode: The vector of parameters near which the chains started.
        varying: The parameters of which each subject has their own.
        designs: Each formula's design, by the name of its parameter.
        bounds: The support of each prior. It sets the scale on which subjects differ.
        sites: The draws of each site, [chains, draws, ...].
    """

    spec: Specification
    mode: np.ndarray
    varying: list[str]
    designs: dict[str, Design]
    bounds: dict[str, tuple[float, float]]
    sites: dict[str, np.ndarray]

    def log_likelihoods(self) -> np.ndarray:
        """Compute each episode's log-likelihood under each draw, as [episodes, chains, draws]."""
        from numpyro.distributions import ImproperUniform

        with self.spec.settings.precision():
            flat = {name: ImproperUniform(_support(*x), (), ()) for name, x in self.bounds.items()}
            model = Hierarchy(self.spec, np.ones(len(self.mode)), flat, self.varying, self.designs)
        return model.pointwise(self.sites)


class Hierarchy:
    """Each named parameter is one site, a vector of its entries.

    A pattern is a set of episodes with equal parameters: those of one subject if any vary, and
    with equal covariates.
    """

    def __init__(
        self,
        spec: Specification,
        scales: Any,
        priors: dict[str, Any],
        varying: list[str],
        designs: Mapping[str, Design],
    ) -> None:
        from numpyro import distributions

        self.spec, space = spec, spec.objective.space
        places = spec.layout.unpack(np.arange(space.size))
        flat = {
            k: np.concatenate([np.ravel(x) for x in jax.tree.leaves(v)]) for k, v in places.items()
        }
        self.places = {name: at[space.estimated[at]] for name, at in flat.items()}
        for name in varying:
            check_choice("parameter in varying=", name, self.places)
        for name in designs:
            check_choice(
                "parameter in covariates=",
                name,
                [k for k, at in self.places.items() if len(at) == 1],
            )
        self.means = {name: x.matrix.mean().to_numpy() for name, x in designs.items()}
        self.coefficients = {
            k: [f"{k}:{column}" for column in x.matrix] for k, x in designs.items()
        }
        self.varying, self.priors = list(dict.fromkeys(varying)), dict[str, Any]()
        self.bounds: dict[str, tuple[float, float]] = {}
        self.units: dict[str, float] = {}
        for name, at in self.places.items():
            low, high, scale = space.low[at[0]], space.high[at[0]], float(scales[at[0]])
            if name in spec.positive:
                default, scale = distributions.HalfNormal(5 * scale), 1.0
            elif np.isfinite(high):
                default = distributions.Uniform(low, high)
            elif np.isfinite(low):
                shift = distributions.transforms.AffineTransform(
                    low, 1.0, distributions.constraints.positive
                )
                default = distributions.TransformedDistribution(
                    distributions.LogNormal(0.0, 1.5), shift
                )
            else:
                default = distributions.Normal(0.0, 5 * scale)
            self._add(name, priors.get(name, default), len(at), low, high, scale)
            if name in varying:
                spread = f"spread({name})"
                default = distributions.HalfNormal(scale)
                self._add(spread, priors.get(spread, default), len(at), 0, np.inf, scale)
            for column, x in designs[name].matrix.items() if name in designs else ():
                site, default = f"{name}:{column}", distributions.Normal(0.0, scale / x.std())
                self._add(site, priors.get(site, default), 1, -np.inf, np.inf, scale / x.std())
        for name in priors:
            check_choice("parameter in priors=", name, self.priors)
        self._find_patterns(designs)

    def _find_patterns(self, designs: Mapping[str, Design]) -> None:
        demos, (model,) = self.spec.conditions[0].demos, self.spec.objective.models
        episodes = demos.n_episodes or 1
        owner = demos._groups("subject") if self.varying else np.zeros(episodes)
        centred = [x.matrix.to_numpy() - self.means[name] for name, x in designs.items()]
        rows, self.pattern = patterns([owner[:, None], *centred], episodes)
        self.owner, ends = rows[:, 0].astype(int), np.cumsum([1, *(x.shape[1] for x in centred)])
        self.x = dict(zip(designs, np.split(rows, ends, 1)[1:], strict=False))
        self.model = model._with(solver=sized(model.solver, len(rows)))
        if len(rows) > 1:
            self.cells = self._cells(np.zeros(episodes, int))

    def _cells(self, unit: np.ndarray) -> Cells:
        return Cells.of(self.model, self.spec.units.counts("episode"), self.pattern, unit)

    def _add(self, name: str, prior: Any, size: int, low: float, high: float, scale: float) -> None:
        """Add a site of `size` entries within bounds. A change of `scale` in one matters."""
        from numpyro import distributions

        if not isinstance(prior, distributions.Distribution) or prior.is_discrete or prior.shape():
            raise InputError(f"The prior of {name!r} must be NumPyro's, for one real number.")
        support = getattr(prior.support, "base_constraint", prior.support)  # A flat prior wraps it.
        least = getattr(support, "lower_bound", -np.inf)
        most = getattr(support, "upper_bound", np.inf)
        slack = 2 * self.spec.settings.margin * (high < 1)
        if least < low or most > high + slack:
            raise InputError(
                f"The prior of {name!r} reaches from {least:g} to {most:g}, but {name} must lie "
                f"from {low:.10g} to {high:.10g}. Choose another, or truncate it."
            )
        self.priors[name] = prior.expand([size]).to_event(1)
        self.bounds[name] = float(least), float(most)
        self.units[name] = scale if np.isinf(self.bounds[name]).all() else 1.0

    def _onto(self, name: str) -> Any:
        """Return the map from the scale on which a site's prior has no bounds."""
        from numpyro.distributions import biject_to

        return biject_to(_support(*self.bounds[name]))

    def __call__(self) -> None:
        import numpyro

        drawn = {name: numpyro.sample(name, prior) for name, prior in self.priors.items()}
        for name in self.varying:
            shape = [self.owner.max() + 1, len(self.places[name])]
            unit = numpyro.distributions.Normal().expand(shape).to_event(2)
            drawn[f"offsets({name})"] = numpyro.sample(f"offsets({name})", unit)
        params, dtype = self._by_pattern(drawn), self.spec.settings.dtype
        sizes = np.bincount(self.pattern)[:, None]
        for name in self.varying:  # A subject's own value is the mean over their episodes.
            total = jax.ops.segment_sum(
                sizes * params[:, self.places[name]], self.owner, self.owner.max() + 1
            )
            numpyro.deterministic(
                f"own({name})", total / np.bincount(self.owner, sizes[:, 0])[:, None]
            )
        if len(params) > 1:
            total = _by_unit(*cast((self.cells, self.model), dtype), params[None]).sum()
        else:
            total = cast(self.spec.objective.sized(1), dtype).log_likelihood(params[0])
        numpyro.factor("the decisions", total)

    def _by_pattern(self, drawn: Mapping[str, Any]) -> Any:
        """[patterns, P], from one draw of every site."""
        space = cast(self.spec.objective.space, self.spec.settings.dtype)
        params = jnp.tile(space.start, (len(self.owner), 1))
        for name, at in self.places.items():
            value, onto = drawn[name], self._onto(name)
            moves = [
                self.x[name][:, [i]] * drawn[site]
                for i, site in enumerate(self.coefficients.get(name, ()))
            ]
            if name in self.varying:
                moves.append(drawn[f"spread({name})"] * drawn[f"offsets({name})"][self.owner])
            value = onto(onto.inv(value) + sum(moves)) if moves else value
            params = params.at[:, at].set(value.astype(params.dtype))
        return jnp.minimum(params, space.high)

    def reported(self, name: str, found: Mapping[str, np.ndarray]) -> np.ndarray:
        """A site's draws. A parameter with covariates is given where they are all 0."""
        if name not in self.coefficients:
            return found[name]
        pairs, onto = zip(self.coefficients[name], self.means[name], strict=True), self._onto(name)
        return np.asarray(onto(onto.inv(found[name]) - sum(found[site] * x for site, x in pairs)))

    def pointwise(self, found: Mapping[str, np.ndarray]) -> np.ndarray:
        """[episodes, chains, draws]: each episode's log-likelihood under each draw."""
        cells, shape = (
            self._cells(np.arange(len(self.pattern))),
            next(iter(found.values())).shape[:2],
        )
        what = f"The likelihoods of {cells.n_units:,} episodes under each draw"
        memory.require(32.0 * cells.n_units * np.prod(shape), what, "Lower draws.", host=True)
        with self.spec.settings.precision():
            fixed, work = (
                cast((cells, self.model), self.spec.settings.dtype),
                cells.work(self.model),
            )
            chains = (jax.vmap(self._by_pattern)(member(found, i)) for i in range(shape[0]))
            heights = [compiling.run(_by_unit, *fixed, x, work=work * shape[1]) for x in chains]
        return np.moveaxis(np.array(heights, np.float64), -1, 0)

    def starts(self, key: jax.Array, mode: np.ndarray, chains: int) -> dict[str, Any]:
        """Unconstrained values for each chain, scattered round the mode as far as priors allow."""
        from numpyro.distributions import biject_to

        found, rng = {}, np.random.default_rng(int(jax.random.bits(key, dtype=jnp.uint32)))
        for name, prior in self.priors.items():
            unconstrain = biject_to(prior.support).inv
            centre = np.full(prior.event_shape, np.nan)
            if name in self.places:
                centre = np.asarray(unconstrain(mode[self.places[name]]))
            try:
                typical = np.asarray(unconstrain(prior.sample(key, (1000,))))
                low, middle, high = np.nanquantile(typical, [0.02, 0.3, 0.98], 0)
            except NotImplementedError:
                low, middle, high = self._range_of_flat_prior(name, centre)
            centre = np.clip(np.where(np.isnan(centre), middle, centre), low, high)
            found[name] = centre + 0.03 * (high - low) * rng.normal(size=(chains, len(centre)))
        for name in self.varying:
            shape = (chains, self.owner.max() + 1, len(self.places[name]))
            found[f"offsets({name})"] = 0.1 * rng.normal(size=shape)
        return {name: jnp.asarray(x if chains > 1 else x[0]) for name, x in found.items()}

    def _range_of_flat_prior(self, name: str, mode: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return a low, a middle and a high start for a site whose prior cannot be sampled."""
        middle = np.where(np.isfinite(mode), mode, 0)
        if not np.isinf(self.bounds[name]).all():
            middle = np.clip(middle, -_NEAR_A_BOUND, _NEAR_A_BOUND)
        return middle - 2 * self.units[name], middle, middle + 2 * self.units[name]


def _support(low: float, high: float) -> Any:
    """Return NumPyro's constraint for the numbers between two bounds, which may be infinite."""
    from numpyro.distributions import constraints

    if np.isfinite(low):
        return (
            constraints.interval(low, high) if np.isfinite(high) else constraints.greater_than(low)
        )
    return constraints.less_than(high) if np.isfinite(high) else constraints.real


def _by_unit(cells: Cells, model: ChoiceModel, params: Any) -> Any:
    """From [draws, patterns, P] to [draws, units]."""
    return jax.lax.map(lambda x: cells.log_likelihoods(model, x[:, None])[:, 0], params)
