"""The keys of a `[train]` config. `docs/learning.md` describes each."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt

from irlnx.experiments.schema import Call, DiscountCall, Reward, Section, World


class Objective(Section):
    aggregator: str | None = None
    discount: DiscountCall | None = None


def _as_table(objective: Any) -> Any:
    return {"aggregator": objective} if isinstance(objective, str) else objective


Objectives = dict[str, Annotated[Objective, BeforeValidator(_as_table)]]


class Train(Section):
    learner: Call
    steps: PositiveInt
    keep_best: bool | None = None
    seeds: PositiveInt = 1
    episodes: int = Field(10, gt=0, le=10**6)
    plot: tuple[int | str, int | str] = ("time", "reward")


class MarketSection(Section):
    """A synthetic market. Those of `Market`'s arguments that are left out keep their defaults."""

    seed: NonNegativeInt = 0
    days: PositiveInt = 100_000
    means: list[float] | None = None
    deviations: list[float] | None = None
    correlation: float | None = None


class PortfolioWorld(Section):
    """`[world]` for a portfolio. Those that are left out keep `Portfolio`'s defaults."""

    prices: Path | None = None
    market: MarketSection = MarketSection()
    dataset: Literal["sp500"] | None = None
    split: float = 0.7
    windows: dict[str, PositiveInt] | None = None
    differential_rate: float | None = None
    date: str | None = None
    assets: list[str] | None = None
    date_format: str | None = None
    max_gap: float | None = None
    cost: float | None = None
    lookback: int | None = None
    horizon: int | None = None


class PortfolioTable(Section):
    """It is checked under its own key, so that errors name `world.cost` in full."""

    world: PortfolioWorld


class TrainConfig(Section):
    """An agent trained for each of several objectives, in one environment."""

    seed: int = Field(0, ge=0)
    world: World
    train: Train
    objectives: Objectives = Field(min_length=1)
    metrics: Objectives | None = None
    reward: Reward = Reward()
    weights: dict[str, float] = Field(default_factory=dict)
