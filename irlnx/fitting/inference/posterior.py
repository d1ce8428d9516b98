"""Posteriors by NumPyro's NUTS, pooled or with a hierarchy over subjects."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from irlnx.errors import ConvergenceError, ConvergenceWarning, InputError, check_choice, check_count
from irlnx.fitting.estimation import estimate
from irlnx.fitting.results import display
from irlnx.fitting.specification import Condition, Specification
from irlnx.model import MDP, Agent, Demonstrations
from irlnx.planning.arguments import as_key
from irlnx.progress import Progress
from irlnx.pytree import cast
from irlnx.rewards import RewardModel

_MIXED = 1.05
"""The largest split R-hat that counts as converged."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Posterior(display.Summarised):
    """What `posterior` returns.

    Attributes:
        table: Each parameter's `mean`, `sd`, central 95% interval (`low`, `high`), split `r_hat`
            and effective sample size `ess`. One that varies is the median subject's, and has a
            `spread(name)`.
        draws: The draws of those, indexed by chain and draw.
        subjects: The same table for each subject's own values, if any vary.
        divergences: How many draws diverged.
        converged: Whether none did, and every R-hat is at most 1.05.
        notes: What a reader should know before trusting the numbers.
    """

    table: pd.DataFrame
    draws: pd.DataFrame
    subjects: pd.DataFrame | None
    divergences: int
    converged: bool
    notes: tuple[str, ...]

    def _shown(self) -> tuple[dict[str, str], pd.DataFrame, tuple[str, ...]]:
        facts = {
            "Draws": f"{len(self.draws):,} in {self.draws.index.levshape[0]} chains",
            "Divergences": str(self.divergences),
            "Converged": "yes" if self.converged else "NO",
        }
        return facts, self.table.map("{:.4g}".format), self.notes


def posterior(
    key: jax.Array | int,
    mdp: MDP,
    demos: Demonstrations,
    model: RewardModel,
    agent: Agent,
    *,
    learn: Iterable[str] = (),
    priors: Mapping[str, Any] | None = None,
    varying: Iterable[str] = (),
    draws: int = 1000,
    warmup: int = 500,
    chains: int = 4,
    dtype: Any = None,
    progress: bool | None = None,
) -> Posterior:
    """Draws from the posterior of what `fit` would estimate. It needs the extra `numpyro`.

    Args:
        key: A JAX random key, or a seed.
        mdp: The world.
        demos: The decisions.
        model: The family of rewards.
        agent: The agent.
        learn: As for `fit`.
        priors: NumPyro distributions by name; one for an array holds for each entry. By default a
            reward's is normal, at 5 times the size that changes the reward by 1 / beta; a bounded
            parameter's is uniform; and a positive one's is LogNormal(0, 1.5).
        varying: Parameters of which each subject has their own. They are normal on the scale on
            which the prior has no bounds, such as log k. The prior of their standard deviation
            there is `priors["spread(k)"]`, by default half-normal at 1 or at that size.
        draws: For each chain, after `warmup`.
        warmup: Draws that tune the sampler.
        chains: How many. They start near the maximum of the likelihood.
        dtype: As for `fit`.
        progress: Whether to show NumPyro's progress bar.
    """
    try:
        from numpyro import infer
    except ImportError:
        raise InputError("posterior needs NumPyro: pip install 'irlnx[numpyro]'.") from None
    spec = Specification.of(
        [Condition(mdp, demos, model, agent)], learn, covariance=None, dtype=dtype, max_steps=200
    )
    sizes = {
        "num_samples": check_count("draws", draws, 4, 10**7),
        "num_warmup": check_count("warmup", warmup, most=10**7),
        "num_chains": check_count("chains", chains, most=10**4),
    }
    with spec.settings.precision():
        with Progress(progress) as report:
            (mode,) = estimate([spec.objective], spec.settings, report)
        if np.isnan(mode.log_likelihood):
            raise ConvergenceError(mode.notes[0])
        varying = [varying] if isinstance(varying, str) else list(varying)
        hierarchy = _Model(spec, mode.scale, dict(priors or {}), varying)
        dense = [tuple(hierarchy.priors)] if spec.objective.space.estimated.sum() <= 50 else False
        kernel = infer.NUTS(hierarchy, dense_mass=dense, target_accept_prob=0.9)
        sampler = infer.MCMC(
            kernel, **sizes, chain_method="vectorized", progress_bar=bool(progress)
        )
        first, rest = jax.random.split(as_key(key))
        sampler.run(rest, init_params=hierarchy.starts(first, mode.params, chains))
        found = jax.device_get(sampler.get_samples(group_by_chain=True))
        divergences = int(sampler.get_extra_fields()["diverging"].sum())
    return _concluded(hierarchy, found, divergences)


