"""The environments of a `[train]` config: where agents learn, are chosen, and are scored."""

from typing import Any, NamedTuple

import pandas as pd

from irlnx import envs, learning
from irlnx.errors import InputError, check_choice
from irlnx.experiments import catalogue
from irlnx.experiments.config import validated
from irlnx.experiments.reward_models import true_reward
from irlnx.experiments.schema import WorldSection
from irlnx.experiments.signatures import call, parameters_of, subclasses_in
from irlnx.experiments.train_schema import PortfolioTable, PortfolioWorld, TrainConfig
from irlnx.experiments.worlds import build_world, check_gymnasium_id

_ENVIRONMENTS = subclasses_in(envs, learning.Environment)
del _ENVIRONMENTS["differential_sharpe"]  # A portfolio's `differential_rate` builds it.


class Period(NamedTuple):
    """The environments in which an agent trains, has its best policy picked, and is scored.

    `validate` is None unless the period is a rolling window.
    """

    train: Any
    validate: Any
    test: Any


def periods(config: TrainConfig) -> list[Period]:
    """Build the training, validation and test environments of a `[train]` config's `[world]`.

    The list has one `Period`, unless a portfolio has rolling windows, which get one each. Outside a
    portfolio, the same environment serves for training and testing.
    """
    name = config.world.name
    arguments = config.world.arguments
    if name is not None:
        check_choice("world.name", name, [*_ENVIRONMENTS, "gymnasium", *catalogue.WORLDS])
    env: Any
    if name is None or name in catalogue.WORLDS:
        limit = arguments.pop("time_limit", None)
        section = WorldSection(
            **config.world.model_dump(exclude={"time_limit"}, exclude_unset=True)
        )
        world = build_world("world", section)
        _, reward = true_reward("weights", config.weights, config.reward, world)
        env = learning.MDPSampler(world.mdp, reward, time_limit=limit)
    elif config.world.machine is not None:
        raise InputError(f"world.machine needs a tabular world, and {name!r} is not one. Drop it.")
    elif name == "portfolio":
        return _portfolio_periods(validated(PortfolioTable, {"world": arguments}).world)
    elif name == "gymnasium":
        if not isinstance(source := arguments.pop("id", None), str):
            raise InputError("The config needs the key 'world.id', such as 'Pendulum-v1'.")
        check_gymnasium_id("world.id", source)
        env = learning.Gymnasium(source, **arguments)
    else:
        env = call("world", _ENVIRONMENTS[name], arguments)
    return [Period(env, None, env)]


def _portfolio_periods(world: PortfolioWorld) -> list[Period]:
    """Build a portfolio environment, and divide its days into periods for training and testing.

    With `world.windows`, return a (train, validate, test) triple for each rolling window. Otherwise
    return one triple, whose days are cut in two at `world.split`, with None for validation.
    """
    for exclusive in ({"prices", "dataset", "market"}, {"split", "windows"}):
        if len(both := sorted(world.model_fields_set & exclusive)) > 1:
            raise InputError(f"The config has both world.{both[1]} and world.{both[0]}; keep one.")
    options = world.keywords()
    if world.prices is not None:
        whole = envs.Portfolio.from_table(world.prices, **options)
    elif of_file := options.keys() - parameters_of(envs.Portfolio):
        raise InputError(
            f"world.{min(of_file)} describes a file of prices. Name one with world.prices."
        )
    elif world.dataset is not None:
        whole = envs.Portfolio(_stock_prices(), **options)
    else:
        market = envs.Market(**world.market.keywords())
        whole = envs.Portfolio(market.prices(world.market.seed, world.market.days), **options)
    if world.differential_rate is not None:
        whole = envs.DifferentialSharpe(whole, world.differential_rate)
    if world.windows is not None:
        return [Period(*x) for x in call("world.windows", whole.windows, world.windows)]
    earlier, later = whole.split(world.split)
    return [Period(earlier, None, later)]


def _stock_prices() -> pd.DataFrame:
    """Return skfolio's daily prices of 20 stocks of the S&P 500."""
    try:
        from skfolio.datasets import load_sp500_dataset
    except ImportError as error:
        raise InputError("world.dataset needs skfolio: pip install 'irlnx[stocks]'.") from error
    return load_sp500_dataset()
