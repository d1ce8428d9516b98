"""The one class of result, which `fit`, `fit_shared`, `fit_population` and `posterior` return."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import pandas as pd

from irlnx.agent import Agent
from irlnx.errors import ConvergenceError, InputError, check_choice
from irlnx.estimation import approximation
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.links import Link
from irlnx.likelihood.population.population import Population
from irlnx.likelihood.population.vector import SHARE
from irlnx.planning.acting import Plan
from irlnx.progress import Progress
from irlnx.results import display, integration, modes, notes
from irlnx.results.maximum import Maximum
from irlnx.results.posterior import Sample
from irlnx.results.predictions import Predictions
from irlnx.rewards import RewardModel
from irlnx.rewards.fitted import FittedReward
from irlnx.worlds.checks import as_numbers


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitResult(Predictions, display.Summarised):
    """A fitted model, with its estimates, their uncertainty, and what it predicts.

    `fit`, `fit_population` and `posterior` return one. Its numbers are NumPy's, in float64. A
    member that needs a maximum of the likelihood, a posterior's draws or a sampled world says so,
    and raises `InputError` on any other result.
    """

    @property
    def params(self) -> dict[str, Any]:
        """The estimates by name, and any values in `fixed=`. A posterior's are its means."""
        return self._finding.params

    @property
    def stderr(self) -> dict[str, Any]:
        """The standard errors by name: inf if not identified, NaN at a bound or if not computed.

        A posterior's are its standard deviations.
        """
        return self._finding.stderr

    @property
    def table(self) -> pd.DataFrame:
        """A row for each estimated number: its `estimate`, `stderr` and `status`.

        A posterior's also has the central 95% interval as `low` and `high`, the split `r_hat`, and
        the effective sample size `ess`.
        """
        return self._finding.table

    @property
    def covariance(self) -> pd.DataFrame | None:
        """The estimates' covariance, or None if it was not computed."""
        return self._finding.covariance

    @property
    def converged(self) -> bool:
        """Whether a fit ended at the best optimum that its search found.

        For a posterior, it is whether no draw diverged and every R-hat is at most 1.05.
        """
        return self._finding.converged

    @functools.cached_property
    def notes(self) -> tuple[str, ...]:
        """What a reader should know before trusting the numbers, and what would help."""
        found = list(self._finding.notes)
        if not self._has_model or np.isnan(self._finding.estimate.params).any():
            return tuple(found)
        found += notes.on_coding(*self._conditions[0][:3])
        found += integration.notes(self._finding.study, self._finding.action_error)
        for label in self._classes if self._has_regression else ():
            try:
                plan = self._plans[label]
                found += approximation.notes(plan, approximation.diagnostics(plan, self._decisions))
            except ConvergenceError as error:
                found.append(f"{error} {notes.ON_A_FOLD}")
        return tuple(dict.fromkeys(found))

    @property
    def n_decisions(self) -> float:
        """How many decisions, and rows of other evidence, there are in all sets."""
        return sum(x.n_decisions for x in self._finding.study.evidence)

    @property
    def sets(self) -> list["FitResult"]:
        """A result for each set of evidence. They have the estimates and the likelihood in common.

        They differ in `mdp`, `demos`, `reward` and `agent`, and so in what they predict.
        """
        return [
            FitResult(self._finding, i, self._class)
            for i in range(len(self._finding.study.conditions))
        ]

    @functools.cached_property
    def agents(self) -> dict[str, Agent]:
        """The agent of each latent class's median subject with average covariates, by class's name.

        With no classes there is one, named `""`.
        """
        return {name: x.agent_at(params) for name, (x, params) in self._typical.items()}

    @functools.cached_property
    def rewards(self) -> dict[str, Any]:
        """The reward of each latent class's median subject with average covariates, by class."""
        with self._finding.study.settings.precision():
            return {name: self._reward(*pair) for name, pair in self._typical.items()}

    @functools.cached_property
    def mdp(self) -> Any:
        """The world: an `MDP` or a `SampledWorld`. Any unknowns are at their fitted values.

        If those differ between subjects, they are the first class's median subject's.
        """
        world = super().mdp
        return (
            world._with_params(next(iter(self._typical.values()))[1])
            if world._parameters
            else world
        )

    @property
    def agent(self) -> Agent:
        """The agent with its fitted parameters. In a population it is that of the median subject.

        It raises InputError if there are several latent classes; see `agents`.
        """
        return self._only(self.agents, "agents")

    @property
    def reward(self) -> Any:
        """The fitted reward [S, A].

        In a sampled world it is a function: `reward(obs)` is [n, A], and `reward(obs, acts)` or
        `reward(obs, acts, next_obs)` is [n].
        """
        return self._only(self.rewards, "rewards")

    @functools.cached_property
    def model(self) -> RewardModel:
        """The reward model, bound to `mdp`. If the classes have one each, it is the first one's."""
        return self._conditions[0].model.bind(self.mdp)

    @property
    def shares(self) -> pd.Series:
        """The share of subjects in each class. With no classes there is one, named `""`.

        If modes switch, it is the share of episodes that start in each.
        """
        labels = list(self._finding.study.classes)
        shares = [self.params[f"{SHARE}[{x}]"] for x in labels] if len(labels) > 1 else [1.0]
        return pd.Series(shares, labels, name=SHARE)

    @functools.cached_property
    def modes(self) -> pd.DataFrame:
        """If modes switch, a row for each decision, with what its whole episode says of its mode.

        A column such as `p(explore)` has the smoothed probability of each mode, and `mode` follows
        the episode's likeliest path. They are at the estimates, or at a posterior's means.
        """
        study: Any = self._finding.study
        if study.switching is None:
            raise InputError(
                "This fit has no modes. Pass switching=True to fit_population or posterior; for "
                "classes that stay, see .subjects."
            )
        return self.demos.to_frame().join(modes.columns_of(study, self._finding.modes))

    @property
    def subjects(self) -> pd.DataFrame | None:
        """A row for each subject, with what their decisions say of them.

        It has their likeliest `class`, the chance `p(name)` of each, and the shrunken estimate and
        `sd(name)` of each parameter that differs between subjects. A fit takes the population's
        values as known, and adds each subject's `log_likelihood`. A posterior adds `low(name)`,
        `high(name)`, `r_hat(name)` and `ess(name)`, and has None if nothing varies.
        """
        return self._finding.subjects

    def intervals(
        self,
        method: str | None = None,
        *,
        level: float = 0.95,
        names: Iterable[str] | None = None,
        draws: int = 200,
        by: str | None = None,
    ) -> pd.DataFrame:
        """Return an interval for each row of `table`, as `estimate`, `low`, `high` and `method`.

        If a profile interval is in several pieces, `low` and `high` span them all, and a column
        `pieces` lists them. A posterior's intervals are central ones, and take no `method`.

        Args:
            method: `"wald"`, from the standard errors; `"profile"`, by likelihood ratio; or
                `"bootstrap"`, by percentiles. By default each parameter gets what is right for it,
                as the manual's reference on errors and on populations sets out.
            level: The coverage.
            names: Some of the rows of `table`; by default all but a network's weights.
            draws: For the bootstrap, how many.
            by: For the bootstrap, `"subject"` or `"episode"`; by default subjects, if known.

        >>> result.intervals("wald", names=["k"]).round(1)
                   estimate  low  high method
        parameter
        k               0.7  0.5   1.0   wald
        """
        return self._finding.intervals(method, level, names, draws, by)

    def contrast(self, weights: Mapping[str, float], *, level: float = 0.95) -> pd.Series:
        """Return a weighted sum of estimates: its `estimate`, `stderr`, `low`, `high` and `p`.

        `p` is that of Wald's test against zero. For a posterior it is twice the chance that the sum
        has the other sign.

        Args:
            weights: By row of `table`, as in `{"k:C(group)[T.b]": 1, "k:C(group)[T.c]": -1}`.
            level: The coverage.

        >>> difference = result.contrast({"w0": 1, "w1": -1})
        >>> print(f"{difference['estimate']:.1f}")
        -1.3
        """
        study = self._finding.study
        at = study.row_positions(list(weights) or [None])
        x = np.array(list(weights.values()), float)
        entries = study.entries if isinstance(study, Population) else []
        terms = {entry.name for entry in entries if entry.term}
        bounded = study.labels[at[study.links.has_end[at]]]
        slopes = [k for k in weights if k in terms]
        if len(bounded) and slopes:
            raise InputError(
                f"{bounded[0]!r} is on its own scale, and {slopes[0]!r} on the unbounded one, so "
                "their sum means nothing. Use by_covariates for each group's value."
            )
        found = self._finding.summarised(lambda v: study.report(v)[None, at] @ x, Link(), level)
        return found.iloc[0].rename(None)

    def by_covariates(self, name: str, *, level: float = 0.95) -> pd.DataFrame:
        """Return the median subject's value of a parameter at each distinct row of its covariates.

        The table is indexed by the covariates, and has `estimate`, `low` and `high`.

        Args:
            name: A row of `table` that has covariates, such as `"k"` or `"k[naive]"`.
            level: The coverage.

        >>> groups = pd.DataFrame({"subject": range(20), "group": ["a", "b"] * 10})
        >>> by_group = {"covariates": {"w0": "group"}, "subjects": groups}
        >>> people = irlnx.fit_population(task.mdp, demos, model, agent, **by_group)
        >>> len(people.by_covariates("w0"))
        2
        """
        study = self._finding.study
        regressions = study.regressions if isinstance(study, Population) else {}
        if name.partition("[")[0] == SHARE or not regressions:
            raise InputError(f"{name!r} is no parameter with covariates. Shares are in .subjects.")
        check_choice("parameter with covariates", name, regressions)
        intercept, slopes, design = regressions[name]
        link = study.links.only(intercept)
        found = []
        levels = design.variables.drop_duplicates().sort_values(list(design.variables))
        x = (design.matrix - design.matrix.mean()).to_numpy()[levels.index]
        for rows in np.array_split(x, -(-len(x) // 500)):  # Each call forms a covariance matrix.

            def values(params: np.ndarray, rows: np.ndarray = rows) -> np.ndarray:
                """Return the parameter's value at these rows of the centred design matrix."""
                return link.bounded(link.unbounded(params[intercept]) + rows @ params[slopes])

            found.append(self._finding.summarised(values, link, level))
        table = pd.concat(found)[["estimate", "low", "high"]]
        return table.set_axis(levels.set_index(list(levels)).index)

    @property
    def log_likelihood(self) -> float:
        """The log-likelihood of all the evidence at the maximum. A population's is marginal."""
        return self._maximum.estimate.log_likelihood

    @property
    def steps(self) -> int:
        """How many iterations the optimiser took to reach the maximum."""
        return self._maximum.estimate.steps

    @property
    def optima(self) -> pd.DataFrame:
        """A row for each maximum that the data do not reject, with its `log_likelihood`."""
        return self._maximum.optima

    @property
    def integration_error(self) -> float:
        """How far the log-likelihood moves with more points in its integrals, or 0 if it has none.

        They are over each subject's random effects, and over continuous actions.
        """
        return self._maximum.integration_error

    def bootstrap(self, draws: int = 200, *, by: str | None = None) -> pd.DataFrame:
        """Return a fit's estimates from each of `draws` resamplings of whole subjects or episodes.

        An estimate is NaN where its fit failed, and inf where that draw's data do not identify it.

        Args:
            draws: How many resamplings.
            by: `"subject"` or `"episode"`; by default subjects, if known.

        >>> result.bootstrap(draws=20).shape
        (20, 4)
        """
        study = self._finding.study
        refits = self._maximum.refits(draws, by)
        values = np.apply_along_axis(study.report, 1, refits)[:, study.rows]
        return pd.DataFrame(values, columns=self.table.index)

    def profile(self, name: str, values: Any = None) -> pd.Series:
        """Return a fit's highest log-likelihood with one parameter held at each of some values.

        Args:
            name: A row of `table`.
            values: By default 33, which span four standard errors either side of each optimum.

        >>> result.profile("k", [0.5, 1.0, 2.0]).round(0)
        k
        0.5   -1749.0
        1.0   -1748.0
        2.0   -1758.0
        Name: log_likelihood, dtype: float64
        """
        finding = self._maximum
        (row,) = finding.wanted([name])
        values = finding.values_around(row) if values is None else values
        values = np.atleast_1d(as_numbers("values", values))
        low, high, _ = finding.study.links.only(row)
        if not values.size or not np.all(np.isfinite(values) & (values >= low) & (values <= high)):
            raise InputError(f"The values of {name} must be finite, and from {low:g} to {high:g}.")
        with Progress() as report:
            found = finding.profile(row, values, report)
        return pd.Series(found, pd.Index(values, name=name), name="log_likelihood")

    def likelihood_ratios(self, simpler: "FitResult | None" = None) -> pd.DataFrame:
        """Return likelihood-ratio tests of a fit, with `statistic`, `df`, `design_effect` and `p`.

        By default each term of each formula is dropped in turn, and the rest are fitted again. Each
        `p` allows for all that the standard errors do. It also allows for a null at the edge of
        a range, such as a present bias of 1 or a spread of 0. The test of a spread assumes that
        subjects differ only as the simpler model says.

        Args:
            simpler: In place of those, a fit of the same decisions that this one contains. If it
                has fewer classes there is no `p`: use `compare`.

        >>> simpler = irlnx.fit(task.mdp, demos, model, agent)
        >>> result.likelihood_ratios(simpler)["df"].tolist()
        [1]
        """
        if simpler is None:
            return self._maximum.likelihood_ratios(None)
        if not isinstance(simpler, FitResult) or not simpler._has_data_of(self):
            raise InputError("simpler must be a fit of the same decisions.")
        return self._maximum.likelihood_ratios(simpler._maximum)

    @property
    def draws(self) -> pd.DataFrame:
        """A posterior's draws of each row of `table`, indexed by chain and draw."""
        return self._sample.values

    @property
    def divergences(self) -> int:
        """How many of a posterior's draws diverged."""
        return self._sample.divergences

    def loo(self) -> pd.Series:
        """Cross-validate a posterior by leaving out one episode, with ArviZ's importance sampling.

        It returns `elpd`, the expected log-likelihood of new episodes by the same subjects, with
        its `stderr`; `p_loo`, the effective number of parameters; and how many episodes are
        `unreliable`. It warns if any are. Those have a Pareto k above ArviZ's threshold for S
        draws, which is 1 - 1 / log10(S) and at most 0.7.

        >>> sampled = irlnx.posterior(0, task.mdp, demos, model, agent, draws=400, warmup=200)
        >>> score = sampled.loo()
        """
        return self._sample.loo()

    def policy(self, obs: Any, time: Any = 0) -> Any:
        """Return the chance that `agent` takes each action, at any observations of a sampled world.

        It is [n, A]. For continuous actions it is a distribution, with `mean`, `std`, `sample(key)`
        and `log_prob(acts)`. It works under `jit`, `vmap` and `grad`, as `reward` does.
        `irlnx.policy(other_world, result.reward, result.agent)` plans again under other dynamics.

        Args:
            obs: Observations [n, D], or one.
            time: The step of the episode, or one for each observation. It matters under a horizon,
                and to a resolute agent.

        >>> walks = irlnx.learning.play("CartPole-v1", episodes=5)
        >>> world = irlnx.SampledWorld.from_trajectories(walks, basis_size=8)
        >>> lean = irlnx.rewards.Linear(lambda obs: obs[:, 2:3] ** 2)
        >>> brief = agent.replace(discount=agent.discount.truncated(2))
        >>> fitted = irlnx.fit(world, world.demos, lean, brief, covariance=None)
        >>> fitted.policy(np.zeros((3, 4))).shape
        (3, 2)
        """
        return self._plan.policy(obs, time)

    def q_values(self, obs: Any, time: Any = 0) -> Any:
        """Return the Q of `agent`, at any observations of a sampled world, as [n, A].

        Continuous actions are taken at the nodes in `mdp.actions`.

        Args:
            obs: As for `policy`.
            time: As for `policy`.

        >>> walks = irlnx.learning.play("CartPole-v1", episodes=5)
        >>> world = irlnx.SampledWorld.from_trajectories(walks, basis_size=8)
        >>> lean = irlnx.rewards.Linear(lambda obs: obs[:, 2:3] ** 2)
        >>> brief = agent.replace(discount=agent.discount.truncated(2))
        >>> fitted = irlnx.fit(world, world.demos, lean, brief, covariance=None)
        >>> fitted.q_values(np.zeros((3, 4))).shape
        (3, 2)
        """
        return self._plan.q_values(obs, time)

    @functools.cached_property
    def diagnostics(self) -> pd.DataFrame:
        """For each action in a sampled world, how well the regression stands in for the dynamics.

        The columns are `transitions`, how many were logged; `taken`, how often the fitted agent
        takes it where the demonstrations were; `unsupported`, the share of those times at which
        fewer than two transitions inform it; `error`, the root mean square error in beta * E[V(x')]
        on held-out episodes; and `bias`, the part of that which is not the world's randomness.
        Continuous actions have a row for each of a few regions of their box.
        """
        return approximation.diagnostics(self._plan, self._decisions)

    @property
    def _maximum(self) -> Maximum:
        """The maximum-likelihood estimate behind this result. A posterior raises InputError."""
        if not isinstance(self._finding, Maximum):
            raise InputError(
                "This needs a maximum of the likelihood, and a posterior is a sample. Use its "
                ".intervals() and .loo(), or call irlnx.fit or irlnx.fit_population."
            )
        return self._finding

    @property
    def _sample(self) -> Sample:
        """The posterior sample behind this result. A maximum-likelihood fit raises InputError."""
        if not isinstance(self._finding, Sample):
            raise InputError(
                "This needs a posterior's draws, and a fit has none. Use its .bootstrap(), or call "
                "irlnx.posterior."
            )
        return self._finding

    @property
    def _has_regression(self) -> bool:
        """Whether the world is a sampled one, and the evidence is of agents who plan in it."""
        rates = self.demos._visits is not None and not self.demos._is_choices
        plans = not rates or any(x.agent.rating == "regret" for x in self._conditions)
        return plans and not self.mdp._is_tabular

    @property
    def _has_model(self) -> bool:
        """Whether the world, data and model are known. An old file of a posterior lacks them."""
        return not isinstance(self._finding, Sample) or self._finding.chains is not None

    @functools.cached_property
    def _typical(self) -> dict[str, tuple[Condition, dict[str, Any]]]:
        """Each latent class's world, model and agent, with its median subject's parameters."""
        typical = self._finding.typical()
        pairs = zip(self._classes, self._conditions, strict=True)
        return {name: (condition, typical[name]) for name, condition in pairs}

    def _only(self, by_class: Mapping[str, Any], plural: str) -> Any:
        """Return the one value in `by_class`, or raise InputError if there are several classes.

        The message points to the attribute `plural`, such as `"agents"`, which has them all.
        """
        if len(by_class) > 1:
            raise InputError(
                f"This fit has the classes {list(by_class)}, and each has its own. See .{plural}."
            )
        return next(iter(by_class.values()))

    def _reward(self, condition: Condition, params: Mapping[str, Any]) -> Any:
        """Return the reward of a condition's model at `params`, in NumPy.

        In an MDP it is an array [S, A]. In a sampled world it is a function of observations [n, D].
        """
        if condition.world._is_tabular:
            return condition.reward_at(params)
        dtype = self._finding.study.settings.dtype
        return FittedReward(condition.world, condition.model, params, dtype)

    @property
    def _decisions(self) -> Any:
        """The demonstrations at which a sampled world's regression is checked.

        They are the fitted ones, or the world's own if this result's evidence is not of choices.
        """
        return self.demos if self.demos._is_choices else self.mdp.demos

    @functools.cached_property
    def _plans(self) -> dict[str, Plan]:
        """For each latent class, its median subject's `Plan`, which gives Q at any observation.

        It raises InputError unless the world is a sampled one.
        """
        if self.mdp._is_tabular:
            raise InputError(
                "This is for a fit in a SampledWorld. In an MDP, use .what_if(), or "
                "irlnx.policy(result.mdp, result.reward, result.agent)."
            )
        steps = self.mdp.demos._steps
        return {k: Plan(self.mdp, self.rewards[k], x, steps) for k, x in self.agents.items()}

    @property
    def _plan(self) -> Plan:
        """The fitted agent's `Plan`, which gives its Q and policy at any observation.

        It raises InputError unless the world is a sampled one and there is only one class.
        """
        return self._only(self._plans, "agents and .rewards, which irlnx.policy takes")

    def _has_data_of(self, other: "FitResult") -> bool:
        """Tell whether another result is of the same observations."""
        own, theirs = (
            jax.tree.leaves([x._observed for x in r._finding.study.evidence]) for r in (self, other)
        )
        return len(own) == len(theirs) and all(
            np.array_equal(a, b, equal_nan=True) for a, b in zip(own, theirs, strict=True)
        )

    def _shown(self) -> tuple[dict[str, str], pd.DataFrame, tuple[str, ...]]:
        finding = self._finding
        shown = finding.shown
        if not self._has_model:
            return finding.facts(), display.estimates(shown), self.notes
        facts = display.model_facts(finding.study, self._set, self.agents) | finding.facts()
        if integration.applies(finding.study):
            facts["Action integral"] = integration.fact(finding.study, finding.action_error)
        if hidden := len(self.table) - len(shown):
            facts["Weights"] = f"{hidden:,}, which are in .table"
        truth = display.true_values(finding.study)
        return facts, display.estimates(shown, truth), self.notes
