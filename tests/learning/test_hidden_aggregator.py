"""From a trained agent's episodes in continuous states back to its aggregator."""

import warnings

import irlnx
from benchmarks import hills


def test_an_agent_trained_for_the_min_is_not_taken_for_one_that_sums(optimised):
    world, found = hills.observed("min", key=0), {}
    for name in ("min", "sum"):
        agent = irlnx.Agent(hills.OBJECTIVES[name], backup="boltzmann")
        with warnings.catch_warnings(action="ignore", category=irlnx.ConvergenceWarning):
            found[name] = irlnx.fit(
                world,
                world.demos,
                hills.MODELS["reward known"],
                agent,
                search=False,
                max_steps=10 if name == "min" else 1000,  # The rival gets every chance.
                covariance=None,
            )
    assert found["sum"].converged
    assert found["min"].log_likelihood > found["sum"].log_likelihood + 50
    assert found["min"].params["scale"] > 0
