"""How much of a reward behaviour reveals, after Skalse and Abate (2025)."""

from irlnx.ambiguity.distances import epic, regret, shaping_distance, starc
from irlnx.ambiguity.identified import Witness, witness
from irlnx.ambiguity.linear import NullSpace, null_space
from irlnx.ambiguity.parts import Split, split
from irlnx.ambiguity.ranges import Bounds, bounds
from irlnx.ambiguity.shaping import (
    Shaping,
    canonical,
    invert,
    shape,
    shape_classically,
    shaping_between,
    unroll,
)

__all__ = [
    "Bounds",
    "NullSpace",
    "Shaping",
    "Split",
    "Witness",
    "bounds",
    "canonical",
    "epic",
    "invert",
    "null_space",
    "regret",
    "shape",
    "shape_classically",
    "shaping_between",
    "shaping_distance",
    "split",
    "starc",
    "unroll",
    "witness",
]
