"""What any result predicts: choices, their change in another world, and what that is worth."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from irlnx import prediction, welfare
from irlnx.data import Demonstrations, Preferences
from irlnx.discounts import Discount
from irlnx.errors import InputError, check_choice, check_count
from irlnx.estimation.fitted import critical
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.evidence import Model
from irlnx.likelihood.options import by_name
from irlnx.likelihood.parameters import flattened
from irlnx.likelihood.population.population import Population
from irlnx.planning import rating
from irlnx.planning.likelihood import check_data
from irlnx.planning.select import depends_on_time, remembers
from irlnx.planning.trips import mean_over_trips
from irlnx.pytree import member
from irlnx.results import integration, modes
from irlnx.results.counterfactual import Counterfactual, Modelled, warn_if_at_odds
from irlnx.results.derived import Circumstances, Derived
from irlnx.results.finding import Finding
from irlnx.rewards import RewardModel
from irlnx.worlds import World
from irlnx.worlds.checks import as_numbers
from irlnx.worlds.goals import Restricted, for_trips

_DRAWS = 256
"""How many draws of the parameters give a prediction its interval."""

_REFITS = 200
"""How many bootstrap fits do so, if the bootstrap is used."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Predictions:
    """The methods of `FitResult` that derive a quantity from the fitted model.

    Attributes:
        _finding: The estimate and its uncertainty.
        _set: The position of the set of evidence whose world and agent the methods are about.
        _class: The latent class that they are about, or None for the whole population.
    """

    _finding: Finding
    _set: int = 0
    _class: str | None = None

    @property
    def _conditions(self) -> list[Condition]:
        """Each class's world, model and agent for this result's set of evidence."""
        classes = self._finding.study.classes
        return [classes[name].conditions[self._set] for name in self._classes]

    @property
    def _classes(self) -> list[str]:
        """The names of the latent classes that the result is about."""
        return list(self._finding.study.classes) if self._class is None else [self._class]

    def of_class(self, name: str) -> Self:
        """Return the result for the members of one latent class, or for an agent in one mode.

        It has the same estimates. Its `agent`, `reward` and predictions are that class's alone, and
        for a mode those of an agent who never leaves it.

        Args:
            name: The name that the class or the mode was given in the fit.

        >>> careless = irlnx.simulate(1, task.mdp, task.reward, agent.replace(beta=0.1), 500)
        >>> rows = careless.to_frame().assign(subject=lambda x: 20 + x["episode"] % 10)
        >>> both = irlnx.Demonstrations.from_table(pd.concat([demos.to_frame(), rows]), task.mdp)
        >>> classes = {"careful": agent, "careless": agent.replace(beta=0.1)}
        >>> mixed = irlnx.fit_population(task.mdp, both, model, classes)
        >>> print(mixed.of_class("careless").agent.beta)
        0.1
        """
        check_choice("class", str(name), self._finding.study.classes)
        return dataclasses.replace(self, _class=str(name))

    @property
    def mdp(self) -> Any:
        """The world: an `MDP` or a `SampledWorld`."""
        return self._conditions[0].world

    @property
    def demos(self) -> Any:
        """The decisions, or the other evidence, that the model was fitted to."""
        return self._conditions[0].evidence

    def derive(
        self,
        function: Callable[[Model], Any],
        mdp: Any = None,
        *,
        params: Mapping[str, Any] | None = None,
        model: RewardModel | None = None,
        reward: Any = None,
        then: Callable[[Any], Any] | None = None,
        intervals: bool | str = True,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Return the `estimate`, `low` and `high` of any function of the fitted model.

        For a population it is the mean over its people: over the classes, the random effects and
        the sample's covariates. For a posterior it is the mean over the draws.

        Args:
            function: It takes one subject's model, which has `mdp`, `params`, `reward` and `agent`.
                It returns a number, an array, or a dict of those, and computes with `jax.numpy`.
            mdp: As for `what_if`. The function gets the changed model.
            params: As for `what_if`.
            model: As for `what_if`.
            reward: As for `what_if`.
            then: A function of the population's mean, which is applied in each draw of the
                parameters. A rate among those who reach a state is a ratio of two means, and not
                the mean of a ratio, so divide here.
            intervals: As for `what_if`.
            level: Their coverage.

        Returns:
            A row for each number, under its key in the dict and its index in the array.

        >>> ratio = result.derive(lambda fitted: fitted.params["w0"] / fitted.params["w1"])
        >>> ratio.columns.tolist()
        ['estimate', 'low', 'high']
        """

        def quantity(model: Model, _: Circumstances) -> Any:
            """Return the caller's function of one subject's model, as an array or a dict."""
            try:
                found = function(model)
            except KeyError as error:
                raise InputError(
                    f"The function failed with {error!r}. model.params has {list(model.params)}."
                ) from error
            if isinstance(found, Mapping):
                return {key: jnp.asarray(value) for key, value in found.items()}
            return jnp.asarray(found)

        def finished(means: Any) -> dict[str, np.ndarray]:
            """Apply `then` to one mean over the population, and return its results by name."""
            found = means if then is None else then(means)
            by_key = found if isinstance(found, Mapping) else {"value": found}
            return {key: np.asarray(value, np.float64) for key, value in by_key.items()}

        def each_finished(means: Any) -> dict[str, np.ndarray]:
            """Do the same for each draw along the first axis."""
            each = [finished(member(means, i)) for i in range(len(jax.tree.leaves(means)[0]))]
            return {key: np.stack([x[key] for x in each]) for key in each[0]}

        # `_change` refuses preferences whose segments have goals, which with no change are fine.
        change = Counterfactual()
        if any(x is not None for x in (mdp, params, model, reward)):
            change = self._change(mdp, params, model, reward)
        self._finding.caution(changed=True)
        try:
            derived = self._derived(quantity, change)
            by_draw = derived._replace(finished=each_finished)
            if then is not None and len(self._finding.centres) > 1:
                values = by_draw.mean_of_draws()
            else:
                values = finished(derived.estimate())
            ends = self._ends(by_draw, intervals, level)
        except jax.errors.JAXTypeError as error:
            raise InputError(
                "The function is run on a batch of draws, so it must compute with jax.numpy. Use "
                "plain arithmetic and array methods, or write jnp where you have np: "
                f"{str(error).splitlines()[0]}"
            ) from error
        rows = {}
        for name, value in values.items():
            for at in np.ndindex(value.shape):
                label = f"{name}[{', '.join(map(str, at))}]" if at else name
                rows[label] = value[at], *(ends[name][:, *at] if ends else (np.nan, np.nan))
        return pd.DataFrame.from_dict(rows, "index", columns=["estimate", "low", "high"])

    def predict(self, demos: Demonstrations | Preferences | None = None) -> pd.DataFrame:
        """Return a row for each decision, with the `probability` and `q` of the action taken.

        Each action's own are in columns such as `probability[wait]` and `q[wait]`. They are means
        over a population's people, whoever made the decision, and over a posterior's draws. So a
        population's predictions do not multiply to its likelihood: score it with `compare`.

        For a continuous action `probability` is a density, and the columns `mean[action]` and
        `std[action]` describe each person's policy.

        If the action was hidden, `probability` is that of the next state, and columns such as
        `posterior[wait]` have each action's chance in the light of that.

        If modes switch, each decision is predicted from the earlier ones of its episode. So the sum
        of log `probability` is the log-likelihood of the decisions, fitted or held out. The columns
        of `modes` are added. With covariates too, it takes only the fitted decisions, each with its
        own subject's covariates, and gives only the `probability` of the action taken.

        For preferences there is a row for each pair, with the `probability` of its answer, that of
        each side, and each side's `score`. A ranking has a row for each segment, with its `score`
        and its `probability` of being ranked first.

        Args:
            demos: The decisions or the preferences; by default those that were fitted.

        >>> print(np.log(result.predict()["probability"]).mean().round(2))
        -0.78
        """
        observed = self.demos if demos is None else demos
        self._finding.caution(changed=False)
        check_data(self._conditions[0].world, observed)
        if isinstance(observed, Preferences):
            return prediction.with_answers(observed, self._means_at(rating.by_stage, observed))
        study: Any = self._finding.study
        if study.switching is None or self._class is not None:
            found = self._means_at(prediction.by_decision, observed)
            return prediction.with_decisions(observed, found)
        if study.designs:
            return modes.with_own_covariates(study, self._finding.modes, observed)
        by_mode = [
            self.of_class(x)._means_at(prediction.by_decision, observed) for x in study.classes
        ]
        found, columns = modes.predicted(study, self._finding.estimate.params, observed, by_mode)
        return prediction.with_decisions(observed, found).join(columns)

    def _means_at(self, function: Callable[..., Any], observed: Any) -> Any:
        """Return the mean over people of `function(mdp, reward, agent, observed)`."""

        def quantity(model: Model, _: Circumstances) -> Any:
            return function(model.mdp, model.reward, model.agent, observed)

        return self._derived(quantity, Counterfactual(demos=observed)).estimate()

    def what_if(
        self,
        mdp: Any = None,
        *,
        params: Mapping[str, Any] | None = None,
        model: RewardModel | None = None,
        reward: Any = None,
        steps: int | None = None,
        intervals: bool | str = False,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Return the `q`, `probability` and expected `visits` of each action in each state.

        With no arguments nothing is changed. A change warns if the fit is not identified, since
        rewards that explain the data equally well may then predict otherwise. So does any
        prediction on which its `optima` disagree. Each number is a mean, as for `derive`. So a
        population's `probability` is over all its people, whether or not they reach that state.
        For the share among those who do, divide its `visits` by those of the state. In a
        sampled world the states are the demonstrated observations, and there are no visits.

        If episodes have goals, the data's trips are made again, each from its origin to its goal.
        The table then has no `q` and no time. Its `flow` is `visits` times the number of trips, and
        `probability` is an action's share of the visits to its state.

        Args:
            mdp: Another world. Its unknowns have its own values. Where such a value equals the
                estimate in `result.mdp`, it follows that estimate's uncertainty.
            params: Other values for parameters of the reward or the agent, by name. In a population
                each holds for everyone, or as in `"k[naive]"` for one class.
            model: The reward model for a world with other states or features.
            reward: A whole other reward.
            steps: How many decisions `visits` covers in a world with cycles and no horizon. By
                default as many as the longest episode in the data, or the whole of a trip.
            intervals: Whether to add `probability_low`, `probability_high` and the same for `q` and
                `visits`. They are percentiles over draws of the parameters, and of the world if
                it was estimated. The draws are a posterior's or match the default intervals (True),
                or match Wald's (`"wald"`), or are refits (`"bootstrap"`).
            level: Their coverage.

        >>> result.what_if(params={"k": 0.1}).columns.tolist()
        ['state', 'action', 'q', 'probability', 'visits']
        """
        change = self._change(mdp, params, model, reward)

        def quantity(model: Model, now: Circumstances) -> Any:
            """Return Q, the policy and the visits in each state, for one subject's model."""
            if self._has_goals:
                trips = self.demos, now.multiples
                return prediction.of_trips(model.mdp, model.reward, model.agent, *trips, steps)
            found = prediction.by_state(model.mdp, model.reward, model.agent, steps, timed)
            return {name: x[:1] for name, x in found.items()} if only_first else found

        derived = self._derived(quantity, change, over_trips=True)
        if self._has_goals:
            derived = derived._replace(finished=prediction.shares_of_visits)
        world = self._conditions[0].world if mdp is None else change.mdp
        if self._has_goals:
            world = for_trips(world)
        agents = [x.agent for x in self._conditions]
        if not (steps or world._most_decisions or self._has_goals):
            steps = getattr(self.demos, "_steps", None)
        # The classes' tables must have the same rows.
        timed = any(depends_on_time(world, agent) for agent in agents)
        only_first = any(map(remembers, agents))
        values = derived.estimate()
        names = [name for name in ("q", "probability", "visits", "flow") if name in values]
        columns = {name: values[name] for name in names}
        self._finding.caution(change.changes)
        rivals = [derived.at(x) for _, x in self._finding.estimate.accepted[1:]]
        warn_if_at_odds(
            prediction.state_table(world, columns),
            [prediction.state_table(world, x) for x in rivals],
        )
        if ends := self._ends(derived, intervals, level):
            for name in names:
                limits = {"q": (None, np.inf), "probability": (0, 1)}.get(name, (0, None))
                columns[f"{name}_low"], columns[f"{name}_high"] = np.clip(ends[name], *limits)
        return prediction.state_table(world, columns)

    def welfare(
        self,
        mdp: Any = None,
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
        """Return the expected value of an episode: as `fitted`, as `changed`, and the `gain`.

        Each row has an `estimate`, `low` and `high`, and is a mean as for `derive`. A change to the
        agent alters what it does, but not the preferences by which that is judged.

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

        >>> result.welfare(params={"k": 5.0}).index.tolist()
        ['fitted', 'changed', 'gain']
        """
        change = self._change(mdp, params, model, reward)

        def values(fitted: Model, changed: Model, now: Circumstances) -> Any:
            """Return one subject's welfare, then with any change their new welfare and gain."""
            judge = welfare.judge(fitted.agent, preferences)

            def worth(model: Model) -> Any:
                def in_world(world: Any) -> Any:
                    return welfare.welfare(world, model.reward, model.agent, judge, surplus)

                return mean_over_trips(in_world, self.demos, now.multiples, model.mdp)

            before = worth(fitted)
            if not change.changes:
                return before[None]
            after = worth(changed)
            return jnp.stack([before, after, after - before])

        return self._valued(values, change, ["fitted", "changed", "gain"], money, intervals, level)

    def willingness_to_pay(
        self,
        removed: Any,
        *,
        money: str | None = None,
        preferences: str | Discount = "first",
        surplus: bool = False,
        intervals: bool | str = True,
        level: float = 0.95,
    ) -> pd.DataFrame:
        """Return what a commitment is worth at the start: a world without some of the actions.

        The row `willingness to pay` is the most that the first self would pay at once, given what
        it expects of its later selves, so a naive agent does not pay to avoid temptation.
        `welfare gain` is what it gains in truth. Each has an `estimate`, `low` and `high`, and is a
        mean as for `derive`.

        Args:
            removed: A list of actions, or of (state, action) pairs; or a bool [S, A].
            money: As for `welfare`.
            preferences: As for `welfare`. It bears on the gain alone.
            surplus: Likewise. A `"soft"` agent's own expectation always has it.
            intervals: As for `what_if`.
            level: Their coverage.

        >>> result.willingness_to_pay([2]).index.tolist()
        ['willingness to pay', 'welfare gain']
        """
        committed = welfare.without(self.mdp, removed)

        def values(fitted: Model, _: Model, now: Circumstances) -> Any:
            """Return what one subject would pay for the commitment, and what they truly gain."""
            judge = welfare.judge(fitted.agent, preferences)

            def in_worlds(*worlds: Any) -> Any:
                return welfare.commitment(worlds, fitted.reward, fitted.agent, judge, surplus)

            bound = now.redrawn(committed, None)[0]
            if fitted.mdp._parameters:  # Its probabilities are this subject's, or this draw's.
                bound = Restricted(fitted.mdp, committed.available, committed.initial)
            return mean_over_trips(in_worlds, self.demos, now.multiples, fitted.mdp, bound)

        rows = ["willingness to pay", "welfare gain"]
        return self._valued(
            values, self._change(None, None, None, None), rows, money, intervals, level
        )

    def discount_band(
        self, steps: Any = 30, method: str | None = None, *, level: float = 0.95, draws: int = 200
    ) -> pd.DataFrame:
        """Return the discount d(t) as `estimate`, with `low` and `high` at each t.

        For a pooled fit it spans the curves within the intervals of the discount's parameters. If
        there are several, a bootstrap or their joint normal law gives a narrower band, and is used
        if it can be. For a population or a posterior it is a mean, as for `derive`.

        Args:
            steps: The last t; or a list of delays, which need not be whole.
            method: As for `intervals`.
            level: The coverage.
            draws: For the bootstrap, how many.

        >>> result.discount_band(steps=2)["estimate"].round(1).tolist()
        [1.0, 0.6, 0.4]
        """
        if not all(isinstance(x.agent.discount, Discount) for x in self._conditions):
            raise InputError("This agent has an aggregator, and no discount. See .intervals().")
        study = self._finding.study
        t = as_delays(steps)
        entries = None
        count = _DRAWS
        if not isinstance(study, Population):
            (condition,) = self._conditions
            count = 4096
            own = (name + condition.suffix for name in condition.agent.discount.params)
            entries = flattened([np.zeros(0, int), *(study.positions.get(x) for x in own)])
            entries = entries[study.space.estimated[entries]]
        drawn = self._finding.draws(method or True, level, count, draws, entries)
        derived = self._derived(lambda model, _: model.agent.discount(t), Counterfactual())
        low, high = derived.ends(drawn, level, None)
        columns = {"estimate": derived.estimate(), "low": low, "high": high}
        return pd.DataFrame(columns, pd.Index(t, name="t"))

    @property
    def _has_goals(self) -> bool:
        """Whether each episode in the data has a goal."""
        return self.demos._has_goals

    def _change(self, mdp: Any, params: Any, model: Any, reward: Any) -> Counterfactual:
        """Return the change that these arguments of `what_if` describe."""
        if isinstance(self.demos, Preferences) and self.demos.segments._has_goals:
            raise InputError(
                "Each of these segments has a goal of its own, and comparisons do not say which "
                "trips are made. Fit [demos, prefs], with some demonstrated trips; or for one goal "
                "use irlnx.policy(mdp.with_goal(goal), result.reward, result.agent)."
            )
        if isinstance(mdp, World) and reward is None:
            mdp = integration.as_fine_as(mdp, self.mdp)
        return Counterfactual(mdp, by_name("params", params), model, reward, fitted=self.mdp)

    def _derived(
        self, function: Callable[..., Any], *changes: Counterfactual, over_trips: bool = False
    ) -> Derived:
        """Wrap a function of one subject's model, so that it can be averaged and given intervals.

        `function` takes the subject's `Model` under each of the `changes`, and then their
        `Circumstances`. If it is a mean `over_trips` when there are goals, those have a multiple
        for each trip, so that subjects make only the trips with their own covariates. Nothing is
        computed yet.
        """
        study = self._finding.study
        if study.switching is not None and self._class is None:
            raise InputError(
                "The modes switch, and each has its own reward and agent. Ask about an agent who "
                f"stays in one, as in result.of_class({self._classes[0]!r})."
            )
        by_change = [change.models(study, self._set) for change in changes]

        def quantity_of(makers: list[Modelled]) -> Any:
            """Return one class's quantity, given a function that builds each of its models."""

            def quantity(params: dict[str, Any], now: Circumstances) -> Any:
                """Build one subject's models in one draw of the world, and call `function`."""
                models = []
                for model in (make(params) for make in makers):
                    world, reward = now.redrawn(model.mdp, model.reward)
                    models.append(model._replace(mdp=world, reward=reward))
                if np.ndim(now.multiples):  # They cover the episodes of every set of evidence.
                    first = sum(x.n_episodes for x in study.evidence[: self._set])
                    now = now._replace(multiples=now.multiples[first:][: self.demos.n_episodes])
                return function(*models, now)

            return quantity

        quantities = {name: quantity_of([x[name] for x in by_change]) for name in self._classes}
        return Derived(self._finding, quantities, over_trips and self._has_goals)

    def _ends(self, derived: Derived, method: bool | str, level: float) -> Any:
        """Return a derived quantity's lower and upper limits, stacked on a first axis of 2.

        `method` is the `intervals=` of `what_if`. If it is False, the result is None.
        """
        if not method:
            return None
        return derived.ends(self._finding.draws(method, level, _DRAWS, _REFITS), level, self.mdp)

    def _valued(
        self,
        values: Callable[..., Any],
        change: Counterfactual,
        rows: list[str],
        money: str | None,
        method: bool | str,
        level: float,
    ) -> pd.DataFrame:
        """Return a table of welfare figures, each with its `estimate`, `low` and `high`.

        It warns if the weight of money may be zero, and the intervals are then unbounded.

        Args:
            values: From one subject's fitted model, their changed model and `Circumstances`, to a
                vector of figures.
            change: What is changed.
            rows: The figures' names. Any beyond the vector's length are dropped.
            money: The weight by whose size each subject's figures are divided, if any.
            method: The `intervals=` of `what_if`.
            level: Their coverage.
        """
        boundless = money is not None and self._may_be_zero(money, level)
        if boundless:
            warnings.warn(
                f"The weight of {money!r} may be zero, so values in its units are unbounded.",
                stacklevel=3,
            )

        def in_money(fitted: Model, changed: Model, now: Circumstances) -> Any:
            """Return one subject's figures, divided by the size of any fitted weight of money."""
            unit = 1 if money is None else abs(fitted.params[money])
            return values(fitted, changed, now) / unit

        derived = self._derived(in_money, Counterfactual(), change, over_trips=True)
        found = derived.estimate()
        self._finding.caution(changed=True)
        low, high = self._ends(derived, method, level) if method else (np.nan, np.nan)
        if boundless:
            low, high = np.where(low < 0, -np.inf, low), np.where(high > 0, np.inf, high)
        return pd.DataFrame({"estimate": found, "low": low, "high": high}, rows[: len(found)])

    def _may_be_zero(self, money: str, level: float) -> bool:
        """Tell whether Wald's interval for the reward's weight `money` includes zero, in any class.

        Raise InputError if values cannot be divided by it: it is no weight of a linear model, or it
        has a normal random effect.
        """
        study = self._finding.study
        found = self._finding.estimate
        entries = []
        for spec, places in zip(study.classes.values(), study.places, strict=True):
            condition = spec.conditions[self._set]
            check_choice(
                "weight in money=", money, condition.model.bind(self.mdp)._linear_weights()
            )
            entries.append(places[spec.layout.positions[money]])
        if (
            isinstance(study, Population)
            and money in study.varying
            and not study.links.has_end[entries].all()
        ):
            raise InputError(
                f"The weight of {money!r} is normal across subjects, so some have one near zero, "
                f"and values in its units have no mean. Fit it with positive=[{money!r}], with the "
                "feature's sign changed if it is a cost."
            )
        reach = critical(level, found.degrees_of_freedom) * found.stderr
        return bool(np.any(abs(found.params[entries]) < reach[entries]))


def as_delays(steps: Any) -> np.ndarray:
    """Return all whole times up to `steps`; or, if it is a list of delays, those, once checked."""
    if np.ndim(steps) == 0:
        return np.arange(check_count("steps", steps, most=10**5) + 1)
    delays = as_numbers("steps", steps)
    if delays.ndim != 1 or not np.all((delays >= 0) & (delays < np.inf)):
        raise InputError("steps must be the last t, or a list of finite delays from 0.")
    return np.asarray(steps)
