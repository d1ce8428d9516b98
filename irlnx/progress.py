"""Progress reports for long jobs."""

import sys
import time
from typing import Protocol, Self

_PATIENCE = 3.0
"""The seconds after which a job counts as long on a terminal. In a log it is ten times this."""

_BAR_WIDTH = 20
"""The width of the progress bar, in characters."""


class Report(Protocol):
    """A progress callback.

    It takes a line of text, and the share of the job done if that is known.
    """

    def __call__(self, text: str, done: float | None = None, /) -> None:
        """Report the status `text`, and the share of the job that is `done`, from 0 to 1."""


class Progress:
    """A callback that reports progress to stderr, and a context manager that erases it at the end.

    It draws a bar on a terminal or in Jupyter. In a log it prints a line every ten seconds. `show`
    is True to report from the start, False for never, and None once the job is long.
    """

    def __init__(self, show: bool | None = None) -> None:
        """Set when reports begin: at once if `show` is True, and never if it is False.

        With None they begin after 3 seconds on a terminal or in Jupyter, and after 30 in a log.
        """
        self._live = sys.stderr.isatty() or "ipykernel" in sys.modules
        wait = {True: 0, False: float("inf"), None: _PATIENCE * (1 if self._live else 10)}[show]
        self._due = time.monotonic() + wait
        self._width = 0

    def __call__(self, text: str, done: float | None = None) -> None:
        """Show `text` and the share `done`, from 0 to 1, unless it is too soon to report."""
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + (0.1 if self._live else 10)
        if self._live:
            self._draw(text, done)
        else:
            print(text, file=sys.stderr, flush=True)

    def _draw(self, text: str, done: float | None) -> None:
        """Redraw the line on stderr, with a bar filled to the share `done` and then `text`."""
        # rich's live display needs ipywidgets in Jupyter; a carriage return works everywhere.
        from rich.console import Console
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        console = Console(file=sys.stderr, force_jupyter=False, force_terminal=True)
        line = Table.grid(padding=(0, 1), expand=True)
        line.add_column(width=_BAR_WIDTH)
        line.add_column(no_wrap=True, ratio=1)
        line.add_row(ProgressBar(None if done is None else 1, done or 0), Text(text))
        self._width = console.width - 1
        with console.capture() as drawn:
            console.print(line, width=self._width)
        print(drawn.get().rstrip("\n"), end="\r", file=sys.stderr, flush=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Erase the progress bar, if one was drawn."""
        if self._width:
            print(" " * self._width, end="\r", file=sys.stderr, flush=True)
