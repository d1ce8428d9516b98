"""A long-only portfolio with trading costs, and a market whose best Sharpe ratio is known."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array, lax

from irlnx import memory
from irlnx.envs.prices import read_prices
from irlnx.errors import InputError, check_count, is_number
from irlnx.learning import Box, Environment
from irlnx.pytree import static
from irlnx.tables.reader import Source
from irlnx.worlds.checks import as_numbers

_COST = 0.0005
"""A portfolio's default trading cost, as a fraction of the amount traded."""

_LOOKBACK = 2
"""The default number of days of past returns in an observation."""

_HORIZON = 64
"""The default number of days in an episode."""


_LEAST_VARIANCE = 1e-10
"""The floor on the variance by which the differential Sharpe ratio divides."""


class Portfolio(Environment):
    """An environment in which the agent divides its wealth among assets each day.

    The reward is the day's return, net of trading costs. An action has an entry in [-4, 4] for each
    asset, and the portfolio's weights are its softmax. An observation is the weights held, followed
    by the last `lookback` days' returns. An episode starts from random weights on a random day. For
    cash, add an asset whose price is constant.

    Args:
        prices: [days, assets], from the earliest day.
        cost: The cost of buying or selling, as a fraction of the amount traded.
        lookback: The number of days of past returns in an observation.
        horizon: The number of days in an episode.

    >>> earlier, later = Portfolio(Market().prices(seed=0, days=1000)).split(0.7)
    >>> earlier, later
    (Portfolio(4 assets, 700 days, horizon 64), Portfolio(4 assets, 302 days, horizon 300))
    """

    returns: Any
    cost: Any
    lookback: int = static()

    _exogenous = True

    def __init__(
        self,
        prices: Any,
        *,
        cost: float = _COST,
        lookback: int = _LOOKBACK,
        horizon: int = _HORIZON,
    ) -> None:
        """Check `prices` [days, assets] and the options, and store the daily returns."""
        if isinstance(getattr(prices, "index", None), pd.DatetimeIndex | pd.PeriodIndex):
            prices = prices.sort_index()
        prices = as_numbers("prices", prices)
        if prices.ndim != 2 or prices.shape[1] < 2:
            raise InputError(
                f"prices has shape {prices.shape}; it must be [days, 2 or more assets]. For "
                "cash, add a column of ones."
            )
        sound = np.isfinite(prices) & (prices > 0)
        if not sound.all():
            at = np.argwhere(~sound)[0]
            raise InputError(
                f"prices{at.tolist()} is {prices[tuple(at)]:g}, but a price must be positive and "
                "finite. Correct it, or leave the asset out."
            )
        if not (is_number(cost) and 0 <= cost < 0.5):
            raise InputError(f"cost is {cost!r}; it must lie in [0, 0.5). For 0.1%, write 0.001.")
        vars(self).update(returns=prices[1:] / prices[:-1] - 1, cost=float(cost), time_limit=None)
        vars(self).update(lookback=check_count("lookback", lookback, least=0))
        vars(self).update(horizon=check_count("horizon", horizon))
        self._check_length("The prices", len(self.returns), "Add prices, lower lookback")

    @classmethod
    def from_table(
        cls,
        source: Source,
        *,
        date: str = "date",
        assets: Sequence[str] | None = None,
        date_format: str | None = None,
        max_gap: float | None = None,
        cost: float = _COST,
        lookback: int = _LOOKBACK,
        horizon: int = _HORIZON,
    ) -> Self:
        """Build a portfolio from a table with a column of dates, and one of prices for each asset.

        Args:
            source: A path or a DataFrame. Its rows may be in any order.
            date: The name of the column of dates. A DataFrame's index will do instead.
            assets: The names of the columns of prices, by default all the other columns.
            date_format: Such as `"%d/%m/%Y"`. It is needed only if dates can be read in two ways.
            max_gap: The most days allowed between rows. By default it is 1.5 times the usual
                spacing, and at least 5 if the market closes on some day of the week.
            cost: The cost of buying or selling, as a fraction of the amount traded.
            lookback: The number of days of past returns in an observation.
            horizon: The number of days in an episode.

        >>> dates = pd.bdate_range("2024-01-01", periods=100)
        >>> prices = pd.DataFrame({"date": dates, "a": 1.0, "b": np.linspace(1, 2, 100)})
        >>> Portfolio.from_table(prices).returns.shape
        (99, 2)
        """
        prices = read_prices(source, date, assets, date_format, max_gap)
        return cls(prices, cost=cost, lookback=lookback, horizon=horizon)

    def __repr__(self) -> str:
        """Show the numbers of assets and of daily returns, and the horizon."""
        days, assets = self.returns.shape
        return f"{type(self).__name__}({assets} assets, {days:,} days, horizon {self.horizon})"

    def split(self, share: float = 0.7) -> tuple[Self, Self]:
        """Split the days into an earlier portfolio to train in, and a later one to test in.

        The first has the first `share` of the days, and this portfolio's horizon. The second plays
        all the remaining days as one episode.

        Args:
            share: The share of the days that go to the earlier portfolio.

        >>> portfolio = irlnx.envs.Portfolio(irlnx.envs.Market().prices(days=1000))
        >>> earlier, later = portfolio.split(0.7)
        >>> len(earlier.returns)
        700
        """
        days = len(self.returns)
        if not (is_number(share) and 0 < share < 1 and days - (cut := round(share * days)) >= 2):
            raise InputError(
                f"{days} days cannot be split at {share!r}. Give a share between 0 and 1, such as "
                "0.7, that leaves 2 or more days to score."
            )
        self._check_length(f"The first {share:g} of the prices", cut, "Split them later")
        return self._with(returns=self.returns[:cut]), self._episode(cut, days)

    def windows(
        self, train: int = 1260, validate: int = 252, test: int = 252, count: int = 10
    ) -> list[tuple[Self, Self, Self]]:
        """Return `count` rolling windows, each a triple of portfolios (training, validation, test).

        The test periods follow one another, up to the last day. A validation or test period is
        played as one episode. Every period observes the `lookback` days before it.

        Args:
            train: The number of days to train on.
            validate: The number of days after the training period, for `train(..., validation=)`.
            test: The number of days after the validation period.
            count: The number of windows.

        >>> portfolio = irlnx.envs.Portfolio(irlnx.envs.Market().prices(days=1000))
        >>> len(portfolio.windows(train=500, validate=100, test=100, count=3))
        3
        """
        given = {"train": train, "validate": validate, "test": test, "count": count}
        train, validate, test, count = (check_count(*x) for x in given.items())
        days = len(self.returns)
        needed = self.lookback + train + validate + count * test
        if days < needed:
            raise InputError(
                f"The prices give {days:,} daily returns, and these windows need lookback + train "
                f"+ validate + count * test = {needed:,}. Lower count, or shorten the periods."
            )
        self._check_length("The days to train on", self.lookback + train, "Raise train")
        return [
            (
                self._episode(day - validate - train, day - validate)._with(horizon=self.horizon),
                self._episode(day - validate, day),
                self._episode(day, day + test),
            )
            for day in range(days - count * test, days, test)
        ]

    def _episode(self, first: int, end: int) -> Self:
        """Return a portfolio whose one episode covers the days `first` to `end - 1`."""
        return self._with(returns=self.returns[first - self.lookback : end], horizon=end - first)

    @property
    def actions(self) -> Box:
        """The action space: a number in [-4, 4] for each asset, whose softmax gives the weights."""
        return Box(np.full(self.returns.shape[1], -4), 4)

    def reset(self, key: Array) -> Any:
        """Draw a first state: a random day with room for an episode, and random weights held."""
        days, assets = self.returns.shape
        when, what = jax.random.split(key)
        day = jax.random.randint(when, (), self.lookback, days - (self.horizon or 0) + 1)
        return day, jax.nn.softmax(jax.random.normal(what, (assets,)))

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Any, bool]:
        """Rebalance to the weights softmax(`action`), and hold them for a day.

        Return the next state (day, weights after prices have moved), the day's return net of
        trading costs, and False, since an episode never terminates early. `key` is unused.
        """
        day, held = state
        weights = jax.nn.softmax(action)
        returns = jnp.asarray(self.returns)[day]
        gain = (weights * returns).sum()
        fee = self.cost * jnp.abs(weights - held).sum()
        return (day + 1, weights * (1 + returns) / (1 + gain)), gain - fee * (1 + gain), False

    def observe(self, state: Any) -> Array:
        """Return one vector of the weights held and the last `lookback` days' returns."""
        day, held = state
        return jnp.concatenate([held, self._past(day).ravel()])

    def _past(self, day: Array) -> Array:
        """Return the assets' returns [lookback, assets] on the days just before `day`."""
        return lax.dynamic_slice_in_dim(self.returns, day - self.lookback, self.lookback)

    def _check_length(self, what: str, days: int, remedy: str) -> None:
        """Raise InputError if `days` daily returns are too few for the look-back and one episode.

        The message begins with `what`, which names the days, and suggests `remedy`.
        """
        if days < (needed := self.lookback + (self.horizon or 0)):
            raise InputError(
                f"{what} give {days} daily returns, and an episode needs lookback + horizon = "
                f"{needed}. {remedy}, or shorten the horizon."
            )


