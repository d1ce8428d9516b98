"""A model of subjects who differ: by covariates, by random effects, and by latent class."""

# The base class declares plain attributes, and some are computed here when first needed.
# mypy: disable-error-code="override"

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from irlnx.errors import InputError, check_choice, check_count
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.links import Link
from irlnx.likelihood.objective import outcome_slices
from irlnx.likelihood.options import Settings, as_names
from irlnx.likelihood.parameters import ParameterSpace
from irlnx.likelihood.penalties import RidgePenalty, own_penalty
from irlnx.likelihood.population import reported
from irlnx.likelihood.population.covariates import designs, patterns
from irlnx.likelihood.population.formulas import Design
from irlnx.likelihood.population.groups import Group, Shares
from irlnx.likelihood.population.mixture import Mixture
from irlnx.likelihood.population.people import representatives
from irlnx.likelihood.population.switches import SWITCH, covariates_of_switches
from irlnx.likelihood.population.switching import Switching
from irlnx.likelihood.population.vector import SHARE, Entry, VectorLayout
from irlnx.likelihood.specification import Specification
from irlnx.likelihood.study import People, Study
from irlnx.likelihood.terms import Term
from irlnx.likelihood.units import Clusters, all_episodes, needs_clusters
from irlnx.pytree import array_module
from irlnx.tables.episodes import EpisodeLabels

MOST_CLASSES = 20
MOST_DRAWS = 100_000


