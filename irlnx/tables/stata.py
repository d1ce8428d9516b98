"""Stata's files, in which a number may have a label."""

import collections
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from irlnx.tables.labels import spelling
from irlnx.tables.table import Table, column_key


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
                codes[column_key(name)] = numbers.to_numpy()
    return Table(pd.DataFrame(columns).set_axis(frame.index + 1), str(path), codes=codes)


def _labelled(numbers: pd.Series, labels: Mapping[Any, str]) -> pd.Categorical:
    """Return a category for each number. Two that share a label stay apart, as `"other (3)"`."""
    categories = pd.Categorical(numbers)
    names = {x: labels.get(x) or spelling(x) for x in categories.categories}
    uses = collections.Counter(names.values())
    return categories.rename_categories(
        {x: name if uses[name] == 1 else f"{name} ({spelling(x)})" for x, name in names.items()}
    )
