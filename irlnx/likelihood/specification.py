"""A model of subjects who are all alike: its checked arguments, its parameters and its terms."""

# The base class declares plain attributes, and some are computed here when first needed.
# mypy: disable-error-code="override"

import dataclasses
import functools
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple, Self, Unpack

import jax
import numpy as np
import pandas as pd

from irlnx import compiling
from irlnx.errors import InputError, check_choice
from irlnx.likelihood.building import term_of
from irlnx.likelihood.choices import ChoiceTerm
from irlnx.likelihood.conditions import MONEY, Condition, positive_by_default
from irlnx.likelihood.evidence import Evidence, RowTerm
from irlnx.likelihood.links import Link
from irlnx.likelihood.objective import Pooled
from irlnx.likelihood.options import Options, Settings, as_names, by_name
from irlnx.likelihood.parameters import Layout, ParameterSpace, entry_names, flattened, started_at
from irlnx.likelihood.penalties import OwnPenalty, RidgePenalty, check_penalty, own_penalty
from irlnx.likelihood.study import People, Study
from irlnx.likelihood.terms import Term
from irlnx.likelihood.units import Clusters, Units, is_weighted, needs_clusters, relative_weights
from irlnx.parameters import Range
from irlnx.planning.arguments import is_by_transition
from irlnx.planning.select import select_solver
from irlnx.planning.solvers.base import Solver
from irlnx.pytree import cast
from irlnx.rewards import Unknown

_NETWORK_TOLERANCE = 1e-4
"""The default with hidden layers, whose loss creeps down long after the reward has settled."""

_NOTHING_TO_FIT = (
    "There is nothing to fit. Name the agent's parameters in learn=, or pass a reward model, such "
    "as irlnx.rewards.Linear(features), and hold fewer in fixed=."
)


class Support(NamedTuple):
    """The range that a prior leaves a parameter, and the size of a change in it that matters."""

    low: float
    high: float
    scale: float


