"""xlogit's mixed logit for panels, with independent normal weights and its default settings."""

import numpy as np
from common import given, reply
from xlogit import MixedLogit

trials, options, count = given["features"].shape
names = [f"w{i}" for i in range(count)]
option = np.tile(np.arange(options), trials)
model = MixedLogit()
model.fit(
    X=given["features"].reshape(-1, count),
    y=option == given["chosen"].repeat(options),
    varnames=names,
    alts=option,
    ids=np.arange(trials).repeat(options),
    panels=given["subject"].repeat(options),
    randvars=dict.fromkeys(names, "n"),
    n_draws=int(given["draws"]),
    verbose=0,
)
reply(estimates=model.coeff_, errors=model.stderr, log_likelihood=model.loglikelihood)
