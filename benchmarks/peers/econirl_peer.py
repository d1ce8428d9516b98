"""econirl's nested fixed point, with standard errors from the Hessian. The last fit is timed."""

import time

import jax.numpy as jnp
import pandas as pd
from common import given, matrix, n_states, reply
from econirl.core.reward_spec import RewardSpec
from econirl.estimators import NFXP

names = ["RC", "theta11"]
table = pd.DataFrame({name: given[name] for name in ("bus", "state", "replace")})
p = matrix.toarray().reshape(n_states, 2, n_states).transpose(1, 0, 2)
for _ in range(given["fits"]):
    began = time.perf_counter()
    utility = RewardSpec(jnp.array(given["features"]), names=names)
    model = NFXP(n_states, discount=0.9999, utility=utility, se_method="asymptotic")
    model.fit(table, state="state", action="replace", id="bus", transitions=p)
    seconds = time.perf_counter() - began
reply(table=[[row[name] for name in names] for row in (model.params_, model.se_)], seconds=seconds)
