"""The marker for a user's code in a value that is being saved."""

from typing import Any, NamedTuple


class Own(NamedTuple):
    """A marker around a user's function or Flax module, of which a file holds only the name."""

    code: Any
