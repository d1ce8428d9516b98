"""The recursive logit in plain SciPy, as the baseline for route choice. It does not import irlnx.

Run `python -m benchmarks.splu FOLDER ANSWER.npz`. One sparse LU serves all destinations, the
gradient takes one more solve, and the Hessian comes from differences of gradients.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import optimize, sparse
from scipy.sparse.linalg import splu

FEATURES = ["travel_time", "left", "crossing", "uturn"]

START = np.full(4, -1.5)
"""A start at which the values are finite. irlnx has to find one for itself."""


def fit(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the estimates and their standard errors."""
    turns, trips = (pd.read_csv(folder / name) for name in ("turns.csv", "trips.csv"))
    source, target = turns["state"].to_numpy(), turns["next_state"].to_numpy()
    features = turns[FEATURES].to_numpy()
    seen = trips.merge(turns, on=["state", "action"])[FEATURES].sum().to_numpy()
    starts = trips.groupby("trip").first()
    goals, column = np.unique(starts["destination"], return_inverse=True)
    origin = starts["state"].to_numpy()
    size = max(source.max(), target.max()) + 1
    ends = np.zeros((size, len(goals)), order="F")
    ends[goals, np.arange(len(goals))] = 1

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        odds = np.exp(features @ weights)
        moves = sparse.csc_array((odds, (source, target)), (size, size))
        factors = splu(sparse.eye_array(size, format="csc") - moves)
        z = factors.solve(ends)
        at_origins = z[origin, column]
        if at_origins.min() <= 0:  # The values diverge.
            return np.inf, np.zeros(4)
        back = np.zeros_like(z)
        np.add.at(back, (origin, column), 1 / at_origins)
        back, z = np.ascontiguousarray(factors.solve(back, "T")), np.ascontiguousarray(z)
        flows = odds * np.einsum("eg,eg->e", back[source], z[target])
        minus_log_likelihood = np.log(at_origins).sum() - seen @ weights
        return minus_log_likelihood / len(trips), (flows @ features - seen) / len(trips)

    best = optimize.minimize(loss, START, jac=True, method="BFGS", options={"gtol": 1e-7})
    hessian = [(loss(best.x + step)[1] - best.jac) / 1e-6 for step in 1e-6 * np.eye(4)]
    return best.x, np.sqrt(np.diag(np.linalg.inv(hessian)) / len(trips))


if __name__ == "__main__":
    np.savez(sys.argv[2], table=fit(Path(sys.argv[1])))
