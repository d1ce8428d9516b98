"""Fitting a reward, and perhaps an agent's parameters, by maximum likelihood."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np
import optax

from irlnx.errors import ConvergenceError, ConvergenceWarning, InputError, check_choice
from irlnx.fitting.inputs import Arm, Inputs
from irlnx.fitting.report import Finding
from irlnx.fitting.result import FitResult
from irlnx.fitting.search import findings
from irlnx.model import MDP, Agent, Demonstrations
from irlnx.progress import Progress
from irlnx.rewards import RewardModel


class Options(TypedDict, total=False):
    """The keywords of `fit` that its relatives pass on."""

    covariance: str | None
    start: Mapping[str, Any] | None
    restarts: int
    seed: int
    optimizer: optax.GradientTransformation | None
    max_steps: int
    tolerance: float | None
    dtype: Any


def inputs_for(arms: Iterable[Arm], learn: Iterable[str], options: Options) -> Inputs:
    """Checked inputs, with a misspelt keyword named."""
    for name in options:
        check_choice("keyword", name, Options.__annotations__)
    return Inputs.of(arms, learn, **options)


def fit(
    mdp: MDP,
    demos: Demonstrations,
    model: RewardModel,
    agent: Agent,
    *,
    learn: Iterable[str] = (),
    covariance: str | None = "hessian",
    start: Mapping[str, Any] | None = None,
    restarts: int = 0,
    seed: int = 0,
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
        covariance: `"hessian"`, `"opg"` (the outer product of scores), `"sandwich"`, `"cluster"`
            (by subject, or else by episode), or None to skip standard errors and the check of
            identification.
        start: Starting values by name. Rewards otherwise start at zero.
        restarts: How many random starts to try as well, in one batch. The best is kept.
        seed: For the restarts, and for any bootstrap of the result.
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
    search = restarts, seed, optimizer, max_steps, tolerance, dtype
    inputs = Inputs.of([Arm(mdp, demos, model, agent)], learn, covariance, start, *search)
    return FitResult(inputs, _found(inputs, progress))


def fit_shared(
    mdps: MDP | Sequence[MDP],
    demos: Sequence[Demonstrations],
    models: RewardModel | Sequence[RewardModel],
    agents: Agent | Sequence[Agent],
    *,
    learn: Iterable[str] = (),
    progress: bool | None = None,
    **options: Unpack[Options],
) -> list[FitResult]:
    """One reward for several sets of decisions, from different worlds or agents.

    Each of `mdps`, `models` and `agents` is one for all, or a list like `demos`. The models share
    the parameters whose names are equal. One agent's learnt parameters are shared; those of a list
    are each agent's own, as in `"k[0]"`. Other keywords are `fit`'s.

    It returns a result for each set. They have the estimates and the total likelihood in common,
    and differ in `mdp`, `demos`, `reward` and `agent`.
    """
    if not isinstance(demos, Sequence) or not demos:
        raise InputError("demos must be a list, with the Demonstrations of each world or agent.")

    def each(name: str, given: Any) -> Sequence[Any]:
        if isinstance(given, Sequence) and len(given) != len(demos):
            raise InputError(f"Got {len(given)} {name} for {len(demos)} demos; give one, or all.")
        return given if isinstance(given, Sequence) else [given] * len(demos)

    suffixes = [f"[{i}]" * isinstance(agents, Sequence) for i in range(len(demos))]
    columns = each("mdps", mdps), demos, each("models", models), each("agents", agents), suffixes
    inputs = inputs_for(map(Arm, *columns), learn, options)
    found = _found(inputs, progress)
    return [FitResult(inputs, found, arm) for arm in range(len(demos))]


def _found(inputs: Inputs, progress: bool | None) -> Finding:
    clusters = [inputs.tallies()] if inputs.covariance == "cluster" else None
    if clusters and clusters[0].shape[0] < 2:
        raise InputError(
            "covariance='cluster' needs several subjects, or episodes, and there is one. Use "
            "'sandwich'."
        )
    with Progress(progress) as report:
        (found,) = findings(inputs, [inputs.problem], report, clusters)
    if np.isnan(found.log_likelihood):
        raise ConvergenceError(found.notes[0])
    if not found.converged:
        warnings.warn(found.notes[0], ConvergenceWarning, stacklevel=3)
    return found