@dataclasses.dataclass(frozen=True, eq=False)
class Specification(Study):
    """The checked arguments of `fit`: a model in which all subjects are alike, and its evidence.

    The numbers that it reports are the vector of parameters itself.

    Attributes:
        conditions: A world, a reward model and an agent for each set of evidence.
        learn: The agents' parameters that are estimated.
        start: Starting values by name.
        settings: How to search, and which errors to compute.
        positive: The weights that are known to be above zero.
        penalty: The caller's `penalty=`.
        dynamics: The caller's `dynamics=`.
        fixed: The parameters, or single entries of them, that are held at a value.
        supports: For a posterior, what the priors make of each parameter's range.
    """

    conditions: tuple[Condition, ...]
    learn: tuple[str, ...]
    start: Mapping[str, Any]
    settings: Settings
    positive: tuple[str, ...] = ()
    penalty: Any = None
    dynamics: str | None = None
    fixed: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    supports: Mapping[str, Support] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(
        cls,
        conditions: Iterable[Condition],
        learn: Iterable[str] = (),
        /,
        **options: Unpack[Options],
    ) -> Self:
        """Check the arguments of a fit, and return their specification."""
        if compiling.is_transformed():
            raise InputError(
                "A fit runs its own optimiser, and cannot be inside jit, grad or vmap. To "
                "differentiate, use irlnx.log_likelihood, or an irlnx.Problem that is built "
                "outside. For many data sets, use irlnx.fit_many."
            )
        for name in options:
            check_choice("keyword", name, Options.__annotations__)
        rest: dict[str, Any] = dict(options)
        start, fixed = (by_name(x, rest.pop(x, None)) for x in ("start", "fixed"))
        conditions = Condition.checked(conditions, fixed)
        learn = as_names(learn, "learn")
        positive = rest.pop("positive", None)
        if positive is None:
            positive = positive_by_default(conditions, start | fixed)
        known = {name: None for condition in conditions for name in condition.learnable}
        for name in learn:
            check_learnable(name, known)
        penalty = rest.pop("penalty", None)
        dynamics = rest.pop("dynamics", None)
        check_penalty(penalty)
        check_choice("dynamics", dynamics or "known", ("known", "estimated"))
        if dynamics == "estimated" and not any(x.world._is_estimated for x in conditions):
            raise InputError(
                "dynamics='estimated' needs a world from estimate_world, or a SampledWorld. This "
                "one's probabilities were given, so drop it."
            )
        if rest.get("tolerance") is None and any(x.model._penalised() for x in conditions):
            rest["tolerance"] = _NETWORK_TOLERANCE
        settings = Settings.of(**rest)
        weighted = is_weighted([x.evidence for x in conditions])
        if weighted and settings.covariance not in ("auto", "cluster", None):
            raise InputError(
                f"covariance={settings.covariance!r} would take a sampling weight for that many "
                "decisions, and give errors that are too small. Drop it."
            )
        positive = as_names(positive, "positive")
        return cls(conditions, learn, start, settings, positive, penalty, dynamics, fixed)

    @functools.cached_property
    def classes(self) -> Mapping[str, "Specification"]:
        """The latent classes by name. There is only one, this specification, named `""`."""
        return {"": self}

    @functools.cached_property
    def constants(self) -> dict[str, Any]:
        """The values of the agents' parameters that `fixed=` holds, by the names given there."""
        return {
            key: condition.agent.params[name]
            for condition in self.conditions
            for key, name in condition.keys_in(self.fixed).items()
        }

    def learnt(self, condition: Condition) -> dict[str, str]:
        """Return the names of the condition's agent's parameters that are estimated.

        Each key is the name in the fit, such as `"k[0]"`, and its value is the agent's own, `"k"`.
        """
        held = condition.keys_in(self.fixed).values()
        names = (x for x in self.learn if x in condition.agent.params and x not in held)
        return {name + condition.suffix: name for name in names}

    @functools.cached_property
    def of_reward(self) -> dict[str, Unknown]:
        """The reward models' parameters by name, before `start=` and `fixed=` are applied.

        A weight in `positive` is bounded below by zero, and starts above it.
        """
        unknowns: dict[str, Unknown] = {}
        for condition in self.conditions:
            for name, new in condition.reward_unknowns().items():
                unknowns[name] = _shared(name, unknowns.get(name, new), new)
        for name in self.positive:
            numbers = [key for key, x in unknowns.items() if isinstance(x.start, float | int)]
            check_choice("weight in positive=", name, numbers)
            old = unknowns[name]
            start = old.start if old.start > 0 else min(old.scale or 1.0, old.high / 2)
            unknowns[name] = old._replace(start=float(start), low=max(old.low, 0.0))
        return unknowns

    @functools.cached_property
    def of_world(self) -> dict[str, Unknown]:
        """The parameters of the worlds' transitions that are in `learn=` or `fixed=`, by name."""
        unknowns: dict[str, Unknown] = {}
        for condition in self.conditions:
            for name, new in condition.world._parameters.items():
                if name in self.of_reward or name in condition.agent.params:
                    raise InputError(
                        f"The world has an unknown {name!r}, which is also the name of a parameter "
                        "of the reward or the agent. Rename it."
                    )
                if name in self.learn or name in self.fixed:
                    unknowns[name] = _shared(name, unknowns.get(name, new), new)
        return unknowns

    @functools.cached_property
    def unknowns(self) -> dict[str, Unknown]:
        """All parameters in the vector by name, each starting at any value in `start=` or `fixed=`.

        The reward's come first, then the worlds', then those that an `Evidence` adds, and last the
        agents' that are learnt.
        """
        unknowns = self.of_reward | self.of_world
        for condition in self.conditions:
            if isinstance(condition.evidence, Evidence):
                for name, new in condition.evidence.unknowns(condition.world).items():
                    unknowns[name] = _shared(name, unknowns.get(name, new), new)
        clashes = [x for one in self.conditions for x in one.agent.params if x in unknowns]
        if clashes:
            raise InputError(
                f"The reward and the agent both have a {clashes[0]!r}. Rename the feature."
            )
        for condition in self.conditions:
            for key, name in self.learnt(condition).items():
                unknowns[key] = Unknown(condition.agent.params[name])
        start = {k: x for k, x in self.start.items() if k not in self.constants}
        fixed = {k: x for k, x in self.fixed.items() if k in unknowns}
        unknowns = started_at(started_at(unknowns, start), fixed, "fixed")
        for condition in self.conditions:
            condition.agent_at({k: x.start for k, x in unknowns.items()})._check()
        for name, unknown in unknowns.items():
            if unknown._range and not np.all(unknown._range.holds(unknown.start)):
                keyword = "fixed" if name in fixed else "start"
                raise InputError(f"{keyword}[{name!r}] must lie in {unknown._range}.")
        return unknowns

    def takes(self, keyword: str, name: str) -> bool:
        """Tell whether this model has a parameter `name` that the argument `keyword` can apply to.

        `keyword` is `"start"`, `"fixed"` or `"positive"`.
        """
        if keyword == "positive":
            return name in self.of_reward
        if keyword == "fixed" and any(
            x.keys_in([name]) or name in x.learnable for x in self.conditions
        ):
            return True
        return name in self.unknowns or (keyword == "fixed" and name in self.names)

    @functools.cached_property
    def names(self) -> pd.Index:
        """The name of each entry of the vector of parameters, such as `k` or `reward[s0, wait]`."""
        return pd.Index(entry_names(self.unknowns), name="parameter")

    @functools.cached_property
    def layout(self) -> Layout:
        """Where each parameter lies in the vector."""
        return Layout.of(self.unknowns)

    def solver(self, condition: Condition, world: Any = None) -> Solver:
        """Return the solver for a condition's decisions, in its own world or in one like it."""
        return select_solver(
            condition.decided_in if world is None else world,
            condition.agent,
            self.settings.dtype,
            demos=condition.evidence,
            learn=self.learn,
            by_transition=self._pays_by_transition(condition),
        )

    def _pays_by_transition(self, condition: Condition) -> bool:
        """Tell whether a condition has preferences, and a reward that depends on the next state."""
        if condition.evidence._is_choices:
            return False
        start = {name: x.start for name, x in self.unknowns.items()}
        return is_by_transition(jax.eval_shape(condition.model.bind(condition.world), start))

    @functools.cached_property
    def terms(self) -> tuple[Term, ...]:
        """For each set of evidence, the `Term` that gives its log-probabilities from the vector."""
        with self.settings.precision():
            return tuple(term_of(self, condition) for condition in self.conditions)

    @functools.cached_property
    def terms_by_subject(self) -> tuple[Term, ...]:
        """The likelihood's `terms`, prepared to be evaluated on one subject's states at a time.

        Where it is safe, their rewards are then computed in those states alone.
        """
        with self.settings.precision():
            return tuple(
                x._with(reward=x.reward.probed(self.space)) if x.narrows else x for x in self.terms
            )

    @functools.cached_property
    def space(self) -> ParameterSpace:
        """The range, scale and start of each entry of the vector, with those in `fixed=` held.

        It raises InputError if nothing is left to estimate.
        """
        unknowns = dict(self.unknowns)
        ranges = {name: x._range for name, x in unknowns.items() if x._range}
        for condition, term in zip(self.conditions, self.terms, strict=True):
            limits = term.agent_ranges(self.settings.margin)
            for key, name in self.learnt(condition).items():
                ranges[key] = ranges.get(key, limits[name]).within(limits[name])
        for name, (low, high, scale) in self.supports.items():
            unknowns[name] = unknowns[name]._replace(scale=scale)
            if np.isfinite([low, high]).any():
                ranges[name] = ranges.get(name, Range()).within(Range(low, high))
        if not unknowns:
            raise InputError(_NOTHING_TO_FIT)
        space = ParameterSpace.of(unknowns, ranges, self.of_reward)
        if MONEY in self.positive and self.conditions[0].world._is_dated:
            # A choice between payments is a logit in this weight, so it has one optimum.
            entry = int(self.layout.positions[MONEY])
            space = space._with(searched=tuple(x for x in space.searched if x[0] != entry))
        space = space.fixing(self._held(space))
        if not space.estimated.any():
            raise InputError(_NOTHING_TO_FIT)
        return space

    def _held(self, space: ParameterSpace) -> dict[int, float]:
        """Return the value of each entry of the vector that `fixed=` holds, by its position.

        Raise InputError if `fixed=` has an unknown name, or puts an entry outside its range in
        `space`.
        """
        held: dict[int, float] = {}
        for name, value in self.fixed.items():
            if name in self.unknowns:
                at = flattened(self.layout.positions[name])
                held.update(zip(at.tolist(), space.start[at], strict=True))
            elif name not in self.constants:
                known = [*self.unknowns, *self.conditions[0].agent.params, *self.names]
                check_choice("parameter in fixed=", name, dict.fromkeys(known))
                entry = self.names.get_loc(name)
                held[entry] = space.checked_value(entry, value, f"fixed[{name!r}]")
        return held

    @functools.cached_property
    def objective(self) -> Pooled:
        """The log-likelihood of all the evidence as a function of the vector, with any penalty."""
        space = self.space
        dtype = self.settings.dtype
        with self.settings.precision():
            for term in self.terms:
                if isinstance(term, RowTerm):
                    cast(term, dtype).check(cast(space.start, dtype))
            parts = zip(self.terms, self.evidence, relative_weights(self.evidence), strict=True)
            counts = np.concatenate([w * term.counts(x) for term, x, w in parts], dtype=dtype)
            return Pooled(space, counts, terms=self.terms, penalty=self._penalty())

    def _penalty(self) -> RidgePenalty | OwnPenalty | None:
        """Return the caller's penalty function, or else a ridge, or None if there is no penalty."""
        if callable(self.penalty):
            return own_penalty(self.penalty, self.layout, self.space.start)
        return RidgePenalty(self.ridge) if self.ridge.any() else None

    @functools.cached_property
    def ridge(self) -> np.ndarray:
        """The strength of the ridge penalty on each entry of the vector, [P].

        A number in `penalty` applies to all the reward's parameters. With None, only a network's
        weights get one, of `rewards_in_a_logit`. It must not be read if `penalty` is a function.
        """
        strengths = dict.fromkeys(self.of_reward, self.penalty)
        if self.penalty is None:
            # Counts that are fractions stand for infinite data, which need no penalty.
            is_finite = all(isinstance(x.n_decisions, int) for x in self.evidence)
            default = is_finite * max(x.rewards_in_a_logit for x in self.conditions)
            strengths = {k: default for x in self.conditions for k in x.model._penalised()}
        found = np.zeros(self.layout.size)
        for name, strength in strengths.items():
            found[flattened(self.layout.positions[name])] = strength
        return found

    @property
    def allows_for_dynamics(self) -> bool:
        """Whether standard errors include the noise in estimated transition probabilities.

        They do if some term depends on an estimated world, unless `dynamics="known"` was passed.
        """
        pairs = zip(self.conditions, self.terms, strict=True)
        is_noisy = (x.world._is_estimated and term.depends_on(x.world) for x, term in pairs)
        return self.dynamics != "known" and any(is_noisy)

    @functools.cached_property
    def has_free_reward(self) -> bool:
        """Whether the reward is a network so flexible that the agent's parameters are unidentified.

        A free reward for each state and action explains any stationary policy under any discount
        (Skalse and Abate 2025). It is False if nothing but a lapse rate is learnt of the agent, if
        the policy varies in time, or if there are several sets of evidence.
        """
        first, *others = self.conditions
        term = self.terms[0]
        if others or not isinstance(term, ChoiceTerm) or set(self.learnt(first)) <= {"lapse"}:
            return False
        return not term.solver.varies_in_time and first.model._is_free(first.world)

    @property
    def units(self) -> Units:
        """The evidence with its terms, from which the counts of each subject or episode follow."""
        return Units(self.evidence, self.terms)

    def clusters(self) -> Clusters | None:
        wanted = needs_clusters(self.settings.covariance, self.evidence)
        return self.units.clusters() if wanted else None

    def term_conditions(self) -> list[tuple["Specification", Condition]]:
        return [(self, condition) for condition in self.conditions]

    def in_precision(self, dtype: Any) -> Self:
        return dataclasses.replace(self, settings=self.settings._replace(dtype=np.dtype(dtype)))

    def people(self, vectors: np.ndarray, most: int, every_kind: bool = False) -> list[People]:
        """Return one subject of weight 1, whose parameters are `vectors`, since all are alike."""
        return [People(self, vectors[:, None], np.ones((len(vectors), 1)), np.zeros(1, int))]

    @functools.cached_property
    def places(self) -> list[np.ndarray]:
        """The positions in the vector of each class's parameters. The only class has them all."""
        return [np.arange(self.layout.size)]

    @functools.cached_property
    def labels(self) -> pd.Index:
        """The name of each number that a result reports. They are the vector's own `names`."""
        return self.names

    @functools.cached_property
    def positions(self) -> dict[str, Any]:
        """For each parameter by name, the positions of its entries in the vector."""
        return self.layout.positions

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """The positions in the vector of the estimated entries, which a result's table lists."""
        return np.flatnonzero(self.space.estimated)

    @functools.cached_property
    def links(self) -> Link:
        """The map from each entry's range onto the whole line, such as a log or a logit."""
        return Link(self.space.low, self.space.high)


def check_learnable(name: str, known: Collection[str]) -> None:
    """Raise InputError unless a name in `learn=` is among the agents' `known` parameters."""
    if name == "lapse" and name not in known:
        raise InputError("To learn a lapse rate, give it a start: Agent(..., lapse=0.05).")
    check_choice("parameter in learn=", name, known)


def _shared(name: str, old: Unknown, new: Unknown) -> Unknown:
    """Merge two declarations of the parameter `name`, which two sets of evidence share.

    The result has `old`'s start, the intersection of the ranges, and the entries that either uses.
    Raise InputError if their shapes or labels differ.
    """
    shapes = [jax.tree.map(np.shape, x.start) for x in (old, new)]
    labels = zip(old.labels or (), new.labels or (), strict=False)
    if shapes[0] != shapes[1] or not all(a.equals(b) for a, b in labels):
        raise InputError(
            f"The worlds cannot share {name!r}: it has other labels or another shape in each. "
            "Give them the same states= and actions=, or share named features."
        )
    low, high = max(old.low, new.low), min(old.high, new.high)
    return old._replace(used=old.used | new.used, low=low, high=high)
