"""QuantEcon's backward induction, on the sparse state-action form.

It has one discount factor, so it is timed at 0.95: the same work. The hyperbolic answer comes from
its own Bellman operator, with the factor changed at each step.
"""

import numpy as np
from common import given, matrix, n_states, reply, timed
from quantecon.markov import DiscreteDP, backward_induction

steps = int(given["steps"])
pairs = np.divmod(np.arange(matrix.shape[0]), matrix.shape[0] // n_states)
problems = [DiscreteDP(reward.ravel(), matrix, 0.95, *pairs) for reward in given["rewards"]]
_, seconds = timed(lambda: [backward_induction(problem, steps)[0][0] for problem in problems])


def hyperbolic_q(problem: DiscreteDP) -> np.ndarray:
    value = np.zeros(n_states)
    for t in range(steps, 0, -1):
        problem.beta = (1 + t) / (2 + t)
        value = problem.bellman_operator(value)
    return (problem.R + matrix @ value / 2).reshape(n_states, -1)


reply(q=[hyperbolic_q(problem) for problem in problems], seconds=seconds)