class DifferentialSharpe(Portfolio):
    """A portfolio that pays both the day's return and its differential Sharpe ratio.

    They are the reward's channels `"return"` and `"differential"`. The differential Sharpe ratio
    (Moody and Saffell 1998) is the usual way to make a sum of rewards stand for the Sharpe ratio.
    With A and B the moving averages of the return r and of its square, it is

        (B (r - A) - A (r^2 - B) / 2) / (B - A^2)^1.5

    A and B start from the returns of an equally weighted portfolio over the look-back. They are the
    last two entries of each observation.

    Args:
        portfolio: The portfolio, with a `lookback` of at least 10.
        rate: The weight of the latest day in A and B.
    """

    rate: Any

    def __init__(self, portfolio: Portfolio, rate: float = 1 / 252) -> None:
        """Copy the data and options of a plain `portfolio`, and add the moving averages' `rate`."""
        if type(portfolio) is not Portfolio:
            raise InputError(
                f"DifferentialSharpe was given a {type(portfolio).__name__}. Pass it a plain "
                "Portfolio(prices, lookback=10)."
            )
        if portfolio.lookback < 10:
            raise InputError(
                "The differential ratio starts from past returns, so it needs a lookback of at "
                "least 10. Raise the Portfolio's lookback, or world.lookback in a config."
            )
        if not (is_number(rate) and 0 < rate < 1):
            raise InputError(f"rate is {rate!r}; it must lie in (0, 1). For a year, write 0.004.")
        vars(self).update(vars(portfolio), rate=float(rate))

    def reset(self, key: Array) -> Any:
        """Draw a first state: the portfolio's, paired with its first two moments of the return.

        The moments are the mean return and mean squared return of equal weights over the look-back.
        """
        day, held = super().reset(key)
        past = self._past(day).mean(1)
        return (day, held), jnp.array([past.mean(), (past**2).mean()])

    def step(self, key: Array, state: Any, action: Array) -> tuple[Any, Any, bool]:
        """Trade for one day, and update the moving averages of the return and of its square.

        Return the next state, the rewards `{"return": ..., "differential": ...}`, and False.
        """
        holdings, moments = state
        after, paid, _ = super().step(key, holdings, action)
        mean, square = moments
        change = jnp.array([paid, paid**2]) - moments
        variance = jnp.maximum(square - mean**2, _LEAST_VARIANCE)
        differential = (square * change[0] - mean * change[1] / 2) / variance**1.5
        rewards = {"return": paid, "differential": differential}
        return (after, moments + self.rate * change), rewards, False

    def observe(self, state: Any) -> Array:
        """Return the portfolio's observation, followed by the return's two moving averages."""
        return jnp.concatenate([super().observe(state[0]), state[1]])


