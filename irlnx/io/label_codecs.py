"""How the labels of a world's states and actions are saved."""

from typing import Any

import pandas as pd

from irlnx.tables.labels import Labels


def saved_labels(labels: Labels) -> Any:
    """Return what is saved of some labels: their index, unless they have a codec of their own."""
    return labels.index if type(labels) is Labels else labels


def loaded_labels(kind: str, saved: Any) -> Labels:
    """Rebuild the `Labels` of a world's states or actions from what `saved_labels` gave.

    `kind` is "state" or "action". An index of 0, 1, 2, ... gives labels that are only numbered.
    """
    if isinstance(saved, Labels):
        return saved
    if saved.dtype.kind == "i" and saved.equals(pd.RangeIndex(len(saved))):
        return Labels.numbered(kind, len(saved), saved.name)
    return Labels(kind, saved, len(saved))
