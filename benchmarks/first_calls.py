"""First calls in fresh processes with no compilation cache, beside the released version."""

import sys
from collections.abc import Iterator

import irlnx
from benchmarks.harness import needs_configs, noting_absence, peak, process, report_peak
from benchmarks.release import RELEASE, Figures, job, medians, sources
from benchmarks.report import Row

_WHAT = {"cpu": "CPU time of the first", "first": "first", "compile": "compiling", "warm": "warm"}
_ROWS = {
    "simulate": ("`simulate`", {"first": None, "warm": None}),
    "fit": ("`fit` of the README", {"cpu": None, "first": 2, "warm": 3}),
    "compare": ("`compare` of six agents", {"first": None, "warm": None}),
    "sweep_soft": ("sweep of 1,000 fits, soft", {"first": None, "warm": 3}),
    "sweep_max": ("sweep of 1,000 fits, max", {"first": None, "warm": 3}),
    "subjects": ("`fit_many` of 1,000 subjects", {"first": None, "warm": 3}),
    "small_q": ("`q_values`, 25 states", {"warm": None}),
    "large_fit": ("`fit`, 2,000 states", {"first": None, "warm": None}),
}
"""For each job, its name and the speed-up that each of its times should reach."""


def _quickstart() -> Figures:
    return {"whole": process(sys.executable, "-m", "irlnx", "run", "quickstart", "--out", "out")}


def first_calls() -> Iterator[Row]:
    """Each time is the median over up to three processes."""
    with sources() as versions:
        for name, (work, targets) in _ROWS.items():
            with noting_absence():
                if name.startswith("sweep"):
                    needs_configs()
                ours, theirs = medians(job(name), versions)
                for key, target in targets.items():
                    times = ours[key], theirs.get(key)
                    yield Row(f"{_WHAT[key]} {work}", RELEASE, "default", *times, target)
            if name == "fit":
                times = ours["cpu"], medians(job("imports"), versions[:1])[0]["cpu"]
                against = "importing jax, pandas and scipy.optimize"
                yield Row(f"{_WHAT['cpu']} {work}", against, "default", *times, 1)
        needs_configs()
        ours, theirs = medians(_quickstart, versions)
    work = "`irlnx run quickstart`, whole process"
    yield Row(work, RELEASE, "default", ours["whole"], theirs.get("whole"), None)


def many_worlds() -> Iterator[Row]:
    """The peak memory of a process that simulates and fits in 200 worlds of different sizes."""
    gigabytes, seconds = peak("benchmarks.first_calls")
    work = f"simulating and fitting in 200 worlds of 4 to 203 states ({seconds:.0f} s in all)"
    yield Row(work, "2 GB", "default", gigabytes, 2, 1, faster=False, unit="GB")


if __name__ == "__main__":
    agent = irlnx.Agent(irlnx.discounts.Hyperbolic(1.0))
    for states in range(4, 204):
        task = irlnx.envs.random_cyclic(states, states=states, horizon=5)
        demos = irlnx.simulate(0, task.mdp, task.reward, agent, 200)
        irlnx.fit(task.mdp, demos, irlnx.rewards.Linear(task.features), agent, learn="k")
    report_peak()
