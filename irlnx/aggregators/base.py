"""What an aggregator is, and arithmetic on them."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from irlnx.criterion import Criterion
from irlnx.errors import InputError, check_choice
from irlnx.kernels.aggregated.aggregation import Mean, fold
from irlnx.parameters import Parameter, parameter
from irlnx.pytree import cast, is_traced, static

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}

_BRACKETED = {"+": ("", ""), "-": ("", "+-"), "*": ("+-", "+-"), "/": ("+-", "+-*/")}
"""For each operator, the operators that need brackets on its left, and on its right."""

_MOST_TERMS = 128


class _Rule(NamedTuple):
    """The `init`, `update` and `post` that a user passed to `Aggregator`.

    `init` is stored as its tree `structure`, the shape and numbers of each of its `leaves`, and
    their `dtypes`, so that the rule can be hashed.
    """

    structure: Any
    leaves: tuple[tuple[tuple[int, ...], tuple[float, ...]], ...]
    dtypes: tuple[np.dtype, ...]
    update: Callable[[Array, Any], Any]
    post: Callable[[Any], Array]


def _same(statistic: Any) -> Any:
    """Return `statistic`, a summary of rewards, unchanged. This is the default `post`."""
    return statistic


class Aggregator(Criterion):
    """A score of a reward sequence, computed from a running summary of it called the statistic.

    The rewards are folded from the last to the first:

    agg([]) = init, agg([r, *rest]) = update(r, agg(rest)), and the score is post(agg).

    Args:
        init: The statistic of no rewards: any pytree of numbers, which may be infinite.
        update: From one reward and the statistic of those after it, to the statistic of them all.
        post: From a statistic to a scalar score. By default the statistic is the score.

    >>> root_mean_square = Aggregator(
    ...     init=(0.0, 0.0),
    ...     update=lambda r, so_far: (so_far[0] + 1, so_far[1] + r**2),
    ...     post=lambda total: jnp.sqrt(total[1] / total[0]),
    ... )
    >>> print(root_mean_square([1.0, 7.0]))
    5.0

    For parameters that can be batched and learnt, subclass it: declare each with `parameter`, and
    define `init`, `update` and `post` as members.
    """

    _rule: Any = static(default=None, init=False, repr=False, kw_only=True)
    __array_ufunc__ = None

    def __init__(
        self, init: Any, update: Callable[[Array, Any], Any], post: Callable[[Any], Array] = _same
    ) -> None:
        """Build an aggregator from the summary `init` of no rewards, and `update` and `post`.

        InputError is raised unless `init` is a pytree of numbers, `update` keeps its shapes, and
        `post` gives a scalar.
        """
        leaves, structure = jax.tree.flatten(init)
        if not leaves or not all(np.asarray(leaf).dtype.kind in "biuf" for leaf in leaves):
            raise InputError(f"init must be a number or a pytree of numbers, not {init!r}.")
        held = tuple((np.shape(x), tuple(np.ravel(x).astype(float).tolist())) for x in leaves)
        vars(self)["_rule"] = _Rule(
            structure, held, tuple(map(np.result_type, leaves)), update, post
        )
        self.__post_init__()

    def __post_init__(self) -> None:
        """Check the parameters and, if a user defined the aggregator, the shapes that it gives.

        InputError is raised unless `update` keeps the shapes of `init` and `post` gives a scalar.
        """
        super().__post_init__()
        if self._is_own:
            jax.eval_shape(lambda: cast(self, float)._over_batch(Aggregator._check_parts))

    @property
    def init(self) -> Any:
        """The statistic, or running summary, of an empty sequence of rewards."""
        if self._rule is None:
            raise InputError(f"{type(self).__name__} must define init, update and post.")
        leaves = [np.reshape(values, shape) for shape, values in self._rule.leaves]
        return jax.tree.unflatten(self._rule.structure, leaves)

    def update(self, reward: Array, statistic: Any) -> Any:
        """Return a sequence's statistic, from its first `reward` and the later ones' `statistic`.

        A statistic is the running summary from which the score follows, such as (count, sum).
        """
        if self._rule is None:
            raise InputError(f"{type(self).__name__} must define update(self, reward, statistic).")
        return self._rule.update(reward, statistic)

    def post(self, statistic: Any) -> Array:
        """Return the scalar score of a reward sequence, from its running summary `statistic`."""
        return statistic if self._rule is None else self._rule.post(statistic)

    def __call__(self, rewards: Any, lengths: Any = None) -> Array:
        """Return `score(rewards, lengths)`: the score of each sequence in `rewards`, [..., T]."""
        return self.score(rewards, lengths)

    def _scores(self, rewards: Any, lengths: Array) -> Array:
        return _fold_each(self, rewards, lengths)

    def of(self, channel: str) -> "Aggregator":
        """Return this aggregator applied to one channel of a reward that is a dict of channels.

        Args:
            channel: The key of that channel in the dict of rewards.

        >>> from irlnx.aggregators import Range, Sum
        >>> steady = Sum().of("progress") - Range().of("speed")
        >>> print(steady({"progress": [1.0, 2.0], "speed": [3.0, 5.0]}))
        1.0
        """
        if not isinstance(channel, str) or self._channels is not None:
            raise InputError(f"of takes a channel's name, once, and not {self!r}.of({channel!r}).")
        return _OfChannel(self, channel)

    @property
    def _channels(self) -> tuple[str, ...] | None:
        """The names of the reward channels that are scored, or None for a single unnamed reward."""
        return None

    def _for_each_channel(self, reward: Any) -> Any:
        """Return a dict with the same `reward` under the name of each channel that is scored.

        An aggregator that reads no named channels gets `reward` itself.
        """
        return dict.fromkeys(self._channels, reward) if self._channels else reward

    def _read(self, reward: Any) -> Any:
        if not isinstance(reward, Mapping):
            if self._channels:
                raise InputError(
                    "The aggregator reads channels, so the reward must be a dict with the keys "
                    f"{list(self._channels)}. To fit one, use irlnx.rewards.Channels; for a single "
                    "reward, drop .of()."
                )
            return reward
        if not self._channels:
            raise InputError(
                f"The reward has the channels {list(reward)}. Say which to score, as in "
                f"Mean().of({next(iter(reward), 'name')!r})."
            )
        for name in self._channels:
            check_choice("channel", name, reward)
        return {name: reward[name] for name in self._channels}

    @property
    def _affine(self) -> bool:
        """Whether `update` is affine in the statistic, the running summary of later rewards.

        If so, averaging the statistic before the update gives the same as averaging after it.
        """
        return False

    def _smoothed(self, reward: Array, statistic: Any, width: Array | None) -> Any:
        """Add `reward` to the front of the rewards that `statistic` summarises, as `update` does.

        Each max or min is smoothed within about `width` of a tie, and None gives the exact update.
        """
        return self.update(reward, statistic)

    def _mix(self, mean: Mean) -> Any:
        """Average the summary of later rewards over a step's random outcomes or actions.

        `mean(f)` gives the expectation of `f(statistic)`, where the statistic is that summary. By
        default each leaf is averaged separately. `Variance` overrides this, to pool its moments.
        """
        return mean(_same)

    def _check_averageable(self) -> None:
        """Raise InputError if the statistic holds an integer or a bool, which has no average."""
        for part in self._parts().values():
            if isinstance(part, Aggregator):
                part._check_averageable()
        if self._is_own and not is_traced(self) and self._has_labels:
            raise InputError(
                "This aggregator's statistic has an integer or a bool in it, as an automaton's "
                "state has. Statistics are averaged, and the mean of two labels is no label. Put "
                "the automaton in the world with irlnx.machines.product, or plan with "
                "expectation='exact'. If it is a count, start it at 0.0 and keep it a float."
            )

    @property
    def _is_own(self) -> bool:
        """Whether a user defined this aggregator, by a subclass or by passing functions."""
        return not type(self).__module__.startswith("irlnx.") or self._rule is not None

    @functools.cached_property
    def _has_labels(self) -> bool:
        """Whether `update` leaves some part of the statistic an integer or a bool."""
        leaves, structure = jax.tree.flatten(self.init)
        kinds = [x.kind for x in (self._rule.dtypes if self._rule else map(np.result_type, leaves))]

        def updated(one: Aggregator) -> Any:
            """Apply `update` to a reward of zero and `init`, whose integers and bools are ints."""
            pairs = zip(leaves, kinds, strict=True)
            start = [jnp.asarray(x, float if kind == "f" else int) for x, kind in pairs]
            return one.update(jnp.zeros(()), jax.tree.unflatten(structure, start))

        try:
            result = jax.eval_shape(lambda: cast(self, float)._over_batch(updated))
        except TypeError:  # An update that takes only floats, as `lax.max` does, is of numbers.
            return False
        return any(x.dtype.kind != "f" for x in jax.tree.leaves(result))

    def _check(self) -> "Aggregator":
        """Return a copy rebuilt through its constructor, which checks the parameters.

        An aggregator that was built from functions has no parameters, and is returned as it is.
        """
        return self if self._rule is not None else super()._check()

    def _check_parts(self) -> Any:
        """Raise InputError unless `update` keeps the shapes of `init` and `post` gives a scalar.

        It returns the score of no rewards, so that `jax.eval_shape` has a result to trace.
        """

        def shapes(tree: Any) -> Any:
            """Return the pytree with each leaf replaced by its shape."""
            return jax.tree.map(jnp.shape, tree)

        layout: Any = jax.tree.structure
        before = jax.tree.map(lambda x: jnp.asarray(x, float), self.init)
        after = _tried("update", self.update, jnp.zeros(()), before)
        if layout(after) != layout(before) or shapes(after) != shapes(before):
            raise InputError(
                f"update must give a statistic like init, whose shapes are {shapes(before)}, but "
                f"it gave {shapes(after)}."
            )
        score = _tried("post", self.post, before)
        if not isinstance(score, Array | float | int) or jnp.ndim(score):
            raise InputError(f"post must give a scalar, but it gave shapes {shapes(score)}.")
        return score

    def _combined(self, symbol: str, other: Any, reflected: bool = False) -> "Aggregator":
        """Return the aggregator `self <symbol> other`, or `other <symbol> self` if `reflected`.

        `other` is an aggregator or a number.
        """
        other = other if isinstance(other, Aggregator) else _Constant(other)
        return _Combination(other, self, symbol) if reflected else _Combination(self, other, symbol)

    __add__ = functools.partialmethod(_combined, "+")
    __sub__ = functools.partialmethod(_combined, "-")
    __mul__ = functools.partialmethod(_combined, "*")
    __truediv__ = functools.partialmethod(_combined, "/")
    __radd__ = functools.partialmethod(_combined, "+", reflected=True)
    __rsub__ = functools.partialmethod(_combined, "-", reflected=True)
    __rmul__ = functools.partialmethod(_combined, "*", reflected=True)
    __rtruediv__ = functools.partialmethod(_combined, "/", reflected=True)

    def __neg__(self) -> "Aggregator":
        """Return the aggregator `-1.0 * self`, whose score is minus this one's."""
        return self._combined("*", -1.0, reflected=True)


