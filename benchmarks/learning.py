"""Train agents over 5 seeds, print a Markdown table of how well they did, and save it as JSON.

Those that compare objectives run a shipped config, so `irlnx run` gives the same agents.
"""

import tempfile
import time

import numpy as np
import pandas as pd

import irlnx
from benchmarks.harness import command
from benchmarks.report import machine
from irlnx import envs, experiments, learning
from irlnx.aggregators import Max, Mean, Min, Sharpe, Sum
from irlnx.experiments.training import crossed
from irlnx.io.files import write_json

SEEDS = 5

Outcome = tuple[str, pd.DataFrame, bool | None]
"""A caption, figures for each seed (agent, seed, objective, score), and whether they met a goal."""


def run(config: str, *overrides: str) -> pd.DataFrame:
    """The scores of a shipped config."""
    with tempfile.TemporaryDirectory() as out:
        return experiments.run(config, out, [f"train.seeds={SEEDS}", *overrides])


def by_seed(figures: dict[tuple[str, str], np.ndarray]) -> pd.DataFrame:
    """Figures [seeds] by agent and objective, laid out as a config's scores are."""
    rows = [(a, seed, o, x) for (a, o), xs in figures.items() for seed, x in enumerate(xs.tolist())]
    return pd.DataFrame(rows, columns=["agent", "seed", "objective", "score"])


def grid() -> Outcome:
    """Q-learning's table against the planner's."""
    task, figures = envs.aggregation_grid(), {}
    env, start = learning.MDPSampler(task.mdp, task.reward), task.mdp.states.get_loc("0,0")
    mixed = [a * Min() + b * Max() for a, b in ((0.7, 0.3), (0.4, 0.6), (0.1, 0.9))]
    for aggregator in (Sum(0.9), Max(0.9), Min(0.9), Mean(), Min(), Max(), *mixed):
        q = learning.train(0, env, aggregator, learning.QLearning(), 100_000, seeds=SEEDS).q
        planned = np.asarray(irlnx.q_values(task.mdp, task.reward, irlnx.Agent(aggregator)))
        for action in ("right", "down"):
            figures[repr(aggregator), action] = q[:, start, task.mdp.actions.get_loc(action)]
        figures[repr(aggregator), "error"] = np.abs(q - planned).max((1, 2))
    table = by_seed(figures)
    worst = table.query("objective == 'error'")["score"].max(skipna=False)
    return f"Q at the start; the largest error in any entry is {worst:.1e}", table, worst < 1e-3


def pendulum() -> Outcome:
    """TD3 and PPO under the discounted sum, to show that the learners themselves are sound."""
    env = learning.Gymnasium("Pendulum-v1")
    plans = {
        "TD3": (learning.TD3(), 20_000, 0.99),
        "PPO": (learning.PPO(envs=8, epochs=10, learning_rate=2e-3), 100_000, 0.95),
    }
    returns = {}
    for name, (learner, steps, gamma) in plans.items():
        trained = learning.train(0, env, Sum(gamma), learner, steps, seeds=SEEDS)
        returns[name, "return"] = trained.episodes(1, 100).scores(Sum()).mean(1)
    return (
        "Undiscounted return; TD3's goal is -250",
        by_seed(returns),
        returns["TD3", "return"].mean() > -250,
    )


def pendulum_objectives() -> Outcome:
    """TD3 under the five objectives."""
    return "Scores", run("train_pendulum"), None


def lunar_lander() -> Outcome:
    """The five objectives. It needs Box2D."""
    return "Scores", run("train_lunar_lander"), None


def wind() -> Outcome:
    """Each agent should be best on its objective, or within noise of the best.

    Noise is 2 standard errors of a difference between agents as steady as the best one. Counting
    an agent's own scatter would let it pass by being erratic.
    """
    table, met = run("train_wind"), True
    for objective, part in table.groupby("objective"):
        scores = part.groupby("agent")["score"]
        mean, error = scores.mean(), scores.sem()
        noise = 2 * np.sqrt(2) * error[mean.idxmax()]
        met &= mean.max() - mean[objective] <= noise + 1e-4
    return "Scores", table, met


def portfolio() -> Outcome:
    """The Sharpe agent should reach 90% of the best Sharpe ratio, and beat the sum's agent."""
    market, table = envs.Market(), run("train_portfolio_costs")
    later = envs.Portfolio(market.prices()).split(0.5)[1]
    returns = later.returns[later.lookback :]
    weights = {"best": market.best_weights, "equal": np.full(len(market.means), 0.25)}
    fixed = {name: float(Sharpe(1e-8)(returns @ w)) for name, w in weights.items()}
    reached = table.query("objective == 'sharpe'").groupby("agent")["score"].mean()
    caption = (
        f"The best Sharpe ratio is {market.best_sharpe:.4f}. In this period, before costs, the "
        f"best weights have {fixed['best']:.4f} and equal weights {fixed['equal']:.4f}"
    )
    goal = 0.9 * max(market.best_sharpe, fixed["best"])
    return caption, table, reached["sharpe"] >= goal and reached["sharpe"] > reached["sum"]


BENCHMARKS = {
    f.__name__: f for f in (grid, pendulum, pendulum_objectives, lunar_lander, wind, portfolio)
}


def markdown(table: pd.DataFrame) -> str:
    """The mean over seeds and its standard error, with a row for each agent."""
    cells = crossed(table)
    rows = [["agent", *cells], ["---"] * (cells.shape[1] + 1), *cells.itertuples()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    names, out = command("benchmarks.learning", __doc__, BENCHMARKS)
    for name in names:
        began = time.perf_counter()
        caption, table, met = BENCHMARKS[name]()
        seconds = time.perf_counter() - began
        verdict = "" if met is None else " Goal met." if met else " Goal **missed**."
        print(f"{name}, {seconds:.0f} s. {caption}.{verdict}\n\n{markdown(table)}\n", flush=True)
        record = {"caption": caption, "met": met, "seconds": seconds, "machine": machine()}
        record |= {"format_version": 1, "rows": table.to_dict("records")}
        write_json(out / f"learning_{name}.json", record)


if __name__ == "__main__":
    main()
