"""From the vector of a population's parameters to those of one subject, in each class."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Integer

from irlnx.likelihood.choices import ChoiceModel
from irlnx.likelihood.population.links import Link
from irlnx.pytree import AnyArray, Node, array_module, static


class Moved(NamedTuple):
    """One of a class's own parameters that differs between subjects.

    Attributes:
        entry: Its place among them.
        link: Its unbounded scale.
        columns: Where its covariates begin and end, in a row of them all.
        effect: Its place among the random effects, if it has one.
    """

    entry: int
    link: Link
    columns: tuple[int, int]
    effect: int | None


class Places(NamedTuple):
    """Where a class's parameters are in the vector. Those of several may be stacked.

    Attributes:
        entries: Its P own, as a subject with average covariates has them.
        coefficients: For each that is `Moved`, those of its covariates.
        spreads: Those of its D random effects, in units of their own. Their signs are free, since
            at a bound of zero the integral's error would make a kink, and trap the fit.
        correlations: Their partial correlations, row by row below the diagonal; or none.
    """

    entries: Integer[AnyArray, "*C P"]
    coefficients: tuple[Integer[AnyArray, "*C _"], ...]
    spreads: Integer[AnyArray, "*C D"]
    correlations: Integer[AnyArray, "*C pairs"]


class Group(Node):
    """C classes that differ only in their parameters' values, and so are one batch of a solve.

    Attributes:
        model: Their choices, given P parameters.
        places: Where theirs are.
        units: The size of each random effect at a spread of 1.
        moved: Which of them differ between subjects.
        classes: Their positions among all classes.
    """

    model: ChoiceModel
    places: Places
    units: Float[AnyArray, " D"]
    moved: tuple[Moved, ...] = static()
    classes: tuple[int, ...] = static()

    def centres(self, params: Any, x: Float[AnyArray, "*N X"]) -> list[Float[AnyArray, "*N C"]]:
        """Each moved parameter on its unbounded scale, at these covariates."""
        return [
            one.link.unbounded(params[self.places.entries[:, one.entry]])
            + (x[..., None, slice(*one.columns)] * params[at]).sum(-1)
            for one, at in zip(self.moved, self.places.coefficients, strict=True)
        ]

    def means(self, params: Any, x: Float[AnyArray, "*N X"]) -> Float[AnyArray, "*N C D"]:
        """The `centres` of those that have a random effect."""
        pairs = zip(self.moved, self.centres(params, x), strict=True)
        found = [centre for one, centre in pairs if one.effect is not None]
        xp = array_module(params)
        return (
            xp.stack(found, -1)
            if found
            else xp.zeros((*x.shape[:-1], len(self.classes), 0), x.dtype)
        )

    def spreads(self, params: Any) -> Float[AnyArray, "C D"]:
        """The standard deviations of the random effects, give or take their signs."""
        return self.units * params[self.places.spreads]

    def correlation_root(self, params: Any) -> Float[AnyArray, "C D D"]:
        """The Cholesky factor of their correlations."""
        xp, size = array_module(params), len(self.units)
        below, eye = np.tri(size, k=-1, dtype=bool), np.eye(size, dtype=bool)
        if not self.places.correlations.size:
            return eye[None].repeat(len(self.classes), 0)
        partial = params[self.places.correlations][:, below.cumsum().reshape(eye.shape) - 1] * below
        # Each row has length 1, of which an entry takes its share of what those before it left.
        kept = xp.sqrt(1 - partial**2)
        return (partial + eye) * xp.cumprod(kept, -1) / kept

    def cholesky(self, params: Any) -> Float[AnyArray, "C D D"]:
        """L, such that the random effects are L z for a standard normal z."""
        return self.spreads(params)[..., None] * self.correlation_root(params)

    def own(
        self, params: Array, x: Float[Array, " X"], effects: Float[Array, "C D R"] | None = None
    ) -> Float[Array, "CR P"]:
        """The parameters of a subject with these covariates, for each class and each of R draws."""
        shape = (len(self.classes), 1 if effects is None else effects.shape[-1])
        common = params[self.places.entries].T[..., None]
        common, moved = jnp.broadcast_to(common, (len(common), *shape)), {}
        for one, centre in zip(self.moved, self.centres(params, x), strict=True):
            effect = 0 if one.effect is None or effects is None else effects[:, one.effect]
            moved[one.entry] = jnp.broadcast_to(one.link.bounded(centre[:, None] + effect), shape)
        # Joined from slices, since the gradient of an update in place would be a scatter.
        parts, done = list[Array](), 0
        for entry in sorted(moved):
            parts, done = [*parts, common[done:entry], moved[entry][None]], entry + 1
        return jnp.concatenate([*parts, common[done:]]).reshape(len(common), -1).T


class Shares(Node):
    """The chance of each class, as a multinomial logit with the first class as its reference.

    Attributes:
        places: For each other class, where its intercept and coefficients are in the vector.
        x: For each subject, a 1 and then their covariates.
    """

    places: Integer[AnyArray, "others X"]
    x: Float[AnyArray, "N X"]

    def log_priors(self, params: Any) -> Float[AnyArray, "N C"]:
        """The log of each subject's chances, before their decisions are seen."""
        xp = array_module(params)
        logits = xp.pad((self.x[:, None] * params[self.places]).sum(-1), ((0, 0), (1, 0)))
        logits = logits - logits.real.max(1, keepdims=True)
        return logits - xp.log(xp.exp(logits).sum(1, keepdims=True))
