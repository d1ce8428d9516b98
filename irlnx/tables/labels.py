"""The names of states and actions, matched however a file happens to spell them."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from irlnx.errors import InputError, choices

_WHOLE = re.compile(r"(0|-?[1-9][0-9]*)(\.0+)?")

_DEFUSED = re.compile(r"^'(?=[=+\-@])")
"""The apostrophe that keeps a label in a CSV from being run as a spreadsheet formula."""


def spelling(label: Any) -> str:
    """One spelling for each label: 3, 3.0 and " 3" are the same, but "007" is not 7."""
    if isinstance(label, tuple):
        label = tuple(x.item() if isinstance(x, np.generic) else x for x in label)
    elif isinstance(label, str) and label.isascii() and label[:1].isalpha():
        return label.strip()
    text = _DEFUSED.sub("", unicodedata.normalize("NFC", str(label).strip()))
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else text


def look_alikes(labels: Iterable[Any]) -> tuple[int, int] | None:
    """Return the positions of two labels that differ only as slips of the keyboard do, if any.

    That is in case, spacing, the width of their letters, or punctuation at the end.
    """
    first: dict[str, int] = {}
    for i, label in enumerate(labels):
        plain = " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
        plain = plain.rstrip(".,;:")
        if first.setdefault(plain, i) != i:
            return first[plain], i
    return None


def coded(values: Any) -> tuple[np.ndarray, Any]:
    """Each value's position among the distinct ones, and those, in any order."""
    values = pd.Series(values)
    if isinstance(values.dtype, pd.CategoricalDtype) and not values.hasnans:
        return values.cat.codes.to_numpy(), as_typed(values.cat.categories)
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    return codes, as_typed(distinct)


def texts_of(values: pd.Index) -> pd.Index:
    """Return each value that is text without the spaces round it, and "" for any other."""
    if isinstance(values.dtype, pd.StringDtype):
        return values.fillna("").str.strip()
    return pd.Index([x.strip() if isinstance(x, str) else "" for x in values], dtype=object)


def as_typed(labels: Any) -> Any:
    """Labels in float32 as the decimals that they stand for: 0.1, and not 0.10000000149."""
    if str(getattr(labels, "dtype", "")).lower() not in ("float32", "float[pyarrow]"):
        return labels
    return pd.Index(np.asarray(labels, np.float32).astype(str).astype(np.float64))


def whole_or_text(spelt: Iterable[str]) -> pd.Index:
    """Spellings as integers, if they all are."""
    spelt = list(spelt)
    return pd.Index(list(map(int, spelt)) if all(map(_WHOLE.fullmatch, spelt)) else spelt)


def labels_from(kind: str, given: Any, seen: Iterable[Any]) -> "Labels":
    """Those `given`; else those `seen`: sorted if all are integers, or as they first appear."""
    if given is None:
        given = whole_or_text(dict.fromkeys(map(spelling, as_typed(seen))))
        given = given.sort_values() if pd.api.types.is_integer_dtype(given) else given
    given = as_list(kind, given)
    return Labels(kind, given, len(given))


def pair_name(states: "Labels", actions: "Labels", pair: Any) -> str:
    """How a message refers to the pair s * A + a."""
    return f"{states.name(pair // len(actions))}, {actions.name(pair % len(actions))}"


def as_list(kind: str, labels: Any) -> list[Any]:
    """Labels as a list."""
    if not isinstance(labels, Iterable):
        raise InputError(f"{kind}s must be a list of labels, not {labels!r}.")
    return list(as_typed(labels))


class Labels:
    """The labels of one kind of thing. It is hashable, as a pytree's structure must be."""

    def __init__(self, kind: str, labels: Iterable[Any] | None, count: int) -> None:
        self.kind = kind
        self.index = (
            pd.RangeIndex(count)
            if labels is None
            else pd.Index(as_list(kind, labels), tupleize_cols=False)
        )
        if len(self.index) != count:
            raise InputError(f"Got {len(self.index)} {kind} labels for {count} {kind}s.")
        if labels is not None and self._spelt.has_duplicates:
            twice = self._spelt[self._spelt.duplicated()][0]
            raise InputError(f"The {kind} label {twice!r} is given twice; make the labels unique.")

    @classmethod
    def numbered(cls, kind: str, count: int, name: str | None) -> "Labels":
        """The labels 0, 1, 2, ..., which equal only those of the same `name`."""
        labels = cls(kind, None, count)
        labels.index = labels.index.rename(name)
        return labels

    @functools.cached_property
    def _spelt(self) -> pd.Index:
        return pd.Index([spelling(label) for label in self.index])

    def __len__(self) -> int:
        return len(self.index)

    def __hash__(self) -> int:
        return hash((self.kind, len(self)))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Labels):
            return False
        return self.index.name == other.index.name and self.index.equals(other.index)

    def name(self, position: Any) -> str:
        """How a message refers to one of them, such as `state 'home'`."""
        return f"{self.kind} {self.index[[int(position)]].tolist()[0]!r}"

    def holds(self, label: Any) -> bool:
        """Whether this is one of them."""
        return spelling(label) in self._spelt

    def says_nothing(self, index: pd.Index) -> bool:
        """Whether an index is only pandas' default, 0, 1, 2, ..., which are not these labels."""
        default = index.dtype.kind == "i" and index.equals(pd.RangeIndex(len(index)))
        return default and not self.index.isin(range(len(self))).all()

    def aligned(self, values: Any, axis: int = 0) -> Any:
        """A labelled Series or DataFrame with `axis` in this order, or a list of such Series.

        Anything else is unchanged.
        """
        if (
            isinstance(values, list | tuple)
            and axis
            and any(isinstance(x, pd.Series) for x in values)
        ):
            return [self.aligned(x, axis) for x in values]
        if not isinstance(values, pd.Series | pd.DataFrame):
            return values
        given = values.axes[axis]
        if self.says_nothing(given) and not pd.api.types.is_integer_dtype(self.index):
            return values
        at = self.find(
            given.tolist() if given.nlevels > 1 else given, lambda _: f"The {type(values).__name__}"
        )
        for wrong in np.flatnonzero(np.bincount(at, minlength=len(self)) != 1):
            raise InputError(f"The {type(values).__name__} needs one entry for {self.name(wrong)}.")
        return values.take(np.argsort(at), axis % values.ndim)

    def find(self, labels: Any, place: Callable[[Any], str]) -> np.ndarray:
        """The position of each label. `place(i)` says where the i-th one came from."""
        codes, distinct = coded(labels)
        found = self._spelt.get_indexer([spelling(label) for label in distinct.tolist()])[codes]
        if (found < 0).any():
            first = int(np.argmax(found < 0))
            label = spelling(distinct[codes[first]])
            raise InputError(
                f"{place(first)}: unknown {self.kind} {label!r}. {choices(label, self.index)}"
            )
        return found


class RowLabels:
    """A DataFrame's index. It is hashable, as a pytree's structure must be."""

    def __init__(self, index: pd.Index) -> None:
        self.index = index

    def __hash__(self) -> int:
        return len(self.index)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RowLabels) and self.index.identical(other.index)
