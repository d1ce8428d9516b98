"""Small random fitting problems, and their maxima by a global search that uses no irlnx code."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

import irlnx

DEPTH = 4
KINDS = list(
    itertools.product(
        ("k", "gamma"), ("naive", "sophisticated", "resolute"), ("soft", "boltzmann", "max")
    )
)
# Under an exponential discount the stances are one agent.
KINDS = [kind for kind in KINDS if kind[0] == "k" or kind[1] == "naive"]


def discount(name, value, t):
    return 1 / (1 + value * t) if name == "k" else value**t


def log_policy(p, reward, d, stance, backup):
    """[T, S, A, B] from reward [S, A, B] and d [T + 1, B]. The last state is terminal."""

    def expect(value):
        return (p @ value).reshape(reward.shape)

    def play(q):
        best = q >= q.max(1, keepdims=True) - 1e-13 * np.abs(q)
        log = special.log_softmax(q, 1)
        policy = best / best.sum(1, keepdims=True) if backup == "max" else np.exp(log)
        return policy, -(policy * log).sum(1) * (backup == "soft")

    if stance == "sophisticated":
        values = np.zeros((DEPTH + 1, len(reward), reward.shape[-1]))
        for _ in range(DEPTH):
            q = reward + expect(values[1])
            policy, bonus = play(q)
            for n in range(1, DEPTH):
                values[n] = (policy * (d[n] * reward + expect(values[n + 1]))).sum(1) + d[n] * bonus
        return np.broadcast_to(special.log_softmax(q, 1), (DEPTH, *q.shape))
    value, qs = np.zeros_like(reward[:, 0]), []
    for t in reversed(range(2 * DEPTH - 1 if stance == "resolute" else DEPTH)):
        qs.insert(0, reward + d[t + 1] / d[t] * expect(value))
        policy, bonus = play(qs[0])
        value = (policy * qs[0]).sum(1) + bonus
    return special.log_softmax(qs[:DEPTH] if stance == "resolute" else qs[:1] * DEPTH, 2)


class Problem(NamedTuple):
    kind: tuple
    task: object
    demos: object
    sizes: np.ndarray
    start: dict
    outlier: float

    @classmethod
    def draw(cls, seed):
        """The data come from another agent as often as not, so the model may be wrong."""
        rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
        task = irlnx.envs.random_acyclic(seed, depth=DEPTH, width=3, actions=2, features=2)
        source = kind if rng.random() < 0.5 else KINDS[rng.integers(len(KINDS))]
        rate = 10 ** rng.uniform(-2, 1) if source[0] == "k" else rng.uniform(0.1, 1)
        problem = cls(source, task, None, None, None, None)
        chances = np.exp(problem.log_policy(np.array([*rng.normal(0, 1.5, 2), rate])[:, None]))
        here = rng.multinomial(int(10 ** rng.uniform(1.3, 3.5)), task.mdp.initial)[:-1]
        here[0] = 0
        counts, p = np.zeros((DEPTH, *task.mdp.available.shape)), task.mdp.matrix.toarray()
        for t in range(DEPTH):
            counts[t, :-1] = chosen = rng.multinomial(here, chances[t, ..., 0])
            here = rng.multinomial(chosen.ravel(), p[: chosen.size]).sum(0)[:-1]
        sizes = 10 ** rng.uniform(-8, 8, 2)
        start = {kind[0]: 10 ** rng.uniform(-5, 4) if kind[0] == "k" else rng.uniform(0, 1)}
        if rng.random() < 0.5:
            start |= dict(zip(("w0", "w1"), rng.normal(0, 10, 2) / sizes, strict=True))
        demos = irlnx.Demonstrations.from_counts(counts, task.mdp)
        return cls(kind, task, demos, sizes, start, 10 ** rng.uniform(0, 12))

    def log_policy(self, params):
        name, stance, backup = self.kind
        live = self.task.mdp.n_states - 1
        p = self.task.mdp.matrix[: 2 * live, :live].toarray()
        d = discount(name, params[2], np.arange(2 * DEPTH)[:, None])
        return log_policy(p, self.task.features[:live] @ params[:2], d, stance, backup)

    def fit(self, **options):
        """With badly scaled features, and from a poor start."""
        name, stance, backup = self.kind
        family = irlnx.discounts.Hyperbolic if name == "k" else irlnx.discounts.Exponential
        features = self.task.features * self.sizes
        features[0, 0, 0] *= self.outlier  # No episode starts in state 0, and none can reach it.
        model = irlnx.rewards.Linear(features)
        agent = irlnx.Agent(family(0.5), stance, backup=backup)
        return irlnx.fit(
            self.task.mdp, self.demos, model, agent, learn=name, start=self.start, **options
        )

    def maximum(self):
        """By differential evolution, from the best of 5,000 points over the whole range."""
        counts = self.demos.counts(DEPTH)[:, :-1]

        def loss(x):
            rate = 10 ** (12 * x[2] - 6) if self.kind[0] == "k" else 1e-6 + (1 - 1e-6) * x[2]
            log = self.log_policy(np.array([np.sinh(x[0]), np.sinh(x[1]), rate]))
            return -np.tensordot(counts, log, 3)

        points = np.random.default_rng(0).uniform(-3, 3, (3, 20, 250))
        points[2] = (points[2] / 6 + 0.5 + np.arange(20)[:, None]) / 20
        best = np.argsort(loss(points.reshape(3, -1)).reshape(20, -1))[None, :, :4]
        found = optimize.differential_evolution(
            loss,
            [(-6, 6), (-6, 6), (0, 1)],
            strategy="rand1bin",
            recombination=0.9,
            init=np.take_along_axis(points, best, 2).reshape(3, -1).T,
            rng=0,
            tol=0,
            atol=1e-3,
            maxiter=200,
            polish=False,
            vectorized=True,
            updating="deferred",
        )
        return -found.fun
