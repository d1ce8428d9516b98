"""Train agents, print a Markdown table of how well they did, and save it as JSON.

Those that compare objectives run a shipped config, so `irlnx run` gives the same agents. Its folder
is kept among the results, and a second run resumes from it: delete it to measure afresh.
"""

import itertools
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import irlnx
from benchmarks import hills
from benchmarks.harness import command
from benchmarks.report import machine
from irlnx import envs, experiments, learning
from irlnx.aggregators import Max, Mean, Min, Sharpe, Sum, Variance
from irlnx.experiments.config import load, locate
from irlnx.experiments.training import crossed, rewards_of_zero_actions
from irlnx.io.files import write_json

SEEDS = 5

Outcome = tuple[str, pd.DataFrame, bool | None]
"""A caption, figures for each seed (agent, seed, objective, score), and whether they met a goal."""


def run(config: str, out: Path) -> pd.DataFrame:
    """The scores of a shipped config."""
    return experiments.run(config, out / config)


def scores(table: pd.DataFrame, agent: str, objective: str) -> pd.Series:
    """One cell's figure for each seed."""
    return table["score"][(table["agent"] == agent) & (table["objective"] == objective)]


def each_is_best(table: pd.DataFrame) -> bool:
    """Whether each agent is best on its own objective, or within noise of the best.

    Noise is 2 standard errors of a difference between agents as steady as the best one. Counting
    an agent's own scatter would let it pass by being erratic.
    """
    met = True
    for objective, part in table[table["objective"].isin(table["agent"])].groupby("objective"):
        by_agent = part.groupby("agent")["score"]
        mean, error = by_agent.mean(), by_agent.sem()
        met &= mean.max() - mean[objective] <= 2 * np.sqrt(2) * error[mean.idxmax()] + 1e-4
    return bool(met)


def by_seed(figures: dict[tuple[str, str], np.ndarray]) -> pd.DataFrame:
    """Figures [seeds] by agent and objective, laid out as a config's scores are."""
    rows = [(a, seed, o, x) for (a, o), xs in figures.items() for seed, x in enumerate(xs.tolist())]
    return pd.DataFrame(rows, columns=["agent", "seed", "objective", "score"])


def grid(out: Path) -> Outcome:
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


def pendulum(out: Path) -> Outcome:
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


def pendulum_objectives(out: Path) -> Outcome:
    """TD3 under the five objectives."""
    return "Scores", run("train_pendulum", out), None


def lunar_lander(out: Path) -> Outcome:
    """Each agent should be best on its objective, and the sum's return 200. It needs Box2D."""
    table = run("train_lunar_lander_cpu", out)
    return "Scores", table, each_is_best(table) and scores(table, "sum", "return").mean() >= 200


def hopper(out: Path) -> Outcome:
    """TD3 under the five objectives, with small networks. It needs MuJoCo."""
    table = run("train_hopper_cpu", out)
    return "Scores", table, each_is_best(table)


def ant(out: Path) -> Outcome:
    """The same for Ant."""
    table = run("train_ant_cpu", out)
    return "Scores", table, each_is_best(table)


def full_hopper(out: Path) -> Outcome:
    """With the authors' networks, one seed of the sum's agent should return 1,000."""
    tree = load(locate("train_hopper"))[""]
    settings = {key: x for key, x in tree["train"]["learner"].items() if key != "name"}
    job = learning.Gymnasium(tree["world"]["id"]), Sum(0.99), learning.TD3(**settings), 1_000_000
    trained = learning.train(0, *job, keep_best=False, checkpoint=out / "train_hopper.irlnx")
    played = trained.episodes(1, 20)
    figures = {"sum": played.scores(), "return": played.scores(Sum()), "steps": played.lengths}
    table = by_seed({("sum", name): x.mean(1) for name, x in figures.items()})
    return "Scores", table, scores(table, "sum", "return").mean() >= 1000


def speed_range(out: Path) -> Outcome:
    """A penalty on the range of Hopper's speed. It needs MuJoCo."""
    table = run("train_speed_range", out)
    return "Scores", table, each_is_best(table)


def wind(out: Path) -> Outcome:
    """Each agent should be best on its objective, and no seed be left in a far corner."""
    table, averse = run("train_wind", out), "mean - 0.2 variance"
    worst = scores(table, averse, averse).min()
    return (
        f"The worst seed of {averse} scores {worst:.1f}",
        table,
        each_is_best(table) and worst > 60,
    )


