"""The arguments of a fit, checked, and the objective that they define."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self, Unpack

import jax
import numpy as np
import pandas as pd

from irlnx import compiling
from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.errors import InputError, check_choice, check_type
from irlnx.estimation.clusters import Clusters
from irlnx.estimation.diagnosis import Estimate
from irlnx.estimation.dynamics import FirstStage, check_estimated, is_estimated
from irlnx.estimation.maximum import estimate
from irlnx.estimation.nuisance import as_unidentified
from irlnx.estimation.optimise.early_stopping import holding_out
from irlnx.likelihood.choices import ChoiceLikelihood, ChoiceModel
from irlnx.likelihood.options import Options, Settings
from irlnx.likelihood.parameters import Layout, ParameterSpace, entry_names, started_at
from irlnx.likelihood.penalties import check_penalty, penalty_of
from irlnx.likelihood.units import Units, is_weighted, needs_clusters, relative_weights
from irlnx.planning.arguments import check_tabular
from irlnx.planning.likelihood import check_data
from irlnx.planning.select import select_solver
from irlnx.progress import Report
from irlnx.pytree import each_channel
from irlnx.rewards import RewardModel, Unknown
from irlnx.worlds import MDP, SampledWorld, TransitionReward

MONEY = "amount"
"""The feature that `read_choices` gives."""

_NETWORK_TOLERANCE = 1e-4
"""The default with hidden layers, whose loss creeps down long after the reward has settled."""


class Condition(NamedTuple):
    """Decisions in one world, and the model of them.

    `suffix` follows the names of the agent's parameters, if other conditions have their own.
    """

    mdp: Any
    demos: Demonstrations
    model: RewardModel
    agent: Agent
    suffix: str = ""

    def agent_at(self, params: Mapping[str, Any]) -> Agent:
        """The agent, with those of a fit's parameters that are its own."""
        names = (name for name in self.agent.params if name + self.suffix in params)
        return self.agent._with_params({name: params[name + self.suffix] for name in names})


