"""A fit's reward, profile and predictions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from irlnx.data import Demonstrations
from irlnx.errors import InputError
from irlnx.estimation.fitted import critical
from irlnx.likelihood.population.population import Population
from irlnx.planning import policy, rating
from irlnx.planning.arguments import as_sampled_reward, as_table
from irlnx.planning.likelihood import check_data, world_of_decisions
from irlnx.planning.select import depends_on_time, remembers
from irlnx.plots.style import FITTED, TRUE, canvas, check_result, literal
from irlnx.prediction import by_state, state_table
from irlnx.results.counterfactual import Counterfactual
from irlnx.results.display import labelled
from irlnx.results.result import FitResult
from irlnx.rewards import Channels, Linear

_MOST_TICKS, _MOST_DOTS, _FEW_VISITS = 30, 500, 10
_MOST_OBSERVATIONS = 5000


def reward(result: FitResult, truth: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot a fit's reward, against the true reward if that is given, and return the axes.

    With no `truth`, each action's reward is drawn by state, or for dated payments the utility by
    amount. In a world with variables it is drawn over the one that matters most to it. In a sampled
    world it is drawn over the observation if that has one coordinate, and otherwise as its mean
    over actions on the first two. Continuous actions are drawn as dots that it colours. For a
    population it is the mean, by their shares, of the classes' `rewards`. For one class or mode,
    pass `result.of_class(name)`.

    Args:
        result: A fit.
        truth: The true reward. In a sampled world it is a function, as the fitted one is.
        ax: The axes to draw on; by default new ones.

    >>> ax = reward(result, truth=task.reward)
    """
    check_result(result, FitResult)
    if isinstance(result.model, Channels) or any(
        isinstance(x, dict) for x in result.rewards.values()
    ):
        raise InputError("This reward has channels. See plots.weights, or a reward_map of one.")
    if result.mdp._box is not None and not result.mdp._is_tabular:
        return _over_decisions(result, truth, ax)
    if not result.mdp._is_tabular:
        return _over_observations(result, truth, ax)
    mdp, fitted = result.mdp, _mean_reward(result, np.asarray)
    if truth is not None:
        return _against(np.asarray(as_table(mdp, truth))[mdp.available], fitted[mdp.available], ax)
    model = result.model
    if mdp._is_dated and isinstance(model, Linear) and model.names == ("amount",):
        amounts, at = np.unique(np.asarray(model.features)[mdp.available], return_index=True)
        ax = canvas(ax, xlabel="amount", ylabel="utility", title="Fitted utility")
        ax.plot(amounts, fitted[mdp.available][at], ".-", color=FITTED)
        if amounts[0] > 0 and amounts[-1] > 1000 * amounts[0]:
            ax.set_xscale("log")
        return ax
    if mdp._states.has_variables:
        return _by_variable(mdp, fitted, ax)
    ax = canvas(ax, xlabel="state", ylabel="reward", title="Fitted reward")
    by_action = pd.DataFrame(np.where(mdp.available, fitted, np.nan))
    of_state_alone = by_action.nunique(axis=1).le(1).all()
    lines = ax.plot(by_action.mean(axis=1) if of_state_alone else by_action, "o", markersize=4)
    if mdp.n_states <= _MOST_TICKS:
        ax.set_xticks(range(mdp.n_states), literal(mdp.states), rotation=90)
    if mdp.n_actions <= _MOST_TICKS and not of_state_alone:
        ax.legend(lines, literal(mdp.actions), title="action", frameon=False)
    return ax


def _mean_reward(result: FitResult, table: Callable[[Any], np.ndarray]) -> np.ndarray:
    """Return the mean over the classes, by their shares, of what `table` makes of each's reward.

    Raise InputError for modes whose rewards differ, since nobody ever has their mean.
    """
    tables = np.array([table(x) for x in result.rewards.values()])
    if result._finding.study.switching is not None and not np.allclose(tables, tables[0]):
        raise InputError(
            "The modes switch, and each has its own reward. Draw one, as in "
            f"plots.reward(result.of_class({next(iter(result.rewards))!r}))."
        )
    return np.average(tables, 0, result.shares[list(result.rewards)].clip(1e-300))


