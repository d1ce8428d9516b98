"""The environments of a `[train]` config: where agents learn, are chosen, and are scored."""

from typing import Any, NamedTuple

import pandas as pd

from irlnx import envs, learning
from irlnx.errors import InputError, check_choice
from irlnx.experiments import build
from irlnx.experiments.config import validated
from irlnx.experiments.train_schema import PortfolioTable, PortfolioWorld, TrainConfig

_TABLE_KEYS = {"date", "assets", "date_format", "max_gap"}


class Period(NamedTuple):
    """Where an agent trains, where its best policy is picked if one is, and where it is scored."""

    train: Any
    validate: Any
    test: Any


def periods(config: TrainConfig) -> list[Period]:
    """There is one, unless a portfolio has rolling windows."""
    name, arguments = config.world.name, dict(config.world.model_extra or {})
    if name is not None:
        check_choice("world.name", name, ["wind", "portfolio", "gymnasium", *build._WORLDS])
    env: Any
    if name == "portfolio":
        return _of_portfolio(validated(PortfolioTable, {"world": arguments}).world)
    if name == "wind":
        env = build.call("world", envs.Wind, arguments)
    elif name == "gymnasium":
        if not isinstance(source := arguments.pop("id", None), str):
            raise InputError("The config needs the key 'world.id', such as 'Pendulum-v1'.")
        env = learning.Gymnasium(source, **arguments)
    else:
        limit = arguments.pop("time_limit", None)
        section = type(config.world)(name=name, transitions=config.world.transitions, **arguments)
        world: Any = build.build_world("world", section)
        _, reward = build.true_reward("weights", config.weights, config.reward, world)
        env = learning.MDPSampler(getattr(world, "mdp", world), reward, time_limit=limit)
    return [Period(env, None, env)]


def _of_portfolio(world: PortfolioWorld) -> list[Period]:
    given = {key for key in world.model_fields_set if getattr(world, key) is not None}
    for rivals in ({"prices", "dataset", "market"}, {"split", "windows"}):
        if len(both := sorted(given & rivals)) > 1:
            raise InputError(f"The config has both world.{both[1]} and world.{both[0]}; keep one.")
    options = world.model_dump(include={"cost", "lookback", "horizon", *_TABLE_KEYS} & given)
    if world.prices is not None:
        whole = envs.Portfolio.from_table(world.prices, **options)
    else:
        if keys := sorted(_TABLE_KEYS & given):
            raise InputError(
                f"world.{keys[0]} describes a file of prices. Name one with world.prices."
            )
        whole = envs.Portfolio(_stocks() if world.dataset else _synthetic(world), **options)
    if world.differential_rate is not None:
        whole = envs.DifferentialSharpe(whole, world.differential_rate)
    if world.windows is not None:
        return [Period(*x) for x in build.call("world.windows", whole.windows, world.windows)]
    earlier, later = whole.split(world.split)
    return [Period(earlier, None, later)]


def _synthetic(world: PortfolioWorld) -> Any:
    market = envs.Market(**world.market.model_dump(exclude={"seed", "days"}, exclude_none=True))
    return market.prices(world.market.seed, world.market.days)


def _stocks() -> pd.DataFrame:
    try:
        from skfolio.datasets import load_sp500_dataset
    except ImportError as error:
        raise InputError("world.dataset needs skfolio: pip install 'irlnx[stocks]'.") from error
    return load_sp500_dataset()
