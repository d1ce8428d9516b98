"""The policy over a box of continuous actions: the density exp(beta * Q) / Z.

Where a bound is clipped, the agent may also intend an action beyond it, and the bound then has a
probability of its own. Beyond the bound beta * Q is continued by the parabola that has its value,
slope and curvature there. That is exact for a normal policy whose draws are clipped. `_log_tail`
keeps the parabola from running away where Q has another shape.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy import special
from jaxtyping import Float, Integer

from irlnx.kernels.boxes import ActionBox
from irlnx.kernels.operators.storage import widen
from irlnx.pytree import AnyArray, Node, static

_MOVES = 16
"""How many Metropolis steps take a draw from near a node to the density between the nodes."""


_FURTHEST = 5.0
"""How many standard deviations beyond a bound the parabola's peak may lie. So far out, the bound
has all but 3e-7 of a normal law's probability."""


class Density(Node):
    """The policy in each of n situations, given by its logits at the A nodes of a box.

    Attributes:
        logits: beta * Q, less its greatest value in each situation.
        lapse: The chance of a uniformly random action, or None for never.
        box: The box.
    """

    logits: Float[AnyArray, "A n *B"]
    lapse: Any
    box: ActionBox = static()

    @classmethod
    def of(cls, q: Float[AnyArray, "A n *B"], beta: Any, lapse: Any, box: ActionBox) -> "Density":
        """Return the policy of an agent with these values of the nodes, which must be finite."""
        return cls(beta * (q - lax.stop_gradient(q.max(0))), lapse, box)

    @property
    def masses(self) -> Float[Array, "A n *B"]:
        """The probability for which each node stands, with that of any clipped bound it is on."""
        chosen = jax.nn.softmax(self._log_masses(), 0)
        if self.lapse is None:
            return chosen
        uniform = np.exp(self.box.log_weights) / self.box.widths.prod()
        return chosen + self.lapse * (widen(uniform.astype(chosen.dtype), chosen.ndim) - chosen)

    def moments(self) -> tuple[Float[Array, "n M *B"], Float[Array, "n M *B"]]:
        """Return the mean and the standard deviation of each entry of the action."""
        masses = self.masses[:, :, None]
        nodes = widen(self.box.nodes.astype(masses.dtype)[:, None], masses.ndim)
        mean = jnp.sum(masses * nodes, 0)
        return mean, jnp.sqrt(jnp.sum(masses * (nodes - mean) ** 2, 0))

    def log_density(
        self, actions: Float[AnyArray, "N M"], situation: Integer[AnyArray, " N"]
    ) -> Float[Array, "N *B"]:
        """Return the log density of each of N actions, which are taken in these situations.

        In an entry at a clipped bound it is a probability, and in the others a density.
        """
        log_total = special.logsumexp(self._log_masses(), 0)
        return self._log_density(actions, self.box.sides(actions), situation, log_total[situation])

    def sample(self, key: Array) -> Float[Array, "n M"]:
        """Draw an action in each situation. There must be no batch axis."""
        box, dtype = self.box, self.logits.dtype
        low, high, spacing = (np.asarray(x, dtype) for x in (box.low, box.high, box.spacing))
        situation = jnp.arange(self.logits.shape[1])
        keys = jax.random.split(key, 4)
        node = jax.random.categorical(keys[0], jnp.log(self.masses), 0)
        start = jnp.asarray(box.nodes, dtype)[node]
        log_total = special.logsumexp(self._log_masses(), 0)

        # A node on a clipped bound stands both for the bound itself and for the actions next to it.
        sides = box.sides(start)
        tails = jnp.stack([self._tails(i)[node, situation] for i in range(box.dimensions)], 1)
        chance = jax.nn.sigmoid(tails - box.log_weights_along[:, 0].astype(dtype))
        if self.lapse is not None:
            deliberate = jax.nn.softmax(self._log_masses(), 0) * (1 - self.lapse) / self.masses
            is_lapse = jax.random.uniform(jax.random.fold_in(keys[1], 1), node.shape, dtype)
            chance *= (is_lapse < deliberate[node, situation])[:, None]
        sides *= jax.random.uniform(keys[1], start.shape, dtype) < chance

        def moved(key: Array, actions: Array, reach: float) -> Array:
            """Move the entries that are at no bound uniformly, and reflect them into the box."""
            actions += reach * spacing * jax.random.uniform(key, actions.shape, dtype, -1, 1)
            actions = high - abs(high - low - abs(actions - low))
            return jnp.where(sides == 0, actions, start)

        def metropolis(actions: Array, key: Array) -> tuple[Array, None]:
            first, second = jax.random.split(key)
            proposed = moved(first, actions, 2.0)
            new, old = (
                self._log_density(x, sides, situation, log_total) for x in (proposed, actions)
            )
            accepted = jnp.log(jax.random.uniform(second, node.shape, dtype)) < new - old
            return jnp.where(accepted[:, None], proposed, actions), None

        near_node = moved(keys[2], start, 0.5)
        return lax.scan(metropolis, near_node, jax.random.split(keys[3], _MOVES))[0].clip(low, high)

    def _log_density(
        self, actions: Array, sides: Array, situation: Array, log_total: Array
    ) -> Array:
        """Return `log_density`, given which entries are at which bounds and each action's log Z."""
        box, dtype = self.box, self.logits.dtype
        low, high = (np.asarray(x, dtype) for x in (box.low, box.high))
        actions = jnp.where(sides == 0, actions.astype(dtype), jnp.where(sides < 0, low, high))
        found = interpolated(box, self.logits, actions, situation) - log_total
        for dimension in box.clipped_dimensions:
            tail = interpolated(box, self._tails(dimension), actions, situation)
            found += jnp.where(widen(sides[:, dimension] != 0, tail.ndim), tail, 0)
        # A peak that slips between the nodes has too small a Z, and an optimiser would narrow it
        # without end. So no density may exceed that of one node which has all the probability.
        most = jnp.sum((sides == 0) * -box.log_weights_along[:, 0].astype(dtype), 1)
        found = jnp.minimum(found, widen(most, found.ndim))
        if self.lapse is None:
            return found
        uniform = widen((sides == 0).all(1) / box.widths.prod().astype(dtype), found.ndim)
        deliberate = jnp.log1p(-self.lapse) + found
        mixed = (1 - self.lapse) * jnp.exp(found) + self.lapse * uniform
        is_real = mixed > jnp.finfo(dtype).tiny ** 0.4
        return jnp.where(is_real, jnp.log(jnp.where(is_real, mixed, 1)), deliberate)

    def _log_masses(self) -> Float[Array, "A n *B"]:
        """Return the log of each node's share of Z, with the tail beyond any bound it is on."""
        box, logits = self.box, self.logits
        found = logits + widen(box.log_weights.astype(logits.dtype), logits.ndim)
        for dimension in box.clipped_dimensions:
            is_on = widen(box.sides(box.nodes)[:, dimension] != 0, logits.ndim)
            beside_node = self._tails(dimension) - float(box.log_weights_along[dimension, 0])
            found += jnp.where(is_on, jax.nn.softplus(beside_node), 0)
        return found

    def _tails(self, dimension: int) -> Float[Array, "A n *B"]:
        """Return the `_log_tail` at each node's nearer bound, along one dimension."""
        box, logits = self.box, jnp.asarray(self.logits)
        lines = jnp.moveaxis(logits.reshape(*[box.points] * box.dimensions, -1), dimension, 0)
        middle = (box.points - 1) // 2
        inwards = np.array([0, 1, 2, middle, 2 * middle])
        ends = _log_tail(lines[np.stack([inwards, box.points - 1 - inwards], 1)], box, dimension)
        is_lower = widen(np.arange(box.points) <= middle, lines.ndim)
        return jnp.moveaxis(jnp.where(is_lower, ends[0], ends[1]), 0, dimension).reshape(
            logits.shape
        )


