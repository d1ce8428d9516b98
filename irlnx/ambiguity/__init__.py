"""How much of a reward behaviour reveals, after Skalse and Abate (2025)."""

from irlnx.ambiguity.designs import rank_designs
from irlnx.ambiguity.distances import epic, regret, shaping_distance, starc
from irlnx.ambiguity.identified import IdentifiedSet, identified_set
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
from irlnx.ambiguity.witnesses import Witness, witness

__all__ = [
    "Bounds",
    "IdentifiedSet",
    "NullSpace",
    "Shaping",
    "Split",
    "Witness",
    "bounds",
    "canonical",
    "epic",
    "identified_set",
    "invert",
    "null_space",
    "rank_designs",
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