@dataclasses.dataclass(frozen=True)
class Market:
    """A simulated market, whose assets' daily returns are jointly normal and independent over days.

    Attributes:
        means: Each asset's mean daily return.
        deviations: The standard deviation of each asset's daily return.
        correlation: The correlation between the returns of any two assets.

    >>> Market(means=[0.003, 0.004], deviations=[0.01, 0.01], correlation=0).best_sharpe
    0.500
    """

    means: Sequence[float] = (0.0015, 0.0006, 0.0003, 0.0)
    deviations: Sequence[float] = (0.03, 0.008, 0.004, 0.02)
    correlation: float = 0.1

    def __post_init__(self) -> None:
        """Raise InputError unless the market has two or more assets and a valid covariance.

        All the numbers must be finite, and at least one asset must have a positive mean return.
        """
        means, deviations = (as_numbers(x, getattr(self, x)) for x in ("means", "deviations"))
        if means.ndim != 1 or means.shape != deviations.shape or len(means) < 2:
            raise InputError("means and deviations need one number each for 2 or more assets.")
        if not (np.isfinite(means + deviations).all() and means.max() > 0 and deviations.min() > 0):
            raise InputError(
                "A market needs finite numbers, positive deviations and a positive mean."
            )
        least = -1 / (len(means) - 1)
        if not (is_number(self.correlation) and least < self.correlation < 1):
            raise InputError(f"correlation is {self.correlation!r}; it must lie in ({least:g}, 1).")

    def prices(self, seed: int = 0, days: int = 100_000) -> np.ndarray:
        """Simulate prices [days + 1, assets] from the random `seed`. Every price starts at 1.

        Args:
            seed: The seed of the returns.
            days: How many daily returns to draw.

        >>> Market().prices(seed=0, days=250).shape
        (251, 4)
        """
        shape = check_count("days", days, most=10**8), len(self.means)
        memory.require(32.0 * math.prod(shape), f"{days:,} days", "Lower days.", host=True)
        shocks = np.random.default_rng(check_count("seed", seed, 0)).standard_normal(shape)
        growth = np.insert(1 + np.array(self.means) + shocks @ self._root.T, 0, 1, axis=0)
        if (growth <= 0).any():
            raise InputError(
                "An asset lost more than all of its value in a day. Lower deviations, which are "
                "daily: for 2%, write 0.02."
            )
        with np.errstate(over="ignore"):
            prices = np.cumprod(growth, 0)
        held = (np.isfinite(prices) & (prices >= np.finfo(float).tiny)).all(1)
        if not held.all():
            raise InputError(
                f"On day {held.argmin():,} a price leaves the range of a float. Lower days to "
                f"{held.argmin() - 1}, or fewer."
            )
        return prices

    @property
    def best_weights(self) -> np.ndarray:
        """The long-only weights, summing to 1, with the highest Sharpe ratio before costs."""
        from scipy import optimize

        amounts = optimize.nnls(self._root.T, np.linalg.solve(self._root, self.means))[0]
        return amounts / amounts.sum()

    @property
    def best_sharpe(self) -> float:
        """The highest daily Sharpe ratio of any long-only portfolio, before costs."""
        weights = self.best_weights
        return float(weights @ self.means / np.linalg.norm(weights @ self._root))

    @property
    def _root(self) -> np.ndarray:
        """The lower Cholesky factor [assets, assets] of the covariance of the daily returns."""
        correlations = self.correlation + (1 - self.correlation) * np.eye(len(self.means))
        return np.linalg.cholesky(correlations * np.outer(self.deviations, self.deviations))
