"""A term of a likelihood: the log-probabilities of one set of evidence, given the parameters."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Integer

from irlnx.agent import Agent
from irlnx.likelihood.curvature import Curvature
from irlnx.likelihood.reward_functions import PaidIn, RewardFunction
from irlnx.parameters import Range
from irlnx.planning.arguments import Reward
from irlnx.pytree import AnyArray, Node, member, static

LARGEST_BATCH = 4096
"""The most likelihoods that one device evaluates at once."""

Slots = tuple[tuple[str, int, tuple[int, ...]], ...]
"""For each of some parameters: its name, the position of its first entry in a vector, its shape."""


class Hints(NamedTuple):
    """What an optimiser should know of a likelihood. The defaults suit a small, smooth one.

    Attributes:
        work: About how many numbers an evaluation updates, which sets the compiler's effort.
        largest_batch: How many evaluations there is memory for at once.
        gains_from_batching: Whether a CPU evaluates a batch faster than it does a loop.
        smooth: Whether the agent's Q is free of kinks and jumps.
        exact_at_zero: Whether smoothing at a temperature of 0 gives the exact likelihood, so that
            one compiled program serves all temperatures.
        anneals: Whether smoothing changes the likelihood, so that annealing can help.
        has_kinks: Whether the gradient at a maximum may be other than zero.
        keeps_kinks: Whether it may have kinks that smoothing leaves.
        two_sided: Whether it has a kink at a reward of zero, and so may rise towards r and -r.
        has_jumps: Whether it may jump, so that small local maxima may lie side by side.
        rugged: Whether it often has local maxima that annealing and a coarse profile do not find.
        mixes_actions: Whether it sums over hidden actions, so that it is far from concave even in
            the weights of a linear reward.
    """

    work: float = 0
    largest_batch: int = LARGEST_BATCH
    gains_from_batching: bool = True
    smooth: bool = True
    exact_at_zero: bool = True
    anneals: bool = False
    has_kinks: bool = False
    keeps_kinks: bool = False
    two_sided: bool = False
    has_jumps: bool = False
    rugged: bool = False
    mixes_actions: bool = False

    @classmethod
    def of_sum(cls, parts: Sequence["Hints"]) -> "Hints":
        """Return the hints for a sum of log-likelihoods, given those of each part."""
        rules: dict[str, Any] = dict.fromkeys(cls._fields, any)
        rules.update(work=sum, largest_batch=min)
        rules.update(gains_from_batching=all, smooth=all, exact_at_zero=all)
        return cls(**{name: rule(getattr(x, name) for x in parts) for name, rule in rules.items()})


class Term(Node):
    """One part of a likelihood: the log-probability of each outcome that a data set could show.

    The outcomes form an array [(T,) A, S]: a column for each of S situations, such as a state, in
    which one of A things can happen. The evidence enters only as a count for each outcome, so one
    term serves every subject, fold and bootstrap draw.

    A subclass defines `hints`, `indices`, `log_probabilities` and `curvature`. If it `narrows`, it
    defines `in_columns` too.

    Attributes:
        reward: The reward, as a function of the vector of parameters.
        agent: The agent, with the values of its parameters that are not learnt.
        learnt: Where the vector has each parameter of the agent that is learnt.
        shape: The shape of the array of outcomes.
    """

    reward: RewardFunction
    agent: Agent
    learnt: Slots = static()
    shape: tuple[int, ...] = static()

    @property
    def hints(self) -> Hints:
        """What an optimiser should know of this term: its cost, and any kinks or jumps."""
        raise NotImplementedError

    @property
    def may_diverge(self) -> bool:
        """Whether some rewards give infinite values, as with cycles and no discount."""
        return False

    def indices(self, evidence: Any) -> Integer[np.ndarray, " observations"]:
        """Return the outcome of each observation, as an index into the flattened array of them."""
        raise NotImplementedError

    def counts(self, evidence: Any) -> Float[np.ndarray, " outcomes"]:
        """Return how often each outcome was observed, flattened, with any sampling weights."""
        return np.bincount(self.indices(evidence), evidence._weights(), math.prod(self.shape))

    def log_probabilities(self, params: Float[Array, "*B P"]) -> Float[Array, "..."]:
        """Return the log-probability of each outcome, in `shape`, with any batch axis last."""
        raise NotImplementedError

    def log_likelihood(self, counts: Float[Array, "... A S"], params: Array) -> Float[Array, "*B"]:
        """Return the sum of `counts` times the log-probabilities, for each member of a batch."""
        return jnp.tensordot(
            counts, self.log_probabilities(params), counts.ndim, precision="highest"
        )

    def curvature(self, counts: Float[Array, "... A S"], params: Array, hessian: bool) -> Curvature:
        """Return the gradient, scores and information of the log-likelihood of `counts`.

        Minus its Hessian is included if `hessian` is true.
        """
        raise NotImplementedError

    @property
    def separable(self) -> bool:
        """Whether each state can be evaluated without the others, as in a world of one step."""
        return False

    @property
    def narrows(self) -> bool:
        """Whether `in_columns` can limit the term to some of its states, and so save work."""
        return self.separable

    @property
    def suits_minibatches(self) -> bool:
        """Whether the cost grows with the observations, so that `in_columns` speeds up a step."""
        return False

    def in_columns(self, columns: Integer[AnyArray, " K"]) -> Self:
        """Return the term limited to K states (or rows of evidence), with outcomes [A, K]."""
        raise NotImplementedError

    def smoothed(self, temperature: Float[Array, ""]) -> Self:
        """Return the term with its maxima softened. It tends to this one as `temperature` falls."""
        return self

    def sized(self, members: int) -> Self:
        """Return the same term, with any solver laid out to evaluate `members` vectors at once."""
        return self

    def easier(self, chance: float) -> Self:
        """Return a term of the same shape that is easier to fit, or this one if there is none.

        In the easier term, an episode has this further `chance` of ending at each step.
        """
        return self

    def in_world(self, world: Any, select: Callable[[Any], Any]) -> Self:
        """Return the term under the transition probabilities of `world`, which may be traced.

        `world` is the term's own MDP but for those probabilities. `select(world)` gives the solver
        that the term's agent would have there.
        """
        return self._with(reward=PaidIn(self.reward, world))

    @property
    def regression(self) -> Any:
        """The regression by which a sampled world predicts next values, or None if none is used."""
        return None

    def with_regression(self, regression: Any) -> Self:
        """Return the term with its sampled world's regression replaced by one on the same basis.

        A term that uses no regression is returned as it is.
        """
        return self

    def depends_on(self, world: Any) -> bool:
        """Tell whether the term may change with the estimated dynamics of its `world`.

        It does not if, for example, its choices are made in a world of one step.
        """
        return world._is_tabular or self.regression is not None

    def agent_ranges(self, margin: float) -> dict[str, Range]:
        """Return the ranges of the agent's parameters, `margin` inside where values diverge."""
        return self.agent._ranges()

    def agent_at(self, params: Float[Array, "*B P"]) -> Agent:
        """Return the agent with its learnt parameters taken from a vector, or a batch of them."""
        values = {
            name: params[..., first : first + math.prod(shape)].reshape(params.shape[:-1] + shape)
            for name, first, shape in self.learnt
        }
        return self.agent._with_params(values)

    def reward_at(self, params: Float[Array, "*B P"]) -> Reward:
        """Return the reward at a vector of parameters, or a batch of them, in their dtype."""
        return jax.tree.map(lambda x: jnp.asarray(x, params.dtype), self.reward(params))


def map_alike(
    function: Callable[..., Any], terms: Sequence[Term], counts: Sequence[Array]
) -> list[Any]:
    """Return `function(term, its counts)` for each term, tracing it once for terms of one shape.

    Worlds of like shape thus become a batch axis, and many of them compile as quickly as one.
    """
    groups: dict[Any, list[int]] = {}
    for i, term in enumerate(terms):
        leaves, structure = jax.tree.flatten(term)
        groups.setdefault((structure, tuple(map(jnp.shape, leaves))), []).append(i)
    found = {}
    for at in groups.values():
        if len(at) == 1:
            found[at[0]] = function(terms[at[0]], counts[at[0]])
            continue
        stacked = jax.tree.map(lambda *x: jnp.stack(x), *((terms[i], counts[i]) for i in at))
        hints = terms[at[0]].hints
        if hints.gains_from_batching and hints.largest_batch >= len(at):
            results = jax.vmap(function)(*stacked)
        else:
            results = lax.map(lambda pair: function(*pair), stacked)
        found.update({i: member(results, j) for j, i in enumerate(at)})
    return [found[i] for i in range(len(terms))]
