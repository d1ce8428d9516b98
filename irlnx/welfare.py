"""What an agent's behaviour is worth to it, and what it would pay to have fewer options."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx import discounts
from irlnx.agent import Agent
from irlnx.discounts import Discount
from irlnx.errors import InputError, check_choice
from irlnx.planning import evaluate, expected_score, occupancy, policy, q_values
from irlnx.planning.arguments import as_expected_reward
from irlnx.planning.select import faces_risk, remembers
from irlnx.worlds import MDP, TransitionReward
from irlnx.worlds.entries import Entries

_PATIENT_IN_THE_END = (discounts.Hyperbolic, discounts.GeneralizedHyperbolic, discounts.Rachlin)


def judge(agent: Agent, preferences: Any) -> Agent:
    """The agent by whose discount, or aggregator, and attitude to risk welfare is judged."""
    if isinstance(preferences, Discount):
        return Agent(preferences, risk=agent.risk)
    check_choice("preferences", preferences, ("first", "long_run"))
    return agent if preferences == "first" else Agent(_long_run(agent.discount), risk=agent.risk)


def _long_run(discount: Any) -> Discount:
    """The limit of d(n + t) / d(n): how a self long before would weigh the same steps."""
    if isinstance(discount, discounts._Truncated):
        return _long_run(discount.base).truncated(discount.n)
    if isinstance(discount, Discount) and discount.geometric_from is not None:
        late: Any = np.array(discount.geometric_from, float)
        return discounts.Exponential(float(discount.ratio(late)))
    stretched = isinstance(discount, discounts.ConstantSensitivity) and discount.s < 1
    if stretched or type(discount) in _PATIENT_IN_THE_END:
        return discounts.Exponential(1.0)
    raise InputError(
        f"{discount!r} has no long-run rate. Pass the discount to judge by as preferences=, such "
        "as irlnx.discounts.Exponential(0.99)."
    )


def welfare(mdp: MDP, reward: Any, agent: Agent, by: Agent, surplus: bool) -> float:
    """The value, from the start and as judged `by` some agent, of what this one really does."""
    discount, finite = by.discount, bool(mdp.horizon or mdp.depth)
    if remembers(agent) or (agent.stance == "resolute" and not finite):
        raise InputError(
            "This resolute agent's policy depends on its past, or on time without end, so it is no "
            "table to value. Give it a discount, and the world a horizon."
        )
    chances = np.asarray(policy(mdp, reward, agent))
    if not isinstance(discount, Discount):
        if surplus:
            raise InputError("The logit surplus adds to a sum, not an aggregator. Drop surplus=.")
        return float(expected_score(mdp, reward, chances, discount).value)
    value = mdp.initial @ np.asarray(evaluate(mdp, reward, chances, discount, risk=by.risk))
    if not surplus:
        return float(value)
    if faces_risk(mdp, agent):
        raise InputError("Under risk the logit surplus does not add to the value. Drop surplus=.")
    bonus = _surplus(mdp, reward, agent)
    if not finite:
        bonus = np.asarray(evaluate(mdp, mdp.state_reward(bonus), chances, discount))
        return float(value + mdp.initial @ bonus)
    visits = np.asarray(occupancy(mdp, chances)).sum(-1)
    steps = np.arange(len(visits))
    return float(value + np.asarray(discount(steps)) @ (visits * bonus).sum(-1))


def _surplus(mdp: MDP, reward: Any, agent: Agent) -> np.ndarray:
    """[(T,) S]: the mean taste shock of the action chosen, entropy / beta. A lapse has none."""
    if agent.stance == "resolute" and not agent.rescale:
        raise InputError("With rescale=False the shocks grow with time. Drop surplus=.")
    chances = np.asarray(policy(mdp, reward, agent.replace(lapse=None)))
    entropy = -(chances * np.log(np.where(chances > 0, chances, 1))).sum(-1)
    return np.where(mdp.terminal, 0, entropy) / agent.beta * (1 - (agent.lapse or 0))


def expected_by_agent(mdp: MDP, reward: Any, agent: Agent) -> float:
    """The value that the first self expects: its Q, backed up as it would a later self's."""
    q = np.asarray(q_values(mdp, reward, agent, steps=1)).reshape(-1, *mdp.available.shape)[0]
    top = q.max(1)
    gaps = np.where(mdp.available, q - top[:, None], 0)
    odds = np.where(mdp.available | mdp.terminal[:, None], np.exp(agent.beta * gaps), 0)
    beyond = {
        "max": 0,
        "boltzmann": (odds * gaps).sum(1) / odds.sum(1),
        "soft": np.log(odds.sum(1)) / agent.beta,
    }
    return float(mdp.initial @ (top + beyond[agent.backup]))


def without(mdp: MDP, removed: Any) -> MDP:
    """The world without some actions: everywhere, in some states, or by a mask [S, A]."""
    if isinstance(removed, pd.DataFrame) or getattr(removed, "dtype", None) == np.bool_:
        mask = np.asarray(mdp._aligned(removed)) > 0
        if mask.shape != mdp.available.shape:
            raise InputError(f"A mask of removed actions has the shape {mdp.available.shape}.")
    else:
        mask = np.zeros(mdp.available.shape, bool)
        for one in removed if isinstance(removed, list) else [removed]:
            state, action = one if isinstance(one, tuple | list) else (None, one)
            at = slice(None) if state is None else mdp._states.find([state], lambda _: "removed")
            mask[at, mdp._actions.find([action], lambda _: "removed")] = True
    if not (mask & mdp.available).any():
        raise InputError("None of those actions is available, so nothing is removed.")
    left = mdp.available & ~mask
    for state in np.flatnonzero(~left.any(1) & ~mdp.terminal):
        raise InputError(
            f"That leaves no action in {mdp._states.name(state)}. Remove it from the other states "
            "alone, as a list of (state, action)."
        )
    moves = sparse.coo_array((mdp._probability, (mdp._pair, mdp._target)), mdp.matrix.shape)
    entries = Entries(moves, mdp._states, mdp._actions)
    return MDP._build(entries, mdp.terminal, left, mdp.initial, mdp.horizon)._with(
        delays=mdp.delays
    )


def commitment(
    worlds: tuple[MDP, MDP], reward: Any, agent: Agent, by: Agent, surplus: bool
) -> np.ndarray:
    """What the second world is worth over the first: as the agent expects, and in truth."""
    if not isinstance(agent.discount, Discount):
        raise InputError("A payment adds to a sum, and this agent has an aggregator. Use welfare.")
    if faces_risk(worlds[0], agent) and not agent.risk.translation_invariant:
        raise InputError(
            f"Under {type(agent.risk).__name__} a payment changes what counts as a gain, so it is "
            "no difference of values. Use welfare, with the changed world as mdp=."
        )
    rewards = [as_expected_reward(worlds[0], reward)] * 2
    if isinstance(reward, TransitionReward):
        kept = worlds[1].available.ravel()[worlds[0]._pair] & (worlds[0]._probability > 0)
        rewards = [reward, worlds[1].transition_reward(reward.values[kept])]
    free, bound = (
        np.array([expected_by_agent(*x, agent), welfare(*x, agent, by, surplus)])
        for x in zip(worlds, rewards, strict=True)
    )
    return bound - free