class _Constant(Aggregator):
    """A number in a combination of aggregators. It scores every sequence as `weight`."""

    weight: Parameter = parameter()
    init = ()
    _affine = True
    _channels = ()

    def __repr__(self) -> str:
        """Show only the number, as it is written in an expression such as `2 * Mean()`."""
        return super().__repr__().removeprefix("_Constant(weight=").removesuffix(")")

    def update(self, reward: Array, statistic: Any) -> Any:
        """Return the empty tuple, since a constant needs no summary of the rewards."""
        return ()

    def post(self, statistic: Any) -> Array:
        """Return the constant `weight`, whatever the rewards were."""
        return self.weight


class _OfChannel(Aggregator):
    """The aggregator `inner`, applied to one `channel` of the reward. `Aggregator.of` makes it."""

    inner: Aggregator
    channel: str = static()

    def __repr__(self) -> str:
        """Show the call that builds this aggregator, as in `Mean().of('speed')`."""
        inner = f"({self.inner!r})" if isinstance(self.inner, _Combination) else repr(self.inner)
        return f"{inner}.of({self.channel!r})"

    @property
    def init(self) -> Any:
        return self.inner.init

    def update(self, reward: Any, statistic: Any) -> Any:
        """Update the inner aggregator's summary `statistic` with the entry `reward[channel]`."""
        return self.inner.update(reward[self.channel], statistic)

    def post(self, statistic: Any) -> Array:
        return self.inner.post(statistic)

    @property
    def _channels(self) -> tuple[str, ...]:
        return (self.channel,)

    @property
    def _sharp(self) -> bool:
        return self.inner._sharp

    @property
    def _affine(self) -> bool:
        return self.inner._affine

    def _smoothed(self, reward: Any, statistic: Any, width: Array | None) -> Any:
        return self.inner._smoothed(reward[self.channel], statistic, width)

    def _mix(self, mean: Mean) -> Any:
        return self.inner._mix(mean)


