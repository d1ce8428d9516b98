"""The fastest of mdpsolver's methods, on all cores, not counting the time to build its model.

Each runs in a process of its own, and is cut off once it is slower than the best so far. If none
ends within the `limit`, that is the answer's time, and it has no values.
"""

import multiprocessing
import time
from multiprocessing.connection import Connection

import mdpsolver
import numpy as np
from common import given, matrix, n_states, reply

METHODS = [("mpi", "gs"), ("mpi", "standard"), ("pi", "standard")]


def solve(pipe: Connection, algorithm: str, update: str) -> None:
    rows = [slice(*ends) for ends in zip(matrix.indptr[:-1], matrix.indptr[1:], strict=True)]
    by_state = np.arange(len(rows)).reshape(n_states, -1).tolist()
    offered = [[i for i in pairs if rows[i].stop > rows[i].start] for pairs in by_state]
    model, rewards = mdpsolver.model(), given["reward"].ravel().tolist()
    model.mdp(
        discount=float(given["gamma"]),
        rewards=[[rewards[i] for i in pairs] for pairs in offered],
        tranMatProbs=[[matrix.data[rows[i]].tolist() for i in pairs] for pairs in offered],
        tranMatColumns=[[matrix.indices[rows[i]].tolist() for i in pairs] for pairs in offered],
    )
    pipe.send("built")
    began = time.perf_counter()
    model.solve(algorithm=algorithm, update=update, tolerance=float(given["tolerance"]))
    seconds = time.perf_counter() - began
    pipe.send({"v": model.getValueVector(), "seconds": seconds, "method": f"{algorithm}, {update}"})


if __name__ == "__main__":
    best = {"seconds": float(given["limit"]), "method": "no method ended"}
    for method in METHODS:
        ours, theirs = multiprocessing.Pipe()
        (solver := multiprocessing.Process(target=solve, args=(theirs, *method))).start()
        theirs.close()
        ours.recv()
        if ours.poll(best["seconds"]):
            best = min(best, ours.recv(), key=lambda x: x["seconds"])
        solver.kill()
    reply(**best)
