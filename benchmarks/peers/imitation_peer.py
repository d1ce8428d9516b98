"""imitation's maximum causal entropy occupancy, undiscounted, from a uniform start."""

import types

import numpy as np
from common import given, matrix, n_states, reply, timed
from imitation.algorithms.mce_irl import mce_occupancy_measures

p = matrix.toarray().reshape(n_states, -1, n_states)
env = types.SimpleNamespace(
    horizon=int(given["steps"]),
    state_dim=n_states,
    action_dim=p.shape[1],
    transition_matrix=p,
    initial_state_dist=np.full(n_states, 1 / n_states),
)
(by_time, _), seconds = timed(lambda: mce_occupancy_measures(env, reward=given["reward"]))
reply(visits=by_time[:-1].sum(0), seconds=seconds)
