"""Labels, such as the names of states and actions, matched however a file happens to spell them."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd

from irlnx.errors import InputError, check_choice, choices

_WHOLE = re.compile(r"(0|-?[1-9][0-9]*)(\.0+)?")
"""Matches a whole number with no leading zeros, which may end in ".0"."""


_DEFUSED = re.compile(r"^'(?=[=+\-@])")
"""The apostrophe that keeps a label in a CSV from being run as a spreadsheet formula."""


def spelling(label: Any) -> str:
    """Return the canonical text of `label`, which is equal for all ways of writing that label.

    So 3, 3.0 and " 3" all give "3", but "007" stays "007". Unicode is normalised, and case is kept.
    """
    if isinstance(label, tuple):
        label = tuple(x.item() if isinstance(x, np.generic) else x for x in label)
    elif isinstance(label, str) and label.isascii() and label[:1].isalpha():
        return label.strip()
    text = _DEFUSED.sub("", unicodedata.normalize("NFC", str(label).strip()))
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else text


def look_alikes(labels: Iterable[Any]) -> tuple[int, int] | None:
    """Return the indices of the first two `labels` that differ only as typos do, or None.

    Such labels differ only in case, spacing, the width of their letters, or trailing punctuation.
    """
    first: dict[str, int] = {}
    for i, label in enumerate(labels):
        plain = " ".join(unicodedata.normalize("NFKC", str(label)).casefold().split())
        plain = plain.rstrip(".,;:")
        if first.setdefault(plain, i) != i:
            return first[plain], i
    return None


def coded(values: Any) -> tuple[np.ndarray, Any]:
    """Encode `values` as (codes, distinct), such that value i is `distinct[codes[i]]`.

    The distinct values are in no set order, and a missing value counts as one of them. For
    categorical data they may include categories that do not occur.
    """
    values = pd.Series(values)
    if isinstance(values.dtype, pd.CategoricalDtype) and not values.hasnans:
        return values.cat.codes.to_numpy(), as_typed(values.cat.categories)
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    return codes, as_typed(distinct)


def texts_of(values: pd.Index) -> pd.Index:
    """Return `values` with each string stripped, and anything else replaced by ""."""
    if isinstance(values.dtype, pd.StringDtype):
        return values.fillna("").str.strip()
    return pd.Index([x.strip() if isinstance(x, str) else "" for x in values], dtype=object)


def as_typed(labels: Any) -> Any:
    """Convert float32 `labels` to the float64 decimals that a user typed: 0.1, not 0.10000000149.

    Labels of any other dtype are returned unchanged.
    """
    if str(getattr(labels, "dtype", "")).lower() not in ("float32", "float[pyarrow]"):
        return labels
    return pd.Index(np.asarray(labels, np.float32).astype(str).astype(np.float64))


def whole_or_text(spelt: Iterable[str]) -> pd.Index:
    """Return the strings `spelt` as an index: of integers if all are whole, or else of text."""
    spelt = list(spelt)
    return pd.Index(list(map(int, spelt)) if all(map(_WHOLE.fullmatch, spelt)) else spelt)


def labels_from(kind: str, given: Any, seen: Iterable[Any]) -> "Labels":
    """Build the `Labels` of some `kind` of thing, such as "state", from a list or from data.

    If `given` is not None, it lists the labels. Otherwise they are the distinct values in `seen`:
    sorted if all are integers, and else in order of first appearance.
    """
    if given is None:
        given = whole_or_text(dict.fromkeys(map(spelling, as_typed(seen))))
        given = given.sort_values() if pd.api.types.is_integer_dtype(given) else given
    given = as_list(kind, given)
    return Labels(kind, given, len(given))


def pair_name(states: "Labels", actions: "Labels", pair: Any) -> str:
    """Return text such as "state 'home', action 'go'" for the flat index `pair` = s * A + a."""
    return f"{states.name(pair // len(actions))}, {actions.name(pair % len(actions))}"


def as_list(kind: str, labels: Any) -> list[Any]:
    """Return the iterable `labels` as a list, with float32 labels as the decimals they stand for.

    Raise InputError if `labels` is not iterable. `kind`, such as "state", is for the message.
    """
    if not isinstance(labels, Iterable):
        raise InputError(f"{kind}s must be a list of labels, not {labels!r}.")
    return list(as_typed(labels))


class Labels:
    """The ordered, unique labels of a world's states, of its actions, or of another kind of thing.

    Labels are matched by their canonical spelling, so 3, 3.0 and "3" are one label. An instance is
    hashable, so that it can be a static field of a pytree.

    Args:
        kind: What is labelled, such as "state", for messages.
        labels: The labels, or None for 0, 1, 2, .... They are kept as the pandas `index`.
        count: How many there must be. Another number, or a repeated label, raises InputError.
    """

    has_variables = False
    """Whether each label is a combination of named variables."""

    has_final = False
    """Whether a world with these states has a last action on which a final payment is made."""

    box: Any = None
    """The `ActionBox`, if these are the labels of continuous actions."""

    def __init__(self, kind: str, labels: Iterable[Any] | None, count: int) -> None:
        """Store `labels`, or 0, 1, 2, ... for None, and check that `count` are distinct."""
        self.kind = kind
        self.index = pd.RangeIndex(count)
        if labels is not None:
            self.index = pd.Index(as_list(kind, labels), tupleize_cols=False)
        if len(self.index) != count:
            raise InputError(f"Got {len(self.index)} {kind} labels for {count} {kind}s.")
        if labels is not None and self._spelt.has_duplicates:
            twice = self._spelt[self._spelt.duplicated()][0]
            raise InputError(f"The {kind} label {twice!r} is given twice; make the labels unique.")

    @classmethod
    def numbered(cls, kind: str, count: int, name: str | None) -> "Labels":
        """Return the labels 0 to `count` - 1 for things of some `kind`, such as "state".

        `name` tags them, so that they compare equal only to labels with the same tag.
        """
        labels = cls(kind, None, count)
        labels.index = labels.index.rename(name)
        return labels

    @functools.cached_property
    def _spelt(self) -> pd.Index:
        """The canonical spelling of each label, in order, by which labels are looked up."""
        return pd.Index([spelling(label) for label in self.index])

    def __len__(self) -> int:
        """Return the number of labels."""
        return len(self.index)

    def __hash__(self) -> int:
        return hash((self.kind, len(self)))

    def __eq__(self, other: object) -> bool:
        """Return whether `other` has equal labels in the same order, and the same index name."""
        if not isinstance(other, Labels) or type(other) is not type(self):
            return False
        return self.index.name == other.index.name and self.index.equals(other.index)

    @property
    def names(self) -> list[str]:
        """The names of the columns in which a table shows one of these labels."""
        return [self.kind]

    @property
    def times(self) -> np.ndarray | None:
        """The time of each labelled state if time is one of its variables, and otherwise None."""
        return None

    @property
    def on_grid(self) -> "Labels":
        """These labels, less those of any states that lie between the points of a grid."""
        return self

    @property
    def of_decisions(self) -> "Labels":
        """The labels that demonstrations have of these actions. They differ only for a box."""
        return self

    def columns(self, positions: np.ndarray) -> dict[str, Any]:
        """Return the columns, by their `names`, that show the labels at these positions."""
        return {self.kind: self.index[positions]}

    def having(self, name: str) -> tuple["Labels", np.ndarray]:
        """Return the values of the column `name`, and the position among them of each label's."""
        check_choice("variable", name, self.names)
        return self, np.arange(len(self))

    def name(self, position: Any) -> str:
        """Return text such as `state 'home'` for the label at `position`, to use in a message."""
        return f"{self.kind} {self.index[[int(position)]].tolist()[0]!r}"

    def holds(self, label: Any) -> bool:
        """Return whether `label`, in any of its spellings, is one of these labels."""
        return spelling(label) in self._spelt

    def says_nothing(self, index: pd.Index) -> bool:
        """Return whether a pandas `index` is only the default 0, 1, 2, ..., and holds no labels.

        It is false if these labels are themselves the integers from 0, since the index then does
        name them.
        """
        default = index.dtype.kind == "i" and index.equals(pd.RangeIndex(len(index)))
        return default and not self.index.isin(range(len(self))).all()

    def aligned(self, values: Any, axis: int = 0) -> Any:
        """Reorder a Series or DataFrame along `axis`, so that its labels come in this order.

        With a nonzero `axis`, each Series in a list is reordered. Anything else is returned
        unchanged, and so is data with pandas' default index unless these labels are integers. Raise
        InputError unless the axis has each of these labels exactly once.
        """
        listed = isinstance(values, list | tuple)
        if listed and axis and any(isinstance(x, pd.Series) for x in values):
            return [self.aligned(x, axis) for x in values]
        if not isinstance(values, pd.Series | pd.DataFrame):
            return values
        given = values.axes[axis]
        if self.says_nothing(given) and not pd.api.types.is_integer_dtype(self.index):
            return values
        what = f"The {type(values).__name__}"
        at = self.find(given.tolist() if given.nlevels > 1 else given, lambda _: what)
        wrong = np.bincount(at, minlength=len(self)) != 1
        if wrong.any():
            raise InputError(f"{what} needs one entry for {self.name(wrong.argmax())}.")
        return values.take(np.argsort(at), axis % values.ndim)

    def find(self, labels: Any, place: Callable[[Any], str]) -> np.ndarray:
        """Return the position among these labels of each entry of `labels`, as an integer array.

        Raise InputError for an unknown label. `place(i)` says where entry i came from, for the
        message.
        """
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
    """A hashable wrapper of a DataFrame's `index`, so that it can be a static field of a pytree."""

    def __init__(self, index: pd.Index) -> None:
        self.index = index

    def __hash__(self) -> int:
        return len(self.index)

    def __eq__(self, other: object) -> bool:
        """Return whether `other` wraps an identical index, with the same names and dtype."""
        return isinstance(other, RowLabels) and self.index.identical(other.index)
