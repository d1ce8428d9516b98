"""Small jobs that use only released names, so that every later version can run them."""

import numpy as np
import pandas as pd

import irlnx
from irlnx import Agent, aggregators, discounts, envs, learning, rewards

AGENT = 'discount = { name = "hyperbolic", k = 1 }, backup = "soft"'
CONFIGS = {
    "fit": f"""
        world = {{ name = "random_acyclic", depth = 3, width = 2 }}
        simulate = {{ episodes = 200, agent = {{ {AGENT} }} }}
        agent = {{ {AGENT} }}
        fit.learn = ["k"]
        compare = {{ folds = 2, rivals.fixed = {{ {AGENT} }} }}
        what_if.patient.params.k = 0
    """,
    "estimated": """
        world = { estimate = true, end = "0,2", unseen = "stay" }
        data.decisions = "decisions.csv"
        reward = { model = "tabular", per = "state" }
        agent = { discount = { name = "bounded", n = 1 }, backup = "soft" }
        fit = { per_subject = true, intervals = "none" }
    """,
    "sweep": f"""
        worlds.gym.name = "gym"
        worlds.crossroads.name = "crossroads"
        true_agents.h = {{ {AGENT}, beta = 0.1 }}
        assumed_agents.h = {{ {AGENT}, beta = 0.1 }}
        assumed_agents.naive = {{ {AGENT}, beta = 0.1, stance = "naive" }}
        [sweep]
        episodes = [1000, "infinite"]
        seeds = 2
        batch = 3
        measures = ["split", "distances", "regret", "null_space", "shaping"]
    """,
    "paths": """
        world.name = "aggregation_grid"
        paths.sum.aggregator = "Sum(0.9)"
    """,
    "train": """
        world.name = "aggregation_grid"
        train = { learner.name = "q_learning", steps = 2000 }
        objectives.mean = "Mean()"
    """,
}
DECISIONS = "subject,episode,state,action\n" + "".join(
    f'{subject},{episode},"0,{column}",{action}\n'
    for subject in "ab"
    for episode, walk in enumerate(["0r 1r", "0l 0r 1l 0r 1r"])
    for column, action in walk.split()
)


def run_config(name, folder):
    """Run one of `CONFIGS` into `folder / name`, or resume it there."""
    (folder / "decisions.csv").write_text(DECISIONS)
    (path := folder / f"{name}.toml").write_text(CONFIGS[name])
    return irlnx.experiments.run(path, folder / name)


def fitted():
    """A result of each kind but the posterior."""
    task = envs.random_acyclic(0, depth=3, width=2)
    agent = Agent(discounts.Hyperbolic(1.0), backup="soft")
    table = irlnx.simulate(0, task.mdp, task.reward, agent, 400).to_frame()
    demos = irlnx.Demonstrations.from_table(table.assign(subject=table.episode % 4), task.mdp)
    data = task.mdp, demos, rewards.Linear(task.features, ["tea", "cake", "walk"])
    rivals = {"soft": agent, "mean": Agent(aggregators.Mean(), backup="boltzmann")}
    return {
        "fit": irlnx.fit(*data, agent, learn="k", covariance="cluster"),
        "sharp": irlnx.fit(*data, agent.replace(stance="resolute", backup="max"), learn="k"),
        "shared": irlnx.fit_shared(task.mdp, [demos] * 2, data[2], [agent] * 2, learn="k"),
        "batch": irlnx.fit_many(*data, agent),
        "comparison": irlnx.compare(*data, rivals, learn="k", folds=2),
    }


def place(obs):
    """The features of the sampled world in `studies`."""
    return obs


def studies():
    """Fits of dated payments, populations, an estimated world and a sampled world."""
    rng = np.random.default_rng(0)
    later, days = rng.uniform(10, 30, 240), rng.uniform(1, 180, 240)
    k = np.exp(rng.normal(-4.5, 1, 12)).repeat(20)
    waits = later / (1 + k * days) - 10 + rng.logistic(size=240) > 0
    rows = pd.DataFrame({"subject": np.arange(240) // 20, "x": later, "t": days, "waits": waits})
    choices = irlnx.read_choices(rows, amounts=[10, "x"], delays=[0, "t"], choice="waits")
    backwards = irlnx.read_choices(
        rows.assign(waits=~waits), amounts=[10, "x"], delays=[0, "t"], choice="waits"
    )
    model, agent = rewards.Linear(choices.features, ["amount"]), Agent(discounts.Hyperbolic(0.01))
    data, people = (choices.mdp, choices.demos, model), pd.DataFrame({"age": np.arange(12.0)})

    task, soft = envs.random_cyclic(0, states=4), Agent(discounts.Exponential(0.9), backup="soft")
    walks = irlnx.simulate(0, task.mdp, task.reward, soft, 40, steps=20).to_frame()
    labels = {"states": task.mdp.states, "actions": task.mdp.actions}
    estimated = irlnx.estimate_world(walks, unseen="stay", **labels)

    acts = rng.random((30, 10)) < 0.7
    obs = np.cumsum(np.c_[rng.normal(size=30), acts - 0.5 + rng.normal(0, 0.1, acts.shape)], 1)
    sampled = irlnx.SampledWorld.from_trajectories(
        [{"obs": x[:, None], "acts": a, "terminal": False} for x, a in zip(obs, acts, strict=True)]
    )
    short = Agent(discounts.Hyperbolic(1.0).truncated(3), "naive", backup="soft")
    return {
        "pooled": irlnx.fit(*data, agent, learn="k"),
        "backwards": irlnx.fit(backwards.mdp, backwards.demos, model, agent),
        "each": irlnx.fit_many(*data, agent, learn="k"),
        "effects": irlnx.fit_population(
            *data, agent, learn="k", varying="k", covariates={"k": "age"}, subjects=people
        ),
        "weights": irlnx.fit_population(*data, agent, varying="amount"),
        "classes": irlnx.fit_population(*data, {"a": agent, "b": agent}, learn="k"),
        "estimated": irlnx.fit(estimated.mdp, estimated.demos, rewards.Linear(task.features), soft),
        "sampled": irlnx.fit(sampled, sampled.demos, rewards.Linear(place, ["place"]), short),
    }


def train(learner, checkpoint, steps):
    """Train one of the three learners, or resume it from `checkpoint`."""
    grid, small = envs.aggregation_grid(), {"hidden": (4,), "envs": 2, "rollout": 4}
    env, learner = {
        "q_learning": (learning.MDPSampler(grid.mdp, grid.reward), learning.QLearning()),
        "ppo": (envs.Wind(), learning.PPO(**small, epochs=1)),
        "td3": (envs.Wind(), learning.TD3(**small, memory=64, batch=4, warmup=8)),
    }[learner]
    return learning.train(0, env, aggregators.Sum(0.9), learner, steps, checkpoint=checkpoint)