def _by_variable(mdp: Any, fitted: np.ndarray, ax: Axes | None) -> Axes:
    """Plot each action's mean reward over the variable that explains most of its variation."""
    table = state_table(mdp, {"q": fitted})  # No variable can have that name.

    action = mdp._actions.names[0]

    def unexplained(name: str) -> float:
        means = table.groupby([name, action], sort=False)["q"].transform("mean")
        return (table["q"] - means).var()

    name = min(mdp._states.names, key=unexplained)
    others = "" if len(mdp._states.names) == 1 else ", as a mean over the other variables"
    ax = canvas(ax, xlabel=literal([name])[0], ylabel="reward", title=f"Fitted reward{others}")
    means = table.groupby([name, action], sort=False)["q"].mean()
    if mdp._box is not None:
        ax.set_ylabel(action)
        x, y = (means.index.get_level_values(i) for i in range(2))
        return _coloured(ax, x, y, means, "reward")
    means = means.unstack(sort=False)
    if pd.api.types.is_any_real_numeric_dtype(means.index):
        lines = ax.plot(means.sort_index(), ".-")
    else:
        lines = ax.plot(means.to_numpy(), "o")
        ax.set_xticks(range(len(means)), literal(means.index))
    if mdp.n_actions <= _MOST_TICKS:
        ax.legend(lines, literal(means.columns), title="action", frameon=False)
    return ax


def _against(truth: np.ndarray, fitted: np.ndarray, ax: Axes | None) -> Axes:
    """Draw a scatter plot of `fitted` rewards against true ones, with the line y = x.

    Return `ax`, or new axes if it is None.
    """
    ax = canvas(ax, xlabel="true reward", ylabel="fitted reward", title="Reward of each action")
    ax.axline((0, 0), slope=1, color=TRUE, linestyle="--", linewidth=1)
    ax.scatter(truth, fitted, s=16, color=FITTED)
    return ax


def _over_observations(result: Any, truth: Any, ax: Axes | None) -> Axes:
    """Plot the fitted reward of a `SampledWorld` at up to 5,000 observations, and return the axes.

    With `truth`, a function of observations, it is drawn against the true reward. Otherwise each
    action has a curve if observations have one coordinate. With more coordinates, dots on the first
    two are coloured by the mean reward over actions.
    """
    world, names = result.mdp, literal(result.mdp.coordinates)
    states = np.unique(result._decisions._episodes()[0].state)
    seen = world.observations[np.random.default_rng(0).permutation(states)[:_MOST_OBSERVATIONS]]
    fitted = _mean_reward(result, lambda function: function(seen))
    if truth is not None:
        if not callable(truth):
            raise InputError(
                "In a sampled world, pass the true reward as a function of observations."
            )
        return _against(
            np.broadcast_to(np.reshape(truth(seen), (len(seen), -1)), fitted.shape), fitted, ax
        )
    if len(names) == 1:
        ax, order = (
            canvas(ax, xlabel=names[0], ylabel="reward", title="Fitted reward"),
            seen[:, 0].argsort(),
        )
        ax.legend(
            ax.plot(seen[order, 0], fitted[order]),
            literal(world.actions),
            title="action",
            frameon=False,
        )
        return ax
    ax = canvas(ax, xlabel=names[0], ylabel=names[1], title="Fitted reward")
    return _coloured(ax, seen[:, 0], seen[:, 1], fitted.mean(1), "reward, as its mean over actions")


def _over_decisions(result: Any, truth: Any, ax: Axes | None) -> Axes:
    """Plot the fitted reward at up to 5,000 of a sampled world's continuous decisions.

    With `truth` it is drawn against the true reward. Otherwise it colours a dot for each decision,
    on the first two coordinates, or on the only one and the action.
    """
    world, seen = result.mdp, result._decisions._episodes()[0]
    some = np.random.default_rng(0).permutation(len(seen.state))[:_MOST_OBSERVATIONS]
    obs, acts = world.observations[seen.state[some]], seen.values[some]
    fitted = _mean_reward(result, lambda function: function(obs, acts))
    if truth is not None:
        if not callable(truth):
            raise InputError(
                "In a sampled world, pass the true reward as a function of (obs, acts)."
            )
        return _against(as_sampled_reward(world._at(obs, acts), truth)[:, 0], fitted, ax)
    names = literal([*world.coordinates, *world._actions.names])
    ax = canvas(ax, xlabel=names[0], ylabel=names[1], title="Fitted reward")
    x, y, *_ = np.hstack([obs, acts]).T
    return _coloured(ax, x, y, fitted, "expected reward of the action taken")


