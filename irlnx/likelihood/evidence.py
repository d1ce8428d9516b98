"""Evidence of the user's own kind, such as wages or response times, and its likelihood term."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import Float, Integer

from irlnx.agent import Agent
from irlnx.attributes import Constant, OpenNode
from irlnx.data.grouping import Grouped
from irlnx.errors import InputError, check_choice, check_type
from irlnx.likelihood.curvature import Curvature, of_independent_outcomes
from irlnx.likelihood.parameters import Layout
from irlnx.likelihood.terms import Hints, Term
from irlnx.pytree import AnyArray, keep_full_precision, member, static
from irlnx.rewards import Unknown
from irlnx.tables.episodes import EpisodeLabels
from irlnx.tables.labels import spelling


class Model(NamedTuple):
    """One subject's model, at one set of values of the parameters.

    Attributes:
        mdp: The world.
        params: The value of each parameter of the fit and of the agent, by name.
        reward: The reward [S, A] at those values. In a sampled world, S counts its `observations`.
        agent: The agent at those values.
    """

    mdp: Any
    params: dict[str, Any]
    reward: Any
    agent: Agent


class Evidence(Grouped, OpenNode):
    """Base class of observations other than choices. Each row of a table is one observation.

    A subclass defines `log_probability`, and `unknowns` if it has parameters of its own. It goes
    where demonstrations go, alone or in a list with them, in `fit`, `fit_shared`,
    `fit_population`, `compare`, `posterior` and `Problem`.

    Args:
        table: A DataFrame, or a mapping of arrays whose first axes have one length. Its columns of
            numbers are what `log_probability` can read.
        subject: The column that says whose each row is; by default `subject`, if there is one.
        weight: A column with each row's sampling weight, if they have any.

    >>> from jax.scipy.stats import norm
    >>> class Wages(Evidence):
    ...     def unknowns(self, mdp):
    ...         return {"sigma": Unknown(1.0, low=0.0)}
    ...     def log_probability(self, row, model):
    ...         return norm.logpdf(row["wage"], model.params["skill"], model.params["sigma"])
    >>> Wages({"wage": [2.1, 1.7], "subject": ["ann", "bo"]})
    Wages(2 rows)
    """

    _columns: dict[str, Any]
    _episode_labels: EpisodeLabels | None = static()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        keep_full_precision(cls, "log_probability")

    def __init__(
        self, table: Any, *, subject: str | None = None, weight: str | None = None
    ) -> None:
        check_type("table", table, pd.DataFrame | Mapping, "a DataFrame, or a dict of arrays")
        columns = {str(name): _as_array(x) for name, x in table.items()}
        lengths = {len(x) if x.ndim else 0 for x in columns.values()}
        if len(lengths) != 1 or 0 in lengths:
            raise InputError("The columns of the table must have one length, of at least 1.")
        if subject is None and "subject" in columns:
            subject = "subject"
        numbers = {name: x for name, x in columns.items() if x.dtype.kind in "biuf"}
        if not numbers:
            raise InputError("The table has no column of numbers. Turn what was seen into one.")
        labels = _labels_of_rows(columns, subject, weight)
        vars(self).update(_columns=numbers, _episode_labels=labels)

    def unknowns(self, mdp: Any) -> dict[str, Unknown]:
        """Return the parameters that this evidence adds to the reward's and the agent's."""
        return {}

    def log_probability(self, row: Mapping[str, Array], model: Model) -> Float[Array, ""]:
        """Return the log of the probability, or density, of one row. Compute with `jax.numpy`.

        Args:
            row: The row's value in each column of numbers.
            model: The world as `mdp`, and the row's subject's `params`, `reward` and `agent`.
                Whatever is computed from these alone, such as `irlnx.policy`, is computed once
                for all of a subject's rows.
        """
        raise InputError(f"{type(self).__name__} must define log_probability(self, row, model).")

    @property
    def n_decisions(self) -> int:
        """How many rows there are."""
        return len(self._labels())

    @property
    def _episode_of(self) -> np.ndarray:
        """The position of each row's episode. Each row is an episode of its own."""
        return np.arange(self.n_decisions)  # Each row is an episode of its own.

    @property
    def _observed(self) -> Any:
        """The table's columns of numbers, by which two sets of evidence are compared."""
        return self._columns

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.n_episodes or 0:,} rows)"


def _as_array(column: Any) -> np.ndarray:
    """Return a column as a NumPy array, with NaN for the missing numbers of a nullable dtype."""
    array = np.asarray(column)
    if array.dtype == object and pd.api.types.is_numeric_dtype(getattr(column, "dtype", object)):
        return column.to_numpy(float, na_value=np.nan)
    return array


