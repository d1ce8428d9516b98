"""Ranking further experiments by how much they would reveal of a reward and an agent."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from irlnx.agent import Agent
from irlnx.ambiguity.precision import in_float64
from irlnx.ambiguity.questions import next_pairs
from irlnx.data import Demonstrations
from irlnx.errors import ConvergenceError, InputError, check_choice, check_count, check_type
from irlnx.estimation.diagnosis import Estimate
from irlnx.estimation.maximum import estimate
from irlnx.likelihood.conditions import Condition
from irlnx.likelihood.options import as_names, by_name
from irlnx.likelihood.specification import Specification
from irlnx.planning import occupancy, policy
from irlnx.planning.arguments import check_agent, check_tabular
from irlnx.planning.select import remembers
from irlnx.progress import Progress, Report
from irlnx.rewards import RewardModel
from irlnx.worlds import MDP

_SAME = "more of the same"
"""The name of the row for repeating the present design."""


def rank_designs(
    mdp: MDP,
    model: RewardModel,
    params: Mapping[str, Any],
    agent: Agent,
    candidates: Mapping[str, Any] | Demonstrations,
    *,
    learn: Iterable[str] = (),
    parameter: str | None = None,
    rival: Agent | None = None,
    episodes: int = 1000,
    steps: int | None = None,
    evidence: Any = None,
    pairs: int = 20,
) -> pd.DataFrame:
    """Rank candidate experiments by what each would add to the present one, with the best first.

    Nothing is simulated: each design is judged on the counts that it is expected to give. A row
    `"more of the same"` stands for the present design twice over. Rows are in order of the last
    column, and then of those before it.

    If the candidates are segments, the result is the pairs of them to put to a rater next. Each is
    chosen as if those above it had been answered.

    Args:
        mdp: The present world.
        model: The family of rewards. With `rewards.Tabular()`, it is the whole table.
        params: The values of its parameters that are taken as true, such as a pilot fit's.
        agent: The agent that is taken as true.
        candidates: By name, what would be changed in the further episodes: an `MDP`, a horizon, an
            `Agent`, a reward model with the same parameters, or a tuple of those. Or segments, as
            `Demonstrations`, of which there may be up to 2,000.
        learn: The agents' parameters that would be fitted too. Each agent learns its own value of
            any that it has.
        parameter: The name of a parameter whose standard error is wanted.
        rival: An agent to tell this one from, such as the same with another stance.
        episodes: The number of episodes of the present design, and of each candidate.
        steps: The length at which episodes are cut off, in a cyclic world with no horizon.
        evidence: For segments, what has been seen so far, as `fit` takes it. By default nothing.
        pairs: For segments, how many pairs to choose.

    Returns:
        A table with a row for each design. `unidentified` is the number of directions among the
        parameters that stay unknown, and `removed` is how many fewer that is than now. With
        `parameter`, `stderr` is its expected standard error. With `rival`, `evidence` is the
        expected log-likelihood of the truth less that of the rival's best fit; under about 2, the
        rival cannot be rejected. A row for a pair has its `first` and `second` segment and the
        `bits` of entropy that its answer removes, and its other columns count the rows above too.

    >>> other = irlnx.envs.random_acyclic(seed=1, depth=4)
    >>> candidates = {"other": (other.mdp, irlnx.rewards.Linear(other.features))}
    >>> rank_designs(task.mdp, model, task.weights, agent, candidates)["unidentified"].tolist()
    [0, 0]
    """
    check_type("model", model, RewardModel, "a reward model, such as Linear(features)")
    check_agent(agent)
    check_agent(rival or agent)
    params = by_name("params", params)
    learn = as_names(learn, "learn")
    if isinstance(candidates, Demonstrations):
        if rival is not None:
            raise InputError("rival= is for designs by name. For pairs, use learn= and parameter=.")
        seen = evidence if isinstance(evidence, list | tuple) else [evidence]
        design = Condition(mdp, [x for x in seen if x is not None], model, agent)
        return next_pairs(design, params, candidates, learn, parameter, pairs)
    if not isinstance(candidates, Mapping) or not candidates or _SAME in candidates:
        raise InputError(
            "candidates must map names to designs, as in {'longer': 20}, or be Demonstrations."
        )
    if evidence is not None:
        raise InputError(
            "evidence= is for choosing pairs. Drop it, or pass segments as candidates."
        )
    check_tabular(mdp, "rank_designs")
    episodes = check_count("episodes", episodes)
    blank: Any = None
    designs = {
        name: _changed(Condition(mdp, blank, model, agent), name, x)
        for name, x in ({_SAME: ()} | dict(candidates)).items()
    }
    agents = [x.agent for x in designs.values()] + [rival or agent]
    for name in learn:
        check_choice("parameter in learn=", name, {key: 0 for x in agents for key in x.params})
    with in_float64(), Progress() as report:
        designs = {name: _observed(x, params, episodes, steps) for name, x in designs.items()}
        now = designs[_SAME]
        rows: dict[str, Any] = {}
        before = _unidentified(*_at_truth([now], params, learn, report))
        for name, design in designs.items():
            spec, found = _at_truth([now, design], params, learn, report)
            left = _unidentified(spec, found)
            row = rows[name] = dict[str, float](unidentified=left, removed=before - left)
            if parameter is not None:
                row["stderr"] = found.stderr[spec.row_positions([parameter])[0]]
            if rival is not None:
                best = _best_fit([now, design], rival, learn, report)
                row["evidence"] = max(found.log_likelihood - best, 0.0)
    table = pd.DataFrame.from_dict(rows, "index").rename_axis("design")
    keys = list(table.columns[:0:-1])
    return table.sort_values(keys, ascending=[key == "stderr" for key in keys])


def _changed(design: Condition, name: str, changes: Any) -> Condition:
    """Return the experiment `design` with its world, horizon, agent or reward model replaced.

    `changes` is an MDP, a horizon, an agent or a reward model, or a tuple of those; anything else
    raises InputError. `name` labels the candidate experiment, and a new agent's parameters get the
    suffix `[name]`.
    """
    for change in changes if isinstance(changes, tuple) else (changes,):
        if isinstance(change, MDP):
            design = design._replace(world=change)
        elif isinstance(change, int | np.integer):
            design = design._replace(world=design.world.with_horizon(int(change)))
        elif isinstance(change, Agent):
            design = design._replace(agent=change, suffix=f"[{name}]")
        elif isinstance(change, RewardModel):
            design = design._replace(model=change)
        else:
            raise InputError(
                f"The candidate {name!r} has a {type(change).__name__}. Give an MDP, a horizon, an "
                "Agent, a reward model, or a tuple of those."
            )
    return design


def _observed(design: Condition, params: Mapping[str, Any], episodes: int, steps: Any) -> Condition:
    """Return the experiment `design` with the data that it is expected to give as its evidence.

    The data are the expected counts of each decision in `episodes` episodes, if the reward's
    parameters are `params`. `steps` cuts episodes off in a cyclic world with no horizon.
    """
    mdp, _, model, agent, _ = design
    if remembers(agent):
        raise InputError("This agent acts on its past rewards, so counts do not describe it.")
    for name in model.unknowns(mdp):
        if name not in params:
            raise InputError(f"params has no value for the reward's {name!r}. Add one.")
    steps = None if mdp.horizon or mdp.depth else steps
    visits = occupancy(mdp, policy(mdp, model.bind(mdp)(params), agent, steps=steps), steps=steps)
    return design._replace(evidence=Demonstrations.from_counts(episodes * np.asarray(visits), mdp))


def _at_truth(
    designs: list[Condition], params: Mapping[str, Any], learn: tuple[str, ...], report: Report
) -> tuple[Specification, Estimate]:
    """Fit the experiments `designs` jointly, starting from the true reward parameters `params`.

    Return the model's specification and the estimate. The designs hold expected counts, so the
    truth is an optimum, and the outer product of the scores is the Fisher information. `learn`
    names the agents' parameters that are fitted too. ConvergenceError is raised if the fit fails.
    """
    spec = Specification.of(designs, _had_by(designs, learn), search=False, covariance="opg")
    spec = dataclasses.replace(spec, start={name: params[name] for name in spec.of_reward})
    (found,) = estimate([spec.objective], spec.settings._replace(anneal=False), report)
    if found.rank is None or not found.converged:
        raise ConvergenceError(f"The design cannot be judged. {found.notes[0]}")
    return spec, found


def _had_by(designs: list[Condition], learn: tuple[str, ...]) -> list[str]:
    """Return the names in `learn` that are parameters of at least one design's agent."""
    return [name for name in learn if any(name in x.agent.params for x in designs)]


def _unidentified(spec: Specification, found: Estimate) -> int:
    """Count the directions in parameter space that the fit `found` cannot identify.

    That is the number of free parameters in `spec`, less the rank of the information matrix.
    """
    return int(spec.space.estimated.sum()) - int(found.rank or 0)


def _best_fit(
    designs: list[Condition], rival: Agent, learn: tuple[str, ...], report: Report
) -> float:
    """Return the highest log-likelihood that the agent `rival` reaches on the designs' data.

    The reward and the agent's parameters in `learn` are fitted. A design that brings an agent of
    its own keeps that one. ConvergenceError is raised if the fit fails.
    """
    designs = [x if x.suffix else x._replace(agent=rival) for x in designs]
    spec = Specification.of(designs, _had_by(designs, learn), covariance=None)
    (found,) = estimate([spec.objective], spec.settings, report)
    if not found.converged:
        raise ConvergenceError(f"The rival's fit did not converge. {found.notes[0]}")
    return found.log_likelihood
