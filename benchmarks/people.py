"""Fits of many people, each timed as a whole process with no compilation cache."""

import statistics
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse, special

import irlnx
from benchmarks.harness import AbsentError, peak, peer, process, report_peak
from benchmarks.report import Row

DRAWS = 600

MEANS = np.array([-1.0, -0.2, 2.3, 1.6, -1.5, 0.8])
SPREADS = np.array([0.2, 0.4, 1.8, 1.2, 1.0, 0.6])


def each_subject() -> Iterator[Row]:
    """The 939 subjects of Ericson et al. one by one, against their pooled fit."""
    try:
        irlnx.datasets.delay_choices()
    except irlnx.InputError as error:
        raise AbsentError(str(error)) from None
    runs = [[peak("benchmarks.people", job) for job in ("fit", "fit_many")] for _ in range(3)]
    (_, pooled), (gigabytes, each) = np.median(runs, 0)
    work = "939 subjects one by one, whole process"
    yield Row(work, "the pooled fit", "float64", each, pooled, 3, faster=False)
    yield Row("its memory", "1 GB", "float64", gigabytes, 1, 1, faster=False, unit="GB")


def mixed_logit() -> Iterator[Row]:
    """Six normal weights, 12 trials of four options each. 361 people is xlogit's own example."""
    for subjects in (361, 2000):
        data = _simulated(subjects)
        with tempfile.TemporaryDirectory() as scratch:
            question, answer = Path(scratch, "question.npz"), Path(scratch, "answer.npz")
            np.savez(question, **data)
            arguments = sys.executable, "-m", "benchmarks.people", question, answer
            seconds = statistics.median(process(*arguments) for _ in range(3))
            with np.load(answer) as arrays:
                ours = dict(arrays)
        theirs, gap = peer("xlogit", **data, draws=DRAWS), None
        if theirs:
            # A spread's sign means nothing, and xlogit leaves it free.
            others = np.r_[theirs["estimates"][:6], abs(theirs["estimates"][6:])]
            gap = float(np.max(abs(ours["estimates"] - others) / ours["errors"]))
            mine, other = (_log_likelihood(each, **data) for each in (ours["estimates"], others))
            claims = (
                f"irlnx says {ours['log_likelihood']:.2f} and xlogit {theirs['log_likelihood']:.2f}"
            )
            print(f"With more draws: {mine:.2f} and {other:.2f}; {claims}.", file=sys.stderr)
            if mine < other - 1:
                raise AssertionError(f"xlogit's estimates are {other - mine:.1f} nats likelier.")
        work = f"mixed logit, {subjects:,} subjects, {DRAWS} draws, whole process"
        yield Row(work, "xlogit", "float64", seconds, theirs.get("process"), 3, difference=gap)


def _simulated(subjects: int) -> dict[str, np.ndarray]:
    rng, subject = np.random.default_rng(0), np.arange(subjects).repeat(12)
    features = rng.normal(size=(len(subject), 4, len(MEANS)))
    weights = rng.normal(MEANS, SPREADS, (subjects, len(MEANS)))[subject]
    utility = (features * weights[:, None]).sum(-1) + rng.gumbel(size=features.shape[:2])
    return {"features": features, "chosen": utility.argmax(1), "subject": subject}


def _log_likelihood(
    estimates: np.ndarray, features: np.ndarray, chosen: np.ndarray, subject: np.ndarray
) -> float:
    """A referee for two sets of estimates, with so many draws that its own error is small."""
    from scipy import stats  # Not at the top, where the timed processes would pay for it.

    means, spreads = np.split(estimates, 2)
    weights = stats.qmc.MultivariateNormalQMC(means, np.diag(spreads**2), seed=0).random(2**15)
    total = 0.0
    for own in (subject == each for each in np.unique(subject)):
        choices = special.log_softmax(features[own] @ weights.T, axis=1)
        total += special.logsumexp(choices[np.arange(own.sum()), chosen[own]].sum(0))
    return float(total - len(np.unique(subject)) * np.log(len(weights)))


def _fit_mixed_logit(question: str, answer: str) -> None:
    """Each trial is a state, from which every option leads to the end."""
    data = np.load(question)
    features = np.pad(data["features"], ((0, 1), (0, 0), (0, 0)))
    end, pairs = len(features) - 1, np.arange(features[..., 0].size)
    moves = sparse.csr_array((np.ones(len(pairs)), (pairs, np.full(len(pairs), end))))
    mdp = irlnx.MDP.from_sparse(moves, terminal=[end])
    rows = {"subject": data["subject"], "episode": range(end), "state": range(end)}
    demos = irlnx.Demonstrations.from_table(pd.DataFrame(rows).assign(action=data["chosen"]), mdp)
    model, agent = irlnx.rewards.Linear(features), irlnx.Agent(irlnx.discounts.Exponential(1.0))
    found = irlnx.fit_population(mdp, demos, model, agent, varying=model.names, draws=DRAWS)
    assert found.converged
    estimates, errors = found.table[["estimate", "stderr"]].to_numpy().T
    heights = {"log_likelihood": found.log_likelihood, "error": found.integration_error}
    np.savez(answer, estimates=estimates, errors=errors, **heights)


def _fit_ericson(verb: str) -> None:
    data, agent = irlnx.datasets.delay_choices(), irlnx.Agent(irlnx.discounts.Hyperbolic(0.1))
    model = irlnx.rewards.Linear(data.features, data.names)
    assert len(getattr(irlnx, verb)(data.mdp, data.demos, model, agent, learn=["k"]).table)
    report_peak()


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        if sys.argv[1].endswith(".npz"):
            _fit_mixed_logit(*sys.argv[1:])
        else:
            _fit_ericson(sys.argv[1])