@dataclasses.dataclass(frozen=True, eq=False)
class Specification:
    """The arguments of `fit`, with a condition for each world or agent that shares the reward."""

    conditions: tuple[Condition, ...]
    learn: tuple[str, ...]
    start: Mapping[str, Any]
    settings: Settings
    positive: tuple[str, ...] = ()
    penalty: Any = None
    dynamics: str | None = None

    @classmethod
    def of(
        cls,
        conditions: Iterable[Condition],
        learn: Iterable[str] = (),
        /,
        **options: Unpack[Options],
    ) -> Self:
        """A checked specification."""
        if compiling.is_transformed():
            raise InputError(
                "A fit runs its own optimiser, and cannot be inside jit, grad or vmap. To "
                "differentiate, use irlnx.log_likelihood. For many data sets, use irlnx.fit_many."
            )
        for name in options:
            check_choice("keyword", name, Options.__annotations__)
        rest: dict[str, Any] = dict(options)
        start, conditions = by_name("start", rest.pop("start", None)), tuple(conditions)
        for condition in conditions:
            _check(condition)
        for world in [x.mdp for x in conditions if isinstance(x.mdp, SampledWorld)][:1]:
            conditions = tuple(x._replace(model=x.model._pinned(world)) for x in conditions)
        learn, positive = as_names(learn, "learn"), rest.pop("positive", None)
        positive = (
            money_in(conditions, start) if positive is None else as_names(positive, "positive")
        )
        known = {name: None for condition in conditions for name in condition.agent.params}
        for name in learn:
            if name == "lapse" and name not in known:
                raise InputError("To learn a lapse rate, give it a start: Agent(..., lapse=0.05).")
            check_choice("parameter in learn=", name, known)
        penalty, dynamics = rest.pop("penalty", None), rest.pop("dynamics", None)
        check_penalty(penalty)
        check_choice("dynamics", dynamics or "known", ("known", "estimated"))
        if dynamics == "estimated":
            check_estimated([x.mdp for x in conditions])
        if rest.get("tolerance") is None and any(x.model._penalised() for x in conditions):
            rest["tolerance"] = _NETWORK_TOLERANCE
        settings = Settings.of(**rest)
        weighted = is_weighted([x.demos for x in conditions])
        if weighted and settings.covariance not in ("auto", "cluster", None):
            raise InputError(
                f"covariance={settings.covariance!r} would take a sampling weight for that many "
                "decisions, and give errors that are too small. Drop it."
            )
        return cls(conditions, learn, start, settings, positive, penalty, dynamics)

    def check_plain(self, what: str) -> None:
        """Refuse what only `fit` and the relatives that repeat it can do."""
        check_tabular(self.conditions[0].mdp, what)
        if self.penalty or self.settings.stops_early:
            raise InputError(f"{what} takes no penalty=, batch_size= or held_out=. Drop those.")

    def _learnt(self, condition: Condition) -> dict[str, str]:
        """From the fit's names to the agent's own, for its parameters that are learnt."""
        return {x + condition.suffix: x for x in self.learn if x in condition.agent.params}

    @functools.cached_property
    def _of_reward(self) -> dict[str, Unknown]:
        """The reward's parameters, as its models have them."""
        unknowns: dict[str, Unknown] = {}
        for mdp, demos, model, agent, _ in self.conditions:
            for name, new in model._unknowns_given(mdp, demos).items():
                # Choices depend on beta * reward, so on that scale a step should be about 1.
                new = new._replace(scale=new.scale and new.scale / agent.beta)
                unknowns[name] = _shared(name, unknowns.get(name, new), new)
        for name in self.positive:
            numbers = [key for key, x in unknowns.items() if isinstance(x.start, float | int)]
            check_choice("weight in positive=", name, numbers)
            old = unknowns[name]
            start = old.start if old.start > 0 else old.scale or 1.0
            unknowns[name] = old._replace(start=float(start), low=max(old.low, 0.0))
        return unknowns

    @functools.cached_property
    def unknowns(self) -> dict[str, Unknown]:
        """The reward's parameters, then those of the agents that are to be learnt."""
        unknowns = dict(self._of_reward)
        for name in unknowns.keys() & {
            x for condition in self.conditions for x in condition.agent.params
        }:
            raise InputError(f"The reward and the agent both have a {name!r}. Rename the feature.")
        for condition in self.conditions:
            unknowns |= {
                k: Unknown(condition.agent.params[v]) for k, v in self._learnt(condition).items()
            }
        unknowns = started_at(unknowns, self.start)
        for condition in self.conditions:
            starts = {name: unknowns[key].start for key, name in self._learnt(condition).items()}
            condition.agent._with_params(starts)._check()
        for name, unknown in unknowns.items():
            if unknown._range and not np.all(unknown._range.holds(unknown.start)):
                raise InputError(f"start[{name!r}] must lie in {unknown._range}.")
        if not unknowns:
            raise InputError("There is nothing to fit. Name the agent's parameters in learn=.")
        return unknowns

    @functools.cached_property
    def names(self) -> pd.Index:
        """A name for each entry of the vector of parameters."""
        return pd.Index(entry_names(self.unknowns), name="parameter")

    @functools.cached_property
    def layout(self) -> Layout:
        """Where each parameter lies in that vector."""
        return Layout.of(self.unknowns)

    @functools.cached_property
    def objective(self) -> ChoiceLikelihood:
        """The likelihood of all the conditions' decisions."""
        models, counts, dtype = [], [], self.settings.dtype
        ranges = {name: x._range for name, x in self._of_reward.items() if x._range}
        with self.settings.precision():
            for condition in self.conditions:
                (mdp, demos, model, agent, _), learnt = condition, self._learnt(condition)
                solver = select_solver(mdp, agent, dtype, demos=demos, learn=self.learn)
                if isinstance(mdp, SampledWorld):
                    _check_follows_observations(mdp, model, self._of_reward)
                choices = ChoiceModel.of(
                    mdp, solver, model.bind(mdp), agent, self.layout, learnt, dtype
                )
                models.append(choices)
                counts.append(choices.flat(solver.counts(demos)))
                limits = solver.ranges(agent, self.settings.margin)
                for key, name in learnt.items():
                    ranges[key] = ranges.get(key, limits[name]).within(limits[name])
            penalty = penalty_of(self.penalty, self._penalised, self._of_reward, self.layout)
        space = ParameterSpace.of(self.unknowns, ranges, self._of_reward)
        if MONEY in self.positive and self.conditions[0].mdp.delays is not None:
            # A choice between payments is a logit in this weight, so it has one optimum.
            entry = int(self.layout.unpack(np.arange(space.size))[MONEY])
            space = space._with(searched=tuple(x for x in space.searched if x[0] != entry))
        scales = relative_weights([x.demos for x in self.conditions])
        whole = np.concatenate([x * n for x, n in zip(scales, counts, strict=True)], dtype=dtype)
        objective = ChoiceLikelihood(space, whole, tuple(models), penalty=penalty)
        if self.settings.held_out is None:
            return objective
        return holding_out(objective, self._units(models).counts("episode"), self.settings)

    @property
    def _penalised(self) -> set[str]:
        """What has a penalty by default. Counts that stand for infinite data need none."""
        if any(not isinstance(x.demos.n_decisions, int) for x in self.conditions):
            return set()
        return {name for x in self.conditions for name in x.model._penalised()}

    @property
    def allows_for_dynamics(self) -> bool:
        """Whether the errors allow for estimated transitions, as they do if there are any."""
        return self.dynamics != "known" and any(is_estimated(x.mdp) for x in self.conditions)

    @functools.cached_property
    def first_stage(self) -> FirstStage | None:
        """The worlds, if the errors allow for their being estimated."""
        if not self.allows_for_dynamics:
            return None
        options: Any = {"dtype": self.settings.dtype, "learn": self.learn}
        solvers = [
            functools.partial(select_solver, agent=x.agent, demos=x.demos, **options)
            for x in self.conditions
        ]
        return FirstStage([x.mdp for x in self.conditions], solvers)

    def estimate(
        self, report: Report, objectives: Sequence[Any] | None = None, clusters: Any = None
    ) -> list[Estimate]:
        """The estimate under each of these objectives; by default, under its own."""
        if objectives is None:
            objectives, clusters = [self.objective], [self.clusters()]
        found = estimate(objectives, self.settings, report, clusters, first_stage=self.first_stage)
        if not self.has_free_reward:
            return found
        traded = np.zeros(self.layout.size, bool)
        for name in set(self.learn) - {"lapse"}:
            traded[
                self.layout.unpack(np.arange(self.layout.size))[name + self.conditions[0].suffix]
            ] = True
        return [as_unidentified(x, traded) for x in found]

    @functools.cached_property
    def has_free_reward(self) -> bool:
        """Whether the reward can make up for all that is learnt of the agent, but for its lapses.

        A free one explains any stationary policy under any discount (Skalse and Abate 2025). A
        network may seem not to, but only for lack of size. A second world or agent may rule it out.
        """
        (mdp, _, model, *_), *others = self.conditions
        if others or not set(self.learn) - {"lapse"}:
            return False
        return not self.objective.models[0].solver.varies_in_time and model._is_free(mdp)

    def named(self, vector: np.ndarray) -> dict[str, Any]:
        """A vector as parameters by name, with single numbers as floats."""
        params = self.layout.unpack(vector)
        return {k: float(v) if getattr(v, "shape", None) == () else v for k, v in params.items()}

    def reward_at(self, params: Mapping[str, Any], condition: int = 0) -> Any:
        """One condition's reward, in NumPy."""
        mdp, _, model, *_ = self.conditions[condition]
        with self.settings.precision():
            reward = jax.tree.map(np.asarray, model.bind(mdp)(params))
        return each_channel(
            lambda x: x._made_for(mdp._edges) if isinstance(x, TransitionReward) else x, reward
        )

    def entries(self, names: Iterable[str] | None) -> np.ndarray:
        """The places in the vector of these estimated entries; by default, of all with errors."""
        space = self.objective.space
        known, usual = self.names[space.estimated], self.names[space.estimated & space.has_error]
        names = list(usual if names is None else _listed(names, "names"))
        for name in pd.Index(names).difference(known):
            check_choice("parameter", name, known)
        return self.names.get_indexer(names)

    def clusters(self) -> Clusters | None:
        """The independent units, if the errors are to come from the variation between those."""
        if needs_clusters(self.settings.covariance, [x.demos for x in self.conditions]):
            return self.units.clusters()
        return None

    @property
    def units(self) -> Units:
        """The objective's counts, by subject or by episode."""
        return self._units(self.objective.models)

    def _units(self, models: Sequence[ChoiceModel]) -> Units:
        return Units([x.demos for x in self.conditions], models)


