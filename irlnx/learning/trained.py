"""Trained agents, and the episodes that they play."""

import contextlib
import dataclasses
import math
from typing import Any

import jax
import numpy as np
import pandas as pd
from jax import Array

from irlnx import memory
from irlnx.aggregators import Aggregator
from irlnx.data import Demonstrations
from irlnx.discounts import Discount
from irlnx.errors import InputError, check_count
from irlnx.kernels.aggregated import aggregation
from irlnx.learning import monitor, rounds
from irlnx.learning.environment import Environment, MDPSampler
from irlnx.learning.keys import branch, seed_keys
from irlnx.learning.learner import Learner, Setup
from irlnx.learning.simulators import Gymnasium
from irlnx.learning.spaces import Spaces, Step, View
from irlnx.learning.tabular import QLearning
from irlnx.learning.targets import as_aggregator
from irlnx.pytree import member

_BLOCK = 128
"""The number of steps played between checks of whether every episode has ended."""


def pool_of(env: Any) -> Any:
    """Return a pool that steps parallel copies of `env`, which must be an environment."""
    if not isinstance(env, Environment | Gymnasium):
        raise InputError(
            f"Expected an environment, not {type(env).__name__}. Use MDPSampler(mdp, reward), "
            "Gymnasium(id), or a subclass of Environment."
        )
    return env._pool()


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Episodes:
    """Episodes played by each seed's agent, padded with zeros to the longest one's T steps.

    Attributes:
        observations: [seeds, episodes, T + 1, ...], including the observation after the last step.
        actions: [seeds, episodes, T, ...], in the environment's own units.
        rewards: [seeds, episodes, T], or a dict of such arrays by channel.
        lengths: [seeds, episodes], the number of steps in each episode.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: Any
    lengths: np.ndarray
    _env: Environment | Gymnasium
    _aggregator: Aggregator | Discount
    _terminal: Any = None

    def __repr__(self) -> str:
        """Return the numbers of seeds, of episodes for each, and of steps in the longest."""
        return "Episodes({} seeds, {} each, up to {} steps)".format(*self.actions.shape[:3])

    def scores(self, aggregator: Aggregator | Discount | None = None) -> np.ndarray:
        """Return each episode's score [seeds, episodes] under an aggregator or a discount.

        By default `aggregator` is the objective that the agents were trained for.

        Args:
            aggregator: The aggregator or the discount that scores each episode's rewards.

        >>> grid = irlnx.envs.aggregation_grid()
        >>> env = irlnx.learning.MDPSampler(grid.mdp, grid.reward)
        >>> learner = irlnx.learning.QLearning()
        >>> trained = irlnx.learning.train(0, env, irlnx.aggregators.Mean(), learner, steps=50_000)
        >>> print(trained.episodes(0, count=1).scores(irlnx.aggregators.Max()))
        [[10.]]
        """
        given = self._aggregator if aggregator is None else aggregator
        return np.asarray(as_aggregator(given, self.actions.shape[2])(self.rewards, self.lengths))

    def trajectories(self) -> list[dict[str, Any]]:
        """Return all seeds' episodes as a list of dicts, for `SampledWorld.from_trajectories`.

        An episode of n steps has n + 1 `obs`, n `acts`, n `rews`, and `terminal`, which is false if
        it was truncated.

        >>> grid = irlnx.envs.aggregation_grid()
        >>> env = irlnx.learning.MDPSampler(grid.mdp, grid.reward)
        >>> learner = irlnx.learning.QLearning()
        >>> trained = irlnx.learning.train(0, env, irlnx.aggregators.Mean(), learner, steps=50_000)
        >>> sorted(trained.episodes(0, count=1).trajectories()[0])
        ['acts', 'obs', 'rews', 'terminal']
        """
        return [
            {
                "obs": self.observations[at][: n + 1],
                "acts": self.actions[at][:n],
                "rews": member(self.rewards, (*at, slice(n))),
                "terminal": bool(self._terminal[at]),
            }
            for at, n in np.ndenumerate(self.lengths)
        ]

    def demonstrations(self) -> Demonstrations:
        """Return the episodes of all seeds as `Demonstrations`, to fit or compare models on.

        Raise InputError unless they were played in an `MDPSampler`.

        >>> grid = irlnx.envs.aggregation_grid()
        >>> env = irlnx.learning.MDPSampler(grid.mdp, grid.reward)
        >>> learner = irlnx.learning.QLearning()
        >>> trained = irlnx.learning.train(0, env, irlnx.aggregators.Mean(), learner, steps=50_000)
        >>> trained.episodes(0, count=5).demonstrations().n_episodes
        5
        """
        if not isinstance(self._env, MDPSampler):
            raise InputError(
                "Demonstrations need an MDP, so only an MDPSampler's episodes do. For others, "
                "pass trajectories() to irlnx.SampledWorld.from_trajectories."
            )
        live = np.arange(self.actions.shape[2]) < self.lengths[..., None]
        episode = np.repeat(np.arange(self.lengths.size), self.lengths.ravel())
        state, action = self.observations[..., :-1][live], self.actions[live]
        mdp = self._env.mdp
        return Demonstrations._checked(mdp, episode, state, action, str, allow_impossible=False)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trained:
    """The result of `train`: an independent agent for each seed, and their learning curves.

    Arrays have seeds on their first axis. `irlnx.save` writes the agents to a file.

    Attributes:
        env: The environment that the agents were trained in.
        aggregator: The objective that they were trained for.
        learner: The learner, with every setting that the run used filled in.
    """

    env: Environment | Gymnasium
    aggregator: Aggregator | Discount
    learner: Learner
    _setup: Setup
    _policy: Any
    _visits: Any
    """How often Q-learning updated each entry of its table. For other learners it is None."""
    _curve: np.ndarray

    def __repr__(self) -> str:
        """Return the learner's name, the objective, and the numbers of seeds and training steps."""
        name = type(self.learner).__name__
        steps = self._curve[-1, 0, 0]
        return f"Trained({name}, {self.aggregator!r}, seeds={self.seeds}, steps={steps:,.0f})"

    @property
    def seeds(self) -> int:
        """The number of independently trained agents."""
        return self._curve.shape[1]

    @property
    def curve(self) -> pd.DataFrame:
        """The learning curves, with a row for each `seed` and each count of training `steps`.

        A row describes the training `episodes` that ended since the row before: their mean
        `length`, their mean `score`, exploration included, and the mean score that the critic
        `predicted` at their starts. Those means are NaN where no episode ended. If the run had a
        validation environment, `validation` is the score there, without exploration.
        """
        rows = np.concatenate(self._curve.swapaxes(0, 1))
        table = pd.DataFrame(rows, columns=monitor.COLUMNS[: rows.shape[1]])
        table.insert(0, "seed", np.arange(self.seeds).repeat(len(self._curve)))
        return table.astype({"steps": int, "episodes": int})

    @property
    def q(self) -> np.ndarray:
        """The Q values that Q-learning found: [seeds, S, A], or [seeds, H, S, A] under a horizon H.

        As in `irlnx.q_values`, an unavailable action has -inf and a terminal state has 0. An action
        that was never tried has NaN. For other learners this raises InputError.
        """
        if not (isinstance(self.learner, QLearning) and isinstance(self.env, MDPSampler)):
            raise InputError(
                f"Only QLearning has a table of Q, not {type(self.learner).__name__}. Use act or "
                "episodes to see what these agents do."
            )
        table = self._policy
        visits = self._visits
        mdp = self.env.mdp
        rows = jax.tree.map(lambda x: x.reshape(visits.size, *x.shape[4:]), table)
        q = jax.vmap(aggregation.post, (None, 0))(self._setup.aggregator, rows)
        q = np.where(mdp.available, np.where(visits > 0, q.reshape(visits.shape), np.nan), -np.inf)
        q = np.where(mdp.terminal[:, None], 0, q)
        return q if mdp.horizon else q[:, 0]

    def act(self, observation: Any, time: int | None = None, available: Any = None) -> np.ndarray:
        """Return the greedy action of each seed's agent for one observation, as [seeds, ...].

        Args:
            observation: One observation, in the form that `Episodes.observations` has: a state's
                index in an MDP, and a flat vector from Gymnasium.
            time: The number of steps taken so far. It is needed under a horizon.
            available: A mask of the discrete actions that are allowed. By default it is the MDP's,
                or in other environments all are allowed.

        >>> grid = irlnx.envs.aggregation_grid()
        >>> env = irlnx.learning.MDPSampler(grid.mdp, grid.reward)
        >>> learner = irlnx.learning.QLearning()
        >>> trained = irlnx.learning.train(0, env, irlnx.aggregators.Mean(), learner, steps=50_000)
        >>> trained.act(0).shape
        (1,)
        """
        spaces = self._setup.spaces
        observation = np.asarray(observation)
        fits = observation.shape == spaces.observation and observation.dtype.kind in "biuf"
        if not (fits and np.isfinite(observation).all()):
            raise InputError(
                f"The observation is {observation}. Pass finite numbers of shape "
                f"{spaces.observation}: the position of an MDP's state, what an Environment's "
                "observe gives, or what gymnasium.spaces.flatten makes of a simulator's."
            )
        if spaces.horizon and time not in range(spaces.horizon):
            raise InputError(f"Under a horizon, pass time= from 0 to {spaces.horizon - 1}.")
        if isinstance(self.env, MDPSampler):
            mdp = self.env.mdp
            state = check_count("A state", observation[()], 0)
            if state >= mdp.n_states or mdp.terminal[state]:
                raise InputError(
                    f"{observation} is not the position of a state with a decision. Pass "
                    "mdp.states.get_loc(label) for a state that is not terminal."
                )
            available = mdp.available[observation] if available is None else available
        mask = _mask(available, spaces.n_actions) if spaces.discrete else None
        view = View(observation, np.int32(time or 0), mask)
        views = jax.tree.map(lambda x: np.broadcast_to(x, (self.seeds, 1, *x.shape)), view)
        keys = seed_keys(0, self.seeds)[:, None]
        actions = rounds.act(self._setup, self._policy, views, keys, greedy=True)
        return spaces.played(np.asarray(actions)[:, 0])

    def episodes(
        self,
        key: Array | int,
        count: int = 100,
        *,
        greedy: bool = True,
        env: Environment | Gymnasium | None = None,
    ) -> Episodes:
        """Play new episodes with each seed's agent, and return the record of them.

        Args:
            key: A JAX random key, or an integer seed.
            count: The number of episodes for each seed.
            greedy: Whether to take the best actions. Otherwise the agents explore, as in training.
            env: Where to play, by default the training environment. Another one must have the same
                observations and actions, as a later period of a portfolio has.

        >>> grid = irlnx.envs.aggregation_grid()
        >>> env = irlnx.learning.MDPSampler(grid.mdp, grid.reward)
        >>> learner = irlnx.learning.QLearning()
        >>> trained = irlnx.learning.train(0, env, irlnx.aggregators.Mean(), learner, steps=50_000)
        >>> print(trained.episodes(0, count=2).lengths)
        [[5 5]]
        """
        count = check_count("count", count, most=10**6)
        env = self.env if env is None else env
        pool = pool_of(env)
        setup = setup_in(self._setup, pool.spaces)
        spaces = pool.spaces
        # Steps are held in blocks and then joined, each with the observations before and after.
        numbers = min(spaces.longest, _BLOCK) * (4 * math.prod(spaces.observation) + 8)
        what = f"Playing {count:,} episodes for each of {self.seeds:,} seeds"
        memory.require(4.0 * self.seeds * count * numbers, what, "Lower count.", host=True)
        keys = seed_keys(key, self.seeds)
        blocks: list[Step] = []
        with contextlib.closing(pool):
            copies = pool.start(branch(keys, 0, (count,)))
            ended = np.zeros((self.seeds, count), bool)
            while not ended.all():
                drawn = branch(keys, len(blocks) + 1, (min(spaces.longest, _BLOCK), count))
                copies, block = rounds.collect(
                    pool, setup, self._policy, copies, drawn, greedy=greedy
                )
                blocks.append(jax.device_get(block))
                ended |= blocks[-1].ended.any(0)
        steps = jax.tree.map(lambda *x: np.moveaxis(np.concatenate(x), 0, 2), *blocks)
        lengths = steps.ended.argmax(-1) + 1
        steps = member(steps, np.s_[:, :, : lengths.max()])
        live = np.arange(lengths.max()) < lengths[..., None]
        faulty = live & ~np.isfinite(jax.tree.leaves(steps.reward)).all(0)
        if faulty.any():
            at = np.argwhere(faulty)[0]
            monitor.check_step(spaces, member(steps, tuple(at)), f"for seed {at[0]}")
        seen, played, rewards = jax.tree.map(
            lambda x: np.where(live.T, x.T, 0).T,
            (steps.after.observation, spaces.played(steps.action), steps.reward),
        )
        seen = np.concatenate([steps.before.observation[:, :, :1], seen], 2)
        terminal = (steps.over & live).any(-1)
        return Episodes(seen, played, rewards, lengths, env, self.aggregator, terminal)


