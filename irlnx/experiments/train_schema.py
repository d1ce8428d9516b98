"""The tables of a `[train]` config. `docs/reference/learners.md` describes each."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from irlnx import envs, learning
from irlnx.experiments.schema import ObjectiveSection, Reward, RunSection, WorldSection
from irlnx.experiments.signatures import Call, Section, keywords_of


def _as_table(objective: Any) -> Any:
    """Expand a bare formula to the table `{aggregator = formula}`, and leave a table as it is."""
    return {"aggregator": objective} if isinstance(objective, str) else objective


Objectives = dict[str, Annotated[ObjectiveSection, BeforeValidator(_as_table)]]


@keywords_of(
    learning.train, without=["key", "env", "aggregator", "learner", "validation", "checkpoint"]
)
class Train(Section):
    """How each agent is trained, over how many `episodes` it is scored, and what is plotted."""

    learner: Call
    steps: PositiveInt
    seeds: PositiveInt = 1
    keep_best: bool | None = None
    episodes: int = Field(10, gt=0, le=10**6)
    plot: tuple[int | str, int | str] = ("time", "reward")


@keywords_of(envs.Market)
class MarketSection(Section):
    """A synthetic market, and how many `days` of prices are drawn from it."""

    seed: NonNegativeInt = 0
    days: PositiveInt = 100_000


@keywords_of(envs.Portfolio.from_table, without=["source"])
class PortfolioWorld(Section):
    """`[world]` for a portfolio: where its prices come from, and how its days are divided."""

    prices: Path | None = None
    market: MarketSection = MarketSection()
    dataset: Literal["sp500"] | None = None
    split: float = 0.7
    windows: dict[str, PositiveInt] | None = None
    differential_rate: float | None = None


class PortfolioTable(Section):
    """A portfolio's table under the key `world`, so that an error names `world.cost` in full."""

    world: PortfolioWorld


class TrainConfig(RunSection):
    """A config that trains an agent for each of several objectives, in one environment."""

    world: WorldSection
    train: Train
    objectives: Objectives = Field(min_length=1)
    metrics: Objectives | None = None
    reward: Reward = Reward()
    weights: dict[str, float] = Field(default_factory=dict)
