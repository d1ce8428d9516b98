"""What a fit says of a change: in behaviour, in welfare, and in what a commitment is worth."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from irlnx import welfare
from irlnx.discounts import Discount
from irlnx.errors import InputError, check_choice
from irlnx.estimation import bootstrap, draws
from irlnx.likelihood.specification import by_name
from irlnx.planning.arguments import check_tabular
from irlnx.results.counterfactuals import Counterfactual, Redrawn, warn_if_at_odds
from irlnx.rewards import Linear, RewardModel
from irlnx.worlds import MDP

_DRAWS = 256


class UnderChanges:
    """The methods of `FitResult` that ask about a change."""

    def what_if(
        self: Any,
        mdp: MDP | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        model: RewardModel | None = None,
        reward: Any = None,
        steps: int | None = None,
        intervals: bool | str = False,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """The fitted agent's `q`, `probability` and expected `visits` for each state and action.

        With no arguments nothing is changed. A change warns if the fit is not identified, since
        rewards that explain the data equally well may then predict otherwise. So does any
        prediction on which its `optima` disagree.

        Args:
            mdp: Another world.
            params: Other values for parameters of the reward or the agent, by name.
            model: The reward model for a world with other states or features.
            reward: A whole other reward.
            steps: How many decisions `visits` covers in a world with cycles and no horizon. By
                default as many as the longest episode in the data.
            intervals: Whether to add `probability_low`, `probability_high` and the same for `q` and
                `visits`. They are percentiles over draws of the parameters, and of the world if
                it was estimated. The draws match the default intervals (True), or Wald's
                (`"wald"`), or are refits (`"bootstrap"`).
            level: Their coverage.
        """
        check_tabular(self.mdp, "what_if")
        change = Counterfactual(mdp, by_name("params", params), model, reward)

        def predicted(estimates: dict[str, Any], redrawn: Redrawn = _as_it_is) -> pd.DataFrame:
            return change.predicted(self._spec, self._condition, estimates, steps, redrawn)

        with self._spec.settings.precision():
            first, *others = (predicted(self._spec.named(x)) for _, x in self._estimate.accepted)
        self._caution(change.changes)
        warn_if_at_odds(first, others)
        if intervals:
            names = ["q", "probability", "visits"]
            ends = self._spread(lambda *x: predicted(*x)[names], intervals, level)
            for name, (low, high) in zip(names, np.moveaxis(ends, -1, 0), strict=True):
                first[f"{name}_low"], first[f"{name}_high"] = low, high
        return first

    def welfare(
        self: Any,
        mdp: MDP | None = None,
        *,
        params: Mapping[str, Any] | None = None,
        model: RewardModel | None = None,
        reward: Any = None,
        preferences: str | Discount = "first",
        surplus: bool = False,
        money: str | None = None,
        intervals: bool | str = True,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """The expected value of an episode: as `fitted`, `changed` as by `what_if`, and the `gain`.

        Each row has an `estimate`, `low` and `high`. A change to the agent alters what it does,
        but not the preferences by which that is judged.

        Args:
            mdp: As for `what_if`.
            params: As for `what_if`.
            model: As for `what_if`.
            reward: As for `what_if`.
            preferences: `"first"`, the fitted discount as the first self has it; `"long_run"`, its
                limit from far back, such as gamma^t for a quasi-hyperbolic agent; or any discount.
            surplus: Whether the noise in choices is taste that counts, which adds entropy / beta at
                each decision. If not, it is error.
            money: The weight by which values are divided, to have them in its feature's units.
            intervals: As for `what_if`.
            level: Their coverage.
        """
        check_tabular(self.mdp, "welfare")
        change = Counterfactual(mdp, by_name("params", params), model, reward)
        cases = [Counterfactual(None, {}, None, None), *[change] * change.changes]

        def values(estimates: dict[str, Any], redrawn: Redrawn) -> list[Any]:
            applied = (case.applied(self._spec, self._condition, estimates) for case in cases)
            settings = [(*redrawn(world, paid), agent) for world, paid, agent in applied]
            judge = welfare.judge(settings[0][2], preferences)
            found = [welfare.welfare(*x, judge, surplus) for x in settings]
            return found + [found[-1] - found[0]] * change.changes

        return self._valued(values, ["fitted", "changed", "gain"], money, intervals, level)

    def willingness_to_pay(
        self: Any,
        removed: Any,
        *,
        money: str | None = None,
        preferences: str | Discount = "first",
        surplus: bool = False,
        intervals: bool | str = True,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """What a commitment is worth at the start: a world in which some actions are removed.

        The row `willingness to pay` is the most that the first self would pay at once, given what
        it expects of its later selves, so a naive agent does not pay to avoid temptation.
        `welfare gain` is what it gains in truth. Each has an `estimate`, `low` and `high`.

        Args:
            removed: A list of actions, or of (state, action) pairs; or a bool [S, A].
            money: As for `welfare`.
            preferences: As for `welfare`. It bears on the gain alone.
            surplus: Likewise. A `"soft"` agent's own expectation always has it.
            intervals: As for `what_if`.
            level: Their coverage.
        """
        check_tabular(self.mdp, "willingness_to_pay")
        worlds, condition = (
            (self.mdp, welfare.without(self.mdp, removed)),
            self._spec.conditions[self._condition],
        )

        def values(estimates: dict[str, Any], redrawn: Redrawn) -> Any:
            agent = condition.agent_at(estimates)
            judge = welfare.judge(agent, preferences)
            free, reward = redrawn(worlds[0], self.model(estimates))
            bound, _ = redrawn(worlds[1], None)
            return welfare.commitment((free, bound), reward, agent, judge, surplus)

        return self._valued(values, ["willingness to pay", "welfare gain"], money, intervals, level)

    def _valued(
        self: Any, values: Any, rows: list[str], money: str | None, method: bool | str, level: float
    ) -> pd.DataFrame:
        """A table of some function of the parameters, in units of `money`."""
        if money is not None:
            check_choice(
                "weight in money=", money, self.model.names if type(self.model) is Linear else []
            )
        boundless = False
        if money is not None:
            reach = self._fitted.half_widths(level)[self._spec.names.get_loc(money)]
            boundless = abs(self.params[money]) < reach * self.stderr[money]
        if boundless:
            warnings.warn(
                f"The weight of {money!r} may be zero, so values in its units are unbounded.",
                stacklevel=3,
            )

        def in_money(estimates: dict[str, Any], redrawn: Redrawn = _as_it_is) -> np.ndarray:
            unit = 1 if money is None else abs(estimates[money])
            return np.array(values(estimates, redrawn)) / unit

        with self._spec.settings.precision():
            found = in_money(self.params)
        self._caution(changed=True, stacklevel=4)
        low, high = self._spread(in_money, method, level) if method else (np.nan, np.nan)
        if boundless:
            low, high = np.where(low < 0, -np.inf, low), np.where(high > 0, np.inf, high)
        return pd.DataFrame({"estimate": found, "low": low, "high": high}, rows[: len(found)])

    def _spread(self: Any, function: Any, method: bool | str, level: float) -> np.ndarray:
        """The ends of an interval for a function of the parameters by name, and of `Redrawn`."""
        drawn = self._drawn(method, level, _DRAWS, 200)
        if not np.isfinite(drawn.params).all():
            raise InputError(
                "The data do not pin down this fit (see its table), so what follows from it has no "
                "interval. Pass intervals=False, or fit fewer parameters."
            )
        own, values = [x for x in drawn.worlds if x.world is self.mdp], []
        with self._spec.settings.precision():
            for i, params in enumerate(drawn.params):
                redrawn = functools.partial(own[0].applied, draw=i) if own else _as_it_is
                values.append(np.asarray(function(self._spec.named(params), redrawn)))
        return np.quantile(values, (1 + np.array([-level, level])) / 2, 0, method="hazen")

    def _drawn(
        self: Any, method: bool | str, level: float, count: int, refits: int, entries: Any = None
    ) -> draws.Draws:
        """`count` draws, or so many `refits`, of some entries; by default of all and the world."""
        spec, fitted, found = self._spec, self._fitted, self._estimate
        at = np.flatnonzero(self._estimated) if entries is None else entries
        at_bound = at[found.status[at] == "at bound"]
        method = self._way_to_draw(method, bool(at_bound.size))
        if method == "bootstrap":
            expansion = bootstrap.expansion(level, spec.units.counts().shape[0])
            refitted = self._resampled(refits, None)
            return draws.resampled(fitted, at, refitted[:, at], expansion, spec.first_stage)
        reach = np.outer(fitted.half_widths(level) * found.stderr, [-1, 1])
        ends = found.params[:, None] + reach
        if method == "wald" and at_bound.size:
            warnings.warn(
                f"Wald's intervals take {spec.names[at_bound[0]]!r} as known, since it is at a "
                "bound, and so are too narrow. Drop intervals='wald'.",
                stacklevel=5,
            )
            at = np.setdiff1d(at, at_bound)
        if np.isinf(found.stderr[at]).any() or not found.covered[at].all():
            return draws.Draws.none(fitted)
        if method == "default":
            ends[at] = self.intervals(level=level, names=spec.names[at])[["low", "high"]]
        stage = spec.first_stage if entries is None else None
        return draws.normal(fitted, at, ends[at], level, count, stage, skewed=method == "default")

    def _way_to_draw(self: Any, method: bool | str, at_bound: bool) -> str:
        """`"bootstrap"`, `"wald"`, or `"default"` for draws that match the default intervals."""
        self._entries(())
        if method is not True:
            check_choice("intervals", method, ("wald", "bootstrap"))
        if method == "bootstrap":
            return "bootstrap"
        has_episodes = all(x.demos.n_episodes for x in self._spec.conditions)
        can_resample = has_episodes and self._spec.units.counts().shape[0] > 1
        if method is True and can_resample and (at_bound or self.covariance is None):
            return "bootstrap"
        if self.covariance is None:
            other = "'bootstrap'" if can_resample else "False"
            raise InputError(f"This fit has no standard errors. Pass intervals={other}.")
        return "wald" if method == "wald" else "default"


def _as_it_is(world: MDP, reward: Any) -> tuple[MDP, Any]:
    return world, reward
