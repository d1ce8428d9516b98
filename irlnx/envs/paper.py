"""The worlds of Skalse and Abate (2025). The paper plays each under `Hyperbolic(k=1)`.

State `"s<i>"` has position i, and the terminal state comes last.
"""

import itertools

from irlnx.envs.task import Task, tabled_task
from irlnx.errors import check_count


def gym() -> Task:
    """Buy a membership, exercise, enjoy being fit; or go home.

    A resolute agent does all three, a naive one buys and goes home, and a sophisticated one
    foresees that and does not buy.
    """
    rows = [
        ("s0", "buy", "s1", 1, "buy"),
        ("s1", "exercise", "s2", 1, "exercise"),
        ("s2", "enjoy", "end", 1, "enjoy"),
        ("s0", "home", "end", 1, None),
        ("s1", "home", "end", 1, None),
    ]
    weights = {"buy": -1.0, "exercise": -16.0, "enjoy": 30.0}
    return tabled_task(rows, weights, terminal=["end"], initial="s0")


def delay() -> Task:
    """In s2, take 2 now or 3 a step later. A resolute agent's choice depends on the time."""
    onward = [("s0", "s1", None), ("s1", "s2", None), ("s3", "end", None), ("s4", "end", "later")]
    rows = [(s, a, to, 1.0, earns) for s, to, earns in onward for a in ("a1", "a2")]
    rows[4:4] = [("s2", "a1", "s3", 1.0, "sooner"), ("s2", "a2", "s4", 1.0, None)]
    weights = {"sooner": 2.0, "later": 3.0}
    return tabled_task(rows, weights, terminal=["end"], initial={"s0": 0.5, "s2": 0.5})


def crossroads() -> Task:
    """The self in s1 is indifferent, but the self in s0 cares what it does: Q jumps there."""
    rows = [
        ("s0", "left", "s1", 1, None),
        ("s0", "right", "end", 1, "now"),
        ("s1", "left", "s2", 1, None),
        ("s1", "right", "s3", 1, "sooner"),
        *[("s2", action, "end", 1, "later") for action in ("left", "right")],
        *[("s3", action, "end", 1, None) for action in ("left", "right")],
    ]
    weights = {"now": 0.5, "sooner": 1.0, "later": 2.0}
    return tabled_task(rows, weights, terminal=["end"], initial="s0")


def tempt() -> Task:
    """Go up for 1 and most likely come back, or down for 100 after a long wait.

    The only sophisticated equilibrium is mixed.
    """
    actions = ("up", "down")
    rows = [
        ("s0", "up", "s1", 1, "treat"),
        ("s0", "down", "s2", 1, None),
        *[("s1", a, to, p, None) for a in actions for to, p in (("s0", 0.99), ("s31", 0.01))],
        *[(f"s{i}", a, f"s{i + 1}", 1, None) for i in range(2, 30) for a in actions],
        *[("s30", a, "s31", 1, "prize") for a in actions],
    ]
    return tabled_task(rows, {"treat": 1.0, "prize": 100.0}, terminal=["s31"], initial="s0")


def chain(length: int = 4) -> Task:
    """Stop for 1, or go on through `length` states that each pay 0.5.

    This is the world of Theorem 8: two discounts that differ within `length` steps disagree on it.
    """
    states = [*(f"s{i}" for i in range(1, check_count("length", length, most=10**7) + 1)), "end"]
    rows = [
        ("s0", "go", "s1", 1, None),
        ("s0", "stop", "end", 1, "stop"),
        *[(state, "go", to, 1, "step") for state, to in itertools.pairwise(states)],
    ]
    return tabled_task(rows, {"stop": 1.0, "step": 0.5}, terminal=["end"], initial="s0")
