"""The colours, axes and checks that all plots share."""

from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes

from irlnx.errors import InputError, check_type

FITTED = "#0b6aa2"
"""The colour of what was fitted or learnt."""

TRUE = "#d1600a"
"""The colour of true values, and of other things that a fit is compared with."""


def canvas(ax: Axes | None, size: tuple[float, float] = (5.5, 4), **labels: str) -> Axes:
    """Return `ax`, or new axes of `size` inches if it is None, with no top or right border.

    `labels` are passed to `Axes.set`, as in `xlabel="steps"` or `title="Estimates"`.
    """
    if ax is None:
        from matplotlib import pyplot

        _, ax = pyplot.subplots(figsize=size, layout="constrained")
    check_type("ax", ax, Axes, "Matplotlib's Axes, such as figure.add_subplot()")
    ax.spines[["top", "right"]].set_visible(False)
    ax.set(**labels)
    return ax


def check_result(result: Any, *kinds: type) -> None:
    """Raise InputError unless `result` is an instance of one of `kinds`, which a plot can draw."""
    if not isinstance(result, kinds):
        raise InputError(
            f"This plot takes a {' or a '.join(x.__name__ for x in kinds)}, not a "
            f"{type(result).__name__}. plots.subjects draws many subjects, and fits[name] is one's."
        )


def literal(labels: Iterable[Any]) -> list[str]:
    """Return the labels as strings with each $ escaped, so that matplotlib sees no mathematics."""
    return [str(label).replace("$", r"\$") for label in labels]