def money_in(conditions: Iterable[Condition], start: Mapping[str, Any]) -> tuple[str, ...]:
    """The weights that are positive by default: that of the amount of a dated payment.

    Were it free, a dislike of money with no discounting would explain someone who never waits. A
    caller who starts it below zero has costs in mind.
    """
    for mdp, _, model, *_ in conditions:
        if mdp.delays is not None and MONEY in model.unknowns(mdp):
            weight = start.get(MONEY, model.unknowns(mdp)[MONEY].start)
            if np.ndim(weight) == 0 and not (isinstance(weight, int | float) and weight < 0):
                return (MONEY,)
    return ()


def as_names(given: Any, keyword: str) -> tuple[str, ...]:
    """Return a keyword's name, several names or None, as a tuple without repeats."""
    return () if given is None else tuple(dict.fromkeys(_listed(given, keyword)))


def _listed(given: Any, keyword: str) -> list[str]:
    names = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for name in names:
        check_type(f"Each entry of {keyword}=", name, str, "the name of a parameter")
    return names


def by_name(keyword: str, given: Any) -> dict[str, Any]:
    """Return a keyword's mapping from names of parameters, or None, as a dict."""
    try:
        return {} if given is None else dict(given)
    except (TypeError, ValueError):
        raise InputError(
            f"{keyword}= must be a dict with the names of parameters as its keys, not "
            f"{type(given).__name__}."
        ) from None


