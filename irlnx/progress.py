"""A line that says how a long job is going."""

import sys
import time
from typing import Self

_PATIENCE = 3.0
"""Seconds of silence before a job counts as long."""


class Progress:
    """Reports to stderr: in place on a terminal or in Jupyter, and now and then in a log.

    `show` is True to report from the start, False for never, and None once the job is long.
    """

    def __init__(self, show: bool | None = None) -> None:
        self._live = sys.stderr.isatty() or "ipykernel" in sys.modules
        wait = {True: 0, False: float("inf"), None: _PATIENCE * (1 if self._live else 10)}[show]
        self._due = time.monotonic() + wait
        self._width = 0

    def __call__(self, text: str) -> None:
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + (0.1 if self._live else 10)
        self._width = max(self._width, len(text))
        print(
            text.ljust(self._width), end="\r" if self._live else "\n", file=sys.stderr, flush=True
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._live and self._width:
            print(" " * self._width, end="\r", file=sys.stderr, flush=True)
