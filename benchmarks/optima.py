"""How often a default fit ends below a global search, on likelihoods with kinks or jumps.

Run `python -m benchmarks.optima`. It prints a Markdown table, and saves each fit as JSON.

Each family draws a world, true parameters and data from a seed. The fit always starts from the
same guess. The global search is SciPy's differential evolution on `irlnx.log_likelihood`, and
shares no code with irlnx's optimiser.
"""

import functools
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import irlnx
from benchmarks.harness import command
from irlnx import MDP, Agent, Demonstrations, aggregators, discounts, risk
from irlnx.io.files import write_json

SEEDS = range(3000, 3050)
"""The seeds of each family. The search was developed on those below 3,000."""

TOLERANCE = 0.01
"""A fit is short if its log-likelihood is this much below the global search's."""

POPULATION = 96
"""The number of points that differential evolution keeps, and that are evaluated together."""

RANGES = {
    "k": (1e-4, 1e3),
    "belief_k": (1e-4, 1e3),
    "eta": (-10, 10),
    "alpha": (0, 1),
    "gamma": (0, 1),
    "present_bias": (0, 1),
    "belief_present_bias": (0, 1),
    "curvature": (0.05, 20),
    "loss_aversion": (0.01, 100),
    "gain_weighting": (0.28, 10),
    "loss_weighting": (0.28, 10),
}
"""Where the global search looks. A range that starts above zero is searched on a log scale."""

STANCES = ("sophisticated", "naive", "resolute")


class Problem(NamedTuple):
    """The arguments of one fit.

    Attributes:
        features: [S, A, F], or [S, A, S', F] for an agent with an attitude to risk.
        agent: The guess from which the fit starts.
        lasso: The strength of an L1 penalty on the weights.
    """

    mdp: MDP
    demos: Demonstrations
    features: np.ndarray
    agent: Agent
    learn: tuple[str, ...]
    lasso: float = 0.0

    def fit(self, **options: Any) -> Any:
        """The result of `irlnx.fit`."""
        if self.lasso:
            options["penalty"] = _lasso(self.lasso)
        model = irlnx.rewards.Linear(self.features)
        return irlnx.fit(
            self.mdp, self.demos, model, self.agent, learn=self.learn, progress=False, **options
        )

    def height(self, result: Any) -> float:
        """The log-likelihood less the penalty at a fit's estimate, computed afresh."""
        names = [f"w{i}" for i in range(self.features.shape[-1])] + list(self.learn)
        values = np.array([result.params[name] for name in names])
        return float(self.heights(np.tile(values[:, None], POPULATION))[0])

    def heights(self, values: np.ndarray) -> np.ndarray:
        """The log-likelihood less the penalty at each column of weights and learnt parameters."""
        weights, learnt = np.split(values, [self.features.shape[-1]])
        agent = self.agent._with_params(dict(zip(self.learn, learnt, strict=True)))
        if self.features.ndim == 4:
            by_pair = self.features.reshape(-1, *self.features.shape[2:])
            paid = by_pair[self.mdp._pair, self.mdp._target] @ weights
            reward = self.mdp.transition_reward(paid.T)
        else:
            reward = np.moveaxis(self.features @ weights, -1, 0)
        found = np.asarray(_log_likelihood(self.mdp, reward, agent, self.demos))
        return np.nan_to_num(found, nan=-np.inf) - self.lasso * abs(weights).sum(0)

    def values(self, points: np.ndarray) -> np.ndarray:
        """The weights and learnt parameters at each column of `points`, in the unit cube."""
        count = self.features.shape[-1]
        rows = list(0.3 * np.sinh(12 * points[:count] - 6))
        for name, share in zip(self.learn, points[count:], strict=True):
            low, high = RANGES[name]
            if low > 0:
                rows.append(low * (high / low) ** share)
            else:
                rows.append(low + (high - low) * share.clip(1e-6))
        return np.array(rows)

    def global_search(self, runs: int = 2) -> tuple[float, np.ndarray]:
        """The greatest height that differential evolution finds, and the parameters there."""
        size, ends = self.features.shape[-1] + len(self.learn), []

        def losses(points: np.ndarray) -> np.ndarray:
            return -self.heights(self.values(points))

        for seed in range(runs):
            # Each member of the first population is the best of 20 random points.
            points = np.random.default_rng(seed).random((20, size, POPULATION))
            best = np.argmin([losses(x) for x in points], 0)
            found = optimize.differential_evolution(
                losses,
                [(0, 1)] * size,
                strategy=("rand1bin", "randtobest1bin")[seed % 2],
                recombination=0.9,
                init=points[best, :, np.arange(POPULATION)],
                rng=seed,
                tol=0,
                atol=3e-4,
                maxiter=300,
                polish=False,
                vectorized=True,
                updating="deferred",
            )
            ends.append((-float(found.fun), self.values(found.x[:, None])[:, 0]))
        return max(ends, key=lambda end: end[0])


