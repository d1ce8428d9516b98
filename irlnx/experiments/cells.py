"""The cells of a sweep: their data, their fits, and what is measured of each."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from irlnx.data import Demonstrations
from irlnx.errors import ConvergenceError, InputError
from irlnx.estimation.diagnosis import verdict
from irlnx.estimation.optimise import multistart
from irlnx.experiments import build
from irlnx.experiments.measures import measure
from irlnx.experiments.schema import SweepConfig, World
from irlnx.likelihood.choices import ChoiceLikelihood
from irlnx.likelihood.options import working_dtype
from irlnx.likelihood.specification import Condition, Specification
from irlnx.planning import occupancy, policy
from irlnx.planning.arguments import episode_length
from irlnx.planning.sampling import count_sampler
from irlnx.planning.select import remembers
from irlnx.progress import Report
from irlnx.pytree import member

Row = dict[str, Any]


class Cell(NamedTuple):
    """One fit's place in the sweep."""

    assumed_agent: str
    world: str
    true_agent: str
    episodes: int | str
    seed: int


class _Source(NamedTuple):
    """A true agent in a world."""

    visits: np.ndarray
    log_policy: np.ndarray
    sample: Callable[[np.random.Generator, Any], np.ndarray]


class Experiment:
    """All that a sweep's cells share. Mistakes in the config are raised when it is built."""

    def __init__(self, config: SweepConfig) -> None:
        self.config, self.dtype = config, working_dtype(None)
        self.agents = {
            kind: {name: build.build_agent(f"{kind}.{name}", x) for name, x in sections.items()}
            for kind, sections in (
                ("true_agents", config.true_agents),
                ("assumed_agents", config.assumed_agents),
            )
        }
        for name, agent in (self.agents["true_agents"] | self.agents["assumed_agents"]).items():
            if remembers(agent):
                raise InputError(
                    f"The agent {name!r} acts on its past rewards, and a sweep draws only counts. "
                    "Use irlnx.simulate and irlnx.fit for it."
                )
        if config.reward.model == "network":
            raise InputError(
                "A sweep has a column for each weight, so it takes no network. Choose another "
                "reward.model, or fit the network in a config with no [sweep]."
            )
        self.mdps, self.models, self.weights, self.rewards, self.worlds = {}, {}, {}, {}, {}
        for name, section in _worlds(config).items():
            world = self.worlds[name] = build.build_world(f"worlds.{name}", section)
            self.mdps[name], self.models[name] = build.build_model(config.reward, world)
            truth = build.true_reward("weights", config.weights, config.reward, world)
            self.weights[name], self.rewards[name] = truth
        self.specification = functools.cache(self._specification)
        self.unknowns = {
            (world, name): self.specification(world, name).unknowns
            for world in self.mdps
            for name in config.assumed_agents
        }
        self.source = functools.cache(self._source)
        self.start = functools.cache(self._start)

    def _source(self, world: str, true_agent: str) -> _Source:
        mdp, steps = self.mdps[world], episode_length(self.mdps[world], self.config.sweep.steps)
        agent, config = self.agents["true_agents"][true_agent], self.config
        _, reward = build.true_reward(
            "weights", config.weights, config.reward, self.worlds[world], [agent]
        )
        chances: Any = policy(mdp, reward, agent, steps=steps)
        visits = np.asarray(occupancy(mdp, chances, steps=steps), np.float64)
        chances = np.asarray(chances, np.float64).reshape(-1, *visits.shape[1:])[:steps]
        chances = np.broadcast_to(chances / chances.sum(-1, keepdims=True), visits.shape)
        return _Source(
            visits, np.log(np.where(visits > 0, chances, 1)), count_sampler(mdp, chances)
        )

    def _specification(self, world: str, assumed_agent: str) -> Specification:
        """The fit, with a stand-in for its counts."""
        mdp, agent = self.mdps[world], self.agents["assumed_agents"][assumed_agent]
        steps = episode_length(mdp, self.config.sweep.steps)
        demos = Demonstrations.from_counts(
            np.broadcast_to(mdp.available, (steps, *mdp.available.shape)), mdp
        )
        learn = self.config.assumed_agents[assumed_agent].learn
        _, model = build.build_model(self.config.reward, self.worlds[world], [agent])
        condition = Condition(mdp, demos, model, agent)
        sweep = self.config.sweep
        return Specification.of(
            [condition], learn, max_steps=sweep.max_steps, search=sweep.search is not False
        )

    def objective(self, world: str, assumed_agent: str) -> ChoiceLikelihood:
        """That fit's objective."""
        return self.specification(world, assumed_agent).objective

    def _start(self, world: str, assumed_agent: str) -> np.ndarray:
        space = self.objective(world, assumed_agent).space
        return space.unconstrain(space.start)

    def located(self, cell: Cell) -> Cell:
        """The cell, with the name of its own world if each seed has one."""
        return (
            cell._replace(world=f"{cell.world}[{cell.seed}]")
            if self.config.sweep.new_worlds
            else cell
        )

    def shape(self, cell: Cell) -> Any:
        """Cells with equal shapes can be fitted as one batch."""
        cell = self.located(cell)
        leaves, structure = jax.tree.flatten(self.objective(cell.world, cell.assumed_agent))
        return structure, tuple(map(np.shape, leaves))

    def run(self, cells: Sequence[Cell], report: Report) -> list[Row]:
        """Fit cells of one shape together, and measure each fit."""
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
            rows[i].update(log_likelihood=-descent.loss[i], held_out=-held_out_loss[i])
            groups.setdefault(cell[:3], []).append(i)
        for at in groups.values():
            for name, values in self._measured(cells[at[0]], descent.position[at]).items():
                for i, value in zip(at, np.broadcast_to(values, len(at)).tolist(), strict=True):
                    rows[i][name] = value
        return list(rows)

    def _measured(self, cell: Cell, positions: np.ndarray) -> dict[str, Any]:
        """The estimates and measures of fits that share this cell's world and agents."""
        spec, mdp = self.specification(cell.world, cell.assumed_agent), self.mdps[cell.world]
        params = spec.layout.unpack(spec.objective.space.constrain(positions))
        model, agent = (
            spec.conditions[0].model.bind(mdp),
            self.agents["true_agents"][cell.true_agent],
        )
        each = (model(member(params, i)) for i in range(len(positions)))
        fitted = jax.tree.map(lambda *x: np.array(x, self.dtype), *each)
        truth, columns = self.weights[cell.world] | agent.params, dict[str, Any]()
        for name in (name for name in params if np.ndim(params[name]) == 1):
            columns |= {f"fit_{name}": params[name], f"true_{name}": truth.get(name, np.nan)}
        true_reward = self.rewards[cell.world]
        return columns | measure(self.config, mdp, true_reward, agent, fitted)

    def _draw(self, cell: Cell) -> tuple[ChoiceLikelihood, np.ndarray, ChoiceLikelihood, Row]:
        """A cell's objective, start, held-out objective and row. Assumed agents share data."""
        source, objective = (
            self.source(cell.world, cell.true_agent),
            self.objective(cell.world, cell.assumed_agent),
        )
        names = zlib.crc32(repr((cell.world, cell.true_agent, cell.episodes)).encode())
        rng = np.random.default_rng([self.config.seed, names, cell.seed])
        infinite = isinstance(cell.episodes, str)
        seen, unseen = [source.visits] * 2 if infinite else source.sample(rng, [cell.episodes] * 2)
        start = self.start(cell.world, cell.assumed_agent) + (
            self.config.sweep.start_scale
            * rng.normal(size=len(objective.space.low))
            * np.isinf(objective.space.low)
        )
        row = {
            "decisions": np.nan if infinite else seen.sum(),
            "held_out_truth": np.sum(unseen * source.log_policy) / unseen.sum(),
        }
        return _observing(objective, seen), start, _observing(objective, unseen), row


def _worlds(config: SweepConfig) -> dict[str, World]:
    """Each world; or with `new_worlds`, one for each seed, counting up from its own."""
    if not config.sweep.new_worlds:
        return config.worlds
    for name in (name for name, x in config.worlds.items() if not str(x.name).startswith("random")):
        raise InputError(f"sweep.new_worlds draws worlds at random, and worlds.{name} is not one.")
    return {
        f"{name}[{i}]": world.model_copy(update={"seed": getattr(world, "seed", 0) + i})
        for name, world in config.worlds.items()
        for i in range(config.sweep.seeds)
    }


def _observing(objective: ChoiceLikelihood, counts: np.ndarray) -> ChoiceLikelihood:
    """The objective with these counts [T, S, A]."""
    (model,), counts = objective.models, np.swapaxes(counts, 1, 2)
    times = model.solver.times
    return objective.with_counts(model.flat(counts.sum(0) if times is None else counts[:times]))
