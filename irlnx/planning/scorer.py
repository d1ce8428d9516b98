"""One agent with an aggregator in one world, composed from the kernels."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from irlnx.aggregators import Min
from irlnx.kernels import backups, fixed_points, folds, memories
from irlnx.kernels.actions import Table, each, from_scan, split, stack
from irlnx.kernels.fixed_points import Status
from irlnx.kernels.statistics import Recursion, typical
from irlnx.model import Agent, TransitionReward
from irlnx.planning import lanes
from irlnx.planning.planner import Layout, Moment, Planner, View, by_lane
from irlnx.planning.staging import Stage, as_discounting
from irlnx.pytree import cast


def planner_for(stage: Stage, reward: Any, agent: Agent) -> "Planner | Scorer":
    """Whichever of the two solves this stage."""
    if stage.route != "discount":
        return Scorer(stage, reward, agent)
    return Planner(stage.world, lanes.expected(reward), as_discounting(agent), stage.timing)


class Scorer(Layout):
    """The counterpart of `Planner` for aggregators. It is built and used inside `jit`."""

    def __init__(self, stage: Stage, reward: Any, agent: Agent) -> None:
        table = lanes.expected(reward)
        super().__init__(stage.world, table, agent, stage.timing)
        self.stage = cast(stage, self.dtype)
        if isinstance(reward, TransitionReward):
            self.reward = lanes.to_lanes(reward.values.astype(self.dtype), self.batch, 1)
        else:
            real = (stage.world.allowed & ~stage.world.terminal).T
            self.reward = jnp.swapaxes(
                lanes.to_lanes(jnp.where(real, table, 0), self.batch, 2), 0, 1
            )
        self.sharpness = None if agent.backup == "max" else self.beta
        self.width: Array | None = None

    def cool(self, temperature: Array) -> None:
        """Blur later selves' best actions, and the aggregator's comparisons."""
        self.width = temperature / self.beta
        if self.sharpness is None:
            self.sharpness = self.beta / temperature

    def shown(self, q: Array) -> Array:
        return folds.unbounded(q)

    def each_lane(self, function: Callable[["Lane"], Any]) -> Any:
        """`function` of each lane, with lanes last in the result."""
        aggregator = self.agent.discount
        ranges = aggregator._ranges()
        params = {
            name: lanes.to_lanes(value, self.batch, ranges[name].ndim)
            for name, value in aggregator.params.items()
        }

        def run(reward: Array, params: Any, beta: Array, *blur: Any) -> Any:
            return function(Lane(self.stage, reward, aggregator._with_params(params), beta, *blur))

        return by_lane(run, self.reward, params, self.beta, self.sharpness, self.width)

    def plan(self, view: View) -> tuple[Any, Status]:
        """As `Planner.plan`."""
        q, status = self.each_lane(functools.partial(Lane.q, stance=self.agent.stance))

        def see(q: Table, allowed: Any, time: Array | None) -> tuple[Any, Array]:
            return view(Moment(q, _best(q, scale), time)), self.sound(q, allowed)

        allowed, scale = self.stage.allowed, jax.vmap(typical, -1)(self.reward)
        if q[0].ndim == 2:
            seen, sound = see(q, allowed, None)
        else:
            axes = (0 if isinstance(q, tuple) else 1, 0 if allowed.ndim == 3 else None, 0)
            seen, sound = jax.vmap(see, axes)(q, allowed, jnp.arange(len(q[0])))
        return seen, self.checked(status, sound)


def _best(q: Table, scale: Array) -> Table:
    """Rewards of about `scale` may have cancelled in Q, so ties are judged against that."""
    return backups.greedy(q, each(lambda x: jnp.broadcast_to(scale, x.shape), q))


class Lane:
    """One reward and one aggregator. Later selves play softmax(sharpness * Q), or else the best."""

    def __init__(
        self, stage: Any, reward: Array, aggregator: Any, beta: Array, sharpness: Any, width: Any
    ) -> None:
        self.stage, self.reward, self.aggregator = stage, reward, aggregator
        self.beta, self.sharpness, self.width = beta, sharpness, width
        self.steps, self.scale = stage.timing.look, typical(reward)

    def choose(self, q: Table, *_: Any) -> Table:
        """A later self's policy."""
        return (
            _best(q, self.scale) if self.sharpness is None else backups.softmax(q, self.sharpness)
        )

    def recursion(self) -> Recursion:
        """The generalised Bellman equation."""
        return Recursion(
            self.stage.world, self.stage.edges, self.reward, self.aggregator, self.width
        )

    def memory(self) -> memories.Memory:
        """The nodes over which exact expectations are taken."""
        stage = self.stage
        if stage.route == "histories":
            return memories.Histories(
                stage.rows, stage.tree, self.reward, self.aggregator, self.width, stage.past
            )
        sign = -1 if isinstance(self.aggregator, Min) else 1
        atoms = memories.Atoms(self.aggregator.gamma, self.width, sign, stage.route == "aged")
        return memories.Extreme(stage.rows, self.steps, self.reward, atoms, stage.past)

    def q(self, stance: str) -> tuple[Table, Status]:
        """Q, with a time axis under a horizon or along paths."""
        status, timed = fixed_points.exact(self.reward.dtype), self.stage.timing.rows is not None
        if self.stage.route != "statistic":
            q = self._exact(stance, timed)
            return split(q, q.ndim - 2), status
        recursion = self.recursion()
        if self.stage.timing.depth is None:
            statistic, status = recursion.limit(self.choose, 0)
            return recursion.step(statistic, self.choose, 0)[1], status
        q = from_scan(recursion.finite(self.choose, self.steps)[1])
        return q if timed else each(lambda x: x[0], q), status

    def _exact(self, stance: str, timed: bool) -> Array:
        memory, paths = self.memory(), self.stage.paths
        if paths is not None:
            return memory.along(memory.values(self.steps, self.choose), paths.state, paths.slot)
        if stance == "sophisticated":
            q = memory.sophisticated(self.choose)
            return q[::-1] if timed else q[-1]
        plan = functools.partial(memory.roots, act=self.choose)
        return (
            lax.map(jax.checkpoint(plan), jnp.arange(self.steps, 0, -1))
            if timed
            else plan(self.steps)
        )

    def episodes(self, key: Array, first: Array, greedy: bool) -> tuple[Array, Array]:
        """States and actions [T, E] of a resolute agent that starts in the states `first`."""
        memory, rows = self.memory(), self.stage.rows
        values = memory.values(self.steps, self.choose)

        def step(node: tuple[Array, Array], now: tuple[Array, Array]) -> tuple[Any, Any]:
            (state, past), (time, key) = node, now
            q = memory.q(values, time, state, past)
            policy = stack(_best(q, self.scale) if greedy else backups.softmax(q, self.beta), -1)
            joint = (policy[..., None] * rows.probability[state]).reshape(len(state), -1)
            slot = jax.random.categorical(key, jnp.log(joint))
            landed = rows.target.reshape(len(rows.terminal), -1)[state, slot]
            node = (
                jnp.where(rows.terminal[state], state, landed),
                memory.next(time, state, past, slot),
            )
            return node, (state, slot // rows.target.shape[-1])

        times = (jnp.arange(self.steps), jax.random.split(key, self.steps))
        return lax.scan(step, (first, memory.empty(first)), times)[1]