@dataclasses.dataclass(frozen=True, eq=False)
class Population(Study):
    """A model of subjects who differ by covariates, random effects or latent class, and its data.

    It holds the checked arguments of `fit_population`, or of a hierarchical `posterior`. The vector
    has the parameters of a subject with average covariates, signed spreads, partial correlations
    and log-odds. `reported.py` turns those into the numbers of a table.

    Attributes:
        classes: For each class by name, the model of everyone as that class.
        by_class: The parameters of which each class has its own.
        designs: Each formula's design, by the name of its parameter.
        varying: The parameters that have a random effect.
        correlated: Whether the random effects are correlated.
        draws: The points of the integral for each subject, if the caller chose.
        fixed: The rows of the table that are held at a value, but for those that the classes hold.
        switching: If the class may change from one decision to the next, what the chance of that
            depends on, with a row for each state. The classes are then called modes.
    """

    classes: Mapping[str, Specification]
    by_class: tuple[str, ...]
    designs: Mapping[str, Design]
    varying: tuple[str, ...]
    correlated: bool
    draws: int | None
    fixed: Mapping[str, float] = dataclasses.field(default_factory=dict)
    switching: pd.DataFrame | None = None

    @classmethod
    def of(
        cls,
        classes: Mapping[str, Specification],
        one_reward: bool,
        *,
        varying: Iterable[str] = (),
        correlated: bool = False,
        covariates: Mapping[str, str] | None = None,
        subjects: Any = None,
        trials: Any = None,
        shared: Iterable[str] = (),
        draws: int | None = None,
        switching: Any = False,
    ) -> Self:
        """Check how subjects are said to differ, and return the population.

        If there is `one_reward`, the classes share its parameters. They always share those of
        evidence of the user's own. The keywords are those of `fit_population`.
        """
        check_count("The number of classes", len(classes), most=MOST_CLASSES)
        specs = list(classes.values())
        if specs[0].settings.stops_early:
            raise InputError(
                "batch_size= and held_out= take decisions one by one, and a population's "
                "likelihood is of all of a subject's together. Drop those, and use penalty=."
            )
        varying = as_names(varying, "varying")
        shared = as_names(shared, "shared")
        switching = covariates_of_switches(switching, specs[0].conditions[0].world)
        if switching is not None:
            _check_can_switch(specs, varying)
        elif len(classes) > 1 and all(x.subjects is None for x in specs[0].evidence):
            raise InputError(
                "These data have no subjects, and a class is a subject's. Name that column with "
                "subject= where they are read, as in Demonstrations.from_table. If each subject "
                "has one episode, pass that column as both episode= and subject=. For modes that "
                "change within an episode, pass switching=True."
            )
        elif varying or len(classes) > 1:
            specs[0].units.groups("subject")  # It raises if the subjects are not named.
        for keyword, given, needs, needed in (
            ("subjects", subjects is not None, "covariates", covariates),
            ("trials", trials is not None, "covariates", covariates),
            ("correlated", correlated, "varying", varying),
            ("draws", draws is not None, "varying", varying),
        ):
            if given and not needed:
                raise InputError(f"{keyword}= does nothing without {needs}=. Add that, or drop it.")
        formulas = designs(covariates, all_episodes(specs[0].evidence), subjects, trials)
        known = {name: None for spec in specs for name in spec.unknowns}
        entries = [name for spec in specs for name in spec.names]
        shares = [SHARE] if len(classes) > 1 else []
        _check_names(specs, "varying", varying, [*known, *entries])
        _check_names(specs, "covariates", formulas, [*known, *entries, *shares])
        _check_names(specs, "shared", shared, known)
        if SHARE in known and SHARE in formulas:
            raise InputError(
                f"In covariates=, {SHARE!r} is the classes' share. Rename the feature."
            )
        apart = {key for spec in specs for x in spec.conditions for key in spec.learnt(x)}
        if not one_reward:
            apart.update(name for spec in specs for name in spec.of_reward)
        by_class = tuple(x for x in known if x in apart and x not in shared and len(classes) > 1)
        draws = None if draws is None else check_count("draws", draws, 3, MOST_DRAWS)
        return cls(classes, by_class, formulas, varying, bool(correlated), draws, {}, switching)

    @functools.cached_property
    def settings(self) -> Settings:
        """How to search, and which errors to compute. All classes have the same settings."""
        return self.specs[0].settings

    @functools.cached_property
    def conditions(self) -> tuple[Condition, ...]:
        """Each set of evidence, with the first class's world, reward model and agent for it."""
        return self.specs[0].conditions

    @functools.cached_property
    def constants(self) -> dict[str, Any]:
        """The values of the agents' parameters that `fixed=` holds in any class, by name."""
        return {name: x for spec in self.specs for name, x in spec.constants.items()}

    @property
    def specs(self) -> list[Specification]:
        """The `Specification` of each latent class, in order."""
        return list(self.classes.values())

    def suffix(self, name: str, label: str) -> str:
        """Return what follows a parameter's name in the class `label`: nothing if it is shared."""
        return f"[{label}]" if name in self.by_class else ""

    @functools.cached_property
    def episodes(self) -> EpisodeLabels:
        """The labels of the episodes of every set of evidence."""
        return all_episodes(self.evidence)

    @functools.cached_property
    def owner(self) -> np.ndarray:
        """The index of each episode's subject. With no subjects, each episode stands for one."""
        episodes = self.episodes
        return np.arange(len(episodes)) if episodes.subjects is None else episodes.owner

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """Each subject's sampling weight, scaled so that the mean over decisions is 1.

        It raises InputError if a subject's episodes have different weights.
        """
        given = self.episodes.weights
        if given is None:
            return np.ones(self.owner.max() + 1)
        found = given[np.unique(self.owner, return_index=True)[1]]
        differs = given != found[self.owner]
        if differs.any():
            subject = self.episodes.frame([differs.argmax()])["subject"][0]
            raise InputError(
                f"Subject {subject} has several sampling weights. A population samples whole "
                "subjects, so give each one weight."
            )
        by_decision = np.concatenate([x._labels().weights[x._episode_of] for x in self.evidence])
        return found / by_decision.mean()

    def clusters(self) -> Clusters | None:
        """Return each subject as a cluster of their own, or None if errors are not clustered."""
        if not needs_clusters(self.settings.covariance, self.evidence):
            return None
        # The likelihood has one outcome for each subject, so each cluster holds one.
        return Clusters(sparse.diags_array(self.weights, format="csr"), self.weights)

    @functools.cached_property
    def covariates(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct rows of the design matrices, and the index of each episode's row.

        The matrices are side by side, without that of the classes' shares. They are centred, so
        that the intercept is that of a real subject and is well determined.
        """
        matrices = (x.matrix for name, x in self.designs.items() if name != SHARE)
        return patterns([(x - x.mean()).to_numpy() for x in matrices], len(self.owner))

    @functools.cached_property
    def average_covariates(self) -> np.ndarray:
        """For each subject, the mean of `covariates` over their episodes."""
        distinct, pattern = self.covariates
        return pd.DataFrame(distinct[pattern]).groupby(self.owner).mean().to_numpy(np.float64)

    @functools.cached_property
    def _vector(self) -> VectorLayout:
        """The layout of the vector of parameters: its entries, and which each class uses."""
        return VectorLayout(self)

    @property
    def entries(self) -> list[Entry]:
        """The name, range and start of each entry of the vector of parameters."""
        return self._vector.entries

    @property
    def groups(self) -> tuple[Group, ...]:
        """The latent classes, in groups that have one form of model and so share a solve."""
        return self._vector.groups

    @property
    def shares(self) -> Shares:
        """The multinomial logit that gives each subject's prior chance of each latent class."""
        return self._vector.shares

    @property
    def switches(self) -> Any:
        """The `Switches` that give the chance of a change of mode, or None if there is none."""
        return self._vector.switches

    @property
    def switch_names(self) -> list[str]:
        """The name of the chance of each switch, such as `"switch[explore, drink]"`, if any."""
        pairs = itertools.permutations(() if self.switching is None else self.classes, 2)
        return [f"{SWITCH}[{before}, {after}]" for before, after in pairs]

    @property
    def switch_intercepts(self) -> np.ndarray:
        """The positions in the vector of the log-odds behind each of those chances."""
        return np.zeros(0, int) if self.switching is None else self.switches.places[..., 0].ravel()

    @property
    def unit(self) -> str:
        """What the likelihood has one outcome for: each `"subject"`, or else each `"episode"`."""
        return "episode" if self.episodes.subjects is None else "subject"

    @property
    def dimensions(self) -> int:
        """The most random effects that any class has."""
        return max(len(group.units) for group in self.groups)

    @functools.cached_property
    def names(self) -> pd.Index:
        """The name of each entry of the vector of parameters, such as `k[naive]` or `spread(k)`."""
        return pd.Index([entry.name for entry in self.entries], name="parameter")

    @functools.cached_property
    def places(self) -> list[np.ndarray]:
        """For each latent class, the positions of its model's parameters in the vector."""
        found = {
            i: at for x in self.groups for i, at in zip(x.classes, x.places.entries, strict=True)
        }
        return [found[i] for i in range(len(self.classes))]

    @functools.cached_property
    def is_spread(self) -> np.ndarray:
        """A mask of the vector's entries that are standard deviations of random effects."""
        at = [i for group in self.groups for i in group.places.spreads.flat]
        return np.isin(np.arange(len(self.entries)), at)

    @functools.cached_property
    def is_reported_as_it_is(self) -> np.ndarray:
        """A mask of the vector's entries that a result reports unchanged, but for unit and sign.

        The others are correlations, and the intercepts of log-odds and of parameters with
        covariates. What is reported for those depends on several entries.
        """
        found = np.ones(len(self.entries), bool)
        found[self.shares.places[:, 0]] = False
        found[self.switch_intercepts] = False
        for group in self.groups:
            with_covariates = [one.entry for one in group.moved if one.formula is not None]
            found[group.places.entries[:, with_covariates]] = False
            found[group.places.correlations] = False
        return found

    @functools.cached_property
    def space(self) -> ParameterSpace:
        """The range, scale and start of each entry of the vector, with those in `fixed` held."""
        entries = pd.DataFrame(self.entries)
        low, high = np.array([entry.link[:2] for entry in self.entries]).T
        # What differs on a logit scale must stay off both ends, where that is infinite.
        moved = {i for x in self.groups for one in x.moved for i in x.places.entries[:, one.entry]}
        inset = (entries.index.isin(moved) & (high < np.inf)) * self.settings.margin / 10
        low, high = low + inset, high - inset
        searched = np.flatnonzero(entries["is_searched"] & (low < high)).tolist()
        space = ParameterSpace(
            low=low,
            high=high,
            open_low=entries["is_open"].to_numpy(),
            scale=entries["scale"].to_numpy(float),
            start=np.clip(entries["start"].to_numpy(float), low, high),
            searched=tuple((i, i + 1) for i in searched),
            weights=(),
            defaults=(),
        )
        return space.fixing(reported.held_entries(self, space))

    @functools.cached_property
    def terms(self) -> tuple[Term, ...]:
        """The likelihood's terms: for each group of like classes, one for each set of evidence."""
        return tuple(x for g in self.groups for x in self.specs[g.classes[0]].terms_by_subject)

    def term_conditions(self) -> list[tuple[Specification, Condition]]:
        return [x for g in self.groups for x in self.specs[g.classes[0]].term_conditions()]

    @functools.cached_property
    def episode_counts(self) -> list[sparse.csr_array]:
        """For each of `terms`, a sparse matrix [episodes, outcomes] of unweighted counts.

        It has a row for every episode of every set of evidence.
        """
        found = []
        for group in self.groups:
            spec = self.specs[group.classes[0]]
            counts = spec.units.counts("episode", weighted=False)
            found += [counts[:, at] for at in outcome_slices(spec.terms)]
        return found

    @functools.cached_property
    def penalty(self) -> Any:
        """The penalty on the vector, if there is one. A shared parameter is charged for once."""
        if callable(function := self.specs[0].penalty):
            with self.settings.precision():
                return own_penalty(function, self, self.space.start)
        strength = np.zeros(len(self.entries))
        for spec, at in zip(self.specs, self.places, strict=True):
            strength[at] = spec.ridge
        return RidgePenalty(strength) if strength.any() else None

    @functools.cached_property
    def objective(self) -> Mixture:
        """The subjects' likelihood, with classes summed out and any random effects at zero."""
        return self.mixture(*self.covariates, self.owner)

    def mixture(self, x: np.ndarray, pattern: np.ndarray, unit: np.ndarray) -> Mixture:
        """Build the likelihood given any random effects. The arguments are `Mixture.of`'s."""
        kind = Mixture if self.switching is None else Switching
        return kind.of(self, x, pattern, unit)

    def unpack(self, params: Any) -> dict[str, Any]:
        """Convert the fitted vector into a dict of the parameters as a result reports them."""
        return self.by_name(self.report(params))

    def report(self, params: Any) -> Any:
        """Convert the vector that is fitted into the numbers that a result's table reports.

        Intercepts are moved to covariates of zero, spreads are made positive, partial correlations
        become plain ones, and any classes' mean shares and chances of switching are appended.
        """
        return reported.values(self, params)

    def unreport(self, values: Any) -> Any:
        return reported.vector(self, values)

    @functools.cached_property
    def labels(self) -> pd.Index:
        """The name of each reported number: the vector's `names`, then any shares and switches."""
        shares = [f"{SHARE}[{label}]" for label in self.classes if len(self.classes) > 1]
        return pd.Index([*self.names, *shares, *self.switch_names], name="parameter")

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """The positions in `labels` of the rows of a result's table, in order.

        They are the estimated entries, then the classes' shares, then their log-odds if those have
        covariates, and last the chances of switching and their coefficients.
        """
        log_odds = self.shares.places.ravel()
        shares, chances = np.split(
            np.arange(len(self.names), len(self.labels)), [len(self.classes)]
        )
        of_switches = np.zeros(0, int) if self.switching is None else self.switches.places.ravel()
        estimated = np.flatnonzero(self.space.estimated)
        found = [np.setdiff1d(estimated, [*log_odds, *of_switches])]
        if self.space.estimated[log_odds].any():
            found.append(shares)
        if SHARE in self.designs:
            found.append(np.intersect1d(estimated, log_odds))
        coefficients = np.setdiff1d(np.intersect1d(estimated, of_switches), self.switch_intercepts)
        return np.concatenate(
            [*found, chances[self.space.estimated[self.switch_intercepts]], coefficients]
        )

    @functools.cached_property
    def positions(self) -> dict[str, Any]:
        """For each name in a result's `params`, the positions of its entries in `labels`."""
        found = {}
        for (label, spec), at in zip(self.classes.items(), self.places, strict=True):
            for name, own in spec.layout.positions.items():
                found[name + self.suffix(name, label)] = jax.tree.map(at.__getitem__, own)
        others = np.setdiff1d(np.arange(len(self.labels)), np.concatenate(self.places))
        others = np.setdiff1d(others, self.switch_intercepts)
        if SHARE not in self.designs:
            others = np.setdiff1d(others, self.shares.places)
        return found | {self.labels[i]: i for i in others}

    @functools.cached_property
    def links(self) -> Link:
        """The map from each reported number's range onto the whole line, such as log or logit."""
        ranges = [entry.link[:2] for entry in self.entries]
        low, high = np.array(ranges + [(0.0, 1.0)] * (len(self.labels) - len(ranges))).T
        return Link(low, high)

    def mean_shares(self, params: Any) -> Any:
        """Return each latent class's share: its prior chance, in a weighted mean over subjects."""
        chances = array_module(params).exp(self.shares.log_priors(params))
        return (self.weights[:, None] * chances).sum(0) / self.weights.sum()

    @property
    def scales(self) -> list[str]:
        moved = (
            (one.link, self.entries[x.places.entries[0, one.entry]])
            for x in self.groups
            for one in x.moved
        )
        return list(dict.fromkeys(f"{link.name} {entry.stem}".strip() for link, entry in moved))

    @functools.cached_property
    def regressions(self) -> dict[str, tuple[int, np.ndarray, Design]]:
        """The regression of each parameter that has covariates, by its name, such as `"k[naive]"`.

        Each is the position of its intercept in the vector, those of its coefficients, and its
        design matrix.
        """
        found = {}
        for group in self.groups:
            for one, coefficients in zip(group.moved, group.places.coefficients, strict=True):
                for at, slopes in zip(
                    group.places.entries[:, one.entry], coefficients, strict=True
                ):
                    if one.formula is not None:
                        found[self.names[at]] = at, slopes, self.designs[one.formula]
        return found

    def in_precision(self, dtype: Any) -> Self:
        classes = {name: spec.in_precision(dtype) for name, spec in self.classes.items()}
        return dataclasses.replace(self, classes=classes)

    def people(self, vectors: np.ndarray, most: int, every_kind: bool = False) -> list[People]:
        return representatives(self, vectors, most, every_kind)

    def in_order(self, params: np.ndarray) -> np.ndarray:
        """Undo label switching: return the vector with interchangeable latent classes sorted.

        Classes with one form of model are put in rising order of their parameters, and their shares
        move with them, so the likelihood is unchanged. If `fixed` names a class, nothing is sorted.
        """
        if self.names_a_class(self.fixed):
            return params
        found = params.copy()
        shares = self.shares.places
        logits = np.vstack([np.zeros(shares.shape[1]), params[shares]])
        source = np.arange(len(self.classes))
        for group in self.groups:
            order = np.lexsort(params[group.places.entries].T[::-1])
            for at in jax.tree.leaves(group.places):
                found[at] = params[at[order]]
            source[list(group.classes)] = np.array(group.classes)[order]
        found[shares] = (logits[source] - logits[source[0]])[1:]
        if self.switching is not None:
            found[self.switches.places] = self.switches.renumbered(params, source)
        return found

    def names_a_class(self, names: Iterable[str]) -> bool:
        """Tell whether one of these names of parameters is of a particular class or switch."""
        marks = [*(f"[{label}]" for label in self.classes), *self.switch_names]
        return any(mark in name for mark in marks for name in names)


def _check_can_switch(specs: list[Specification], varying: tuple[str, ...]) -> None:
    """Raise InputError unless these classes can be modes that switch."""
    if len(specs) < 2:
        raise InputError(
            "switching= needs at least two modes. Pass them by name in place of the agent, as in "
            "{'explore': agent, 'drink': agent}, with a mapping of reward models if those differ."
        )
    first, *others = specs[0].evidence
    if others or not first._is_choices:
        raise InputError(
            "Modes switch along the episodes of one set of Demonstrations. Join several with "
            "Demonstrations.concatenate, and fit other evidence apart."
        )
    if varying:
        raise InputError(
            "Random effects cannot be integrated out beside switching modes. Drop varying=, and "
            "let subjects differ by covariates=."
        )


def _check_names(
    specs: list[Specification], keyword: str, names: Iterable[str], allowed: Iterable[str]
) -> None:
    """Raise InputError if any of the `names` given in the argument `keyword` is not `allowed`.

    If it is a parameter of an agent in `specs`, the message says to add it to `learn=`.
    """
    allowed = dict.fromkeys(allowed)
    for name in names:
        if name not in allowed and any(name in x.agent.params for s in specs for x in s.conditions):
            raise InputError(f"{name!r} is in {keyword}=, so add it to learn= too.")
        check_choice(f"parameter in {keyword}=", name, allowed)