def _mask(available: Any, count: int) -> np.ndarray:
    """Return a user's `available` as a bool mask [count] of allowed actions. None allows them all.

    Raise InputError unless it has `count` flags, at least one of them true.
    """
    mask = np.ones(count, bool) if available is None else np.asarray(available)
    if mask.shape != (count,) or not np.isin(mask, [0, 1]).all() or not mask.any():
        raise InputError(
            f"available is {available!r}. Pass True or False for each of the {count} actions, "
            "with at least one True."
        )
    return mask.astype(bool)


def setup_in(setup: Setup, spaces: Spaces) -> Setup:
    """Return `setup` adapted so that its trained agents can act in an environment with `spaces`.

    The time limit may differ. So may the horizon for agents with networks, whose time input is
    rescaled to the horizon that they were trained with. Raise InputError for any other difference.
    """
    own = setup.spaces
    like = dataclasses.replace(spaces, time_limit=own.time_limit)
    pace = 1.0
    if own.horizon and spaces.horizon and not isinstance(setup.learner, QLearning):
        like = dataclasses.replace(like, horizon=own.horizon)
        pace = own.horizon / spaces.horizon
    if like != own:
        raise InputError(
            f"The agents learnt in {own}, and cannot act in {spaces}. Pass an environment with "
            "the same observations and actions, and with a horizon only if theirs had one. "
            "QLearning needs the same horizon too."
        )
    return setup._with(spaces=dataclasses.replace(own, pace=pace))
