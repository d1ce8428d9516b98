"""Harold Zurcher's bus engines (Rust 1987, Econometrica 55(5)).

The files are those of OpenSourceEconomics/zurcher-data, under the MIT licence.
"""

from collections.abc import Iterable

import numpy as np
import pandas as pd
from scipy import sparse

from irlnx.data import Demonstrations
from irlnx.datasets.dataset import Archive, Dataset, Folder
from irlnx.errors import InputError, check_choice
from irlnx.worlds import MDP

ARCHIVE = Archive(
    "rust_bus",
    "https://raw.githubusercontent.com/OpenSourceEconomics/zurcher-data/"
    "d39eb4d6da1cbdcadf7e5594672bb8495e3394b0/data/original_data/",
    {
        "g870.asc": "28c565af50b316670ebf3bc21e45b779c743fc93ff5adab375a2296a5a9ca042",
        "rt50.asc": "18281cf711d9ea17cbcae0b17371f3749c46d40f46f2b44bde8bee6360b0f43a",
        "t8h203.asc": "edf9548b8e343991a9d5da514fde260d70b9002d84accfbbbd9c4abc78675684",
        "a530875.asc": "d67a6b7ea23b1b1fa772a22e86930ce79ed2afb9b1f01f546c119349ee7badab",
    },
)
"""Where the raw files are published, with their checksums."""


_GROUPS = {1: ("g870.asc", 36), 2: ("rt50.asc", 60), 3: ("t8h203.asc", 81), 4: ("a530875.asc", 128)}
"""For each group of buses, its file and how many numbers that holds for each bus."""

_STATES = 90
"""The number of bins of mileage in Rust's model."""

_MILES_PER_STATE = 5000
"""The width of a bin of mileage."""


def rust_bus(groups: int | Iterable[int] = (1, 2, 3, 4), *, folder: Folder = None) -> Dataset:
    """Load Rust's (1987) monthly decisions to keep or replace a bus's engine, with his model.

    A state is a bin of 5,000 miles on the current engine. Keeping moves up 0, 1 or 2 states at the
    sample's frequencies, and replacing moves as keeping does from state 0. Keeping pays -0.001 *
    `theta11` * state and replacing pays -`RC`. Rust's agent is `Agent(Exponential(0.9999),
    backup="soft")`.

    Args:
        groups: Which of the bus groups 1 to 4 to load.
        folder: Where the raw files are. By default `$IRLNX_DATA`, or else they are downloaded.

    >>> rust_bus(groups=4).demos.n_decisions  # doctest: +SKIP
    4292
    """
    chosen = sorted(set(groups if isinstance(groups, Iterable) else [groups]))
    if not chosen:
        raise InputError("groups is empty. Choose from 1, 2, 3 and 4.")
    buses = []
    for group in chosen:
        check_choice("bus group", group, _GROUPS)
        file, length = _GROUPS[group]
        numbers = np.array(ARCHIVE.read(file, folder).replace(b"\x1a", b"").split(), np.int64)
        buses += [_history(group, block) for block in numbers.reshape(-1, length)]
    table = pd.concat(buses, ignore_index=True)
    # A bus's first month has no increment, and Rust leaves it out.
    used = table[table["month"] > 0]
    mdp = _world(np.bincount(used["increment"].to_numpy(int)) / len(used))
    decisions = used.assign(action=mdp.actions[used["replace"]])
    features = np.zeros((_STATES, 2, 2))
    features[:, 1, 0] = -1
    features[:, 0, 1] = -0.001 * np.arange(_STATES)
    demos = Demonstrations.from_table(decisions, mdp, episode="bus")
    return Dataset(mdp, demos, features, ["RC", "theta11"], table)


def _history(group: int, block: np.ndarray) -> pd.DataFrame:
    """Convert `block`, one bus's numbers in a raw file, to a DataFrame with a row for each month.

    Entry 0 is the bus's number, entries 5 and 8 are the odometer at each engine replacement, and
    monthly readings start at entry 11. The columns are `group`, `bus`, `month`, the engine's
    `mileage`, its bin `state`, `replace` (1 if the engine was replaced that month), and the state's
    `increment` since the month before.
    """
    odometer = block[11:]
    replaced_at = np.array([0, *(miles for miles in block[[5, 8]] if miles)])
    engine = np.searchsorted(replaced_at[1:], odometer, side="right")
    mileage = odometer - replaced_at[engine]
    bins = -(-mileage // _MILES_PER_STATE)
    state = np.maximum(bins - 1, 0)
    new_engine = np.diff(engine) > 0
    # After a replacement the increment is one more than the state. Rust's table needs that.
    increment = np.where(new_engine, bins[1:], np.diff(state))
    return pd.DataFrame(
        {
            "group": group,
            "bus": block[0],
            "month": np.arange(len(odometer)),
            "mileage": mileage,
            "state": state,
            "replace": np.append(new_engine, False).astype(int),
            "increment": pd.array([None, *increment], "Int64"),
        }
    )


def _world(frequencies: np.ndarray) -> MDP:
    """Build Rust's MDP, in which mileage rises k bins with probability `frequencies[k]`.

    The action "keep" rises from the current bin, and "replace" from bin 0. The last bin is a cap.
    """
    origins = np.stack([np.arange(_STATES), np.zeros(_STATES, int)], 1).reshape(-1, 1)
    targets = np.minimum(origins + np.arange(len(frequencies)), _STATES - 1)
    rows = np.arange(len(origins)).repeat(len(frequencies))
    matrix = sparse.coo_array((np.tile(frequencies, len(origins)), (rows, targets.ravel())))
    return MDP.from_sparse(matrix, initial=0, actions=["keep", "replace"])
