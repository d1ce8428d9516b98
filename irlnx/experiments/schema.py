"""The tables of a config. `docs/reference/configs.md` describes each.

A table under `@keywords_of(f)` has a key for each keyword of the library's `f`. Only the keys that
configs add, or spell in another way than Python does, are written out here.
"""

# ruff: noqa: RUF012 (pydantic copies a mutable default.)

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from irlnx import fitting, machines, planning
from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.experiments.catalogue import REWARD_MODELS
from irlnx.experiments.signatures import Call, OpenSection, Section, keywords_of
from irlnx.results.result import FitResult

_PROBLEM = ("mdp", "demos", "model", "agent")
"""The arguments of every fitting function that the runner builds from the other tables."""

_CHANGES = ("mdp", "model", "reward", "intervals")
"""The arguments of `what_if` and `welfare` that the runner builds."""

KNOWN_REWARDS = ("known", "machine")
"""The values of `reward.model` that stand for a reward with nothing to fit."""

ModelName: Any = Literal[*REWARD_MODELS, *KNOWN_REWARDS]


class NumericCall(Call):
    """A function of another library, picked by `name`. Its arguments can only be numbers."""

    __pydantic_extra__: dict[str, bool | float]


@keywords_of(machines.product, without=["mdp", "machine"])
class MachineCall(Call):
    """A machine with its arguments, and the keywords of its product with the world."""


class WorldSection(OpenSection):
    """Where a world comes from, with the arguments of the function that builds or reads it."""

    name: str | None = None
    transitions: Path | None = None
    functions: Path | None = None
    choices: Path | None = None
    estimate: bool | None = None
    observations: list[str] | None = None
    machine: MachineCall | None = None
    timed: bool | None = None
    goal: Any = None
    believed: dict[str, float | list[float]] | Path | None = None

    @model_validator(mode="after")
    def _check_one_source(self) -> Self:
        """Return this table, or raise ValueError unless it gives exactly one source for a world."""
        sources = [self.name, self.transitions, self.functions, self.choices, self.observations]
        if sum(x is not None for x in sources) + bool(self.estimate) != 1:
            raise ValueError(
                "give either name or transitions or functions or choices or observations, or "
                "estimate = true"
            )
        return self


class DiscountCall(Call):
    """A discount with its parameters. It is zero after the delay `truncated`."""

    truncated: int | None = None


class ObjectiveSection(Section):
    """How a sequence of rewards is scored: by a discount, or by an aggregator's formula."""

    discount: DiscountCall | None = None
    aggregator: str | None = None


@keywords_of(Agent, without=["discount"])
class AgentSection(ObjectiveSection):
    """An agent."""

    belief: dict[str, float | list[float]] | None = None
    lapse: float | None = None
    risk: Call | None = None


class AssumedAgent(AgentSection):
    """An agent, and which of its parameters are fitted."""

    learn: list[str] = []


@keywords_of(Demonstrations.from_table, without=["source", "mdp"])
class Data(Section):
    """A file of decisions, and how to read it."""

    decisions: Path
    action: str | list[str] | Literal[False] = "action"
    time_origin: int | Literal["episode"] | None = None


class PreferencesSection(OpenSection):
    """A file of pairs or of rankings, with the arguments of the function that reads it."""

    pairs: Path | None = None
    rankings: Path | None = None
    segments: Data | None = None
    alone: bool = False

    @model_validator(mode="after")
    def _check_one_file(self) -> Self:
        """Return this table, or raise ValueError unless it names exactly one file."""
        if (self.pairs is None) == (self.rankings is None):
            raise ValueError("give either pairs or rankings")
        return self


@keywords_of(planning.simulate, without=["key", "mdp", "reward", "agent", "policy", "segments"])
class Simulate(Section):
    """The true agent and the true weights from which decisions are drawn."""

    agent: AgentSection
    weights: dict[str, float] = {}
    unknowns: dict[str, float | list[float]] | None = None
    believed: dict[str, float | list[float]] | None = None
    pairs: PositiveInt | None = None


class TermSection(OpenSection):
    """One reward model with its arguments, or one known reward."""

    model: ModelName = "linear"
    features: Path | None = None
    names: list[str] | None = None
    per: Literal["state_action", "state", "next_state"] = "state_action"
    hidden: list[PositiveInt] | None = Field(default=None, max_length=100)
    lift: bool = True


class Channel(TermSection):
    """A reward with one number for each step: a single term, or else the sum of its `terms`."""

    terms: list[TermSection] | None = Field(default=None, min_length=1)

    @model_validator(mode="after")
    def _check_parts_stand_alone(self) -> Self:
        """Return this table, or raise ValueError if it sets other keys beside its parts.

        The parts are its `terms` or its `channels`, and each of them takes such keys itself.
        """
        given = self.model_dump(exclude_defaults=True).keys()
        for parts in ("terms", "channels"):
            if parts in given and len(given) > 1:
                raise ValueError(f"move {min(given - {parts})!r} into one of its {parts}")
        return self


class Reward(Channel):
    """A whole reward: a single channel, or else its `channels` by name."""

    channels: dict[str, Channel] | None = Field(default=None, min_length=1)


