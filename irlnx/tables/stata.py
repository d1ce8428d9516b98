"""Reading Stata's `.dta` files, in which a number may have a value label."""

import collections
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from irlnx.tables.labels import spelling
from irlnx.tables.table import Table, column_key

_NO_ANSWER = re.compile(r"9*9[6-9]|8{2,}|7{2,}")
"""Matches the large numbers, such as 99 or 888, by which surveys record a missing answer."""


def read(raw: bytes, path: Path) -> Table:
    """Read a `.dta` file's bytes into a `Table`, with value labels in place of their numbers.

    A column with any labelled value is categorical. If some of its values have no label, as when
    only a delay of 0 is labelled "today", the table keeps its numbers too, for callers that want
    numbers. `path` is for messages.
    """
    with pd.read_stata(io.BytesIO(raw), convert_categoricals=False, iterator=True) as reader:
        frame = reader.read()
        label_sets = reader.value_labels()
        # pandas has no public way to say which set of labels belongs to which column.
        set_names = dict(zip(frame.columns, reader._lbllist, strict=True))
    columns, codes = {}, {}
    for name, numbers in frame.items():
        labels = label_sets.get(set_names[name], {})
        columns[name] = numbers
        if numbers.isin(list(labels)).any():
            columns[name] = _labelled(numbers, labels)
            if not numbers.dropna().isin(list(labels)).all():
                codes[column_key(name)] = _numbers(numbers, labels)
    return Table(pd.DataFrame(columns).set_axis(frame.index + 1), str(path), codes=codes)


def _numbers(numbers: pd.Series, labels: Mapping[Any, str]) -> np.ndarray:
    """Return the numbers of a partly labelled Stata column, with labels only for missing answers.

    A missing answer is a code such as -9 or 999 that has an entry in `labels`, and lies outside the
    range of the unlabelled values. It is replaced by its label, so that it is not read as a
    quantity.
    """
    plain = numbers[~numbers.isin(list(labels))]
    no_quantity = {
        x: label
        for x, label in labels.items()
        if x < 0 <= plain.min() or (x > plain.max() and _NO_ANSWER.fullmatch(str(x)))
    }
    if not numbers.isin(list(no_quantity)).any():
        return numbers.to_numpy()
    return np.array([no_quantity.get(x, x) for x in numbers.tolist()], object)


def _labelled(numbers: pd.Series, labels: Mapping[Any, str]) -> pd.Categorical:
    """Return a Stata column's `numbers` as categories, named by their value `labels`.

    A number with no label names itself. Numbers that share a label stay apart, as in `"other (3)"`.
    """
    categories = pd.Categorical(numbers)
    names = {x: labels.get(x) or spelling(x) for x in categories.categories}
    uses = collections.Counter(names.values())
    return categories.rename_categories(
        {x: name if uses[name] == 1 else f"{name} ({spelling(x)})" for x, name in names.items()}
    )
