"""The cells of a sweep: their data, their fits, and what is measured of each."""

import functools
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from irlnx.errors import ConvergenceError, InputError
from irlnx.experiments import build
from irlnx.experiments.measures import measure
from irlnx.experiments.schema import SweepConfig
from irlnx.fitting.descent import Report, minimise
from irlnx.fitting.inputs import Arm, Inputs, working_dtype
from irlnx.fitting.problem import Problem
from irlnx.fitting.report import verdict
from irlnx.model import Demonstrations
from irlnx.planning import occupancy, policy
from irlnx.planning.lanes import expected
from irlnx.planning.policies import episode_length
from irlnx.planning.simulation import count_sampler
from irlnx.planning.staging import remembers
from irlnx.pytree import cast, member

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


class Lab:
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
        self.mdps, self.models, self.weights, self.rewards = {}, {}, {}, {}
        for name, section in config.worlds.items():
            world = build.build_world(f"worlds.{name}", section)
            self.mdps[name], self.models[name] = build.build_model(config.reward, world)
            truth = build.true_reward("weights", config.weights, config.reward, world)
            self.weights[name], self.rewards[name] = truth
        self.inputs = functools.cache(self._inputs)
        self.unknowns = {
            (world, name): self.inputs(world, name).unknowns
            for world in self.mdps
            for name in config.assumed_agents
        }
        self.source = functools.cache(self._source)
        self.start = functools.cache(self._start)

    def _source(self, world: str, true_agent: str) -> _Source:
        mdp, steps = self.mdps[world], episode_length(self.mdps[world], self.config.sweep.steps)
        chances: Any = policy(
            mdp, self.rewards[world], self.agents["true_agents"][true_agent], steps=steps
        )
        visits = np.asarray(occupancy(mdp, chances, steps=steps), np.float64)
        chances = np.asarray(chances, np.float64).reshape(-1, *visits.shape[1:])[:steps]
        chances = np.broadcast_to(chances / chances.sum(-1, keepdims=True), visits.shape)
        return _Source(
            visits, np.log(np.where(visits > 0, chances, 1)), count_sampler(mdp, chances)
        )

    def _inputs(self, world: str, assumed_agent: str) -> Inputs:
        """The fit, with a stand-in for its counts."""
        mdp, agent = self.mdps[world], self.agents["assumed_agents"][assumed_agent]
        steps = episode_length(mdp, self.config.sweep.steps)
        demos = Demonstrations.from_counts(
            np.broadcast_to(mdp.available, (steps, *mdp.available.shape)), mdp
        )
        learn = self.config.assumed_agents[assumed_agent].learn
        arm = Arm(mdp, demos, self.models[world], agent)
        return Inputs.of([arm], learn, max_steps=self.config.sweep.max_steps)

    def problem(self, world: str, assumed_agent: str) -> Problem:
        """That fit's objective."""
        return self.inputs(world, assumed_agent).problem

    def _start(self, world: str, assumed_agent: str) -> np.ndarray:
        space = self.problem(world, assumed_agent).space
        return space.free(space.start)

    def shape(self, cell: Cell) -> Any:
        """Cells with equal shapes can be fitted as one batch."""
        leaves, structure = jax.tree.flatten(self.problem(cell.world, cell.assumed_agent))
        return structure, tuple(map(np.shape, leaves))

    def run(self, cells: Sequence[Cell], report: Report) -> list[Row]:
        """Fit cells of one shape together, and measure each fit."""
        problems, starts, held_out, rows = zip(*map(self._draw, cells), strict=True)
        settings = self.inputs(cells[0].world, cells[0].assumed_agent).settings
        descent = minimise(problems, np.array(starts, self.dtype), settings, report)
        groups: dict[tuple[str, ...], list[int]] = {}
        for i, cell in enumerate(cells):
            if np.isnan(descent.loss[i]):
                raise ConvergenceError("The likelihood is not finite where the fit starts.")
            converged, notes = verdict(problems[i], member(descent, i), settings, None)
            rows[i].update(
                converged=converged, steps=descent.steps[i], log_likelihood=-descent.loss[i]
            )
            rows[i].update(cause="" if converged else notes[0])
            groups.setdefault(cell[:3], []).append(i)
        for at in groups.values():
            cell, counts = cells[at[0]], np.array([held_out[i] for i in at], self.dtype)
            problem = cast(self.problem(cell.world, cell.assumed_agent), self.dtype)
            params, fitted, loss = jax.device_get(_outcomes(problem, descent.free[at], counts))
            truth = self.weights[cell.world] | self.agents["true_agents"][cell.true_agent].params
            columns = {"held_out": -loss}
            for name in (name for name in problem.space.names if np.ndim(params[name]) == 1):
                columns |= {f"fit_{name}": params[name], f"true_{name}": truth.get(name, np.nan)}
            truth_of = (
                self.mdps[cell.world],
                self.rewards[cell.world],
                self.agents["true_agents"][cell.true_agent],
            )
            for name, values in (columns | measure(self.config, *truth_of, fitted)).items():
                for i, value in zip(at, np.broadcast_to(values, len(at)).tolist(), strict=True):
                    rows[i][name] = value
        return list(rows)

    def _draw(self, cell: Cell) -> tuple[Problem, np.ndarray, np.ndarray, Row]:
        """A cell's problem, start, held-out counts and row. Assumed agents share their data."""
        source, problem = (
            self.source(cell.world, cell.true_agent),
            self.problem(cell.world, cell.assumed_agent),
        )
        names = zlib.crc32(repr((cell.world, cell.true_agent, cell.episodes)).encode())
        rng = np.random.default_rng([self.config.seed, names, cell.seed])
        infinite = isinstance(cell.episodes, str)
        seen, unseen = [source.visits] * 2 if infinite else source.sample(rng, [cell.episodes] * 2)
        start = self.start(cell.world, cell.assumed_agent) + (
            self.config.sweep.start_scale
            * rng.normal(size=len(problem.space.low))
            * np.isinf(problem.space.low)
        )
        row = {
            "decisions": np.nan if infinite else seen.sum(),
            "held_out_truth": np.sum(unseen * source.log_policy) / unseen.sum(),
        }
        return problem._with(counts=_like(problem, seen)), start, _like(problem, unseen), row


def _like(problem: Problem, counts: np.ndarray) -> np.ndarray:
    """Counts [T, S, A] in the problem's layout."""
    counts = np.swapaxes(counts, 1, 2)
    if (rows := problem.parts[0].stage.timing.rows) is None:
        return counts.sum(0).ravel()
    padded = np.zeros((max(rows, len(counts)), *counts.shape[1:]))
    padded[: len(counts)] = counts
    return padded[:rows].ravel()


@jax.jit
def _outcomes(problem: Problem, free: Array, counts: Array) -> tuple[dict[str, Any], Array, Array]:
    """For each row of `free`, the parameters, the expected reward and the loss on `counts`."""

    def outcome(free: Array, counts: Array) -> tuple[dict[str, Any], Array, Array]:
        params = problem.space.unpack(problem.space.natural(free))
        reward = problem.parts[0].model(params)
        return params, expected(reward), problem._with(counts=counts).loss(free)

    return jax.vmap(outcome)(free, counts)
