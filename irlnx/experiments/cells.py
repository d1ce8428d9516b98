"""The cells of a sweep: their data, their fits, and what is measured of each."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from irlnx.ambiguity import null_space
from irlnx.data import Demonstrations, Preferences
from irlnx.errors import ConvergenceError, InputError
from irlnx.estimation.diagnosis import verdict
from irlnx.estimation.optimise import multistart
from irlnx.experiments import comparisons
from irlnx.experiments.build import build_agents
from irlnx.experiments.measures import measure
from irlnx.experiments.reward_models import build_model, is_one_model, true_reward
from irlnx.experiments.schema import SweepConfig, WorldSection
from irlnx.experiments.worlds import build_world
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.objective import Pooled
from irlnx.likelihood.options import working_dtype
from irlnx.likelihood.specification import Specification
from irlnx.planning import occupancy, policy
from irlnx.planning.arguments import episode_length
from irlnx.planning.sampling import count_sampler
from irlnx.planning.select import remembers
from irlnx.progress import Report
from irlnx.pytree import member
from irlnx.rewards import Linear

Row = dict[str, Any]


class Cell(NamedTuple):
    """One fit of a sweep: its assumed and true agents, world, sample sizes and random seed."""

    assumed_agent: str
    world: str
    true_agent: str
    episodes: int | str
    seed: int
    pairs: int = 0


class _Source(NamedTuple):
    """How a true agent behaves in a world.

    Attributes:
        visits: [T, S, A], how often an episode is expected to make each decision.
        log_policy: [T, S, A], which is 0 where `visits` is.
        sample: Draws counts like `visits`, given a generator and numbers of episodes.
    """

    visits: np.ndarray
    log_policy: np.ndarray
    sample: Callable[[np.random.Generator, Any], np.ndarray]


class Experiment:
    """The worlds, agents and likelihoods of a sweep, which is a grid of fits to simulated data.

    Each fit is a `Cell`. Building this raises InputError for any mistake in the config. `mdps`,
    `models`, `worlds` and the true `weights` and `rewards` are keyed by the world's name.
    """

    def __init__(self, config: SweepConfig) -> None:
        """Build and check the config's agents, worlds, reward models and true rewards."""
        self.config = config
        self.dtype = working_dtype(None)
        self.true_agents = build_agents("true_agents", config.true_agents)
        self.assumed_agents = build_agents("assumed_agents", config.assumed_agents)
        for name, agent in [*self.true_agents.items(), *self.assumed_agents.items()]:
            if remembers(agent):
                raise InputError(
                    f"The agent {name!r} acts on its past rewards, and a sweep draws only counts. "
                    "Use irlnx.simulate and irlnx.fit for it."
                )
        if config.reward.model == "network" or not is_one_model(config.reward):
            raise InputError(
                "A sweep has a column for each weight of one model, so it takes no network, known "
                "reward, terms or channels. Choose another reward.model, or fit this reward in a "
                "config with no [sweep]."
            )
        self.worlds = {k: build_world(f"worlds.{k}", x) for k, x in _worlds(config).items()}
        self.mdps = {name: world.mdp for name, world in self.worlds.items()}
        self.models, self.weights, self.rewards = {}, {}, {}
        for name, world in self.worlds.items():
            self.models[name] = build_model("reward", config.reward, world)
            truth = true_reward("weights", config.weights, config.reward, world)
            self.weights[name], self.rewards[name] = truth
        self.pool = functools.cache(self._pool)
        self.ratings = functools.cache(self._ratings)
        self.specification = functools.cache(self._specification)
        self.unknowns = {
            (world, name): self.specification(world, name).unknowns
            for world in self.mdps
            for name in config.assumed_agents
        }
        self.source = functools.cache(self._source)
        self.start = functools.cache(self._start)

    def _source(self, world: str, true_agent: str) -> _Source:
        """Solve for the named true agent's policy in the named world, to simulate data from.

        Return its expected visits and log-policy, both [T, S, A], and a sampler of decision counts.
        """
        config = self.config
        mdp = self.mdps[world]
        steps = episode_length(mdp, config.sweep.steps)
        agent = self.true_agents[true_agent]
        _, reward = true_reward(
            "weights", config.weights, config.reward, self.worlds[world], [agent]
        )
        chances: Any = policy(mdp, reward, agent, steps=steps)
        visits = np.asarray(occupancy(mdp, chances, steps=steps), np.float64)
        chances = np.asarray(chances, np.float64).reshape(-1, *visits.shape[1:])[:steps]
        chances = np.broadcast_to(chances / chances.sum(-1, keepdims=True), visits.shape)
        return _Source(
            visits, np.log(np.where(visits > 0, chances, 1)), count_sampler(mdp, chances)
        )

    def _pool(self, world: str) -> Preferences:
        """Return the named world's pairs of segments, of which each cell is asked about some."""
        return comparisons.pool_of(self.mdps[world], self.config.sweep, self.config.seed)

    def _ratings(self, world: str, true_agent: str) -> np.ndarray:
        """Return the named true agent's chance of preferring each side of each pair in the pool."""
        agent = self.true_agents[true_agent]
        config = self.config
        _, reward = true_reward(
            "weights", config.weights, config.reward, self.worlds[world], [agent]
        )
        return comparisons.chances_of(self.mdps[world], reward, agent, self.pool(world))

    def _specification(self, world: str, assumed_agent: str) -> Specification:
        """Set up, without running it, the fit of the named assumed agent in the named world.

        Its data are placeholder counts, one for each available action at each time, and a tie for
        each pair of any pool. Each fit of the sweep replaces them with its own simulated counts.
        """
        mdp = self.mdps[world]
        agent = self.assumed_agents[assumed_agent]
        sweep = self.config.sweep
        evidence: list[Any] = []
        if any(sweep.episodes):
            shape = episode_length(mdp, sweep.steps), *mdp.available.shape
            evidence.append(Demonstrations.from_counts(np.broadcast_to(mdp.available, shape), mdp))
        if sweep.pairs is not None:
            evidence.append(self.pool(world))
        learn = self.config.assumed_agents[assumed_agent].learn
        model = build_model("reward", self.config.reward, self.worlds[world], [agent])
        conditions = [Condition(mdp, x, model, agent) for x in evidence]
        options: Any = {"max_steps": sweep.max_steps, "search": sweep.search}
        return Specification.of(conditions, learn, **options, penalty=sweep.penalty)

    def objective(self, world: str, assumed_agent: str) -> Pooled:
        """Return the log-likelihood objective of the named assumed agent in the named world.

        It holds placeholder counts of decisions, which each fit replaces with its simulated ones.
        """
        return self.specification(world, assumed_agent).objective

    def _start(self, world: str, assumed_agent: str) -> np.ndarray:
        """Return the default starting parameters of the named agent's fit in the named world.

        They are one vector, in the unconstrained coordinates that the optimiser uses.
        """
        space = self.objective(world, assumed_agent).space
        return space.unconstrain(space.start)

    def located(self, cell: Cell) -> Cell:
        """Return `cell` with its world renamed `"name[seed]"`, if each seed has a world of its own.

        That is so under `sweep.new_worlds`. Otherwise `cell` is returned unchanged.
        """
        if not self.config.sweep.new_worlds:
            return cell
        return cell._replace(world=f"{cell.world}[{cell.seed}]")

    def shape(self, cell: Cell) -> Any:
        """Return the pytree structure and array shapes of the likelihood for the fit `cell`.

        The result is hashable. Fits for which it is equal can run as one batch.
        """
        cell = self.located(cell)
        leaves, structure = jax.tree.flatten(self.objective(cell.world, cell.assumed_agent))
        return structure, tuple(map(np.shape, leaves))

    def run(self, cells: Sequence[Cell], report: Report) -> list[Row]:
        """Simulate data for each of `cells`, fit them as one batch, and return a row for each.

        Their likelihoods must have the same array shapes. A row is a dict of the fit's convergence,
        log-likelihoods, estimates and distances from the truth. `report` is called with progress.
        """
        cells = list(map(self.located, cells))
        objectives, starts, held_out, rows = zip(*map(self._draw, cells), strict=True)
        settings = self.specification(cells[0].world, cells[0].assumed_agent).settings
        descent = multistart.minimise(objectives, np.array(starts), settings, report).best
        if np.isnan(descent.loss).any():
            raise ConvergenceError("The likelihood is not finite where the fit starts.")
        held_out_loss = multistart.losses(held_out, descent.position, settings)
        groups: dict[tuple[str, ...], list[int]] = {}
        for i, cell in enumerate(cells):
            converged, notes = verdict(objectives[i], member(descent, i), settings, None)
            rows[i].update(
                converged=converged, cause="" if converged else notes[0], steps=descent.steps[i]
            )
            objective = objectives[i]
            paid = 0.0
            if objective.penalty is not None:
                params = objective.space.constrain(descent.position[i])
                paid = float(objective.penalty(params)) / objective.counts.sum()
            rows[i].update(log_likelihood=paid - descent.loss[i], held_out=-held_out_loss[i])
            groups.setdefault(cell[:3], []).append(i)
        for at in groups.values():
            for name, values in self._measured(cells[at[0]], descent.position[at]).items():
                for i, value in zip(at, np.broadcast_to(values, len(at)).tolist(), strict=True):
                    rows[i][name] = value
        return list(rows)

    def _measured(self, cell: Cell, positions: np.ndarray) -> dict[str, Any]:
        """Compare a batch of fits with the truth, and return columns for the sweep's table by name.

        The fits share `cell`'s world and agents. `positions` [fits, parameters] has their optima,
        in the optimiser's unconstrained coordinates. The columns are each scalar parameter's fitted
        and true values, and the config's measures of the fitted reward, such as its regret.
        """
        spec = self.specification(cell.world, cell.assumed_agent)
        mdp = self.mdps[cell.world]
        agent = self.true_agents[cell.true_agent]
        params = spec.layout.unpack(spec.objective.space.constrain(positions))
        model = spec.conditions[0].model.bind(mdp)
        each = (model(member(params, i)) for i in range(len(positions)))
        fitted = jax.tree.map(lambda *x: np.array(x, self.dtype), *each)
        truth = self.weights[cell.world] | agent.params
        columns: dict[str, Any] = {}
        for name, values in params.items():
            if np.ndim(values) == 1:
                columns |= {f"fit_{name}": values, f"true_{name}": truth.get(name, np.nan)}
        return columns | measure(self.config, mdp, self.rewards[cell.world], agent, fitted)

    def _draw(self, cell: Cell) -> tuple[Pooled, np.ndarray, Pooled, Row]:
        """Simulate the data for the fit `cell`. They are the same for every assumed agent.

        Return the likelihood of the data, the fit's starting vector, the likelihood of a held-out
        sample of the same size, and a dict with the number of decisions and the true agent's
        held-out log-likelihood. An infinite sample is the expected counts.
        """
        objective = self.objective(cell.world, cell.assumed_agent)
        names = zlib.crc32(repr((cell.world, cell.true_agent, cell.episodes)).encode())
        rng = np.random.default_rng([self.config.seed, names, cell.seed])
        infinite = isinstance(cell.episodes, str)
        seen, unseen = [], []
        truth = 0.0
        if any(self.config.sweep.episodes):
            source = self.source(cell.world, cell.true_agent)
            both = [source.visits] * 2 if infinite else source.sample(rng, [cell.episodes] * 2)
            seen.append(_flat(objective, both[0]))
            unseen.append(_flat(objective, both[1]))
            truth += np.sum(both[1] * source.log_policy)
        start = self.start(cell.world, cell.assumed_agent) + (
            self.config.sweep.start_scale
            * rng.normal(size=len(objective.space.low))
            * np.isinf(objective.space.low)
        )
        if self.config.sweep.pairs is not None:
            fitted, held_out = self._answers(cell, 0), self._answers(cell, 1)
            seen.append(fitted.counts.ravel())
            unseen.append(held_out.counts.ravel())
            truth += held_out.log_likelihood
        counts, fresh = np.concatenate(seen), np.concatenate(unseen)
        row = {
            "decisions": np.nan if infinite else counts.sum(),
            "held_out_truth": truth / fresh.sum(),
        }
        if "unidentified" in self.config.sweep.measures:
            row["unidentified"] = self._unidentified(cell)
        judged = objective._with(
            counts=fresh, penalty=jax.tree.map(np.zeros_like, objective.penalty)
        )
        return objective.with_counts(counts), start, judged, row

    def _answers(self, cell: Cell, sample: int) -> comparisons.Answers:
        """Draw the true agent's answers for the fit `cell`. `sample` is 1 for those held out."""
        names = zlib.crc32(repr((cell.world, cell.true_agent)).encode())
        rng = np.random.default_rng([self.config.seed, names, cell.seed, sample])
        return comparisons.drawn(self.ratings(cell.world, cell.true_agent), cell.pairs, rng)

    def _unidentified(self, cell: Cell) -> int:
        """Count the directions of the reward that the cell's kinds of evidence leave unknown.

        They are the true agent's policy, if the cell has episodes, and its ratings of those pairs.
        """
        evidence: list[Any] = ["actions"] if cell.episodes else []
        if cell.pairs:
            evidence.append(self.pool(cell.world)[self._answers(cell, 0).counts.any(0)])
        model = self.models[cell.world]
        arguments = (
            self.mdps[cell.world],
            self.rewards[cell.world],
            self.true_agents[cell.true_agent],
        )
        features = model if isinstance(model, Linear) else None
        steps = self.config.sweep.steps
        return len(null_space(*arguments, evidence=evidence, features=features, steps=steps))


def _worlds(config: SweepConfig) -> dict[str, WorldSection]:
    """Return the config's table for each world of a sweep, by the world's name.

    Under `sweep.new_worlds`, each random world is replaced by a copy `"name[i]"` for each seed i,
    with i added to its random seed.
    """
    if not config.sweep.new_worlds:
        return config.worlds
    for name, world in config.worlds.items():
        if not str(world.name).startswith("random"):
            raise InputError(
                f"sweep.new_worlds draws worlds at random, and worlds.{name} is not one."
            )
    return {
        f"{name}[{i}]": world.model_copy(update={"seed": getattr(world, "seed", 0) + i})
        for name, world in config.worlds.items()
        for i in range(config.sweep.seeds)
    }


def _flat(objective: Pooled, counts: np.ndarray) -> np.ndarray:
    """Lay out `counts` [T, S, A] of choices as the first term of `objective` has its outcomes."""
    term: Any = objective.terms[0]
    counts = np.swapaxes(counts, 1, 2)
    times = term.solver.times
    return term.flat(counts.sum(0) if times is None else counts[:times])
