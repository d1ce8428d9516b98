"""The layout of a population's vector: each class's parameters, their differences, and shares."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from irlnx.errors import InputError, check_count
from irlnx.likelihood.links import Link
from irlnx.likelihood.parameters import flattened
from irlnx.likelihood.population.groups import Group, Moved, Places, Shares
from irlnx.likelihood.population.switches import SWITCH, Switches
from irlnx.likelihood.specification import Specification

if TYPE_CHECKING:
    from irlnx.likelihood.population.population import Population

SHARE = "share"
"""The key in `covariates` for the shares of classes."""

MOST_EFFECTS = 30

_INSIDE = 1e-7
"""How far a correlation is kept from -1 and 1, where its derivatives are infinite."""

_STAYS = 9
"""The odds of staying in a mode, where a fit starts."""

_LOG_ODDS = 3.0
"""The change that matters in the log-odds of a switch. It is the width of their default prior."""


class Entry(NamedTuple):
    """The name, range and starting value of one number in a population's vector of parameters.

    Attributes:
        name: What results call it, such as `"k[naive]:age"`.
        stem: The name without any class or index, such as `"k:age"`. A prior may go by that.
        link: Its range.
        start: Where a fit starts.
        scale: The change in it that matters.
        is_open: Whether it is searched on a log scale, and so never reaches its low end.
        is_searched: Whether a fit searches its whole range for other optima.
        term: For a coefficient, the parameter and the term of its formula.
        unit: What it is multiplied by to be reported. That is 1, but for some spreads.
    """

    name: str
    stem: str
    link: Link
    start: float
    scale: float = 1.0
    is_open: bool = False
    is_searched: bool = False
    term: str = ""
    unit: float = 1.0


class VectorLayout:
    """The layout of a population's vector of parameters, which is built one latent class at a time.

    Classes that give an entry the same name share it. The order of the entries is part of the
    format of saved files.

    Attributes:
        entries: Every number in the vector.
        groups: The classes, with those that can be solved as one batch together.
        shares: The chances of the classes.
        switches: The chances of switching between them, or None if nobody does.
    """

    def __init__(self, population: Population) -> None:
        """Add each class's entries and then the shares', and group the classes of one model."""
        self._population = population
        self._at = dict[str, int]()
        self.entries: list[Entry] = []
        self._columns = {}
        end = 0
        for name, design in population.designs.items():
            if name != SHARE:
                self._columns[name] = end, end + design.matrix.shape[1]
                end += design.matrix.shape[1]
        specs = list(population.classes.values())
        groups = list[Group]()
        for position, (label, spec) in enumerate(population.classes.items()):
            new = self._class(position, label, spec)
            alike = [i for i, x in enumerate(groups) if _alike(x, specs[x.classes[0]], new, spec)]
            if alike:
                old = groups[alike[0]]
                places = jax.tree.map(lambda *x: np.concatenate(x), old.places, new.places)
                groups[alike[0]] = old._with(places=places, classes=old.classes + new.classes)
            else:
                groups.append(new)
        self.groups = tuple(groups)
        self.shares = self._shares()
        self.switches = None if population.switching is None else self._switches()

    def _add(self, entry: Entry) -> int:
        """Return the position of the entry with this one's name, appending it if there is none.

        Raise InputError if the one that is there has another range.
        """
        at = self._at.setdefault(entry.name, len(self.entries))
        if at == len(self.entries):
            self.entries.append(entry)
        elif self.entries[at].link != entry.link:
            raise InputError(f"The classes cannot share {entry.name!r}: its range differs in each.")
        return at

    def _class(self, position: int, label: str, spec: Specification) -> Group:
        """Add one latent class's parameters, coefficients, spreads and correlations to the vector.

        Return a `Group` of that class alone, which says where they lie. `position` is the class's
        index, `label` its name, and `spec` its model.
        """
        population = self._population
        stems = {int(i): k for k, at in spec.layout.positions.items() for i in flattened(at)}
        entries = {}
        moved = []
        coefficients = []
        effects = list[Entry]()
        # Shared parameters come first, so that the classes can share their correlations too.
        for i in sorted(stems, key=lambda i: stems[i] in population.by_class):
            keys = (spec.names[i], stems[i]) if spec.space.estimated[i] else ()
            formula = next((key for key in keys if key in population.designs), None)
            varies = any(key in population.varying for key in keys)
            name = spec.names[i] + population.suffix(stems[i], label)
            entry = _own_entry(name, stems[i], spec, i, is_moved=bool(formula or varies))
            entries[i] = self._add(entry)
            if formula or varies:
                unit = 1.0 if entry.link.name else entry.scale
                columns = self._columns[formula] if formula else (0, 0)
                moved.append(
                    Moved(i, entry.link, formula, columns, len(effects) if varies else None)
                )
                coefficients.append(self._coefficients(name, formula, unit))
                if varies:
                    effects.append(entry._replace(unit=unit))
        check_count("The number of random effects", len(effects), 0, MOST_EFFECTS)
        spreads = [
            self._add(Entry(f"spread({x.name})", f"spread({x.stem})", Link(), 1.0, unit=x.unit))
            for x in effects
        ]
        correlations = self._correlations(effects) if population.correlated else []
        own = [entries[i] for i in sorted(entries)]
        places = Places(
            _row(own), tuple(map(_row, coefficients)), _row(spreads), _row(correlations)
        )
        return Group(places, np.array([x.unit for x in effects]), tuple(moved), (position,))

    def _coefficients(self, name: str, formula: str | None, unit: float) -> list[int]:
        """Add the regression coefficients of the parameter `name`, and return their positions.

        `formula` is the key of its formula in `covariates`. With none, nothing is added. `unit` is
        the size of a change in the parameter that matters, which sets the coefficients' scales.
        """
        if formula is None or formula not in self._population.designs:
            return []
        matrix, terms, _ = self._population.designs[formula]
        found = []
        for (column, x), term in zip(matrix.items(), terms, strict=True):
            entry = Entry(f"{name}:{column}", f"{formula}:{column}", Link(), 0.0, unit / x.std())
            found.append(self._add(entry._replace(term=f"{formula}:{term}")))
        return found

    def _correlations(self, effects: list[Entry]) -> list[int]:
        """Add a partial correlation for each pair of `effects`, and return their positions.

        `effects` has the entries of the parameters that have a random effect.
        """
        link = Link(_INSIDE - 1, 1 - _INSIDE)
        return [
            self._add(Entry(f"correlation({a.name}, {b.name})", "correlation", link, 0.0))
            for i, b in enumerate(effects)
            for a in effects[:i]
        ]

    def _shares(self) -> Shares:
        """Add the log-odds of each latent class against the first, with any coefficients.

        Return the multinomial logit that reads them. Raise InputError if one of its covariates
        varies within a subject.
        """
        population = self._population
        x = np.ones((population.owner.max() + 1, 1))
        if SHARE in population.designs:
            matrix = population.designs[SHARE].matrix
            by_subject = (matrix - matrix.mean()).groupby(population.owner)
            if len(changing := matrix.columns[(by_subject.nunique() > 1).any()]):
                raise InputError(
                    f"A subject has one class, and {changing[0]} differs between their trials. "
                    "Give the shares covariates of subjects alone."
                )
            x = np.hstack([x, by_subject.first()])
        names = [f"{SHARE}[{label}]" for label in population.classes]
        if taken := [name for name in names if name in self._at]:
            raise InputError(f"{taken[0]!r} is the name of a class's share. Rename the feature.")
        places = []
        for name in names[1:]:
            intercept = self._add(Entry(f"{name}:Intercept", f"{SHARE}:Intercept", Link(), 0.0))
            places.append([intercept, *self._coefficients(name, SHARE, 1)])
        return Shares(np.array(places, int).reshape(len(names) - 1, x.shape[1]), x)

    def _switches(self) -> Switches:
        """Add the log-odds of each switch against staying, with any coefficients."""
        population = self._population
        by_state: Any = population.switching
        count = len(population.classes)
        stays = -np.log((count - 1) * _STAYS)
        places = []
        for name in population.switch_names:
            if name in self._at:
                raise InputError(f"{name!r} is the name of a switch's chance. Rename the feature.")
            own = [Entry(f"{name}:Intercept", f"{SWITCH}:Intercept", Link(), stays, _LOG_ODDS)]
            for column, x in by_state.items():
                entry = Entry(f"{name}:{column}", f"{SWITCH}:{column}", Link(), 0.0, term=SWITCH)
                own.append(entry._replace(scale=_LOG_ODDS / (np.ptp(x) or 1.0)))
            places.append([self._add(entry) for entry in own])
        return Switches(np.array(places).reshape(count, count - 1, -1))


def _row(positions: list[int]) -> np.ndarray:
    """Return the positions as an array with one row, for a group of one class."""
    return np.array([positions], int)


def _own_entry(name: str, stem: str, spec: Specification, i: int, is_moved: bool) -> Entry:
    """Describe entry `i` of one class's parameters as an `Entry` of the population's vector.

    Its range, start and scale come from the class's `spec`. If it `is_moved` by covariates or a
    random effect and has only a lower bound, it is kept off that bound, where its log is infinite.
    """
    space = spec.space
    low, high = float(space.low[i]), float(space.high[i])
    start = float(space.start[i])
    scale = float(space.scale[i])
    is_open = bool(space.open_low[i])
    searched = (i, i + 1) in space.searched
    if is_moved and low > -np.inf and high == np.inf:
        is_open = True
        start = start if start > low else low + 0.1
    return Entry(name, stem, Link(low, high), start, scale, is_open, searched)


def _alike(one: Group, one_spec: Specification, other: Group, other_spec: Specification) -> bool:
    """Tell whether two latent classes have one form of model, and so can be solved as a batch.

    They may differ only in the values at which their learnt parameters start.
    """

    def flat(group: Group, spec: Specification) -> Any:
        """Flatten a class's terms and effects' units, with the learnt parameters set to zero."""
        zeros: Any = np.zeros(spec.layout.size)
        return jax.tree.flatten(
            ([x._with(agent=x.agent_at(zeros)) for x in spec.terms], group.units)
        )

    leaves, structure = flat(one, one_spec)
    others, theirs = flat(other, other_spec)
    same = structure == theirs and one.moved == other.moved
    return same and all(a is b or np.array_equal(a, b) for a, b in zip(leaves, others, strict=True))
