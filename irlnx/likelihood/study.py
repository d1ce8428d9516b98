"""What estimators and results need to know of a likelihood, however its subjects differ."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Float, Integer

from irlnx.errors import InputError, check_choice
from irlnx.likelihood.links import Link
from irlnx.likelihood.objective import Objective
from irlnx.likelihood.options import Settings
from irlnx.likelihood.parameters import ParameterSpace, flattened, started_at, with_entries
from irlnx.likelihood.units import Clusters
from irlnx.pytree import array_module, is_traced

if TYPE_CHECKING:
    from irlnx.likelihood.specification import Condition, Specification


class People(NamedTuple):
    """M weighted subjects who stand for one latent class, under each of N vectors of parameters.

    Attributes:
        spec: The class.
        params: Each member's own parameters, laid out as the class has them.
        weights: The share of the whole population that each member stands for.
        kind: Which distinct row of covariates each member has.
        kind_of_episode: The same for each episode of the evidence, or None if there is one row.
        frequency: The share of the whole population that has each row, or likewise None.
    """

    spec: Specification
    params: Float[np.ndarray, "N M _"]
    weights: Float[np.ndarray, "N M"]
    kind: Integer[np.ndarray, " M"]
    kind_of_episode: Integer[np.ndarray, " episodes"] | None = None
    frequency: Float[np.ndarray, " kinds"] | None = None


class Study:
    """A model and the evidence to fit it to, with the way in which subjects differ, if they do.

    A `Specification` is a study whose subjects are all alike, and a `Population` one whose subjects
    differ. Either has a *vector* of P parameters, in the form that suits a fit. `report` turns it
    into the R *reported* numbers that a paper would print.

    Attributes:
        classes: Each class of subjects by name. If there is only one, its name is `""`.
        settings: How to search, and which errors to compute.
        conditions: The first class's world, model and agent for each set of evidence.
        names: A name for each entry of the vector.
        space: The range and starting value of each entry.
        objective: The likelihood, without any random effects.
        places: For each class, the positions in the vector of its own parameters.
        labels: A name for each reported number.
        positions: For each name in a result's `params`, where it lies among the reported numbers.
        rows: The reported numbers that a result's table has, in order.
        links: The range of each reported number.
        fixed: The values that the study itself holds fixed, beside those that its classes hold.
        constants: The parameters of agents that were given in `fixed=`, by name.
        switching: As for a `Population`. It is None unless the classes are modes that switch.
    """

    classes: Mapping[str, Specification]
    settings: Settings
    conditions: tuple[Condition, ...]
    names: pd.Index
    space: ParameterSpace
    objective: Objective
    places: list[np.ndarray]
    labels: pd.Index
    positions: dict[str, Any]
    rows: np.ndarray
    links: Link
    fixed: Mapping[str, Any]
    constants: dict[str, Any]
    switching: Any = None

    def report(self, params: Any) -> Any:
        """Convert the vector that is fitted into the numbers that a result's table reports.

        By default they are the same. `params` may be a JAX array, or a complex NumPy one, as the
        delta method needs.
        """
        return params

    def unreport(self, values: Any) -> Any:
        """Convert the numbers that a result reports back to the vector. It inverts `report`."""
        return values

    def people(
        self, vectors: Float[np.ndarray, "N P"], most: int, every_kind: bool = False
    ) -> list[People]:
        """Return up to `most` weighted subjects for each latent class, with their own parameters.

        A weighted sum over them gives a population mean, under each of the N `vectors`. With
        `every_kind`, each distinct row of covariates has a member, even if that takes more.
        """
        raise NotImplementedError

    def in_precision(self, dtype: Any) -> "Study":
        """Return the same study with solvers that are chosen for this dtype."""
        raise NotImplementedError

    def clusters(self) -> Clusters | None:
        """Return the counts of each subject or episode, or None if errors are not clustered."""
        raise NotImplementedError

    def term_conditions(self) -> list[tuple[Specification, Condition]]:
        """Return, for each term of the objective, the latent class and the condition it scores."""
        raise NotImplementedError

    @property
    def scales(self) -> list[str]:
        """The names of the parameters that have covariates or random effects, as in `"log k"`.

        Each is prefixed by the scale on which subjects differ in it, unless that is its own.
        """
        return []

    @property
    def evidence(self) -> list[Any]:
        """The data that are fitted: the `Demonstrations` or `Evidence` of each condition."""
        return [condition.evidence for condition in self.conditions]

    @functools.cached_property
    def is_weight_of_network(self) -> np.ndarray:
        """A mask of the reported numbers that get no standard error, such as a network's weights.

        Summaries leave them out.
        """
        found = np.zeros(len(self.labels), bool)
        for spec, at in zip(self.classes.values(), self.places, strict=True):
            found[at] = ~spec.space.has_error
        return found

    def by_name(self, values: Any) -> dict[str, Any]:
        """Split a flat array with an entry for each reported number into a dict by parameter.

        Each value has its parameter's own shape, and a NumPy scalar becomes a float.
        """

        def taken(at: np.ndarray) -> Any:
            """Return the entries of `values` at these positions, with a NumPy scalar as a float."""
            return float(values[at]) if isinstance(values[at], np.floating) else values[at]

        return {name: jax.tree.map(taken, at) for name, at in self.positions.items()}

    def vector_of(self, params: Mapping[str, Any], keyword: str, whole: bool = True) -> Any:
        """Pack parameters by name into the vector that is fitted. The values may be traced.

        What `fixed=` holds stays held. Another value for it is refused, unless it is traced.

        Args:
            params: The values, as a result's `params` has them.
            keyword: The argument by which the caller passed them, which errors name.
            whole: Whether every parameter that is estimated must be given. If not, the others
                take their starting values.
        """
        start = self.report(np.asarray(self.space.start))
        fixed = set(self.fixed).union(*(spec.fixed for spec in self.classes.values()))
        held = self.by_name(start) | self.constants
        values = start
        missing = np.zeros(len(self.labels), bool)
        missing[self.rows] = whole
        for name, value in params.items():
            check_choice(f"parameter in {keyword}", name, held)
            given = self._entries_of(name, value, held[name], keyword)
            if name not in fixed:
                at = flattened(self.positions[name])
                values = with_entries(values, at, given)
                missing[at] = False
            elif not is_traced(given) and not np.allclose(given, flattened(held[name])):
                raise InputError(
                    f"{keyword}[{name!r}] is not the value at which fixed= holds it. Leave it out "
                    "of one of the two."
                )
        if missing.any():
            raise InputError(f"{keyword} has no value for {self.labels[missing][0]!r}. Add one.")
        return self.unreport(with_entries(start, self.rows, values[self.rows]))

    def _entries_of(self, name: str, value: Any, example: Any, keyword: str) -> Any:
        """Flatten a caller's `value` of a parameter, which must be numbers shaped like `example`.

        A Series or a DataFrame is matched to the parameter's states and actions by its labels.
        """
        if isinstance(value, pd.Series | pd.DataFrame):
            unknowns = {k: x for spec in self.classes.values() for k, x in spec.unknowns.items()}
            unknown = unknowns.get(name) or unknowns.get(name.rpartition("[")[0])
            if unknown is not None:
                value = started_at({name: unknown}, {name: value}, keyword)[name].start
        if isinstance(example, np.ndarray):
            value = array_module(*jax.tree.leaves(value)).asarray(value)
        shape = jax.tree.map(np.shape, example)
        if jax.tree.map(np.shape, value) != shape or flattened(value).dtype.kind not in "iuf":
            raise InputError(f"{keyword}[{name!r}] must be numbers, with the shape {shape}.")
        return flattened(value)

    def row_positions(self, names: Any) -> np.ndarray:
        """Return the index in `labels` of each of these `names` of rows of a result's table.

        Given None, it takes all rows but a network's weights. It raises InputError for an unknown
        name.
        """
        if names is None:
            return self.rows[~self.is_weight_of_network[self.rows]]
        known = self.labels[self.rows]
        for name in pd.Index(names).difference(known):
            check_choice("parameter", name, known)
        return self.labels.get_indexer(names)
