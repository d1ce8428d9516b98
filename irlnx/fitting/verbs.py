"""Fitting a reward, and perhaps an agent's parameters, by maximum likelihood."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from irlnx.agent import Agent
from irlnx.data import Demonstrations
from irlnx.errors import ConvergenceError, ConvergenceWarning, InputError
from irlnx.estimation.diagnosis import Estimate
from irlnx.likelihood.options import Options
from irlnx.likelihood.specification import Condition, Specification
from irlnx.planning.likelihood import check_data
from irlnx.progress import Progress
from irlnx.results.batch import FitBatch, estimate_each
from irlnx.results.fit import FitResult
from irlnx.results.notes import on_coding
from irlnx.results.sampled import result_of
from irlnx.rewards import RewardModel
from irlnx.tables.episodes import EpisodeLabels
from irlnx.tables.labels import spelling
from irlnx.worlds import MDP, SampledWorld

if TYPE_CHECKING:
    import optax


def fit(
    mdp: MDP | SampledWorld,
    demos: Demonstrations,
    model: RewardModel,
    agent: Agent,
    *,
    learn: Iterable[str] = (),
    covariance: str | None = "auto",
    start: Mapping[str, Any] | None = None,
    positive: Iterable[str] | None = None,
    search: bool = True,
    restarts: int = 0,
    seed: int = 0,
    optimizer: "optax.GradientTransformation | None" = None,
    max_steps: int = 2000,
    tolerance: float | None = None,
    dtype: Any = None,
    penalty: float | Callable[..., Any] | None = None,
    batch_size: int | None = None,
    held_out: float | None = None,
    dynamics: str | None = None,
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
        covariance: By default `"cluster"` if the data have several subjects or sampling weights,
            and else `"hessian"`. Clusters are subjects, or else episodes. `"hessian"`, `"opg"` (the
            outer product of scores) and `"sandwich"` take each decision as independent. None skips
            standard errors and the check of identification.
        start: Starting values by name. Rewards otherwise start at zero.
        positive: Weights of the reward that are known to be above zero. By default that is the
            `"amount"` of a dated payment, which is free if a list leaves it out.
        search: Whether to look over the whole range of each parameter in `learn` for other optima.
            If not, the fit only climbs from its start.
        restarts: How many random starts to try as well, in one batch. The best is kept.
        seed: For the restarts and the search, and for any bootstrap of the result.
        optimizer: Any optax optimiser, in place of L-BFGS.
        max_steps: The most iterations. Under `"max"`, each stage of annealing adds up to a tenth.
        tolerance: Stop once the gradient per decision is this small: by default 1e-9, or 1e-5 in
            float32, or 1e-4 for a network with hidden layers.
        dtype: By default float64, or float32 on a TPU. JAX's global settings are left alone.
        penalty: What is taken from the log-likelihood. A number is a ridge, that times half the sum
            of the reward's squared parameters. A function of the parameters by name can be minus
            the log of any prior. By default a network with hidden layers gets 1, and others none.
        batch_size: Take Adam's steps, or `optimizer`'s, on this many decisions at a time.
        held_out: Take such steps without this share of the episodes, and stop where those are
            predicted best.
        dynamics: Whether errors take the transitions as `"known"`, or allow for their being
            `"estimated"`. By default they allow for that in any world that was.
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
    spec = Specification.of(
        [Condition(mdp, demos, model, agent)],
        learn,
        covariance=covariance,
        start=start,
        positive=positive,
        search=search,
        restarts=restarts,
        seed=seed,
        optimizer=optimizer,
        max_steps=max_steps,
        tolerance=tolerance,
        dtype=dtype,
        penalty=penalty,
        batch_size=batch_size,
        held_out=held_out,
        dynamics=dynamics,
    )
    return result_of(spec, _estimated(spec, progress))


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

    It returns a result for each set. They have the estimates and the total likelihood in common,
    and differ in `mdp`, `demos`, `reward` and `agent`.

    Args:
        mdps: One world for all, or a list like `demos`.
        demos: A list, with the decisions of each set.
        models: One for all, or a list. They share the parameters whose names are equal.
        agents: One, whose learnt parameters are shared; or a list, in which each has its own, as in
            `"k[0]"`.
        learn: As for `fit`.
        progress: As for `fit`.
        **options: The other keywords of `fit`.
    """
    if not isinstance(demos, Sequence) or not demos:
        raise InputError("demos must be a list, with the Demonstrations of each world or agent.")

    def each(name: str, given: Any) -> Sequence[Any]:
        if isinstance(given, Sequence) and len(given) != len(demos):
            raise InputError(f"Got {len(given)} {name} for {len(demos)} demos; give one, or all.")
        return given if isinstance(given, Sequence) else [given] * len(demos)

    suffixes = [f"[{i}]" * isinstance(agents, Sequence) for i in range(len(demos))]
    columns = each("mdps", mdps), demos, each("models", models), each("agents", agents), suffixes
    spec = Specification.of(map(Condition, *columns), learn, **options)
    found = _estimated(spec, progress)
    return [result_of(spec, found, i) for i in range(len(demos))]


