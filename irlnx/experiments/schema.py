"""The keys of a config. `docs/configs.md` describes each."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator


class Section(BaseModel):
    """A table in which an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True)


class Call(Section):
    """A function or class by name. The other keys are its arguments."""

    model_config = ConfigDict(extra="allow")
    name: str


class World(Section):
    """A built-in world by `name`, a table of `transitions` or `choices`, or one to `estimate`.

    One that is known only by samples names the columns of its `observations`. The other keys are
    arguments.
    """

    model_config = ConfigDict(extra="allow")
    name: str | None = None
    transitions: Path | None = None
    choices: Path | None = None
    estimate: bool | None = None
    observations: list[str] | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        sources = (
            self.name,
            self.transitions,
            self.choices,
            self.estimate or None,
            self.observations,
        )
        if sum(x is not None for x in sources) != 1:
            raise ValueError(
                "give either name or transitions or choices or observations, or estimate = true"
            )
        return self


class DiscountCall(Call):
    truncated: int | None = None


class AgentSection(Section):
    discount: DiscountCall | None = None
    aggregator: str | None = None
    expectation: str = "statistic"
    stance: str = "sophisticated"
    beta: float = 1.0
    backup: str = "max"
    rescale: bool = True
    belief: dict[str, float | list[float]] | None = None
    lapse: float | None = None
    risk: Call | None = None


class AssumedAgent(AgentSection):
    learn: list[str] = []


class Data(Section):
    decisions: Path
    episode: str = "episode"
    state: str = "state"
    action: str = "action"
    time: str | bool | None = None
    time_origin: int | Literal["episode"] | None = None
    subject: str | None = None
    weight: str | None = None
    skip_missing: bool | None = None
    allow_impossible: bool = False


class Simulate(Section):
    agent: AgentSection
    episodes: int = 1000
    steps: int | None = None
    weights: dict[str, float] = {}


class Reward(Section):
    model: Literal["linear", "power", "tabular", "network"] = "linear"
    features: Path | None = None
    names: list[str] | None = None
    per: Literal["state_action", "state", "next_state"] = "state_action"
    hidden: list[PositiveInt] | None = Field(default=None, max_length=100)


class Optimizer(Call):
    __pydantic_extra__: dict[str, bool | float]


class Fit(Section):
    learn: list[str] = []
    covariance: Literal["auto", "hessian", "opg", "sandwich", "cluster", "none"] = "auto"
    start: dict[str, Any] = {}
    positive: list[str] | None = None
    optimizer: Optimizer | None = None
    max_steps: int = 2000
    tolerance: float | None = None
    search: bool | None = None
    restarts: int = 0
    penalty: float | None = None
    batch_size: int | None = None
    held_out: float | None = None
    dynamics: Literal["known", "estimated"] | None = None
    intervals: Literal["auto", "wald", "profile", "bootstrap", "none"] = "auto"
    draws: int = Field(default=200, le=10**6)
    per_subject: bool = False


class Rival(AssumedAgent):
    reward: Reward | None = None


class Compare(Section):
    rivals: dict[str, Rival] = Field(min_length=1)
    name: str = "agent"
    folds: int = 5
    by: Literal["subject", "episode"] | None = None


class WhatIf(Section):
    params: dict[str, float | list[Any]] = {}
    transitions: Path | None = None
    features: Path | None = None
    horizon: PositiveInt | None = None
    removed: list[str | int | tuple[str | int, str | int]] | None = None


class Welfare(Section):
    preferences: Literal["first", "long_run"] = "first"
    surplus: bool = False
    money: str | None = None


class PopulationSection(Section):
    classes: int | dict[str, AssumedAgent] | None = None
    varying: list[str] = []
    correlated: bool = False
    covariates: dict[str, str] = {}
    subjects: Path | None = None
    trials: Path | None = None
    shared: list[str] = []
    positive: list[str] = []
    draws: int | None = None


class Config(Section):
    """One fit."""

    seed: int = Field(0, ge=0)
    world: World
    data: Data | None = None
    simulate: Simulate | None = None
    reward: Reward = Reward()
    agent: AgentSection
    fit: Fit = Fit()
    compare: Compare | None = None
    what_if: dict[str, WhatIf] = {}
    welfare: Welfare | None = None
    populations: dict[str, PopulationSection] | None = None
    title: str | None = None


class PathsConfig(Section):
    """Several agents' best paths through one grid."""

    seed: int = Field(0, ge=0)
    world: World
    paths: dict[str, AgentSection] = Field(min_length=1)
    steps: PositiveInt = 100


Measure = Literal["split", "distances", "regret", "null_space", "shaping"]


class Sweep(Section):
    episodes: list[Annotated[int, Field(gt=0, le=10**15)] | Literal["infinite"]] = Field(
        min_length=1
    )
    seeds: PositiveInt = 1
    steps: PositiveInt | None = None
    matched: bool = False
    new_worlds: bool | None = None
    measures: list[Measure] = ["split", "distances", "regret"]
    gamma: float = Field(0.9, ge=0, le=1)
    start_scale: float = Field(0.0, ge=0)
    max_steps: PositiveInt = 2000
    search: bool | None = None
    batch: PositiveInt = 1024


class Plot(Section):
    x: str
    y: str | list[str]
    by: str | None = None
    log: bool = False


class SweepConfig(Section):
    """Many fits: true agent x assumed agent x world x amount of data x seed."""

    title: str = "Sweep"
    seed: int = Field(0, ge=0)
    sweep: Sweep
    worlds: dict[str, World] = Field(min_length=1)
    true_agents: dict[str, AgentSection] = Field(min_length=1)
    assumed_agents: dict[str, AssumedAgent] = Field(min_length=1)
    weights: dict[str, float] = {}
    reward: Reward = Reward()
    plots: list[Plot] = []