class _Combination(Aggregator):
    """The sum, difference, product or quotient of two aggregators' scores: `left <symbol> right`.

    Its statistic is the pair of their statistics.
    """

    left: Aggregator
    right: Aggregator
    symbol: str = static()

    def __post_init__(self) -> None:
        """Raise InputError if over 128 terms are combined, or only one side names a channel.

        A number needs no channel. The parameters' batch axes must broadcast too.
        """
        if self._terms > _MOST_TERMS:
            raise InputError(
                f"Arithmetic can combine at most {_MOST_TERMS} aggregators and numbers. Write one "
                "Aggregator whose statistic is an array."
            )
        super().__post_init__()
        for plain, other in ((self.left, self.right), (self.right, self.left)):
            if plain._channels is None and other._channels:
                raise InputError(
                    f"{other!r} reads a channel, so {plain!r} needs one too: add .of(name)."
                )

    @property
    def _terms(self) -> int:
        """How many aggregators and numbers are combined."""
        return sum(x._terms if isinstance(x, _Combination) else 1 for x in (self.left, self.right))

    @property
    def _channels(self) -> tuple[str, ...] | None:
        """The names of the reward channels that either side scores, or None for a plain reward."""
        left, right = self.left._channels, self.right._channels
        return None if left is None or right is None else tuple(dict.fromkeys(left + right))

    def __repr__(self) -> str:
        """Show the arithmetic expression, with brackets only where they are needed."""

        def side(part: Aggregator, loose: str) -> str:
            """Show one operand, in brackets if its own operator is one of those in `loose`."""
            needs_brackets = isinstance(part, _Combination) and part.symbol in loose
            return f"({part})" if needs_brackets else repr(part)

        left, right = _BRACKETED[self.symbol]
        return f"{side(self.left, left)} {self.symbol} {side(self.right, right)}"

    @property
    def init(self) -> Any:
        """The pair of the two sides' summaries of an empty sequence of rewards."""
        return self.left.init, self.right.init

    def update(self, reward: Array, statistic: Any) -> Any:
        """Update each side's summary of the later rewards with `reward`, and return the pair."""
        return self.left.update(reward, statistic[0]), self.right.update(reward, statistic[1])

    def post(self, statistic: Any) -> Array:
        """Score each side from its half of the pair `statistic`, and apply the operator."""
        return _OPERATORS[self.symbol](self.left.post(statistic[0]), self.right.post(statistic[1]))

    @property
    def _sharp(self) -> bool:
        return self.left._sharp or self.right._sharp

    @property
    def _affine(self) -> bool:
        return self.left._affine and self.right._affine

    def _smoothed(self, reward: Array, statistic: Any, width: Array | None) -> Any:
        return (
            self.left._smoothed(reward, statistic[0], width),
            self.right._smoothed(reward, statistic[1], width),
        )

    def _mix(self, mean: Mean) -> Any:
        """Average each side's summary of later rewards by that side's rule, and return the pair.

        `mean(f)` gives the expectation of `f(pair of summaries)` over a step's outcomes or actions.
        """

        def side(i: int) -> Mean:
            """Return the expectation `mean`, restricted to entry `i` of the pair of summaries."""
            return lambda f, *rows: mean(lambda both, *rows: f(both[i], *rows), *rows)

        return self.left._mix(side(0)), self.right._mix(side(1))


def _tried(name: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)`, or raise InputError saying that the user's `name` failed."""
    try:
        return function(*arguments)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{name} fails on the statistic init ({type(error).__name__}: "
            f"{str(error).partition(chr(10))[0]}). Write it with jax.numpy, as in jnp.maximum."
        ) from error


@jax.jit
def _fold_each(aggregator: Aggregator, rewards: Any, lengths: Array) -> Array:
    """Return the score of each sequence in `rewards`, [..., T], up to its entry of `lengths`."""
    channels, structure = jax.tree.flatten(rewards)

    def score(one: Aggregator) -> Array:
        """Return the score of every sequence under `one`, an aggregator with no batch axes."""

        def sequence(length: Array, *own: Array) -> Array:
            """Score the first `length` rewards of one sequence, given as an array per channel."""
            return fold(one, jax.tree.unflatten(structure, own), length)

        signature = f"(){',(t)' * len(channels)}->()"
        return jnp.vectorize(sequence, signature=signature)(lengths, *channels)

    return aggregator._over_batch(score)