_log_likelihood = jax.jit(irlnx.log_likelihood)


@functools.cache
def _lasso(strength: float) -> Callable[..., Any]:
    """One function for each strength, so that fits share their compiled code."""
    return lambda params: strength * sum(jnp.abs(x) for k, x in params.items() if k[0] == "w")


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def _simulated(
    rng: np.random.Generator, mdp: MDP, features: np.ndarray, truth: Agent
) -> Demonstrations:
    """The choices in 30 to 3,000 episodes, under standard normal weights."""
    reward = features @ rng.normal(size=features.shape[-1])
    if features.ndim == 4:
        reward = mdp.transition_reward(reward)
    policy = np.asarray(irlnx.policy(mdp, reward, truth), np.float64)
    policy = np.broadcast_to(policy, (mdp.depth, *mdp.available.shape))
    live, moves = ~mdp.terminal, mdp.matrix.toarray().reshape(*mdp.available.shape, -1)
    here = rng.multinomial(int(_log_uniform(rng, 30, 3000)), mdp.initial)
    counts = np.zeros(policy.shape)
    for time_step, chances in enumerate(policy):
        chosen = rng.multinomial(here[live], chances[live] / chances[live].sum(1, keepdims=True))
        counts[time_step, live] = chosen
        here = rng.multinomial(chosen, moves[live]).sum((0, 1))
    return Demonstrations.from_counts(counts, mdp)


