"""All that a fit was asked to do, checked, so that it can be done again on other counts."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import optax
import pandas as pd
from scipy import sparse

from irlnx.errors import InputError, check_choice, check_count
from irlnx.fitting.descent import Settings
from irlnx.fitting.problem import Part, Problem, margin
from irlnx.fitting.space import Space, entry_names, started_at
from irlnx.likelihood import cells_for, check_data, counts_for
from irlnx.model import MDP, Agent, Demonstrations
from irlnx.model.labels import spelling
from irlnx.parameters import Range
from irlnx.planning import budget, staging
from irlnx.rewards import RewardModel, Unknown

COVARIANCES = ("hessian", "opg", "sandwich", "cluster")


class Arm(NamedTuple):
    """Decisions in one world, and the model of them. `suffix` is as `Part` has it."""

    mdp: MDP
    demos: Demonstrations
    model: RewardModel
    agent: Agent
    suffix: str = ""


@dataclasses.dataclass(frozen=True, eq=False)
class Inputs:
    """The arguments of `fit`, with an arm for each world or agent that shares the reward."""

    arms: tuple[Arm, ...]
    learn: tuple[str, ...]
    start: Mapping[str, Any]
    covariance: str | None
    settings: Settings
    dtype: np.dtype
    restarts: int
    seed: int

    @classmethod
    def of(
        cls,
        arms: Iterable[Arm],
        learn: Iterable[str] = (),
        covariance: str | None = "hessian",
        start: Mapping[str, Any] | None = None,
        restarts: int = 0,
        seed: int = 0,
        optimizer: Any = None,
        max_steps: int = 2000,
        tolerance: float | None = None,
        dtype: Any = None,
    ) -> Self:
        """Checked inputs."""
        arms, dtype = tuple(arms), working_dtype(dtype)
        check_choice("covariance", covariance, (*COVARIANCES, None))
        for arm in arms:
            _check_arm(arm)
        learn = tuple(dict.fromkeys([learn] if isinstance(learn, str) else learn or ()))
        for name in learn:
            check_choice("parameter in learn=", name, {x: 0 for a in arms for x in a.agent.params})
        settings = _settings(optimizer, tolerance, max_steps, dtype)
        counts = check_count("restarts", restarts, 0), check_count("seed", seed, 0)
        return cls(arms, learn, dict(start or {}), covariance, settings, dtype, *counts)

    def precision(self) -> Any:
        """A context in which JAX can compute in the fit's dtype."""
        return jax.enable_x64(self.dtype == np.float64)

    def _learnt(self, arm: Arm) -> dict[str, str]:
        """The names of the arm's agent's parameters that are learnt, by their names in the fit."""
        return {name + arm.suffix: name for name in self.learn if name in arm.agent.params}

    @functools.cached_property
    def unknowns(self) -> dict[str, Unknown]:
        """The reward's parameters, then those of the agents that are to be learnt."""
        unknowns: dict[str, Unknown] = {}
        for mdp, _, model, agent, _ in self.arms:
            for name, new in model.unknowns(mdp).items():
                # Choices depend on beta * reward, so on that scale a step should be about 1.
                new = new._replace(scale=new.scale and new.scale / agent.beta)
                unknowns[name] = _shared(name, unknowns.get(name, new), new)
        for name in unknowns.keys() & {x for arm in self.arms for x in arm.agent.params}:
            raise InputError(f"The reward and the agent both have a {name!r}. Rename the feature.")
        for arm in self.arms:
            unknowns |= {k: Unknown(arm.agent.params[v]) for k, v in self._learnt(arm).items()}
        unknowns = started_at(unknowns, self.start)
        for arm in self.arms:
            starts = {name: unknowns[key].start for key, name in self._learnt(arm).items()}
            arm.agent._with_params(starts)._check()
        if not unknowns:
            raise InputError("There is nothing to fit. Name the agent's parameters in learn=.")
        return unknowns

    @functools.cached_property
    def names(self) -> pd.Index:
        """A name for each entry of the vector of parameters."""
        return pd.Index(entry_names(self.unknowns), name="parameter")

    @functools.cached_property
    def problem(self) -> Problem:
        """The objective."""
        parts, counts, ranges = [], [], dict[str, Range]()
        with self.precision():
            unknowns = self.unknowns
            for arm in self.arms:
                mdp, demos, model, agent, suffix = arm
                stage = staging.stage(mdp, agent, self.dtype, demos=demos, learn=self.learn)
                most = budget.require(mdp, stage, agent, self.dtype.itemsize, 0, gradient=True)
                counts.append(np.asarray(counts_for(stage, demos, self.dtype)))
                parts.append(Part(stage, model.bind(mdp), agent, counts[-1].shape, suffix, most))
                limits = _ranges(agent, stage, margin(self.dtype))
                for key, name in self._learnt(arm).items():
                    ranges[key] = ranges.get(key, limits[name]).within(limits[name])
            space = Space.of(unknowns, ranges)
        return Problem(tuple(parts), np.concatenate([x.ravel() for x in counts]), space)

    def searching(self, **changes: Any) -> Self:
        """The same problem, with other settings of the search."""
        other = dataclasses.replace(self, **changes)
        vars(other).update(problem=self.problem, unknowns=self.unknowns)
        return other

    def tallies(self, by: str | None = None) -> sparse.csr_array:
        """The problem's counts for each subject or episode, a row to each.

        By default it is subjects, if all arms know them and there are several. A subject's label
        holds across arms.
        """
        if by is None:
            known = [arm.demos.subjects for arm in self.arms]
            labels = {spelling(name) for x in known if x is not None for name in x}
            by = "subject" if len(labels) > 1 and all(x is not None for x in known) else "episode"
        rows, cells, subjects, n_rows, n_cells = [], [], dict[str, int](), 0, 0
        for arm, part in zip(self.arms, self.problem.parts, strict=True):
            groups = arm.demos._groups(by)
            if by == "episode" or (names := arm.demos.subjects) is None:
                groups = groups + n_rows
            else:
                places = [subjects.setdefault(spelling(name), len(subjects)) for name in names]
                groups = np.array(places)[groups]
            rows.append(groups[arm.demos._episodes()[0].episode])
            cells.append(n_cells + cells_for(part.stage, arm.demos, part.shape))
            n_rows, n_cells = max(n_rows, groups.max() + 1), n_cells + math.prod(part.shape)
        at = np.concatenate(rows), np.concatenate(cells)
        return sparse.csr_array((np.ones(len(at[0])), at), (n_rows, n_cells))


