"""What all plots share."""

from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes

FITTED = "#0b6aa2"
TRUE = "#d1600a"


def canvas(ax: Axes | None, size: tuple[float, float] = (5.5, 4), **labels: str) -> Axes:
    """`ax`, or new axes, with these labels and a light frame."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=size, layout="constrained")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(**labels)
    return ax


def literal(labels: Iterable[Any]) -> list[str]:
    """Labels that matplotlib will not read as mathematics."""
    return [str(label).replace("$", r"\$") for label in labels]