class _Model:
    """The NumPyro model. Each named parameter is one site, a vector of its entries."""

    def __init__(
        self, spec: Specification, scales: Any, priors: dict[str, Any], varying: list[str]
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
        self.varying, self.priors = list(dict.fromkeys(varying)), dict[str, Any]()
        for name, at in self.places.items():
            low, high, scale = space.low[at[0]], space.high[at[0]], float(scales[at[0]])
            if np.isfinite(high):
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
            self._add(name, priors.get(name, default), len(at), low, high)
            if name in varying:
                spread = f"spread({name})"
                self._add(
                    spread, priors.get(spread, distributions.HalfNormal(scale)), len(at), 0, np.inf
                )
        for name in priors:
            check_choice("parameter in priors=", name, self.priors)
        self.counts = (
            spec.counts_by("subject").toarray() if varying else spec.objective.counts[None]
        )

    def _add(self, name: str, prior: Any, size: int, low: float, high: float) -> None:
        from numpyro import distributions

        if not isinstance(prior, distributions.Distribution) or prior.is_discrete or prior.shape():
            raise InputError(f"The prior of {name!r} must be NumPyro's, for one real number.")
        least = getattr(prior.support, "lower_bound", -np.inf)
        most = getattr(prior.support, "upper_bound", np.inf)
        slack = 2 * self.spec.settings.margin * (high < 1)
        if least < low or most > high + slack:
            raise InputError(
                f"The prior of {name!r} reaches from {least:g} to {most:g}, but {name} must lie "
                f"from {low:.10g} to {high:.10g}. Choose another, or truncate it."
            )
        self.priors[name] = prior.expand([size]).to_event(1)

    def _onto(self, name: str) -> Any:
        from numpyro.distributions import biject_to

        return biject_to(self.priors[name].support)

    def __call__(self) -> None:
        import numpyro

        objective, counts = cast(
            (self.spec.objective.sized(len(self.counts)), self.counts), self.spec.settings.dtype
        )
        drawn = {name: numpyro.sample(name, prior) for name, prior in self.priors.items()}
        params = jnp.tile(objective.space.start, (len(counts), 1))
        for name, at in self.places.items():
            value, onto = drawn[name], self._onto(name)
            if name in self.varying:
                unit = numpyro.distributions.Normal().expand([len(counts), len(at)]).to_event(2)
                offsets = drawn[f"spread({name})"] * numpyro.sample(f"offsets({name})", unit)
                value = numpyro.deterministic(f"own({name})", onto(onto.inv(value) + offsets))
            params = params.at[:, at].set(value.astype(params.dtype))
        params = jnp.minimum(params, objective.space.high)
        each = jax.vmap(lambda n, x: objective.with_counts(n).log_likelihood(x))(counts, params)
        numpyro.factor("the decisions", each.sum())

    def starts(self, key: jax.Array, mode: np.ndarray, chains: int) -> dict[str, Any]:
        """Unconstrained values for each chain, scattered round the mode as far as priors allow."""
        found, rng = {}, np.random.default_rng(int(jax.random.bits(key, dtype=jnp.uint32)))
        for name, prior in self.priors.items():
            typical = np.asarray(self._onto(name).inv(prior.sample(key, (1000,))))
            low, middle, high = np.nanquantile(typical, [0.02, 0.3, 0.98], 0)
            centre = (
                self._onto(name).inv(mode[self.places[name]]) if name in self.places else middle
            )
            centre = np.clip(np.where(np.isnan(centre), middle, centre), low, high)
            found[name] = centre + 0.03 * (high - low) * rng.normal(size=(chains, len(centre)))
        for name in self.varying:
            shape = (chains, len(self.counts), len(self.places[name]))
            found[f"offsets({name})"] = 0.1 * rng.normal(size=shape)
        return {name: jnp.asarray(x if chains > 1 else x[0]) for name, x in found.items()}


def _concluded(model: _Model, found: dict[str, np.ndarray], divergences: int) -> Posterior:
    labels = {name: model.spec.names[at].tolist() for name, at in model.places.items()}
    labels |= {f"spread({k})": [f"spread({x})" for x in labels[k]] for k in model.varying}
    names = pd.Index([x for group in labels.values() for x in group], name="parameter")
    values = np.concatenate([found[name] for name in labels], -1)
    table, subjects, notes = _summarised(values, names), None, []
    if model.varying:
        own = np.concatenate([found[f"own({name})"] for name in model.varying], -1)
        axes = (
            model.spec.conditions[0].demos.subjects,
            [x for k in model.varying for x in labels[k]],
        )
        index = pd.MultiIndex.from_product(axes, names=["subject", "parameter"])
        subjects = _summarised(own.reshape(*own.shape[:2], -1), index)
    r_hat = np.concatenate([x["r_hat"] for x in (table, subjects) if x is not None])
    if not np.all(r_hat <= _MIXED):
        notes.append(
            f"The chains disagree: R-hat reaches {np.max(r_hat):.3g}. Raise warmup and draws, "
            "tighten the priors, or check with irlnx.fit what is not identified."
        )
    if divergences:
        notes.append(
            f"{divergences} draws diverged, so some regions were missed. Tighten the priors."
        )
    if notes and not model.spec.objective.smooth:
        notes.append("A max or a min gives kinks or jumps; backup='boltzmann' is smoother.")
    if notes:
        warnings.warn(" ".join(notes), ConvergenceWarning, stacklevel=3)
    index = pd.MultiIndex.from_product(map(range, values.shape[:2]), names=["chain", "draw"])
    draws = pd.DataFrame(values.reshape(len(index), -1), index, names)
    return Posterior(table, draws, subjects, divergences, not notes, tuple(notes))


def _summarised(values: np.ndarray, index: pd.Index) -> pd.DataFrame:
    """From draws [chains, draws, N]."""
    from numpyro import diagnostics

    low, high = np.quantile(values, [0.025, 0.975], (0, 1))
    with np.errstate(all="ignore"):
        mixing = {
            "r_hat": diagnostics.split_gelman_rubin(values),
            "ess": diagnostics.effective_sample_size(values),
        }
    moments = {"mean": values.mean((0, 1)), "sd": values.std((0, 1)), "low": low, "high": high}
    return pd.DataFrame(moments | mixing, index)
