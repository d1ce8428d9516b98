"""What the status of each estimate means, and what would help."""

from collections.abc import Sequence

import numpy as np

from irlnx.fitting.inference.diagnosis import SEVERAL, Estimate
from irlnx.fitting.specification import Specification
from irlnx.model import Agent

_FREE = (
    "The network can give each state and action a reward of its own, and then any discount "
    "explains any policy (Skalse and Abate 2025). Make it a network of the state alone, with one "
    "output, or use rewards.Linear."
)


def notes_on(found: Estimate, spec: Specification) -> list[str]:
    """What a reader should know before trusting an estimate, and what would help."""
    shown = spec.objective.space.estimated
    rows, status = spec.names[shown].tolist(), found.status[shown]
    agents = [condition.agent for condition in spec.conditions]
    return [
        *found.notes,
        *_on_rivals(found, spec),
        *on_statuses(rows, status, agents),
        *_on_coding(found, spec),
        *[_FREE] * spec.has_free_reward,
    ]


def _on_rivals(found: Estimate, spec: Specification) -> list[str]:
    differing = np.flatnonzero(found.status == SEVERAL)[-4:]  # The agent's parameters come last.
    others = [
        ", ".join(f"{spec.names[i]} = {params[i]:.6g}" for i in differing)
        + f" (log-likelihood {max(found.log_likelihood - height, 0):.2f} lower)"
        for height, params in found.accepted[1:]
    ]
    text = (
        f"Several optima: the data do not reject {'; nor '.join(others)}. Standard errors describe "
        "only the first. See .optima and .intervals()."
    )
    return [text] if others else []


def dislikes_money(found: Estimate, spec: Specification) -> bool:
    """Whether a fit of dated payments has a negative weight on the amount."""
    if spec.conditions[0].mdp.delays is None or "amount" not in spec.names:
        return False
    return bool(found.params[spec.names.get_loc("amount")] < 0)


def _on_coding(found: Estimate, spec: Specification) -> list[str]:
    text = (
        "The weight on the amount is negative. Unless the amounts are costs, check that the "
        "choices are coded in the order of amounts=, or name them in options=. If they are, pass "
        "positive=['amount']: never waiting can pass for a dislike of money."
    )
    return [text] * dislikes_money(found, spec)


def on_statuses(rows: Sequence[str], status: np.ndarray, agents: Sequence[Agent]) -> list[str]:
    """A note for each status other than `ok` among these rows of a table."""

    def named(wanted: str) -> list[str]:
        return [rows[i] for i in np.flatnonzero(status == wanted).tolist()]

    def listing(names: list[str]) -> str:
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
        advice = advice or ["Drop redundant features, or observe more states."]
        notes.append(
            f"Not identified: {listing(names)}. Other values explain the data exactly as well. "
            + " ".join(advice)
        )
    if names := named("unbounded"):
        notes.append(
            f"Unbounded: {listing(names)}. Some choices are predicted with certainty, so values "
            "further out always fit better. Get more data, or use fewer parameters."
        )
    if names := named("bracketed"):
        notes.append(
            f"Bracketed: {listing(names)}. A whole range of values predicts the choices with "
            "certainty, and the estimate is one of them. .intervals() gives the ends."
        )
    if names := named("few clusters"):
        notes.append(
            f"Too few clusters: {listing(names)}. One or two supply nearly all that is known of "
            "it, so a clustered error would be far too small. Pool it, or use 'sandwich'."
        )
    if names := named("at bound"):
        notes.append(
            f"At a bound: {listing(names)}. A standard error means nothing there; the others are "
            "computed with it held fixed."
        )
    return notes