def _layers(rng: np.random.Generator, depth: int = 4, width: int = 3) -> MDP:
    """Layers of states. Each of two actions leads to two random states of the next layer."""
    live = depth * width
    moves = np.zeros((live + width, 2, live + width))
    for state, action in np.ndindex(live, 2):
        targets = (state // width + 1) * width + rng.choice(width, 2, replace=False)
        moves[state, action, targets] = rng.dirichlet([2, 2])
    return MDP.from_dense(moves, terminal=np.arange(live + width) >= live)


def _offers(
    rng: np.random.Generator, gambles: tuple[Any, Any], sure: Any, times: int, truth: Agent
) -> tuple[MDP, Demonstrations, np.ndarray]:
    """Each gamble, given by its outcomes and chances, is offered against a sure amount."""
    (outcomes, chances), count = gambles, len(sure)
    size = count + outcomes.shape[1]
    moves, paid = np.zeros((size, 2, size)), np.zeros((size, 2, size, 1))
    moves[:count, 0, count:], paid[:count, 0, count:, 0] = chances, outcomes
    moves[:count, 1, count], paid[:count, 1, count, 0] = 1, sure
    mdp = MDP.from_dense(moves, terminal=np.arange(size) >= count)
    policy = irlnx.policy(mdp, mdp.transition_reward(paid[..., 0]), truth)
    bets = rng.binomial(times, np.asarray(policy)[:count, 0])
    counts = np.zeros((1, size, 2))
    counts[0, :count] = np.column_stack([bets, times - bets])
    return mdp, Demonstrations.from_counts(counts, mdp), paid


def cvar_gambles(seed: int) -> Problem:
    """Twelve gambles of three outcomes, each offered 5 to 500 times against a sure amount."""
    rng = np.random.default_rng([0, seed])
    gambles = rng.normal(0, 4, (12, 3)), rng.dirichlet([3, 3, 3], 12)
    attitude, guess = risk.CVaR(rng.uniform(0.1, 0.95)), risk.CVaR(0.5)
    sure = np.asarray(attitude(*gambles)) + rng.normal(size=12)
    truth = Agent(discounts.Exponential(1.0), beta=_log_uniform(rng, 0.3, 3), risk=attitude)
    data = _offers(rng, gambles, sure, int(_log_uniform(rng, 5, 500)), truth)
    return Problem(*data, truth.replace(beta=1.0, risk=guess), ("alpha",))


def _one_person(rng: np.random.Generator, learn: tuple[str, ...]) -> Problem:
    """Sixty mixed, gain and loss gambles, each offered once or twice against a sure amount."""
    signs = np.repeat([[1, -1], [1, 1], [-1, -1]], [30, 15, 15], 0)
    outcomes = signs * rng.uniform([1, 0.1], [10, 6], (60, 2))
    first = rng.choice([0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95], 60)
    gambles = outcomes, np.column_stack([first, 1 - first])
    # A mixed gamble is accepted or refused. Another is offered against about its mean.
    mean = np.sum(gambles[0] * gambles[1], 1)
    sure = np.where(signs.sum(1) == 0, 0, mean * rng.uniform(0.6, 1.3, 60))
    values = {
        "curvature": rng.uniform(0.5, 1.2),
        "loss_aversion": _log_uniform(rng, 0.7, 5),
        "gain_weighting": rng.uniform(0.45, 1.2),
        "loss_weighting": rng.uniform(0.45, 1.2),
    }
    beta = _log_uniform(rng, 0.4, 4)
    truth = Agent(discounts.Exponential(1.0), beta=beta, risk=risk.Prospect(**values))
    data = _offers(rng, gambles, sure, int(rng.integers(1, 3)), truth)
    return Problem(*data, truth.replace(beta=1.0, risk=risk.Prospect()), learn)


def prospect_two(seed: int) -> Problem:
    """One person's gambles. The curvature and the loss aversion are learnt."""
    return _one_person(np.random.default_rng([1, seed]), ("curvature", "loss_aversion"))


def prospect_four(seed: int) -> Problem:
    """One person's gambles. All four of `Prospect`'s parameters are learnt."""
    return _one_person(np.random.default_rng([2, seed]), tuple(risk.Prospect().params))


def _risky_world(
    rng: np.random.Generator, seed: int, attitude: Any, guess: Any, name: str
) -> Problem:
    """Two weights, k and one parameter of risk, for two stances and two backups in turn."""
    mdp, stance, backup = _layers(rng), STANCES[seed % 2], ("max", "soft")[seed // 2 % 2]
    features = rng.normal(size=(mdp.n_states, 2, mdp.n_states, 2))
    discount = discounts.Hyperbolic(_log_uniform(rng, 0.1, 5))
    truth = Agent(discount, stance, backup=backup, risk=attitude)
    agent = truth.replace(discount=discounts.Hyperbolic(0.3), risk=guess)
    return Problem(mdp, _simulated(rng, mdp, features, truth), features, agent, ("k", name))


def cvar_world(seed: int) -> Problem:
    """A CVaR agent that plans four steps."""
    rng = np.random.default_rng([3, seed])
    return _risky_world(rng, seed, risk.CVaR(rng.uniform(0.1, 0.95)), risk.CVaR(0.5), "alpha")


def prospect_world(seed: int) -> Problem:
    """A loss-averse agent that plans four steps."""
    rng = np.random.default_rng([4, seed])
    attitude, guess = risk.Prospect(0.88, _log_uniform(rng, 0.7, 5)), risk.Prospect(0.88)
    return _risky_world(rng, seed, attitude, guess, "loss_aversion")


def _planner(
    rng: np.random.Generator, truth: Agent, guess: Agent, learn: tuple[str, ...], weights: int = 3
) -> Problem:
    task = irlnx.envs.random_acyclic(int(rng.integers(2**31)), depth=4, width=3, features=weights)
    demos = _simulated(rng, task.mdp, task.features, truth)
    return Problem(task.mdp, demos, task.features, guess, learn)


def beliefs(seed: int) -> Problem:
    """A partially naive agent under the max backup, with a present bias or a hyperbola in turn."""
    rng = np.random.default_rng([5, seed])
    if seed % 2:
        name, own, start = "k", _log_uniform(rng, 0.5, 5), 0.3
        believed = own * rng.random()
        family: Any = discounts.Hyperbolic
    else:
        name, own, start = "present_bias", rng.uniform(0.2, 0.8), 0.8
        believed = rng.uniform(own, 1)
        family = functools.partial(discounts.QuasiHyperbolic, gamma=0.95)
    truth = Agent(family(own), belief={name: believed})
    guess = Agent(family(start), belief={name: start})
    return _planner(rng, truth, guess, (name, f"belief_{name}"))


def sophisticated(seed: int) -> Problem:
    """A sophisticated hyperbolic agent under the max backup, whose likelihood has jumps."""
    rng = np.random.default_rng([6, seed])
    truth = Agent(discounts.Hyperbolic(_log_uniform(rng, 0.1, 5)))
    return _planner(rng, truth, Agent(discounts.Hyperbolic(0.3)), ("k",))


def maxima(seed: int) -> Problem:
    """Kinks with no jumps: a naive or a resolute agent under max, or a discounted minimum."""
    rng = np.random.default_rng([7, seed])
    if seed % 3 == 0:
        truth = Agent(aggregators.Min(rng.uniform(0.5, 1)), backup="boltzmann")
        return _planner(rng, truth, truth.replace(discount=aggregators.Min(0.9)), ("gamma",))
    truth = Agent(discounts.Hyperbolic(_log_uniform(rng, 0.1, 5)), STANCES[seed % 3])
    return _planner(rng, truth, truth.replace(discount=discounts.Hyperbolic(0.3)), ("k",))


def lasso(seed: int) -> Problem:
    """Five weights under an L1 penalty of 3 or 30, and k, under the soft backup."""
    rng = np.random.default_rng([8, seed])
    truth = Agent(discounts.Hyperbolic(_log_uniform(rng, 0.1, 5)), backup="soft")
    guess = truth.replace(discount=discounts.Hyperbolic(0.3))
    return _planner(rng, truth, guess, ("k",), 5)._replace(lasso=(3.0, 30.0)[seed % 2])


def entropic_world(seed: int) -> Problem:
    """An agent with constant absolute risk aversion that plans four steps."""
    rng = np.random.default_rng([9, seed])
    return _risky_world(rng, seed, risk.Entropic(rng.uniform(-1, 2)), risk.Entropic(0.0), "eta")


FAMILIES = {
    family.__name__: family
    for family in (
        cvar_gambles,
        prospect_two,
        prospect_four,
        cvar_world,
        prospect_world,
        entropic_world,
        beliefs,
        sophisticated,
        maxima,
        lasso,
    )
}


def outcome(problem: Problem, best: float) -> dict[str, Any]:
    """How far the default fit is below the height `best`, and whether it says that it may be."""
    began = time.process_time()
    result = problem.fit()
    seconds = time.process_time() - began
    doubts = any(note.startswith("The search may have missed") for note in result.notes)
    warned = doubts or not result.converged
    gap = best - problem.height(result)
    return {"best": best, "gap": gap, "warned": warned, "seconds": seconds}


def summary(family: str, fits: list[dict[str, Any]]) -> dict[str, Any]:
    """One row of the table."""
    gaps, warned = (np.array([fit[key] for fit in fits]) for key in ("gap", "warned"))
    return {
        "family": family,
        "fits": len(fits),
        "short in silence": int(np.sum((gaps > TOLERANCE) & ~warned)),
        "short and says so": int(np.sum((gaps > TOLERANCE) & warned)),
        "warns in vain": int(np.sum((gaps <= TOLERANCE) & warned)),
        "above the search": int(np.sum(gaps < -TOLERANCE)),
        "largest gap": round(max(float(gaps.max()), 0.0), 3),
        "median CPU seconds": round(float(np.median([fit["seconds"] for fit in fits])), 2),
    }


def main() -> None:
    names, out = command("benchmarks.optima", __doc__, FAMILIES)
    for name in names:
        fits = []
        with jax.enable_x64(True), warnings.catch_warnings(action="ignore"):
            for seed in SEEDS:
                problem = FAMILIES[name](seed)
                fits.append({"seed": seed} | outcome(problem, problem.global_search()[0]))
        row = summary(name, fits)
        if name == names[0]:
            print(f"| {' | '.join(row)} |\n{'|---' * len(row)}|")
        print(f"| {' | '.join(map(str, row.values()))} |", flush=True)
        write_json(out / f"optima_{name}.json", {"format_version": 1, "rows": fits})


if __name__ == "__main__":
    main()
