"""A separate fit for each of many subjects or data sets."""

import dataclasses
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Unpack

import numpy as np
import pandas as pd

from irlnx.agent import Agent
from irlnx.data import Demonstrations, Preferences
from irlnx.errors import ConvergenceWarning, InputError
from irlnx.estimation.batches import estimate_each
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.options import Options
from irlnx.likelihood.specification import Specification
from irlnx.planning.likelihood import check_data
from irlnx.progress import Progress
from irlnx.results import integration
from irlnx.results.batch import FitBatch
from irlnx.results.notes import on_coding
from irlnx.tables.episodes import EpisodeLabels
from irlnx.tables.labels import spelling
from irlnx.worlds import MDP, SampledWorld

Member = Demonstrations | Preferences

_CHECKED = 3
"""For how many members the integral over continuous actions is checked."""


def fit_many(
    mdp: MDP | SampledWorld,
    demos: Member | Sequence[Member] | Mapping[Any, Member],
    model: Any,
    agent: Agent,
    *,
    learn: Iterable[str] = (),
    progress: bool | None = None,
    **options: Unpack[Options],
) -> FitBatch:
    """Fit each subject or data set by itself, all in one batch.

    A member that fails is marked in the table, with one warning for all, and the rest go on.

    Args:
        mdp: The world.
        demos: `Demonstrations` or `Preferences` with subjects, or a list or mapping of either.
        model: As for `fit`.
        agent: As for `fit`.
        learn: As for `fit`.
        progress: As for `fit`.
        **options: The other keywords of `fit`, whose defaults hold for each member by itself.

    >>> fits = fit_many(task.mdp, demos, model, agent)
    >>> len(fits.table), fits[7].converged
    (20, True)
    """
    spec, names, members = _batch_specification(mdp, demos, model, agent, learn, options)
    with Progress(progress) as report:
        found = estimate_each(spec, members, report)
        while finer := _refined(FitBatch(spec, names, found, members)):
            spec, found = finer, estimate_each(finer, members, report)
    if failed := [name for name, x in zip(names, found, strict=True) if not x.converged]:
        warnings.warn(
            f"{len(failed):,} of {len(names):,} fits did not converge, such as that of "
            f"{failed[0]!r}. The notes in .table say why.",
            ConvergenceWarning,
            stacklevel=2,
        )
    for note in on_coding(*spec.conditions[0][:3]):
        warnings.warn(note, stacklevel=2)
    return FitBatch(spec, names, found, members)


def _refined(batch: FitBatch) -> Specification | None:
    """Return the batch's model with as many nodes of continuous actions as its members need.

    It is None if they need no more. Only the members with the narrowest policies are checked.
    """
    spec = batch._spec
    if not integration.applies(spec):
        return None
    densities = [x.log_likelihood / x.n_decisions for x in batch._estimates]
    points = spec.conditions[0].world._box.points
    for i in np.argsort(np.negative(densities))[:_CHECKED]:
        finding = batch[batch._names[i]]._finding
        if finer := integration.refined(finding.study, finding.typical(), finding.action_error):
            world = finer.conditions[0].world
            if world._box.points > points:
                points = world._box.points
                spec = dataclasses.replace(
                    spec, conditions=(spec.conditions[0]._replace(world=world),)
                )
    return None if spec is batch._spec else spec


def _batch_specification(
    mdp: Any, demos: Any, model: Any, agent: Agent, learn: Iterable[str], options: Options
) -> tuple[Specification, pd.Index, list[Any] | None]:
    """Check the arguments of `fit_many`, and describe the model that each member is fitted with.

    A member is one subject, or one of a list or mapping of data sets.

    Returns:
        The specification of a fit to all the data together, the members' names, and each member's
        decisions if they were given one by one.
    """
    if isinstance(mdp, Sequence | Mapping):
        raise InputError(
            "fit_many fits all its members in one world. For a reward in each of several worlds, "
            "call irlnx.fit on each. For one reward in them all, use irlnx.fit_shared."
        )
    if not isinstance(demos, Sequence | Mapping):
        check_data(mdp, demos)
        spec = Specification.of([Condition(mdp, demos, model, agent)], learn, **options)
        demos._groups("subject")
        return spec, demos.subjects.rename("subject"), None
    named = dict(demos if isinstance(demos, Mapping) else enumerate(demos))
    if len(set(map(spelling, named))) < max(len(named), 1):
        raise InputError("Pass at least one Demonstrations, and give each a name of its own.")
    names = pd.Index(list(named), tupleize_cols=False)
    members = list(named.values())
    for name, one in named.items():
        try:
            check_data(mdp, one)
        except InputError as error:
            raise InputError(f"Member {name!r}: {error}") from None
    kind = type(members[0])
    if any(type(one) is not kind for one in members):
        raise InputError("Some members are demonstrations, and some preferences. Fit them apart.")
    members = kind._in_common(members)
    if all(one.n_episodes for one in members):
        owner = np.arange(len(members)).repeat([len(one._labels()) for one in members])
        weights = None
        if any(one._weighted for one in members):
            weights = np.concatenate([_episode_weights(one) for one in members])
        labels = EpisodeLabels(pd.RangeIndex(len(owner)), names, owner, weights)
        whole = kind._joined(members, labels)
    else:
        # Counts cannot be joined into episodes. The longest gives the shape of them all.
        longest = max(members, key=lambda one: one._steps)
        whole = longest._with(_decisions=None, _episode_labels=None)
    return Specification.of([Condition(mdp, whole, model, agent)], learn, **options), names, members


def _episode_weights(demos: Member) -> np.ndarray:
    """Return each episode's sampling weight, or ones if it has none."""
    owners = demos._labels()
    return np.ones(len(owners)) if owners.weights is None else owners.weights
