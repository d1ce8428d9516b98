"""Money earlier or later (Ericson, White, Laibson and Cohen 2015, Psychological Science 26(6)).

The file is that of johnmyleswhite/IntertemporalChoiceHeuristics.jl, under the MIT licence.
"""

import io

import pandas as pd

from irlnx.datasets.dataset import Archive, Dataset, Folder
from irlnx.datasets.payments import read_choices

ARCHIVE = Archive(
    "delay_choices",
    "https://raw.githubusercontent.com/johnmyleswhite/IntertemporalChoiceHeuristics.jl/"
    "6562fb1740a5e7af67b3a427a32acfd473a7e53f/data/",
    {"choices.csv": "6e3a3f4f91baf7408001544bfa15bdb98b618ab74eb5dfa4eec0cc9135619d14"},
)
"""Where the raw file is published, with its checksum."""


def delay_choices(*, folder: Folder = None) -> Dataset:
    """Load 23,131 choices by 939 people between money sooner and later (Ericson et al. 2015).

    Each trial offers the amount `X1` after a delay `T1`, or `X2` after `T2`, and is a world of one
    step, as `read_choices` builds it. Each person saw one of five wordings, the `Condition`.
    Amounts run from 0.01 to 101,000.

    Args:
        folder: Where the raw file is. By default `$IRLNX_DATA`, or else it is downloaded.

    >>> delay_choices().demos.n_decisions  # doctest: +SKIP
    23131
    """
    table = pd.read_csv(io.BytesIO(ARCHIVE.read("choices.csv", folder)))
    return read_choices(table, ["X1", "X2"], ["T1", "T2"], "LaterOptionChosen", "Subject")
