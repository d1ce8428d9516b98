"""Stata's files, in which a number may have a label."""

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
"""The large numbers by which surveys record a refusal or a missing answer."""


def read(raw: bytes, path: Path) -> Table:
    """Read a `.dta` file, with each labelled number replaced by its label.

    A column in which every value has a label is categorical. If some have none, as when only a
    delay of 0 is labelled "today", it still gives its numbers wherever numbers are wanted.
    """
    with pd.read_stata(io.BytesIO(raw), convert_categoricals=False, iterator=True) as reader:
        frame, label_sets = reader.read(), reader.value_labels()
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
    """Return a partly labelled column's numbers. A code such as -9 or 999 stays a label.

    Such a code lies outside the range of the other values, and is no quantity.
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
    """Return a category for each number. Two that share a label stay apart, as `"other (3)"`."""
    categories = pd.Categorical(numbers)
    names = {x: labels.get(x) or spelling(x) for x in categories.categories}
    uses = collections.Counter(names.values())
    return categories.rename_categories(
        {x: name if uses[name] == 1 else f"{name} ({spelling(x)})" for x, name in names.items()}
    )
