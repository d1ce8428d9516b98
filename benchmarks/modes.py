"""Modes that switch and hidden actions: how their cost grows, and the filter beside Dynamax's."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import irlnx
from benchmarks.harness import Timed, agreement, compare, measure, peer
from benchmarks.report import Row
from irlnx import Agent, Demonstrations, discounts
from irlnx.kernels.hidden_markov import ModeChain
from irlnx.rewards import Linear

AGENT = Agent(discounts.Exponential(0.5), backup="soft")


def switching_play(
    rng: np.random.Generator,
    mdp: irlnx.MDP,
    policies: np.ndarray,
    shares: Any,
    matrix: np.ndarray,
    episodes: int,
    steps: int,
) -> pd.DataFrame:
    """Draw episodes of an agent who switches among `policies` [K, S, A], in a world with no end."""

    def draw(chances: Any) -> np.ndarray:
        totals = np.broadcast_to(chances, (episodes, np.shape(chances)[-1])).cumsum(1)
        return (totals < totals[:, -1:] * rng.random((episodes, 1))).sum(1)

    moves = mdp.matrix.toarray().reshape(mdp.n_states, mdp.n_actions, -1)
    state, mode, rows = draw(mdp.initial), draw(shares), []
    for _ in range(steps):
        action = draw(policies[mode, state])
        rows.append((state, action, mode))
        state, mode = draw(moves[state, action]), draw(matrix[mode])
    index = pd.MultiIndex.from_product([range(episodes), range(steps)], names=["episode", "time"])
    columns = np.transpose(rows, (2, 0, 1)).reshape(-1, 3)
    return pd.DataFrame(columns, index, ["state", "action", "true_mode"]).reset_index()


def forward_algorithm() -> Iterator[Row]:
    """The log-likelihood of given emissions, with its gradient in them and in the chain's law."""

    @jax.jit
    @jax.value_and_grad
    def ours(arrays: tuple[Any, ...]) -> Any:
        initial, matrix, emissions = arrays
        starts = jnp.zeros((len(emissions), emissions.shape[-1]), bool).at[0].set(True)
        return ModeChain(initial[:, None], matrix[..., None], starts).filtered(emissions)[0].sum()

    for episodes, steps, modes in (200, 500, 3), (200, 500, 10), (1, 100_000, 3):
        rng = np.random.default_rng(0)
        initial, matrix = rng.dirichlet(np.ones(modes)), rng.dirichlet(np.ones(modes), modes)
        emissions = np.log(rng.random((episodes, steps, modes)))
        theirs = peer("dynamax", initial=initial, matrix=matrix, emissions=emissions)
        with jax.enable_x64(True):
            arrays = jax.device_put((initial, matrix, emissions.transpose(1, 2, 0)))
            (timed,) = measure(lambda arrays=arrays: ours(arrays))
        difference = agreement(timed.answer[1][1], theirs.get("slope"), 1e-8)
        work = f"{modes} modes along {episodes} x {steps:,} steps"
        for against, key in ("Dynamax, with gradient", "seconds"), ("its filter alone", "alone"):
            other = Timed(None, theirs.get(key))
            yield compare(work, against, timed, other, 1, difference=difference)


def decisions() -> Iterator[Row]:
    """The whole likelihood and its gradient, for ten times as many decisions."""
    task = irlnx.envs.random_cyclic(0, states=100)
    model = Linear(task.features)
    policies = np.stack([irlnx.policy(task.mdp, x * task.reward, AGENT) for x in (-1, 0, 1)])
    matrix = 0.85 * np.eye(3) + 0.05
    table = switching_play(np.random.default_rng(0), task.mdp, policies, [1] * 3, matrix, 2000, 500)

    def gradient(problem: irlnx.Problem) -> Any:
        function = jax.jit(jax.value_and_grad(problem.log_density))
        return lambda: function(problem.start + 0.1)

    def with_modes(rows: pd.DataFrame) -> Any:
        given = Demonstrations.from_table(rows, task.mdp), dict.fromkeys("abc", model)
        return gradient(
            irlnx.Problem(task.mdp, *given, dict.fromkeys("abc", AGENT), switching=True)
        )

    def fit_hidden(rows: pd.DataFrame) -> Any:
        demos = Demonstrations.from_table(rows, task.mdp, action=None)
        return irlnx.fit(task.mdp, demos, model, AGENT).log_likelihood

    fewer = table[table["episode"] < 200]
    timings = {
        "three modes, likelihood and gradient": measure(with_modes(table), with_modes(fewer)),
        "hidden actions, read and fitted": measure(
            lambda: fit_hidden(table), lambda: fit_hidden(fewer)
        ),
    }
    for work, (many, few) in timings.items():
        dtype = "float64" if "hidden" in work else "float32"
        yield compare(
            f"{work}, 1,000,000 decisions", "100,000", many, few, 13, faster=False, dtype=dtype
        )