def for_each_agent(
    mdp: MDP, demos: Demonstrations, model: Any, agents: Any, learn: Any, options: Options
) -> dict[str, Specification]:
    """The fit of each named agent to the same decisions, all checked before any is fitted."""
    if not isinstance(agents, Mapping) or not agents:
        raise InputError("agents must map names to candidates, as in {'naive': Agent(...)}.")
    models: Any = model if isinstance(model, Mapping) else dict.fromkeys(agents, model)
    params = {name: getattr(agent, "params", {}) for name, agent in agents.items()}
    if not isinstance(learn, Mapping):
        wanted = as_names(learn, "learn")
        for name in wanted:
            check_choice("parameter in learn=", name, {x: 0 for p in params.values() for x in p})
        learn = {name: [x for x in wanted if x in params[name]] for name in agents}
    for name in [*learn, *models]:
        check_choice("agent", name, agents)
    start, found = by_name("start", options.get("start")), {}
    for name, agent in agents.items():
        try:
            spec = Specification.of(
                [Condition(mdp, demos, models.get(name), agent)],
                learn.get(name, ()),
                **options | {"start": None},
            )
            own = {key: value for key, value in start.items() if key in spec.unknowns}
            found[name] = dataclasses.replace(spec, start=own)
            found[name].objective  # noqa: B018 (it raises if the agent does not suit the world)
        except InputError as error:
            raise InputError(f"Agent {name!r}: {error}") from None
    for key in start:
        check_choice("parameter in start=", key, {x: 0 for i in found.values() for x in i.unknowns})
    return found


def _check(condition: Condition) -> None:
    if not isinstance(condition.mdp, MDP | SampledWorld):
        raise InputError(
            f"Expected an MDP or a SampledWorld first, not {type(condition.mdp).__name__}."
        )
    if not isinstance(condition.model, RewardModel) or not isinstance(condition.agent, Agent):
        raise InputError(
            "Expected a reward model, such as irlnx.rewards.Linear(features), and then an Agent, "
            f"but got {type(condition.model).__name__} and {type(condition.agent).__name__}."
        )
    if batch := condition.agent.batch_shape:
        raise InputError(f"A fit starts from one agent, not a batch {batch}; pick one.")
    check_data(condition.mdp, condition.demos)


def _check_follows_observations(
    world: SampledWorld, model: RewardModel, unknowns: Mapping[str, Unknown]
) -> None:
    """Refuse a model that could be fitted, but would have no reward at other observations."""
    few: Any = world._at(world.observations[:2])
    reward = model.bind(few)({name: x.start for name, x in unknowns.items()})
    for shape in {np.shape(x) for x in jax.tree.leaves(reward)} - {few.available.shape}:
        raise InputError(
            f"Bound to {few.n_states} observations, {type(model).__name__} gives a reward of shape "
            f"{shape}; it must be [S, A] = {list(few.available.shape)}. In a sampled world, define "
            "bind(self, world) to return the model of world.observations."
        )


def _shared(name: str, old: Unknown, new: Unknown) -> Unknown:
    """One parameter of the reward, as two conditions have it."""
    shapes = [jax.tree.map(np.shape, x.start) for x in (old, new)]
    labels = zip(old.labels or (), new.labels or (), strict=False)
    if shapes[0] != shapes[1] or not all(a.equals(b) for a, b in labels):
        raise InputError(
            f"The worlds cannot share {name!r}: it has other labels or another shape in each. "
            "Give them the same states= and actions=, or share named features."
        )
    return old._replace(used=old.used | new.used)
