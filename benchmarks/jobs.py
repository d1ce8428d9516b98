"""Jobs that are each timed in a process of their own: `python jobs.py JOB [ARGUMENTS] ANSWER`.

They use only released names, so that any version of irlnx can run them.
"""

import functools
import json
import runpy
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import irlnx

SWEEP = """
sweep = {{ episodes = [300], seeds = 1000 }}
worlds.random = {{ name = "random_acyclic", depth = 4, width = 3 }}
true_agents.h = {{ discount = {{ name = "hyperbolic", k = 1 }}, backup = "{0}" }}
assumed_agents.h = {{ discount = {{ name = "hyperbolic", k = 2 }}, backup = "{0}", learn = ["k"] }}
"""

Call = Callable[[], Any]


def imports() -> Call:
    """What any such program must import."""
    return lambda: [__import__(name) for name in ("jax", "pandas", "scipy.optimize")]


def _hyperbolic(k: float, stance: str = "sophisticated", **more: Any) -> Any:
    return irlnx.Agent(irlnx.discounts.Hyperbolic(k), stance, **more)


def simulate() -> Call:
    """The README's."""
    task, truth = irlnx.envs.random_acyclic(seed=4), _hyperbolic(0.8)
    return lambda: irlnx.simulate(0, task.mdp, task.reward, truth, episodes=5000)


def _readme_data() -> tuple[Any, ...]:
    task = irlnx.envs.random_acyclic(seed=4)
    return task.mdp, simulate()(), irlnx.rewards.Linear(task.features)


def fit() -> Call:
    """The README's."""
    data = _readme_data()
    return lambda: irlnx.fit(*data, _hyperbolic(0.1), learn=["k"])


def compare() -> Call:
    """Three stances under two discounts, on the README's data, with five folds."""
    data, discounts = _readme_data(), irlnx.discounts
    agents = {
        f"{stance} {type(discount).__name__}": irlnx.Agent(discount, stance)
        for discount in (discounts.Hyperbolic(0.1), discounts.QuasiHyperbolic(0.9, 0.9))
        for stance in ("resolute", "naive", "sophisticated")
    }
    return lambda: irlnx.compare(*data, agents, learn=["k", "present_bias", "gamma"])


def sweep(backup: str) -> Call:
    """1,000 fits."""
    (path := Path("sweep.toml")).write_text(SWEEP.format(backup))
    run = irlnx.experiments.run
    return lambda: run(path, tempfile.mkdtemp(dir="."))


def subjects() -> Call:
    """1,000 subjects of 300 episodes each."""
    task, agent = irlnx.envs.random_acyclic(0, depth=4, width=3), _hyperbolic(1.0, backup="soft")
    table = irlnx.simulate(0, task.mdp, task.reward, agent, 300_000).to_frame()
    demos = irlnx.Demonstrations.from_table(table.assign(subject=table.episode // 300), task.mdp)
    model = irlnx.rewards.Linear(task.features)
    return lambda: irlnx.fit_many(task.mdp, demos, model, agent, learn="k")


def small_q() -> Call:
    """Q in the README's world."""
    task, agent = irlnx.envs.random_acyclic(seed=4), _hyperbolic(0.8)
    return lambda: irlnx.q_values(task.mdp, task.reward, agent).block_until_ready()


def _worlds() -> dict[str, Any]:
    """The names in `worlds.py`, by its path, since a released source has a module of that name."""
    return runpy.run_path(str(Path(__file__).with_name("worlds.py")))


def likelihood(world: str, agent: str, backup: str, dtype: str, rewards: str = "1") -> Call:
    """The likelihood and its gradient under `jit`, in 4,096 states with a horizon of 100."""
    import jax

    jax.config.update("jax_enable_x64", dtype == "float64")
    worlds = _worlds()
    mdp, discounts = worlds["WORLDS"][world](64, 100), irlnx.discounts
    objectives = {
        "exponential": discounts.Exponential(0.95),
        "quasi-hyperbolic": discounts.QuasiHyperbolic(0.7, 0.95),
        "hyperbolic": discounts.Hyperbolic(1.0),
        "variance": irlnx.aggregators.Variance(),
        "Sharpe": irlnx.aggregators.Sharpe(),
    }
    *stance, objective = agent.split()
    chooser = irlnx.Agent(objectives[objective], *stance, backup=backup)
    demos = worlds["wandering"](mdp)
    both = jax.jit(jax.value_and_grad(lambda r: irlnx.log_likelihood(mdp, r, chooser, demos).sum()))
    reward = jax.numpy.asarray(worlds["noise"](int(rewards), mdp.n_states, 4).squeeze(), dtype)
    return lambda: float(jax.block_until_ready(both(reward))[0])


def no_horizon(world: str, side: str, gamma: str) -> Call:
    """A soft exponential agent's likelihood and its gradient under `jit`, in float64."""
    import jax

    jax.config.update("jax_enable_x64", True)
    worlds = _worlds()
    mdp = worlds["WORLDS"][world](int(side))
    agent = irlnx.Agent(irlnx.discounts.Exponential(float(gamma)), backup="soft")
    demos = irlnx.Demonstrations.from_counts(1.0 * mdp.available[None], mdp)
    both = jax.jit(jax.value_and_grad(lambda r: irlnx.log_likelihood(mdp, r, agent, demos)))
    reward = jax.numpy.asarray(worlds["noise"](mdp.n_states, 4))
    return lambda: float(jax.block_until_ready(both(reward))[0])


def large_fit() -> Call:
    """A fit with standard errors in an acyclic world of 2,000 states."""
    task, agent = irlnx.envs.random_acyclic(0, depth=10, width=200), _hyperbolic(1, backup="soft")
    demos = irlnx.simulate(0, task.mdp, task.reward, agent, 5000)
    model = irlnx.rewards.Linear(task.features)
    return lambda: irlnx.fit(task.mdp, demos, model, agent, learn="k")


_PLAIN = imports, simulate, fit, compare, subjects, small_q, likelihood, no_horizon, large_fit
JOBS: dict[str, Callable[..., Call]] = {job.__name__: job for job in _PLAIN} | {
    f"sweep_{backup}": functools.partial(sweep, backup) for backup in ("soft", "max")
}


def timed(call: Call, budget: float = 1.0) -> dict[str, float]:
    """The first call's CPU and wall time, the median time of later ones, and any answer."""
    cpu, times = time.process_time(), list[float]()
    while len(times) < 2 or sum(times[1:]) < budget:
        began = time.perf_counter()
        answer = call()
        times.append(time.perf_counter() - began)
        if len(times) == 1:
            cpu = time.process_time() - cpu
    warm = statistics.median(times[1:])
    figures = {"cpu": cpu, "first": times[0], "warm": warm, "compile": times[0] - warm}
    return figures | ({"value": answer} if isinstance(answer, float) else {})


if __name__ == "__main__":
    _, name, *arguments, answer = sys.argv
    figures = timed(JOBS[name](*arguments))
    from benchmarks.harness import device_peak  # Only now, since its imports would warm the job.

    Path(answer).write_text(json.dumps(figures | {"peak": device_peak()}))
