"""The example tasks of Skalse and Abate (2025), who study each under `Hyperbolic(k=1)`.

State `"s<i>"` has position i, and the terminal state comes last.
"""

import itertools

from irlnx.envs.task import Task, tabled_task
from irlnx.errors import check_count


def gym() -> Task:
    """Build the task of buying a gym membership (-1), exercising (-16) and enjoying fitness (30).

    The agent may go home instead of buying or of exercising. Under `Hyperbolic(k=1)` a resolute
    agent does all three, a naive one buys and goes home, and a sophisticated one foresees that and
    does not buy.

    >>> gym().weights
    {'buy': -1.0, 'exercise': -16.0, 'enjoy': 30.0}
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
    """Build the task in which state s2 offers a reward of 2 now, or of 3 one step later.

    Half of the episodes start in s2, and half reach it after two steps. So under `Hyperbolic(k=1)`
    a resolute agent's choice there depends on the time.

    >>> delay().mdp
    MDP(6 states, 2 actions, 10 transitions, acyclic with depth 4)
    """
    actions = ("a1", "a2")
    rows = [
        *[(s, a, to, 1.0, None) for s, to in (("s0", "s1"), ("s1", "s2")) for a in actions],
        ("s2", "a1", "s3", 1.0, "sooner"),
        ("s2", "a2", "s4", 1.0, None),
        *[("s3", a, "end", 1.0, None) for a in actions],
        *[("s4", a, "end", 1.0, "later") for a in actions],
    ]
    weights = {"sooner": 2.0, "later": 3.0}
    return tabled_task(rows, weights, terminal=["end"], initial={"s0": 0.5, "s2": 0.5})


def crossroads() -> Task:
    """Build a task in which a sophisticated agent's Q is discontinuous in the reward.

    Under `Hyperbolic(k=1)` the agent in s1 is indifferent between 1 now and 2 a step later. But the
    agent in s0, who may take 0.5 or go to s1, cares how that tie is broken.

    >>> crossroads().mdp
    MDP(5 states, 2 actions, 8 transitions, acyclic with depth 3)
    """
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
    """Build a task with a cycle: go up for 1 and most likely come back, or down for 100 much later.

    Under `Hyperbolic(k=1)` a sophisticated agent's only equilibrium is a mixed policy.

    >>> tempt().mdp.actions.tolist()
    ['up', 'down']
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
    """Build the task of stopping for a reward of 1, or going through `length` states that pay 0.5.

    It is the world of Theorem 8 in Skalse and Abate (2025): two discounts that differ within
    `length` steps disagree on it.

    Args:
        length: How many states the long way passes through.

    >>> chain(3).mdp.depth
    4
    """
    states = [*(f"s{i}" for i in range(1, check_count("length", length, most=10**7) + 1)), "end"]
    rows = [
        ("s0", "go", "s1", 1, None),
        ("s0", "stop", "end", 1, "stop"),
        *[(state, "go", to, 1, "step") for state, to in itertools.pairwise(states)],
    ]
    return tabled_task(rows, {"stop": 1.0, "step": 0.5}, terminal=["end"], initial="s0")
