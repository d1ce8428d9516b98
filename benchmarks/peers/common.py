"""What the peers' scripts share. Each is run as `python SCRIPT QUESTION.npz ANSWER.npz`."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

given = dict(np.load(sys.argv[1]))
if "indptr" in given:
    matrix = sparse.csr_matrix((given["data"], given["indices"], given["indptr"]))
    n_states = matrix.shape[1]


def timed(call: Callable[[], Any], budget: float = 3.0) -> tuple[Any, float]:
    """The answer, and the median time of the calls after the first."""
    answer, times = call(), []
    while len(times) < 2 or sum(times) < budget:
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return answer, statistics.median(times)


def reply(**arrays: Any) -> None:
    """Save the answer."""
    np.savez(sys.argv[2], **arrays)
