"""What the status of each estimate means, and what would help."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.estimation.diagnosis import SEVERAL, Estimate
from irlnx.likelihood.conditions import MONEY
from irlnx.likelihood.population.switches import SWITCH
from irlnx.likelihood.population.vector import SHARE
from irlnx.likelihood.specification import Specification
from irlnx.rewards import RewardModel

_REVERSED = 3.0
"""How many standard errors below zero a trend must be to show that the coding is reversed."""

_FREE = (
    "The network can give each state and action a reward of its own, and then any discount "
    "explains any policy (Skalse and Abate 2025). Make it a network of the state alone, with one "
    "output, or use rewards.Linear."
)

_NO_DATA = (
    "Identification is judged without penalty=, which is a prior. If it holds observations, such "
    "as wages, write them as an irlnx.Evidence instead."
)

ON_A_FOLD = (
    "The fit may have stopped where the regression's recursion has several solutions, and not at "
    "the optimum. Drop any start=, lower basis_size, or use discount.truncated(n)."
)


def notes_on(found: Estimate, spec: Specification) -> list[str]:
    """Return what a reader should know before trusting a pooled estimate, and what would help."""
    shown = spec.space.estimated
    rows = spec.names[shown].tolist()
    status = found.status[shown]
    agents = [condition.agent for condition in spec.conditions]
    notes = [
        *found.notes,
        *_on_rivals(found, spec),
        *on_statuses(rows, status, agents),
        *_on_fractions(spec),
    ]
    if spec.has_free_reward:
        notes.append(_FREE)
    if callable(spec.penalty) and "not identified" in status:
        notes.append(_NO_DATA)
    return notes


def _on_rivals(found: Estimate, spec: Specification) -> list[str]:
    """Return a note that names the other optima that the data do not reject, if there are any."""
    differing = np.flatnonzero(found.status == SEVERAL)[-4:]  # The agent's parameters come last.
    others = [
        ", ".join(f"{spec.names[i]} = {params[i]:.6g}" for i in differing)
        + f" (log-likelihood {max(found.log_likelihood - value, 0):.2f} lower)"
        for value, params in found.accepted[1:]
    ]
    text = (
        f"Several optima: the data do not reject {'; nor '.join(others)}. Standard errors describe "
        "only the first. See .optima and .intervals()."
    )
    return [text] if others else []


def on_coding(mdp: Any, demos: Demonstrations, model: RewardModel) -> list[str]:
    """Return a note if the choices between dated payments look as if they were coded in reverse.

    Whatever the discount, a later payment should be taken more often where it adds more.
    """
    if not (mdp._is_dated and mdp.n_actions == 2 and demos._is_choices):
        return []
    if MONEY not in (getattr(model, "names", None) or ()):
        return []
    bound: Any = model.bind(mdp)
    paid = np.asarray(bound.features)[..., bound.names.index(MONEY)]
    wait = np.asarray(mdp.delays)
    counts = np.asarray(demos.counts())
    dated = np.all(paid > 0, 1) & (wait[:, 0] != wait[:, 1])
    later = wait[dated].argmax(1)
    rows = np.arange(dated.sum())
    paid = paid[dated]
    wait = wait[dated]
    counts = counts[dated]
    rate = np.log(paid[rows, later] / paid[rows, 1 - later]) / np.ptp(wait, 1)
    rank = rate.argsort().argsort()
    size = counts.sum(1)
    waited = counts[rows, later]
    if not size.sum():
        return []
    rank = rank - size @ rank / size.sum()
    share = waited.sum() / size.sum()
    # This is Cochran and Armitage's test for a trend in a share.
    if waited @ rank >= -_REVERSED * np.sqrt(share * (1 - share) * (size @ rank**2)):
        return []
    return [
        "The later payment is taken less often where waiting pays more. Check that the choices "
        "are coded in the order of amounts=, or name them in options=. If the amounts are costs, "
        "make them negative."
    ]


def _on_fractions(spec: Specification) -> list[str]:
    """Return a note if the data are counts, some are fractions, and errors are computed.

    The standard errors then take a fractional count as that many independent decisions.
    """
    totals = (x.counts() for x in spec.evidence if x.n_episodes is None)
    if spec.settings.covariance is None or all(np.all(x % 1 == 0) for x in totals):
        return []
    return [
        "Some counts are fractions, and the errors are those of that many independent decisions. "
        "If they come from sampling weights, read the decisions with weight= instead."
    ]


def on_statuses(rows: Sequence[str], status: np.ndarray, agents: Sequence[Agent]) -> list[str]:
    """Return a note of advice for each kind of problem that the estimates' statuses show.

    `rows` names the estimates, and `status` has one such as `"not identified"` or `"at bound"` for
    each. `agents` tell which names are an agent's parameters, so that the advice can suit them.
    """

    def named(wanted: str) -> list[str]:
        """Return the names of the estimates whose status is `wanted`."""
        return [rows[i] for i in np.flatnonzero(status == wanted).tolist()]

    def listing(names: list[str]) -> str:
        """Join names with commas. Of over eight, show a few, with the agents' parameters first."""
        own = [name for name in names if any(name.partition("[")[0] in x.params for x in agents)]
        shown = names if len(names) <= 8 else list(dict.fromkeys([*own[:4], *names[:4]]))
        more = f" and {len(names) - len(shown)} more" if len(shown) < len(names) else ""
        return ", ".join(shown) + more

    notes = []
    if names := named("not identified"):
        stems = {name.partition("[")[0] for name in names}
        advice = []
        if "beta" in stems:
            advice.append("Choices show only beta times the reward, so fix beta.")
        risks = {name for x in agents if x.risk is not None for name in x.risk.params}
        if stems & risks:
            advice.append(
                "The attitude to risk is not identified: it shows only where an action has several "
                "outcomes of different value, and loss aversion only where those differ in sign. "
                "If the payment itself is uncertain, give features by transition."
            )
        if any(stems & (agent.params.keys() - {"beta"} - risks) for agent in agents):
            advice.append(
                "The discount is not identified: restrict the reward to fewer features, or observe "
                "the same rewards at other delays."
            )
        if "reward" in stems and not advice:
            advice.append(
                "Behaviour never pins down a whole table: adding a constant, or shaping, may "
                "change no choice. Compare entries with each other, hold some with fixed=, or use "
                "features. irlnx.ambiguity.null_space lists what stays unknown."
            )
        advice = advice or [
            "Some mix of the features changes no choice; it may be a constant, or shaping. Drop a "
            "feature or hold its weight with fixed=, or observe more states."
        ]
        notes.append(
            f"Not identified: {listing(names)}. Other values explain the data exactly as well. "
            + " ".join(advice)
        )
    chances = [x for x in named("unbounded") if x.startswith((f"{SHARE}[", f"{SWITCH}["))]
    if chances:
        notes.append(
            f"Unbounded: {listing(chances)}. The data are best explained if some class or switch "
            "never occurs, or is certain given its covariates, so its log-odds are infinite. The "
            "other estimates take that as known. For an interval, use .intervals('bootstrap')."
        )
    if names := [x for x in named("unbounded") if x not in chances]:
        notes.append(
            f"Unbounded: {listing(names)}. Some choices are predicted with certainty, so values "
            "further out always fit better, and more decisions of that kind will not change it. "
            ".intervals() gives the values that the data rule out. For a finite reward, pass "
            "penalty=1. That is a normal prior, and any bound that it adds is not from the data."
        )
    if names := named("bracketed"):
        notes.append(
            f"Bracketed: {listing(names)}. A whole range of values explains the choices equally "
            "well, and the estimate is one of them. .intervals() gives the ends."
        )
    if names := named("few clusters"):
        notes.append(
            f"Too few clusters: {listing(names)}. One subject or episode supplies most of what is "
            "known of it, so nothing shows how another would differ. Observe more of them, or "
            "pass covariance='hessian' for an error that holds for these alone."
        )
    if names := named("at bound"):
        notes.append(
            f"At a bound: {listing(names)}. A standard error means nothing there; the others are "
            "computed with it held fixed."
        )
    return notes
