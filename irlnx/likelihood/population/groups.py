"""From the vector of a population's parameters to those of one subject, in each class."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float, Integer

from irlnx.likelihood.links import Link
from irlnx.pytree import AnyArray, Node, array_module, static


class Moved(NamedTuple):
    """One of a class's own parameters that differs between subjects.

    Attributes:
        entry: Its position among the class's own parameters.
        link: Its unbounded scale.
        formula: The key of its formula in `covariates`, if it has one.
        columns: Where its covariates begin and end, in a row of them all.
        effect: Its place among the random effects, if it has one.
    """

    entry: int
    link: Link
    formula: str | None
    columns: tuple[int, int]
    effect: int | None


class Places(NamedTuple):
    """The positions in the vector of a class's parameters, with a leading axis for C classes.

    Attributes:
        entries: Its own P parameters, as a subject with average covariates has them.
        coefficients: For each parameter that is `Moved`, the coefficients of its covariates.
        spreads: The standard deviations of its D random effects, in the group's `units`. Their
            signs are free, since at a bound of zero the integral's error would make a kink.
        correlations: The effects' partial correlations, row by row below the diagonal; or none.
    """

    entries: Integer[AnyArray, "*C P"]
    coefficients: tuple[Integer[AnyArray, "*C _"], ...]
    spreads: Integer[AnyArray, "*C D"]
    correlations: Integer[AnyArray, "*C pairs"]


class Group(Node):
    """C latent classes with one form of model, and the map from the fit's vector to a subject's.

    The classes differ only in their parameters' values, and so are solved as one batch.

    Attributes:
        places: Where their parameters are in the vector.
        units: The size of each random effect at a spread of 1.
        moved: Those of a class's own parameters that differ between subjects.
        classes: Their positions among all classes.
    """

    places: Places
    units: Float[AnyArray, " D"]
    moved: tuple[Moved, ...] = static()
    classes: tuple[int, ...] = static()

    def centres(self, params: Any, x: Float[AnyArray, "*N X"]) -> list[Float[AnyArray, "*N C"]]:
        """Return the mean, at covariates `x`, of each parameter that differs between subjects.

        Each is on its unbounded scale, such as log k: an intercept plus x'b, with no random effect.
        `params` is the population's vector.
        """
        return [
            one.link.unbounded(params[self.places.entries[:, one.entry]])
            + (x[..., None, slice(*one.columns)] * params[at]).sum(-1)
            for one, at in zip(self.moved, self.places.coefficients, strict=True)
        ]

    def means(self, params: Any, x: Float[AnyArray, "*N X"]) -> Float[AnyArray, "*N C D"]:
        """Return the mean, at covariates `x`, of each of the D parameters with a random effect.

        They are on their unbounded scales, such as log k. `params` is the population's vector.
        """
        pairs = zip(self.moved, self.centres(params, x), strict=True)
        found = [centre for one, centre in pairs if one.effect is not None]
        xp = array_module(params)
        if not found:
            return xp.zeros((*x.shape[:-1], len(self.classes), 0), x.dtype)
        return xp.stack(found, -1)

    def spreads(self, params: Any) -> Float[AnyArray, "C D"]:
        """Return each class's standard deviations of its random effects, which may be negated.

        The fit leaves their signs free. `params` is the population's vector.
        """
        return self.units * params[self.places.spreads]

    def correlation_root(self, params: Any) -> Float[AnyArray, "C D D"]:
        """Return the lower Cholesky factor of the random effects' correlation matrix."""
        xp = array_module(params)
        size = len(self.units)
        below = np.tri(size, k=-1, dtype=bool)
        eye = np.eye(size, dtype=bool)
        if not self.places.correlations.size:
            return eye[None].repeat(len(self.classes), 0)
        partial = params[self.places.correlations][:, below.cumsum().reshape(eye.shape) - 1] * below
        # Each row has length 1, of which an entry takes its share of what those before it left.
        kept = xp.sqrt(1 - partial**2)
        return (partial + eye) * xp.cumprod(kept, -1) / kept

    def cholesky(self, params: Any) -> Float[AnyArray, "C D D"]:
        """Return L, such that the random effects are L z for a standard normal z."""
        return self.spreads(params)[..., None] * self.correlation_root(params)

    def own(
        self, params: Array, x: Float[Array, " X"], effects: Float[Array, "C D R"] | None = None
    ) -> Float[Array, "CR P"]:
        """Return one subject's parameter vector in each of C classes, at each of R random effects.

        `params` is the population's vector, and `x` has the subject's covariates. `effects` are
        added on the unbounded scale; None stands for one effect of zero. The C * R rows of the
        result are the batch of a solve.
        """
        shape = (len(self.classes), 1 if effects is None else effects.shape[-1])
        common = params[self.places.entries].T[..., None]
        common = jnp.broadcast_to(common, (len(common), *shape))
        moved = {}
        for one, centre in zip(self.moved, self.centres(params, x), strict=True):
            effect = 0 if one.effect is None or effects is None else effects[:, one.effect]
            moved[one.entry] = jnp.broadcast_to(one.link.bounded(centre[:, None] + effect), shape)
        # Joined from slices, since the gradient of an update in place would be a scatter.
        parts = list[Array]()
        done = 0
        for entry in sorted(moved):
            parts += [common[done:entry], moved[entry][None]]
            done = entry + 1
        return jnp.concatenate([*parts, common[done:]]).reshape(len(common), -1).T

    def members(
        self, params: np.ndarray, x: Float[np.ndarray, "N X"], z: Float[np.ndarray, "N #C D"]
    ) -> Float[np.ndarray, "N C P"]:
        """Return the parameter vector of each of N subjects in each of C classes, in NumPy.

        `params` is the population's vector, and `x` has the subjects' covariates. `z` has standard
        normal values, which `cholesky` turns into their random effects.
        """
        effects = (self.cholesky(params) @ z[..., None])[..., 0]
        found = np.tile(params[self.places.entries], (len(x), 1, 1))
        for one, centre in zip(self.moved, self.centres(params, x), strict=True):
            effect = 0 if one.effect is None else effects[..., one.effect]
            found[..., one.entry] = one.link.bounded(centre + effect)
        return found


class Shares(Node):
    """The chance of each class, as a multinomial logit with the first class as its reference.

    Attributes:
        places: For each other class, where its intercept and coefficients are in the vector.
        x: For each subject, a 1 and then their covariates.
    """

    places: Integer[AnyArray, "others X"]
    x: Float[AnyArray, "N X"]

    def log_priors(self, params: Any) -> Float[AnyArray, "N C"]:
        """Return the log of each subject's chance of each class, before their data are seen."""
        xp = array_module(params)
        logits = xp.pad((self.x[:, None] * params[self.places]).sum(-1), ((0, 0), (1, 0)))
        logits = logits - logits.real.max(1, keepdims=True)
        return logits - xp.log(xp.exp(logits).sum(1, keepdims=True))
