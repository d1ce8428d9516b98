"""The usual ways of solving a `Problem`: one call that states it and fits or samples it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Unpack

import jax
from numpy.typing import ArrayLike

from irlnx.agent import Agent
from irlnx.data import Demonstrations, Preferences
from irlnx.errors import InputError
from irlnx.fitting.problem import Problem
from irlnx.likelihood.conditions import MONEY
from irlnx.likelihood.evidence import Evidence
from irlnx.likelihood.options import Options, by_name
from irlnx.results.result import FitResult
from irlnx.tables.reader import Source
from irlnx.worlds import MDP, SampledWorld

if TYPE_CHECKING:
    import optax

Worlds = MDP | SampledWorld | Sequence[MDP | SampledWorld]
Observed = Demonstrations | Preferences | Evidence
Data = Observed | Sequence[Observed]


def fit(
    mdp: Worlds,
    demos: Data,
    model: Any,
    agent: Agent,
    *,
    learn: Iterable[str] = (),
    covariance: str | None = "auto",
    start: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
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
    """Find the reward, and the agent, under which the decisions are most likely.

    A fit that does not converge warns, and says why in its result.

    Args:
        mdp: The world.
        demos: The decisions, `Preferences` or an `Evidence`; or a list, whose log-likelihoods add.
        model: The family of rewards; see `irlnx.rewards`. It may be a reward that is known, or a
            sum of models and known rewards.
        agent: The agent. Its parameters stay fixed, or are where those in `learn` start.
        learn: Names from `agent.params`, such as `"k"` or `"beta"`. Each stays within its range.
        covariance: By default `"cluster"` if the data have several subjects or sampling weights,
            and else `"hessian"`. Clusters are subjects, or else episodes. `"hessian"`, `"opg"` (the
            outer product of scores) and `"sandwich"` take each decision as independent. None skips
            standard errors and the check of identification.
        start: Starting values by name. Rewards otherwise start at zero.
        fixed: Values at which to hold any parameters, or single entries of them, by name.
        positive: Weights of the reward that are known to be above zero. By default that is the
            `"amount"` of a dated payment, which is free if a list leaves it out.
        search: Whether to look over the whole range of each parameter in `learn` for other optima.
            If not, the fit only goes to the maximum nearest its start.
        restarts: How many random starts to try as well, in one batch. The best is kept.
        seed: For the restarts and the search, and for any bootstrap of the result.
        optimizer: Any optax optimiser, in place of L-BFGS.
        max_steps: The most iterations. Under `"max"`, each stage of annealing adds up to a tenth.
        tolerance: Stop once the gradient per decision is this small: by default 1e-9, or 1e-5 in
            float32, or 1e-4 for a network with hidden layers.
        dtype: By default float64, or float32 on a TPU. JAX's global settings are left alone.
        penalty: What is taken from the log-likelihood. A number is a ridge, that times half the sum
            of the reward's squared parameters. A function of the parameters by name can be minus
            the log of any prior. By default a network with hidden layers gets 1, or more from
            preferences, and other models get none.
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
    if isinstance(agent, Mapping):
        raise InputError(
            "fit takes one Agent. For a mapping of them use irlnx.compare, or as latent classes "
            "irlnx.fit_population."
        )
    problem = Problem(
        mdp,
        demos,
        model,
        agent,
        learn=learn,
        covariance=covariance,
        start=start,
        fixed=fixed,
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
    return problem._fit(None, progress)


def fit_shared(
    mdps: Worlds,
    demos: Sequence[Observed],
    models: Any,
    agents: Agent | Sequence[Agent],
    *,
    learn: Iterable[str] = (),
    progress: bool | None = None,
    **options: Unpack[Options],
) -> list[FitResult]:
    """Fit one reward to several sets of decisions, from different worlds or agents.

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

    >>> other = irlnx.envs.random_acyclic(seed=1, depth=4)
    >>> shared = irlnx.rewards.Linear(other.features)
    >>> more = irlnx.simulate(1, other.mdp, shared(task.weights), agent, episodes=1000)
    >>> worlds = [task.mdp, other.mdp]
    >>> first, second = fit_shared(worlds, [demos, more], [model, shared], agent)
    >>> first.params == second.params
    True
    """
    if not isinstance(demos, Sequence) or not demos:
        raise InputError("demos must be a list, with the Demonstrations of each world or agent.")
    problem = Problem(mdps, list(demos), models, agents, learn=learn, **options)
    return problem._fit(None, progress).sets


def fit_population(
    mdp: Worlds,
    demos: Data,
    model: Any,
    agent: Agent | Mapping[str, Agent],
    *,
    learn: Iterable[str] | Mapping[str, Iterable[str]] = (),
    varying: Iterable[str] = (),
    correlated: bool = False,
    covariates: Mapping[str, str] | None = None,
    subjects: Source | None = None,
    trials: Source | None = None,
    shared: Iterable[str] = (),
    draws: int | None = None,
    switching: bool | str | ArrayLike = False,
    progress: bool | None = None,
    **options: Unpack[Options],
) -> FitResult:
    """Find the population of subjects under which the decisions are most likely.

    A parameter differs between subjects on its unbounded scale, such as log k or logit gamma: by
    x'b from `covariates`, plus a normal term if it is `varying`. A subject has one class and one
    draw for all of their decisions, so their likelihood is

        sum over classes of share * E[product of pi]

    It warns if the fit does not converge, a class is empty, two are identical, or the integral is
    rough.

    Args:
        mdp: The world, or a list as for `fit_shared`.
        demos: As for `fit`, with their subjects. A label means one subject in every set.
        model: The family of rewards, whose parameters the classes share. Or one for each class by
            name, and then each has its own.
        agent: The agent; or latent classes by name, each of which learns its own parameters.
            Classes of one model are put in rising order of their first such parameter.
        learn: Parameters that each class learns if it has them; or a list for each by name.
        varying: Parameters, of the agent or the reward, that have a normal random effect.
        correlated: Whether the random effects are correlated.
        covariates: A formula for each parameter that has any, as in `{"k": "age + C(group)"}`.
            The key `"share"` is for the chances of the classes.
        subjects: A path or DataFrame with the covariates of each subject, who is named in its
            index or in a column `subject`.
        trials: The same for covariates of each `subject` and `episode`.
        shared: Parameters that the classes have in common after all.
        draws: About how many points each subject's integral has. By default they are raised, up
            to twice, while four times as many would move the log-likelihood by over 0.1. With
            three random effects that limit is 0.001 for each subject, and at least 0.1. With more
            it is 0.003 for each subject, and at least 0.5.
        switching: Whether the class, which is then called a mode, may change from one decision to
            the next. The data need no subjects. For chances that depend on the state in which the
            next decision is made, pass a formula of its variables, or features [S, F].
        progress: As for `fit`.
        **options: The other keywords of `fit`. `restarts` is 10 for each class by default, and
            weights that are `positive` differ on a log scale.

    >>> groups = pd.DataFrame({"subject": range(20), "group": ["a", "b"] * 10})
    >>> by_group = {"covariates": {"w0": "group"}, "subjects": groups}
    >>> people = fit_population(task.mdp, demos, model, agent, **by_group)
    >>> people.table.index.tolist()
    ['w0', 'w0:group[T.b]', 'w1', 'w2']
    """
    problem = Problem(
        mdp,
        demos,
        model,
        agent,
        learn=learn,
        varying=varying,
        correlated=correlated,
        covariates=covariates,
        subjects=subjects,
        trials=trials,
        shared=shared,
        draws=draws,
        switching=switching,
        **options,
    )
    if switching is False:
        for evidence in problem._study.evidence:
            evidence._groups("subject")  # It raises if the subjects are not named.
    return problem._fit(None, progress)


def posterior(
    key: jax.Array | int,
    mdp: Worlds,
    demos: Data,
    model: Any,
    agent: Agent | Mapping[str, Agent],
    *,
    learn: Iterable[str] | Mapping[str, Iterable[str]] = (),
    priors: Mapping[str, Any] | None = None,
    varying: Iterable[str] = (),
    covariates: Mapping[str, str] | None = None,
    subjects: Source | None = None,
    trials: Source | None = None,
    correlated: bool = False,
    shared: Iterable[str] = (),
    switching: bool | str | ArrayLike = False,
    draws: int = 1000,
    warmup: int = 500,
    chains: int = 4,
    fixed: Mapping[str, Any] | None = None,
    positive: Iterable[str] | None = None,
    start: Mapping[str, Any] | None = None,
    penalty: float | Callable[..., Any] | None = None,
    dtype: Any = None,
    progress: bool | None = None,
) -> FitResult:
    """Draw from the posterior of what `fit_population` estimates. It needs the extra `numpyro`.

    Args:
        key: A JAX random key, or a seed.
        mdp: As for `fit_population`.
        demos: As for `fit`.
        model: As for `fit_population`.
        agent: The agent, or latent classes by name.
        learn: As for `fit_population`.
        priors: NumPyro distributions by name; one for an array holds for each entry. By default a
            reward's is normal, at 5 times the size that changes the reward by 1 / beta; a bounded
            parameter's is uniform; and a positive one's is LogNormal(0, 1.5). That of the
            `"amount"` of a dated payment is cut to the half above zero. NumPyro's
            `ImproperUniform` is a flat prior.
        varying: Parameters of which each subject has their own. They are normal on the scale on
            which the prior has no bounds, such as log k. The prior of their standard deviation
            there is `priors["spread(k)"]`, by default half-normal at 1 or at that size.
        covariates: As for `fit_population`, on that same scale. The prior of a coefficient such as
            `"k:age"` is by default normal, at 1 or that size for each standard deviation of its
            column. The parameter's own prior is for a subject with average covariates.
        subjects: As for `fit_population`.
        trials: As for `fit_population`.
        correlated: As for `fit_population`. Each partial correlation's prior is uniform.
        shared: As for `fit_population`.
        switching: As for `fit_population`. The prior of the log-odds of a switch is normal, at 3.
        draws: For each chain, after `warmup`.
        warmup: Draws that tune the sampler.
        chains: How many. They start near the maximum of the likelihood.
        fixed: As for `fit`.
        positive: As for `fit`. The default prior of such a weight is half-normal.
        start: As for `fit`. It is where the search for the chains' start begins.
        penalty: As for `fit`. It is taken from the log of the priors.
        dtype: As for `fit`.
        progress: Whether to show NumPyro's progress bar.

    >>> sampled = posterior(0, task.mdp, demos, model, agent, draws=400, warmup=200)
    >>> sampled.table.columns.tolist()
    ['estimate', 'stderr', 'status', 'low', 'high', 'r_hat', 'ess']
    """
    if positive is None and MONEY in by_name("priors", priors):
        positive = ()  # The prior says what sign it has.
    problem = Problem(
        mdp,
        demos,
        model,
        agent,
        learn=learn,
        varying=varying,
        correlated=correlated,
        covariates=covariates,
        subjects=subjects,
        trials=trials,
        shared=shared,
        switching=switching,
        fixed=fixed,
        positive=positive,
        start=start,
        penalty=penalty,
        dtype=dtype,
    )
    return problem._sample(key, priors, (draws, warmup, chains), progress)
