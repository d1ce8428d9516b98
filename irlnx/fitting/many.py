"""One model fitted to each of many subjects or data sets, as one compiled batch."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd

from irlnx.errors import ConvergenceWarning, InputError, choices
from irlnx.fitting.estimate import Options, inputs_for
from irlnx.fitting.inputs import Arm, Inputs
from irlnx.fitting.report import Finding, parameter_notes
from irlnx.fitting.result import FitResult
from irlnx.fitting.search import findings, in_turns
from irlnx.likelihood import check_data, counts_for
from irlnx.model import MDP, Agent, Demonstrations
from irlnx.model.labels import spelling
from irlnx.progress import Progress
from irlnx.rewards import RewardModel


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FitBatch(Mapping[Any, FitResult]):
    """What `fit_many` returns: each member's `FitResult` by name, and a `table` of them all."""

    _inputs: Inputs
    _names: pd.Index
    _found: Sequence[Finding]
    _demos: Sequence[Demonstrations] | None

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {spelling(name): i for i, name in enumerate(self._names)}

    def __getitem__(self, name: Any) -> FitResult:
        if (i := self._places.get(spelling(name))) is None:
            raise KeyError(f"There is no fit for {name!r}. {choices(name, self._names)}")
        (arm,) = self._inputs.arms
        demos = (
            self._demos[i] if self._demos else arm.demos._only(arm.demos._groups("subject") == i)
        )
        inputs = dataclasses.replace(self._inputs, arms=(arm._replace(demos=demos),))
        return FitResult(inputs, self._found[i])

    @functools.cached_property
    def table(self) -> pd.DataFrame:
        """A row for each member: its estimates, `se(name)` for each, and how the fit went."""
        free, found = self._inputs.problem.space.loose, self._found
        names = self._inputs.names[free].tolist()
        agents = [self._inputs.arms[0].agent]
        numbers = np.array([[*x.natural[free], *x.stderr[free]] for x in found])
        table = pd.DataFrame(numbers, self._names, names + [f"se({name})" for name in names])
        facts = {
            name: [getattr(x, name) for x in found]
            for name in ("log_likelihood", "n_decisions", "converged")
        }
        notes = [
            " ".join([*x.notes, *parameter_notes(names, x.status[free], agents)]) for x in found
        ]
        return pd.concat([table, pd.DataFrame(facts | {"notes": notes}, self._names)], axis=1)

    def __repr__(self) -> str:
        return repr(self.table)

    def _repr_html_(self) -> str:
        return self.table.to_html(max_rows=20)


def fit_many(
    mdp: MDP,
    demos: Demonstrations | Sequence[Demonstrations] | Mapping[Any, Demonstrations],
    model: RewardModel,
    agent: Agent,
    *,
    learn: Iterable[str] = (),
    progress: bool | None = None,
    **options: Unpack[Options],
) -> FitBatch:
    """A separate fit for each subject in `demos`, or for each of a list or mapping of them.

    A member that fails is marked in the table, with one warning for all, and the rest go on.
    Keywords are `fit`'s; `covariance="cluster"` clusters by episode.
    """
    inputs, names, members = batch_inputs(mdp, demos, model, agent, learn, options)
    whole, (part,) = inputs.arms[0].demos, inputs.problem.parts
    tallies = None if whole.subjects is None else inputs.tallies("subject")

    def counts(at: slice) -> Any:
        if tallies is not None:
            return tallies[at].toarray()
        with inputs.precision():
            tables = [counts_for(part.stage, x, inputs.dtype) for x in (members or [])[at]]
            return np.array(tables).reshape(len(tables), -1)

    clusters = None
    if inputs.covariance == "cluster":
        episodes, owner = inputs.tallies("episode"), whole._groups("subject")
        clusters = [episodes[owner == i] for i in range(len(names))]
    found: list[Finding] = []
    with Progress(progress) as report:
        for problems in in_turns(inputs, counts, len(names)):
            found += findings(inputs, problems, report, clusters and clusters[len(found) :])
    if failed := [name for name, x in zip(names, found, strict=True) if not x.converged]:
        warnings.warn(
            f"{len(failed):,} of {len(names):,} fits did not converge, such as that of "
            f"{failed[0]!r}. The notes in .table say why.",
            ConvergenceWarning,
            stacklevel=2,
        )
    return FitBatch(inputs, names, found, members)


def batch_inputs(
    mdp: MDP, demos: Any, model: RewardModel, agent: Agent, learn: Iterable[str], options: Options
) -> tuple[Inputs, pd.Index, list[Demonstrations] | None]:
    """The inputs for all the data together, the members' names, and the members if given apart."""
    if not isinstance(demos, Sequence | Mapping):
        inputs = inputs_for([Arm(mdp, demos, model, agent)], learn, options)
        demos._groups("subject")
        return inputs, demos.subjects.rename("subject"), None
    named = dict(demos if isinstance(demos, Mapping) else enumerate(demos))
    if len(set(map(spelling, named))) < max(len(named), 1):
        raise InputError("Pass at least one Demonstrations, and give each a name of its own.")
    names, members = pd.Index(list(named), tupleize_cols=False), list(named.values())
    for name, one in named.items():
        try:
            check_data(mdp, one)
        except InputError as error:
            raise InputError(f"Member {name!r}: {error}") from None
    if all(one.n_episodes for one in members):
        whole = Demonstrations._joined(members, names)
    else:
        # Counts cannot be joined into episodes. The longest gives the shape of them all.
        longest = max(members, key=lambda one: one._steps)
        whole = longest._with(_decisions=None, _roster=None)
    return inputs_for([Arm(mdp, whole, model, agent)], learn, options), names, members