def interpolated(
    box: ActionBox,
    table: Float[AnyArray, "A n *B"],
    actions: Float[AnyArray, "N M"],
    situation: Integer[AnyArray, " N"],
) -> Float[Array, "N *B"]:
    """Return the value of each of N actions in its situation, given a `table` of the nodes'."""
    nodes, weights = box.stencil(actions.astype(table.dtype))
    around = table[nodes, situation]
    return jnp.sum(widen(weights, around.ndim) * around, 0)


def _log_tail(logits: Float[Array, "5 *rest"], box: ActionBox, dimension: int) -> Array:
    """Return the log of the integral of exp(logit - the bound's) over all actions beyond a bound.

    The `logits` are at the bound, one and two nodes inside it, at the middle node, and twice as far
    as that. The first three give a parabola. Its bend is raised to that of Q across the whole box,
    and smoothly to that of a normal law as wide as the box; and its peak is kept within
    `_FURTHEST`. Otherwise a slight upturn of Q, at a bound that is far worse than the best action,
    would take all of the probability.
    """
    edge, first, second, middle, far = logits
    gaps, width = box.points - 1, float(box.widths[dimension])
    slope = (3 * edge - 4 * first + second) * (gaps / width / 2)
    near_bend = (2 * first - edge - second) * gaps**2
    whole_bend = (2 * middle - edge - far) * (gaps / (gaps // 2)) ** 2
    bend = jnp.maximum(jnp.maximum(near_bend, whole_bend), 0)
    deviation = width * (1 + bend**4) ** (-1 / 8)
    z = jnp.minimum(slope * deviation, _FURTHEST)
    return jnp.log(deviation) + math.log(2 * math.pi) / 2 + z**2 / 2 + special.log_ndtr(z)