def fit_many(
    mdp: MDP,
    demos: Demonstrations | Sequence[Demonstrations] | Mapping[Any, Demonstrations],
    model: RewardModel,
    agent: Agent,
    *,
    learn: Iterable[str] = (),
    progress: bool | None = None,
    **options: Unpack[Options],
) -> FitBatch:
    """A separate fit for each subject or data set, all in one batch.

    A member that fails is marked in the table, with one warning for all, and the rest go on.

    Args:
        mdp: The world.
        demos: Decisions with subjects, or a list or mapping of `Demonstrations`.
        model: The family of rewards.
        agent: As for `fit`.
        learn: As for `fit`.
        progress: As for `fit`.
        **options: The other keywords of `fit`, whose defaults hold for each member by itself.
    """
    spec, names, members = _batch_specification(mdp, demos, model, agent, learn, options)
    with Progress(progress) as report:
        batch = estimate_each(spec, names, members, report)
    found = batch._estimates
    if failed := [name for name, x in zip(names, found, strict=True) if not x.converged]:
        warnings.warn(
            f"{len(failed):,} of {len(names):,} fits did not converge, such as that of "
            f"{failed[0]!r}. The notes in .table say why.",
            ConvergenceWarning,
            stacklevel=2,
        )
    for note in on_coding(mdp, spec.conditions[0].demos, model):
        warnings.warn(note, stacklevel=2)
    return batch


def _batch_specification(
    mdp: MDP, demos: Any, model: RewardModel, agent: Agent, learn: Iterable[str], options: Options
) -> tuple[Specification, pd.Index, list[Demonstrations] | None]:
    """The fit of all the data together, the members' names, and the members if given apart."""
    if isinstance(mdp, Sequence | Mapping):
        raise InputError(
            "fit_many fits all its members in one world. For a reward in each of several worlds, "
            "call irlnx.fit on each. For one reward in them all, use irlnx.fit_shared."
        )
    if not isinstance(demos, Sequence | Mapping):
        spec = Specification.of([Condition(mdp, demos, model, agent)], learn, **options)
        demos._groups("subject")
        return spec, demos.subjects.rename("subject"), None
    named = dict(demos if isinstance(demos, Mapping) else enumerate(demos))
    if len(set(map(spelling, named))) < max(len(named), 1):
        raise InputError("Pass at least one Demonstrations, and give each a name of its own.")
    names, members = pd.Index(list(named), tupleize_cols=False), list(named.values())
    for name, one in named.items():
        try:
            check_data(mdp, one)
        except InputError as error:
            raise InputError(f"Member {name!r}: {error}") from None
    if all(one.n_episodes for one in members):
        owner = np.arange(len(members)).repeat([one.n_episodes for one in members])
        weights = None
        if any(one._weighted for one in members):
            weights = np.concatenate([_episode_weights(one) for one in members])
        labels = EpisodeLabels(pd.RangeIndex(len(owner)), names, owner, weights)
        whole = Demonstrations._joined(members, labels)
    else:
        # Counts cannot be joined into episodes. The longest gives the shape of them all.
        longest = max(members, key=lambda one: one._steps)
        whole = longest._with(_decisions=None, _episode_labels=None)
    return Specification.of([Condition(mdp, whole, model, agent)], learn, **options), names, members


def _episode_weights(demos: Demonstrations) -> np.ndarray:
    owners = demos._episodes()[1]
    return np.ones(len(owners)) if owners.weights is None else owners.weights


def _estimated(spec: Specification, progress: bool | None) -> Estimate:
    clusters = spec.clusters()
    if clusters is not None and clusters.size < 2:
        raise InputError(
            "covariance='cluster' needs several subjects, or episodes, and there is one. Use "
            "'sandwich'."
        )
    with Progress(progress) as report:
        (found,) = spec.estimate(report, [spec.objective], [clusters])
    if np.isnan(found.log_likelihood):
        raise ConvergenceError(found.notes[0])
    if not found.converged:
        warnings.warn(found.notes[0], ConvergenceWarning, stacklevel=3)
    return found