@keywords_of(fitting.fit, without=[*_PROBLEM, "seed"])
class Fit(Section):
    """The keywords that all fits share, and which intervals and per-subject fits are wanted."""

    covariance: Literal["auto", "hessian", "opg", "sandwich", "cluster", "none"] = "auto"
    dynamics: Literal["known", "estimated"] | None = None
    optimizer: NumericCall | None = None
    intervals: Literal["auto", "wald", "profile", "bootstrap", "none"] = "auto"
    draws: int = Field(default=200, le=10**6)
    per_subject: bool = False


class Rival(AssumedAgent):
    """An agent to compare with `[agent]`, perhaps with a reward model of its own."""

    reward: Reward | None = None


@keywords_of(fitting.compare, without=[*_PROBLEM, "agents", "learn"])
class Compare(Section):
    """The rivals of `[agent]`, which goes by `name` among them."""

    rivals: dict[str, Rival] = Field(min_length=1)
    name: str = "agent"
    by: Literal["subject", "episode"] | None = None


@keywords_of(FitResult.what_if, without=[*_CHANGES, "params"])
class WhatIf(Section):
    """One scenario: what differs from the fitted model."""

    params: dict[str, float | list[Any]] = {}
    transitions: Path | None = None
    features: Path | None = None
    horizon: PositiveInt | None = None
    closed: list[str | int] | dict[str, Any] | None = None
    removed: list[str | int | tuple[str | int, str | int]] | None = None


@keywords_of(FitResult.welfare, without=[*_CHANGES, "params"])
class Welfare(Section):
    """How welfare is judged."""

    preferences: Literal["first", "long_run"] = "first"


class Subjects(Section):
    """Subjects who may fall into latent classes: so many copies of `[agent]`, or agents by name."""

    classes: int | dict[str, AssumedAgent] | None = None
    own_rewards: bool = False


@keywords_of(fitting.fit_population, without=[*_PROBLEM, "learn"])
class PopulationSection(Subjects):
    """How subjects differ, in a fit by marginal maximum likelihood."""

    positive: list[str] = []
    switching: bool | str = False


@keywords_of(fitting.posterior, without=[*_PROBLEM, "key", "learn"])
class Posterior(Subjects):
    """The priors, how subjects differ, and how the posterior is sampled."""

    priors: dict[str, NumericCall] = {}
    switching: bool | str = False


class RunSection(Section):
    """The top level of any config."""

    seed: NonNegativeInt = 0


class Config(RunSection):
    """A config that fits one data set."""

    world: WorldSection
    data: Data | None = None
    preferences: PreferencesSection | None = None
    simulate: Simulate | None = None
    reward: Reward = Reward()
    agent: AgentSection
    fit: Fit = Fit()
    compare: Compare | None = None
    what_if: dict[str, WhatIf] = {}
    welfare: Welfare | None = None
    populations: dict[str, PopulationSection] | None = None
    posterior: Posterior | None = None
    title: str | None = None


class PathsConfig(RunSection):
    """A config that draws several agents' best paths through one grid."""

    world: WorldSection
    paths: dict[str, AgentSection] = Field(min_length=1)
    steps: PositiveInt = 100


Measure = Literal["split", "distances", "regret", "null_space", "shaping", "unidentified"]
SampleSize = Annotated[int, Field(ge=0, le=10**15)] | Literal["infinite"]


class Sweep(Section):
    """How a sweep's cells are drawn, fitted and measured, as `docs/reference/sweeps.md` says."""

    episodes: list[SampleSize] = Field(min_length=1)
    seeds: PositiveInt = 1
    steps: PositiveInt | None = None
    matched: bool = False
    new_worlds: bool | None = None
    measures: list[Measure] = ["split", "distances", "regret"]
    gamma: float = Field(0.9, ge=0, le=1)
    start_scale: float = Field(0.0, ge=0)
    max_steps: PositiveInt = 2000
    search: bool = True
    batch: PositiveInt = 1024
    pairs: list[Annotated[int, Field(ge=0, le=10**6)]] | None = Field(default=None, min_length=1)
    penalty: float | None = Field(None, ge=0)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        """Return this table, or raise ValueError for a cell with no data or with unlike amounts."""
        if 0 in self.episodes and 0 in (self.pairs or [0]):
            raise ValueError("a cell with 0 episodes needs pairs, so make one list positive")
        if "infinite" in self.episodes and self.pairs is not None:
            raise ValueError("infinite episodes would outweigh any pairs, so give their number")
        return self


class Plot(Section):
    """One figure of a sweep's report, with the arguments of `plots.sweep`."""

    x: str
    y: str | list[str]
    by: str | None = None
    log: bool = False


class SweepConfig(RunSection):
    """A config of many fits: true agent x assumed agent x world x amount of data x seed."""

    title: str = "Sweep"
    sweep: Sweep
    worlds: dict[str, WorldSection] = Field(min_length=1)
    true_agents: dict[str, AgentSection] = Field(min_length=1)
    assumed_agents: dict[str, AssumedAgent] = Field(min_length=1)
    weights: dict[str, float] = {}
    reward: Reward = Reward()
    plots: list[Plot] = []
