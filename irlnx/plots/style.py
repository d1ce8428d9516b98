"""What all plots share."""

from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes

from irlnx.errors import InputError, check_type

FITTED = "#0b6aa2"
TRUE = "#d1600a"


def canvas(ax: Axes | None, size: tuple[float, float] = (5.5, 4), **labels: str) -> Axes:
    """`ax`, or new axes, with these labels and a light frame."""
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=size, layout="constrained")
    check_type("ax", ax, Axes, "Matplotlib's Axes, such as figure.add_subplot()")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(**labels)
    return ax


def check_result(result: Any, *kinds: type) -> None:
    """Refuse a result that this plot cannot draw."""
    if not isinstance(result, kinds):
        raise InputError(
            f"This plot takes a {' or a '.join(x.__name__ for x in kinds)}, not a "
            f"{type(result).__name__}. plots.subjects draws many subjects, and fits[name] is one's."
        )


def literal(labels: Iterable[Any]) -> list[str]:
    """Labels that matplotlib will not read as mathematics."""
    return [str(label).replace("$", r"\$") for label in labels]
