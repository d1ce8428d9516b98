"""The arguments of a population's fit, checked, and the vector of parameters that they define."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import pandas as pd
from scipy import sparse

from irlnx.data import Demonstrations
from irlnx.errors import InputError, check_choice, check_count
from irlnx.estimation.clusters import Clusters
from irlnx.estimation.dynamics import FirstStage
from irlnx.likelihood.options import Settings
from irlnx.likelihood.parameters import ParameterSpace
from irlnx.likelihood.population.covariates import designs, patterns
from irlnx.likelihood.population.formulas import Design
from irlnx.likelihood.population.links import Link
from irlnx.likelihood.population.model import Group, Moved, Places, Shares
from irlnx.likelihood.specification import Specification, as_names
from irlnx.likelihood.units import needs_clusters
from irlnx.worlds import MDP

SHARE = "share"
"""The key in `covariates` for the shares of classes."""

MOST_CLASSES, MOST_EFFECTS, MOST_DRAWS = 20, 30, 100_000

_INSIDE = 1e-7
"""How far a correlation is kept from -1 and 1, where its derivatives are infinite."""


class Entry(NamedTuple):
    """One number in the vector.

    Attributes:
        name: What results call it.
        link: Its range.
        start: Where a fit starts.
        scale: The change in it that matters.
        is_open: Whether it is searched on a log scale, and so never reaches its low end.
        is_searched: Whether it is a parameter of an agent's kind, with a range to search.
        term: For a coefficient, the parameter and the term of its formula.
    """

    name: str
    link: Link
    start: float
    scale: float = 1.0
    is_open: bool = False
    is_searched: bool = False
    term: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Population:
    """The arguments of `fit_population`.

    Attributes:
        classes: For each class by name, the fit of everyone as that class. A lone one is named "".
        by_class: The parameters of which each class has its own.
        designs: Each formula's design, by the name of its parameter.
        varying: The parameters that have a random effect.
        correlated: Whether those are.
        positive: Weights of the reward that differ on a log scale.
        draws: The points of the integral for each subject, if the caller chose.
    """

    classes: Mapping[str, Specification]
    by_class: tuple[str, ...]
    designs: Mapping[str, Design]
    varying: tuple[str, ...]
    correlated: bool
    positive: tuple[str, ...]
    draws: int | None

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
        positive: Iterable[str] = (),
        draws: int | None = None,
    ) -> Self:
        """A checked specification. If there is `one_reward`, the classes share its parameters."""
        check_count("The number of classes", len(classes), most=MOST_CLASSES)
        for spec in classes.values():
            spec.check_plain("A population")
        demos = next(iter(classes.values())).conditions[0].demos
        demos._groups("subject")
        varying, shared = as_names(varying, "varying"), as_names(shared, "shared")
        positive = as_names(positive, "positive")
        for keyword, given, needs, needed in (
            ("subjects", subjects is not None, "covariates", covariates),
            ("trials", trials is not None, "covariates", covariates),
            ("correlated", correlated, "varying", varying),
            ("draws", draws is not None, "varying", varying),
        ):
            if given and not needed:
                raise InputError(f"{keyword}= does nothing without {needs}=. Add that, or drop it.")
        known = {name: None for spec in classes.values() for name in spec.unknowns}
        rewards = {name: None for spec in classes.values() for name in spec._of_reward}
        entries = [x for spec in classes.values() for x in spec.names]
        for keyword, names, allowed in (
            ("varying", varying, [*known, *entries]),
            ("covariates", covariates or (), [*known, *entries, *[SHARE] * (len(classes) > 1)]),
            ("shared", shared, known),
            ("positive", positive, rewards),
        ):
            for name in names:
                if name not in allowed and any(
                    name in x.conditions[0].agent.params for x in classes.values()
                ):
                    raise InputError(f"{name!r} is in {keyword}=, so add it to learn= too.")
                check_choice(f"parameter in {keyword}=", name, dict.fromkeys(allowed))
        if SHARE in known and SHARE in (covariates or ()):
            raise InputError(
                f"In covariates=, {SHARE!r} is the classes' share. Rename the feature."
            )
        common = [*shared, *(rewards if one_reward else ())]
        found = cls(
            classes,
            tuple(name for name in known if name not in common and len(classes) > 1),
            designs(covariates, demos, subjects, trials),
            varying,
            bool(correlated),
            positive,
            None if draws is None else check_count("draws", draws, 3, MOST_DRAWS),
        )
        found.groups, found.shares, found.weights  # noqa: B018 (they raise if they cannot be made)
        return found

    @property
    def settings(self) -> Settings:
        """How to search, and which errors to compute."""
        return next(iter(self.classes.values())).settings

    @property
    def mdp(self) -> MDP:
        """The world."""
        return next(iter(self.classes.values())).conditions[0].mdp

    @property
    def demos(self) -> Demonstrations:
        """The decisions."""
        return next(iter(self.classes.values())).conditions[0].demos

    @functools.cached_property
    def owner(self) -> np.ndarray:
        """Each episode's subject."""
        return self.demos._groups("subject")

    @functools.cached_property
    def weights(self) -> np.ndarray:
        """Each subject's sampling weight. As in a pooled fit, the average decision has 1."""
        owners = self.demos._episodes()[1]
        if owners.weights is None:
            return np.ones(self.owner.max() + 1)
        found = owners.weights[np.unique(self.owner, return_index=True)[1]]
        differs = owners.weights != found[self.owner]
        if differs.any():
            episode = differs.argmax()
            raise InputError(
                f"Subject {owners.frame([episode])['subject'][0]} has several sampling weights. A "
                "population samples whole subjects, so give each one weight."
            )
        return found / owners.weights[self.demos._episodes()[0].episode].mean()

    @property
    def weighting_effect(self) -> float:
        """How many times as large the weights make a likelihood ratio, where the model is true."""
        return float(self.weights @ self.weights / self.weights.sum())

    @property
    def clusters(self) -> Clusters | None:
        """The subjects, if the errors are to come from the variation between them."""
        if needs_clusters(self.settings.covariance, [self.demos]):
            return Clusters.of_subjects(self.weights)
        return None

    @functools.cached_property
    def first_stage(self) -> FirstStage | None:
        """The world of each group, if the errors allow for its being estimated."""
        specs = list(self.classes.values())
        stages: list[Any] = [specs[group.classes[0]].first_stage for group in self.groups]
        if stages[0] is None:
            return None
        return FirstStage([self.mdp] * len(stages), [x.solvers[0] for x in stages])

    def episodes(self, group: Group) -> sparse.csr_array:
        """The counts of a group's model in each episode, without sampling weights."""
        spec = list(self.classes.values())[group.classes[0]]
        return spec.units.counts("episode", weighted=False)

    @functools.cached_property
    def covariates(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct rows of all covariates but the shares', and which each episode has.

        They are centred, so that the intercept is that of a real subject and is well determined.
        """
        matrices = (x.matrix for name, x in self.designs.items() if name != SHARE)
        return patterns([(x - x.mean()).to_numpy() for x in matrices], len(self.owner))

    @functools.cached_property
    def average_covariates(self) -> np.ndarray:
        """Each subject's mean of those."""
        distinct, pattern = self.covariates
        return pd.DataFrame(distinct[pattern]).groupby(self.owner).mean().to_numpy(np.float64)

    @functools.cached_property
    def _vector(self) -> "_Vector":
        return _Vector(self)

    @property
    def entries(self) -> list[Entry]:
        """Every number in the vector."""
        return self._vector.entries

    @property
    def groups(self) -> tuple[Group, ...]:
        """The classes, with those that can be solved as one batch together."""
        return self._vector.groups

    @property
    def places(self) -> list[np.ndarray]:
        """For each class, where its own parameters are in the vector."""
        pairs = (zip(x.classes, x.places.entries, strict=True) for x in self.groups)
        return [at for _, at in sorted(itertools.chain(*pairs), key=lambda pair: pair[0])]

    @property
    def spreads(self) -> list[int]:
        """Where the spreads of the random effects are in the vector."""
        return sorted({int(i) for group in self.groups for i in group.places.spreads.flat})

    @property
    def shares(self) -> Shares:
        """The chances of the classes."""
        return self._vector.shares

    @functools.cached_property
    def space(self) -> ParameterSpace:
        """The ranges of the entries."""
        _, links, start, scale, is_open, searched, _ = zip(*self.entries, strict=True)
        low, high = np.array(links).T
        # What differs on a logit scale must stay off both ends, where that is infinite.
        moved = {i for x in self.groups for one in x.moved for i in x.places.entries[:, one.entry]}
        inset = np.isin(np.arange(len(low)), list(moved)) & (high < np.inf)
        low, high = (
            x + sign * inset * self.settings.margin / 10 for x, sign in ((low, 1), (high, -1))
        )
        ends = tuple((i, i + 1) for i in np.flatnonzero(searched & (low < high)).tolist())
        start = np.clip(start, low, high)
        return ParameterSpace(low, high, np.array(is_open), np.array(scale), start, ends, (), ())


class _Vector:
    """Lays out the vector, a class at a time. Classes that name an entry alike share it."""

    def __init__(self, population: Population) -> None:
        self.population, self.entries = population, list[Entry]()
        self._at: dict[str, int] = {}
        widths = {k: x.matrix.shape[1] for k, x in population.designs.items() if k != SHARE}
        ends = np.cumsum(list(widths.values()), dtype=int).tolist()
        self._columns = {
            k: (end - n, end) for (k, n), end in zip(widths.items(), ends, strict=True)
        }
        groups: list[Group] = []
        for position, (name, spec) in enumerate(population.classes.items()):
            new = self._class(position, name, spec)
            alike = [i for i, old in enumerate(groups) if _alike(old, new)]
            if not alike:
                groups.append(new)
                continue
            old = groups[alike[0]]
            places = jax.tree.map(lambda *x: np.concatenate(x), old.places, new.places)
            groups[alike[0]] = old._with(places=places, classes=old.classes + new.classes)
        self.groups, self.shares = tuple(groups), self._shares()

    def _add(self, entry: Entry) -> int:
        at = self._at.setdefault(entry.name, len(self.entries))
        if at == len(self.entries):
            self.entries.append(entry)
        elif self.entries[at].link != entry.link:
            raise InputError(f"The classes cannot share {entry.name!r}: its range differs in each.")
        return at

    def _class(self, position: int, label: str, spec: Specification) -> Group:
        population, space = self.population, spec.objective.space
        places = spec.layout.unpack(np.arange(space.size))
        stems = {
            int(i): k for k, x in places.items() for leaf in jax.tree.leaves(x) for i in leaf.flat
        }
        entries, moved, coefficients, effects = [], [], [], list[tuple[str, float]]()
        # Shared parameters come first, so that the classes can share their correlations too.
        for i in sorted(stems, key=lambda i: stems[i] in population.by_class):
            keys = (spec.names[i], stems[i]) if space.estimated[i] else ()
            formula = next((key for key in keys if key in population.designs), None)
            varies = any(key in population.varying for key in keys)
            name = spec.names[i] + f"[{label}]" * (stems[i] in population.by_class)
            entry = _entry(name, space, i, stems[i] in population.positive, bool(formula or varies))
            entries.append((i, self._add(entry)))
            if formula or varies:
                unit = 1.0 if entry.link.name else entry.scale
                columns = self._columns[formula] if formula else (0, 0)
                moved.append(Moved(i, entry.link, columns, len(effects) if varies else None))
                coefficients.append(self._coefficients(name, formula, unit))
                effects += [(name, unit)] * varies
        check_count("The number of random effects", len(effects), 0, MOST_EFFECTS)
        spreads = [self._add(Entry(f"spread({x})", Link(), 1.0)) for x, _ in effects]
        correlations = [
            self._add(Entry(f"correlation({a}, {b})", Link(_INSIDE - 1, 1 - _INSIDE), 0.0))
            for i, (b, _) in enumerate(effects if population.correlated else ())
            for a, _ in effects[:i]
        ]
        found = [at for _, at in sorted(entries)], tuple(coefficients), spreads, correlations
        rows = jax.tree.map(lambda x: np.array([x], int), Places(*found), is_leaf=_is_list)
        units = np.array([unit for _, unit in effects])
        return Group(spec.objective.models[0], rows, units, tuple(moved), (position,))

    def _coefficients(self, name: str, formula: str | None, unit: float) -> list[int]:
        if formula is None or formula not in self.population.designs:
            return []
        matrix, terms, _ = self.population.designs[formula]
        return [
            self._add(
                Entry(f"{name}:{column}", Link(), 0.0, unit / x.std(), term=f"{formula}:{term}")
            )
            for (column, x), term in zip(matrix.items(), terms, strict=True)
        ]

    def _shares(self) -> Shares:
        population = self.population
        x = np.ones((population.owner.max() + 1, 1))
        if SHARE in population.designs:
            matrix = population.designs[SHARE].matrix
            by_subject = (matrix - matrix.mean()).groupby(population.owner)
            for column in matrix.columns[(by_subject.nunique() > 1).any()]:
                raise InputError(
                    f"A subject has one class, and {column} differs between their trials. Give the "
                    "shares covariates of subjects alone."
                )
            x = np.hstack([x, by_subject.first()])
        names = [f"{SHARE}[{label}]" for label in list(population.classes)[1:]]
        for name in (name for name in names if name in self._at):
            raise InputError(f"{name!r} is the name of a class's share. Rename the feature.")
        places = [
            [self._add(Entry(k, Link(), 0.0)), *self._coefficients(k, SHARE, 1)] for k in names
        ]
        return Shares(np.array(places, int).reshape(len(names), x.shape[1]), x)


def _is_list(x: Any) -> bool:
    return isinstance(x, list)


def _entry(name: str, space: ParameterSpace, i: int, positive: bool, moved: bool) -> Entry:
    """One of a class's own parameters. If it is `moved`, its unbounded scale must stay finite."""
    low, high, start, scale = (
        float(x[i]) for x in (space.low, space.high, space.start, space.scale)
    )
    is_open, searched = bool(space.open_low[i]), (i, i + 1) in space.searched
    if positive and space.estimated[i]:
        low, start = 0.0, max(start, scale)
    if (moved or positive) and low > -np.inf and high == np.inf:
        is_open, start = True, start if start > low else low + 0.1
    return Entry(name, Link(low, high), start, scale, is_open, searched)


def _alike(one: Group, other: Group) -> bool:
    """Whether two classes are the same model, whatever values their learnt parameters start at."""

    def fixed(group: Group) -> Any:
        model = group.model
        learnt = {name: np.zeros(shape) for name, _, shape in model.learnt}
        return jax.tree.flatten((model._with(agent=model.agent._with_params(learnt)), group.units))

    (leaves, structure), (others, theirs) = fixed(one), fixed(other)
    same = structure == theirs and one.moved == other.moved
    return same and all(a is b or np.array_equal(a, b) for a, b in zip(leaves, others, strict=True))
