"""Fitting a reward, and perhaps an agent's parameters, by maximum likelihood."""

import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
import optax

from irlnx.errors import ConvergenceError, ConvergenceWarning, InputError, check_choice, check_count
from irlnx.fitting import uncertainty
from irlnx.fitting.descent import Settings, minimise
from irlnx.fitting.problem import Problem, collect_unknowns
from irlnx.fitting.report import conclude
from irlnx.fitting.result import FitResult
from irlnx.fitting.space import Space
from irlnx.model import MDP, Agent, Demonstrations
from irlnx.progress import Progress
from irlnx.pytree import cast, member
from irlnx.rewards import RewardModel

_natural = jax.jit(Space.natural)


def fit(
    mdp: MDP,
    demos: Demonstrations,
    model: RewardModel,
    agent: Agent,
    *,
    learn: Iterable[str] = (),
    covariance: str | None = "hessian",
    start: Mapping[str, Any] | None = None,
    optimizer: optax.GradientTransformation | None = None,
    max_steps: int = 2000,
    tolerance: float | None = None,
    dtype: Any = None,
    progress: bool | None = None,
) -> FitResult:
    """The reward, and agent, under which the decisions are most likely.

    A fit that does not converge warns, and says why in its result.

    Args:
        mdp: The world.
        demos: The decisions.
        model: The family of rewards; see `irlnx.rewards`.
        agent: The agent. Its parameters stay fixed, or are where those in `learn` start.
        learn: Names from `agent.params`, such as `"k"` or `"beta"`. Each stays within its range.
        covariance: `"hessian"`, `"opg"` (the outer product of scores), `"sandwich"`, or None to
            skip standard errors and the check of identification.
        start: Starting values by name. Rewards otherwise start at zero.
        optimizer: Any optax optimiser, in place of L-BFGS.
        max_steps: The most iterations. Under `"max"`, each stage of cooling adds up to a tenth.
        tolerance: Stop once the gradient per decision is this small: by default 1e-9, or 1e-5 in
            float32.
        dtype: By default float64, or float32 on a TPU. JAX's global settings are left alone.
        progress: Whether to report progress on stderr. By default, once the fit proves long.

    >>> import irlnx
    >>> task = irlnx.envs.random_acyclic(seed=0)
    >>> truth = irlnx.Agent(irlnx.discounts.Hyperbolic(k=1.0), backup="soft")
    >>> demos = irlnx.simulate(0, task.mdp, task.reward, truth, episodes=20_000)
    >>> guess = truth.replace(discount=irlnx.discounts.Hyperbolic(k=0.2))
    >>> result = fit(task.mdp, demos, irlnx.rewards.Linear(task.features), guess, learn=["k"])
    >>> abs(result.params["k"] - 1.0) < 3 * result.stderr["k"]
    True
    """
    check_choice("covariance", covariance, (*uncertainty.KINDS, None))
    dtype = working_dtype(dtype)
    settings = settings_for(optimizer, tolerance, max_steps, dtype)
    with jax.enable_x64(dtype == np.float64), Progress(progress) as report:
        unknowns = collect_unknowns(mdp, model, agent, learn, start)
        problem = Problem.of(mdp, demos, model, agent, unknowns, dtype)
        begin = problem.space.free(problem.space.start).astype(dtype)
        wanted = covariance is not None and uncertainty.affordable(problem)
        with ThreadPoolExecutor(1) as pool:
            # The curvature compiles on another core while the optimiser does its work.
            arguments = (cast(problem, dtype), begin, covariance != "opg") if wanted else None
            curvature = arguments and pool.submit(uncertainty.curvature.lower(*arguments).compile)
            descent = member(minimise([problem], begin[None], settings, report), 0)
        if np.isnan(descent.loss):
            raise ConvergenceError(
                "The likelihood or its gradient is not finite where the fit starts. Check that "
                "irlnx.solve works for this agent, or pass other values in start=."
            )
        natural = np.asarray(_natural(problem.space, descent.free), dtype)
        curve = curvature.result()(arguments[0], natural) if arguments and curvature else None
        result = conclude(mdp, problem, unknowns, natural, descent, settings, curve, covariance)
    if not result.converged:
        warnings.warn(result.notes[0], ConvergenceWarning, stacklevel=2)
    return result


def working_dtype(dtype: Any) -> np.dtype:
    """The dtype that was asked for, or the widest that the device computes in."""
    if dtype is None:
        return np.dtype(np.float32 if jax.default_backend() == "tpu" else np.float64)
    check_choice("dtype", np.dtype(dtype).name, ("float32", "float64"))
    return np.dtype(dtype)


def settings_for(optimizer: Any, tolerance: float | None, max_steps: int, dtype: Any) -> Settings:
    """Checked settings, with the default tolerance for `dtype`."""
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