def _labels_of_rows(
    columns: Mapping[str, np.ndarray], subject: str | None, weight: str | None
) -> EpisodeLabels:
    """Return each row's episode label, subject and sampling weight, from a table's `columns`.

    `subject` and `weight` name columns, or are None. Episodes are labelled by the column `episode`
    if there is one. Raise InputError if a subject is missing or a weight is not above zero.
    """
    count = len(next(iter(columns.values())))
    episodes = pd.Index(columns["episode"]) if "episode" in columns else pd.RangeIndex(count)
    subjects = owner = weights = None
    if subject is not None:
        check_choice("column in subject=", subject, columns)
        whose = pd.Series(columns[subject])
        if whose.isna().any():
            raise InputError(f"Row {whose.isna().argmax()} has no subject. Fill it in, or drop it.")
        owner = pd.factorize(whose.map(spelling))[0]
        subjects = pd.Index(whose)[np.unique(owner, return_index=True)[1]]
    if weight is not None:
        check_choice("column in weight=", weight, columns)
        weights = np.asarray(pd.to_numeric(columns[weight], errors="coerce"), float)
        wrong = ~((weights > 0) & (weights < np.inf))
        if wrong.any():
            raise InputError(f"The weight of row {wrong.argmax()} must be a number above 0.")
    return EpisodeLabels(episodes, subjects, owner, weights)


class _Row(dict):
    """One row of an `Evidence`, which says what is wrong if it is asked for a column it lacks."""

    def __missing__(self, name: str) -> None:
        """Raise InputError, which lists the columns that the row does have."""
        check_choice("column of numbers", name, self)


class RowTerm(Term):
    """The part of a likelihood that scores the rows of a user's `Evidence` table.

    Its outcomes [1, N] are the N rows, each of which is seen once.

    Attributes:
        evidence: The evidence, without its labels.
        world: The world, which is compiled in as a constant if `log_probability` uses it.
        layout: Where each named parameter lies in the vector.
    """

    evidence: Evidence
    world: Constant = static()
    layout: Layout = static()

    @property
    def hints(self) -> Hints:
        # Nothing is known of the user's function, so it may have kinks.
        return Hints(work=self.shape[1], has_kinks=True, keeps_kinks=True)

    def indices(self, evidence: Evidence) -> np.ndarray:
        """Return 0 to N - 1, since each of the N rows of `evidence` is an outcome of its own."""
        return np.arange(evidence.n_decisions)

    def log_probabilities(self, params: Float[Array, "*B P"]) -> Float[Array, "1 N *B"]:
        """Call the user's `log_probability` on each row, under the model at `params`."""
        if params.ndim > 1:
            return jax.vmap(self.log_probabilities, out_axes=-1)(params)
        agent = self.agent_at(params)
        named = agent.params | self.layout.unpack(params)
        model = Model(self.world.value, named, self.reward_at(params), agent)
        rows = self.evidence._columns
        found = jax.vmap(lambda row: self.evidence.log_probability(_Row(row), model))(rows)
        return jnp.asarray(found, params.dtype)[None]

    def curvature(self, counts: Float[Array, "1 N"], params: Array, hessian: bool) -> Curvature:
        return of_independent_outcomes(
            lambda x: self.log_probabilities(x)[0], counts[0], params, hessian
        )

    @property
    def separable(self) -> bool:
        """True, since each row can be scored without the others."""
        return True

    def in_columns(self, columns: Integer[AnyArray, " K"]) -> Self:
        """Return the term of only the K rows of the evidence at the positions `columns`."""
        evidence = self.evidence._with(_columns=member(self.evidence._columns, columns))
        return self._with(evidence=evidence, shape=(1, len(columns)))

    def in_world(self, world: Any, select: Any) -> Self:
        return super().in_world(world, select)._with(world=Constant(world))

    def check(self, start: Float[Array, " P"]) -> None:
        """Raise InputError unless each row has one finite log-probability at the start of a fit."""
        name = f"{type(self.evidence).__name__}.log_probability"
        try:
            found = np.asarray(jax.jit(RowTerm.log_probabilities)(self, start))[0]
        except (KeyError, jax.errors.JAXTypeError) as error:
            raise InputError(
                f"{name} failed with {type(error).__name__}: {str(error).splitlines()[0]}. Compute "
                f"with jax.numpy, and read only the parameters {list(self.layout.names)}."
            ) from error
        if found.ndim > 1:
            raise InputError(f"{name} gives shape {found.shape[1:]} for a row. Sum it to a number.")
        if not np.isfinite(found).all():
            row = int(np.argmin(np.isfinite(found)))
            raise InputError(
                f"{name} is {found[row]} for row {row}, at the starting values. Drop the row if "
                "it has a missing value, or pass another start=."
            )