def stocks(out: Path) -> Outcome:
    """Ten test years of real prices. It needs skfolio."""
    table = run("train_stocks", out)
    years = table.query("objective == 'yearly Sharpe ratio'").groupby(["agent", "window"])["score"]
    spread = years.mean().groupby("agent").std().round(2).to_dict()
    return f"The ratio's standard deviations over the years are {spread}", table, None


def hidden_aggregator(out: Path) -> Outcome:
    """The aggregator that an agent was trained for should rank first on its episodes."""
    rows = []
    for seed, truth in itertools.product(range(3), hills.OBJECTIVES):
        world = hills.observed(truth, 2 * seed)
        for label, model in hills.MODELS.items():
            with warnings.catch_warnings(action="ignore", category=irlnx.ConvergenceWarning):
                ranked = hills.compared(world, model).table.loc[list(hills.OBJECTIVES)]
            gaps, agent = ranked["bic"] - ranked["bic"][truth], f"{truth}, {label}"
            rows += [(agent, seed, name, x) for name, x in gaps.items()]
            rows += [(agent, seed, "truth first", float(gaps.idxmin() == truth))]
            rows += [(agent, seed, "fits converged", float(ranked["converged"].sum()))]
            print(f"{agent}, seed {seed}: {gaps.round().to_dict()}", flush=True)
    table = pd.DataFrame(rows, columns=["agent", "seed", "objective", "score"])
    return "BIC above that of the true aggregator", table, None


def portfolio(out: Path) -> Outcome:
    """The Sharpe agent should reach 90% of the best Sharpe ratio, and beat the sum's agent."""
    market, table = envs.Market(), run("train_portfolio_costs", out)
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


def default_portfolio(out: Path) -> Outcome:
    """PPO with its defaults should match equal weights, on later days and net of costs."""
    earlier, later = envs.Portfolio(envs.Market().prices(seed=0, days=40_000)).split(0.5)
    trained = learning.train(0, earlier, Sharpe(1e-8), learning.PPO(), 300_000, seeds=SEEDS)
    ratios = trained.episodes(1, 1, env=later).scores()[:, 0]
    equal = float(Sharpe(1e-8)(rewards_of_zero_actions(later, later.horizon)))
    caption = f"Equal weights have {equal:.4f}, and the seeds {np.round(ratios, 4)}"
    return caption, by_seed({("PPO", "Sharpe ratio"): ratios}), bool(ratios.mean() >= equal)


def default_wind(out: Path) -> Outcome:
    """PPO with its defaults should return a policy that scores above 0, whatever its last does."""
    job = envs.Wind(), Mean() - 0.2 * Variance(), learning.PPO(), 400_000
    figures, file = {}, out / "default_wind.irlnx"
    for name, keep_best in (("returned", True), ("last", False)):
        trained = learning.train(0, *job, seeds=SEEDS, keep_best=keep_best, checkpoint=file)
        figures["PPO", name] = trained.episodes(1, 1).scores()[:, 0]
    worst = figures["PPO", "returned"].min()
    return f"The worst seed scores {worst:.1f}", by_seed(figures), bool(worst > 0)


def default_critic(out: Path) -> Outcome:
    """With its defaults, TD3 should predict its min in Wind to within a fifth, and score 20."""
    curve = learning.train(0, envs.Wind(), Min(), learning.TD3(), 20_000, seeds=SEEDS).curve
    last = curve.dropna().groupby("seed").tail(2).groupby("seed").mean()
    figures = {("TD3", name): last[name].to_numpy() for name in ("score", "predicted")}
    error = abs(last["predicted"].mean() / last["score"].mean() - 1)
    return (
        "The last two points of the curve",
        by_seed(figures),
        bool(error < 0.2 and last["score"].min() > 20),
    )


BENCHMARKS = {
    f.__name__: f
    for f in (
        grid,
        pendulum,
        pendulum_objectives,
        lunar_lander,
        hopper,
        ant,
        full_hopper,
        speed_range,
        wind,
        portfolio,
        default_portfolio,
        default_wind,
        default_critic,
        stocks,
        hidden_aggregator,
    )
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
        caption, table, met = BENCHMARKS[name](out)
        seconds = time.perf_counter() - began
        verdict = "" if met is None else " Goal met." if met else " Goal **missed**."
        print(f"{name}, {seconds:.0f} s. {caption}.{verdict}\n\n{markdown(table)}\n", flush=True)
        record = {"caption": caption, "met": met, "seconds": seconds, "machine": machine()}
        record |= {"format_version": 1, "rows": table.to_dict("records")}
        write_json(out / f"learning_{name}.json", record)


if __name__ == "__main__":
    main()