def _check_arm(arm: Arm) -> None:
    if not isinstance(arm.mdp, MDP):
        raise InputError(f"Expected an MDP first, not {type(arm.mdp).__name__}.")
    if not isinstance(arm.model, RewardModel) or not isinstance(arm.agent, Agent):
        raise InputError(
            "Expected a reward model, such as irlnx.rewards.Linear(features), and then an Agent, "
            f"but got {type(arm.model).__name__} and {type(arm.agent).__name__}."
        )
    if batch := arm.agent.batch_shape:
        raise InputError(f"A fit starts from one agent, not a batch {batch}; pick one.")
    check_data(arm.mdp, arm.demos)


def _shared(name: str, old: Unknown, new: Unknown) -> Unknown:
    """One parameter of the reward, as two arms have it."""
    shapes = [jax.tree.map(np.shape, x.start) for x in (old, new)]
    labels = zip(old.labels or (), new.labels or (), strict=False)
    if shapes[0] != shapes[1] or not all(a.equals(b) for a, b in labels):
        raise InputError(
            f"The worlds cannot share {name!r}: it has other labels or another shape in each. "
            "Give them the same states= and actions=, or share named features."
        )
    return old._replace(used=old.used | new.used)


def _ranges(agent: Agent, stage: staging.Stage, gap: float) -> dict[str, Range]:
    """The ranges of the agent's parameters, kept `gap` away from a value that diverges."""
    ranges = agent._ranges()
    if stage.timing.endless:
        discount: Any = staging.as_discounting(agent).discount
        ranges |= discount._summable_ranges(gap)
    if stage.timing.believed and stage.timing.believed.endless:
        ranges |= {f"belief_{k}": v for k, v in agent._believed._summable_ranges(gap).items()}
    return ranges


def working_dtype(dtype: Any) -> np.dtype:
    """The dtype that was asked for, or the widest that the device computes in."""
    if dtype is None:
        return np.dtype(np.float32 if jax.default_backend() == "tpu" else np.float64)
    check_choice("dtype", np.dtype(dtype).name, ("float32", "float64"))
    return np.dtype(dtype)


def _settings(optimizer: Any, tolerance: float | None, max_steps: int, dtype: Any) -> Settings:
    if optimizer is not None and not isinstance(optimizer, optax.GradientTransformation):
        raise InputError(
            f"optimizer must be one of optax's, such as optax.adam(0.01), or None for L-BFGS, not "
            f"{optimizer!r}."
        )
    if tolerance is None:
        tolerance = 1e-9 if dtype == np.float64 else 1e-5
    elif not tolerance >= 0:
        raise InputError(f"tolerance is {tolerance}; it must be at least 0.")
    return Settings(optimizer, float(tolerance), check_count("max_steps", max_steps))