def _coloured(ax: Axes, x: Any, y: Any, values: Any, label: str) -> Axes:
    """Draw dots that are coloured by their `values`, with a colour bar, and return the axes."""
    dots = ax.scatter(x, y, c=values, s=np.clip(2e4 / len(x), 6, 120), linewidths=0)
    ax.figure.colorbar(dots, ax=ax, label=label)
    return ax


def profile(
    result: FitResult, name: str, values: Any = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Plot the profile log-likelihood of one parameter, less its maximum, and return the axes.

    A dashed line marks the threshold of a likelihood-ratio test. Values whose profile lies above it
    are not rejected.

    Args:
        result: A fit.
        name: A row of the fit's table.
        values: As for `FitResult.profile`.
        level: The coverage that the line marks.
        ax: The axes to draw on; by default new ones.

    >>> ax = profile(result, "k", [0.5, 1.0, 2.0])
    """
    check_result(result, FitResult)
    heights = result.profile(name, values) - result.log_likelihood
    heights[estimate := result.table["estimate"][name]] = 0
    heights = heights.sort_index()
    ax = canvas(
        ax,
        xlabel=literal([labelled(name)])[0],
        ylabel="log-likelihood, less the fit's",
        title="Profile",
    )
    # Nothing is known of the stretch between the values round two optima.
    steps = np.diff(heights.index)
    gaps = np.flatnonzero((steps > 3 * np.median(steps)) & (len(result.optima) > 1)) + 1
    ax.plot(
        *(np.insert(np.asarray(x), gaps, np.nan) for x in (heights.index, heights)), color=FITTED
    )
    ax.plot(estimate, 0, "o", color=FITTED)
    label = f"{100 * level:g}% level"
    if result._maximum.errors == "cluster":
        label += ", if not clustered"
    ax.axhline(-(critical(level) ** 2) / 2, color="0.6", linestyle="--", label=label)
    ax.legend(frameon=False)
    return ax


def choices(result: FitResult, demos: Any = None, *, ax: Axes | None = None) -> Axes:
    """Plot each action's observed share in each state against the fit's prediction of that share.

    If there are too many pairs of state and action to draw, or most were met only a few times,
    those with similar predictions are pooled. A continuous action is drawn against its predicted
    mean. Return the axes.

    Args:
        result: A fit.
        demos: The decisions, or preferences; by default those that were fitted.
        ax: The axes to draw on; by default new ones.

    >>> ax = choices(result)
    """
    check_result(result, FitResult)
    demos = result.demos if demos is None else demos
    check_data(result.mdp, demos)
    if demos._is_choices and result.mdp._box is not None:
        return _against_means(result.predict(demos), result.mdp._actions.names, ax)
    is_counted = demos._is_choices and not demos._has_hidden
    if is_counted and any(map(remembers, result.agents.values())):
        raise InputError(
            "This agent's choices depend on its past, so they cannot be drawn by state."
        )
    ax = canvas(ax, xlabel="predicted share", ylabel="observed share", title="Choices")
    dots = _by_action(result, demos) if is_counted else _by_answer(result, demos)
    label = "an action in a state, sized by visits"
    if len(dots) > _MOST_DOTS or dots["n"].median() < _FEW_VISITS or not is_counted:
        dots = dots.groupby((dots["expected"] / dots["n"] * 20).round()).sum()
        label = "actions with similar predictions, sized by visits"
        if not demos._is_choices:
            label = "segments with similar predictions, sized by number"
    ax.axline((0, 0), slope=1, color="0.6", linestyle="--", linewidth=1)
    shares = dots["expected"] / dots["n"], dots["made"] / dots["n"]
    sizes = 10 + 60 * dots["n"] / dots["n"].max()
    ax.scatter(*shares, s=sizes, color=FITTED, alpha=0.6, linewidths=0, label=label)
    ax.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03))
    ax.legend(loc="lower right", fontsize="small")
    return ax


def _against_means(table: pd.DataFrame, entries: list[str], ax: Axes | None) -> Axes:
    """Plot each entry of up to 5,000 continuous actions against its predicted mean in `table`."""
    table = table.sample(min(len(table), _MOST_OBSERVATIONS), random_state=0)
    observed = f"observed {literal(entries)[0] if len(entries) == 1 else 'action'}"
    ax = canvas(ax, xlabel="predicted mean", ylabel=observed, title="Choices")
    dots = [
        ax.scatter(table[f"mean[{x}]"], table[x], s=6, alpha=0.3, linewidths=0) for x in entries
    ]
    middle = table[f"mean[{entries[0]}]"].median()
    ax.axline((middle, middle), slope=1, color="0.3", linestyle="--", linewidth=1)
    if len(entries) > 1:
        ax.legend(dots, literal(entries), frameon=False, markerscale=3)
    return ax


def _by_action(result: FitResult, demos: Demonstrations) -> pd.DataFrame:
    """Return how often each action was `made` and `expected` in each state, of `n` visits."""
    expected = _expected_counts(result, demos)
    visits = demos.counts().sum(1, keepdims=True) * world_of_decisions(result.mdp, demos).available
    seen = visits > 0
    return pd.DataFrame(
        {"expected": expected[seen], "made": demos.counts()[seen], "n": visits[seen]}
    )


def _by_answer(result: FitResult, observed: Any) -> pd.DataFrame:
    """Return how far each segment was chosen, as `made`, and `expected` to be, in each choice."""
    if observed._is_choices:
        raise InputError(
            "Hidden actions have no observed shares. result.predict() has the posterior of each."
        )
    stages = observed._stages
    chances = result._means_at(rating.by_stage, observed)["probability"]
    size = np.broadcast_to(stages.shares.sum(1, keepdims=True), chances.shape)
    columns = {"expected": size * chances, "made": stages.shares, "n": size}
    return pd.DataFrame({name: x[stages.options >= 0] for name, x in columns.items()})


def _expected_counts(result: FitResult, demos: Demonstrations) -> np.ndarray:
    """Return how many times the fit expects each action in each state, [S, A], given `demos`.

    It is the sum of the fitted action probabilities over the visits to each state in `demos`.
    """
    mdp = world_of_decisions(result.mdp, demos)
    study = result._finding.study
    has_visits = mdp is result.mdp and mdp._is_tabular and not demos._has_goals
    if isinstance(study, Population) and study.switching is None and has_visits:
        chances = _among_visitors(result, demos)
    elif demos.n_episodes is not None:
        chances = result.predict(demos)[[f"probability[{a}]" for a in mdp.actions]].to_numpy()
        expected = np.zeros(mdp.available.shape)
        np.add.at(expected, demos._episodes()[0].state, chances * demos._weights()[:, None])
        return expected
    else:
        chances = result._derived(
            lambda x, _: policy(mdp, x.reward, x.agent, steps=demos._steps), Counterfactual()
        ).estimate()
    counts = demos.counts(len(chances) if chances.ndim == 3 else None)
    return (counts.sum(-1, keepdims=True) * chances).reshape(-1, *counts.shape[-2:]).sum(0)


def _among_visitors(result: FitResult, demos: Demonstrations) -> np.ndarray:
    """Return each action's chance among those of a population who reach its state, [(T,) S, A].

    People who leave early are not there to be observed later, so the mean policy of all would not
    match the data. Where the model expects no visits, that mean stands in.
    """
    steps = None if result.mdp._most_decisions else demos._steps
    timed = any(depends_on_time(result.mdp, agent) for agent in result.agents.values())
    initial = result.mdp.initial
    if demos.n_episodes is not None:
        seen = demos._episodes()[0]
        first = np.unique(seen.episode, return_index=True)[1]
        initial = np.bincount(seen.state[first], demos._weights()[first], len(initial))

    def from_observed_starts(model: Any, _: Any) -> Any:
        world = model.mdp._with(initial=initial / initial.sum())
        return by_state(world, model.reward, model.agent, steps, timed)

    means = result._derived(from_observed_starts, Counterfactual()).estimate()
    reached = means["visits"].sum(-1, keepdims=True)
    return np.divide(means["visits"], reached, out=means["probability"].copy(), where=reached > 0)
