"""Converting trained agents to the fields that a saved file holds, and back."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from irlnx import envs, learning
from irlnx.errors import InputError
from irlnx.learning import rounds
from irlnx.learning.fingerprints import difference, fingerprint, remedy
from irlnx.learning.keys import seed_keys
from irlnx.learning.loop import prepare
from irlnx.planning.sampling import Sampler

Fields = dict[str, Any]
"""The parts of an object that are saved, by name."""


_LEARNERS = ("QLearning", "PPO", "TD3")
"""The names of the learners whose agents can be saved."""


_ENVIRONMENTS = {
    kind.__name__: kind
    for kind in (learning.MDPSampler, envs.Wind, envs.Portfolio, envs.DifferentialSharpe)
}
"""The built-in environments, by class name. A file holds these whole, as their data."""


def fields(trained: learning.Trained, own: Callable[[Any], Any]) -> Fields:
    """Return the fields under which `trained` is saved, which `build` takes as keyword arguments.

    They hold its environment, objective, learner's settings, policy and learning curve. `own` wraps
    any object with the user's code in it, which the file cannot hold and the user must pass to
    `load`. Raise InputError for a learner that is not built in.
    """
    if (name := type(trained.learner).__name__) not in _LEARNERS:
        raise InputError(f"Cannot save the agents of a {name}. Pass checkpoint= to train instead.")
    return {
        "environment": _environment_fields(trained.env, own),
        "aggregator": trained.aggregator,
        "learner": name,
        "settings": dataclasses.asdict(trained.learner),
        "policy": jax.tree.leaves(trained._policy),
        "visits": trained._visits,
        "curve": trained._curve,
    }


def build(
    environment: Fields,
    aggregator: Any,
    learner: str,
    settings: Fields,
    policy: list[np.ndarray],
    visits: np.ndarray | None,
    curve: np.ndarray,
) -> learning.Trained:
    """Rebuild trained agents from the fields of a saved file.

    Args:
        environment: The saved description of the training environment.
        aggregator: The objective.
        learner: The learner's class name, such as "PPO".
        settings: The keyword arguments of that class.
        policy: The leaves of the policy's pytree, in order, each with seeds on its first axis.
        visits: Q-learning's count of updates to each entry of its table, or None.
        curve: The learning curve, [points, seeds, columns].
    """
    env = _environment(**environment)
    kind = {name: getattr(learning, name) for name in _LEARNERS}[learner]
    _, setup = prepare(env, aggregator, kind(**settings))
    structure = jax.tree.structure(jax.eval_shape(rounds.start, setup, seed_keys(0, 1)).policy)
    restored = jax.tree.unflatten(structure, policy)
    return learning.Trained(env, aggregator, setup.learner, setup, restored, visits, curve)


def _environment_fields(env: Any, own: Callable[[Any], Any]) -> Fields:
    """Return the fields under which the environment `env` is saved: its `kind` and its `data`.

    A built-in environment is saved whole, and a Gymnasium one as the arguments that make it. `own`
    wraps any object with the user's code in it, to be passed in again on loading. An environment
    that is not built in also gets its spaces and fingerprint saved, to be checked then.
    """
    if type(env) in _ENVIRONMENTS.values():
        data = {name: x for name, x in vars(env).items() if not isinstance(x, Sampler)}
        return {"kind": type(env).__name__, "data": data}
    marks = {"spaces": repr(env._pool().spaces), "traits": fingerprint(env)}
    if not isinstance(env, learning.Gymnasium):
        return {"kind": "own", "data": own(env), "identity": env._identity()} | marks
    given = env._options | {"source": env._source, "info_channels": env._channels}
    data = {name: x if _is_data(x) else own(x) for name, x in given.items()}
    if _imports(env._source):
        data["source"] = own(env)
    limits = {"horizon": env.horizon, "time_limit": env.time_limit}
    return {"kind": "Gymnasium", "data": data | limits} | marks


def _is_data(value: Any) -> bool:
    """Return whether `value` can be saved as plain data, with no code in it.

    That is so if every leaf of the pytree is a number, a string or an array.
    """
    kinds = int | float | str | np.generic | np.ndarray | jax.Array
    return all(isinstance(x, kinds) for x in jax.tree.leaves(value))


def _imports(source: Any) -> bool:
    """Return whether `source` is a Gymnasium id like "module:Env-v0", which imports a module.

    Loading a file must never cause such an import.
    """
    return isinstance(source, str) and ":" in source


def _environment(kind: str, data: Any, **marks: Any) -> Any:
    """Rebuild a saved environment from its fields.

    Args:
        kind: The class name of a built-in environment, "Gymnasium", or "own" for a user's class.
        data: The built-in environment's attributes, the arguments of `Gymnasium`, or the
            environment that the user passed to `load`.
        marks: The saved spaces, fingerprint and identity. InputError is raised if an environment
            that is not built in differs from them.
    """
    env: Any
    if kind in _ENVIRONMENTS:
        env = object.__new__(_ENVIRONMENTS[kind])
        vars(env).update(data)
        if kind == "MDPSampler":
            vars(env)["_sampler"] = Sampler.of(data["mdp"])
        return env
    if kind == "own":
        env = data
    elif isinstance(data["source"], learning.Gymnasium):
        env = data["source"]
    elif _imports(data["source"]):
        raise ValueError("its environment's id names a module")
    else:
        env = learning.Gymnasium(**data)
    _check_same(env, **marks)
    return env


def _check_same(env: Any, spaces: str, traits: Fields, identity: str | None = None) -> None:
    """Raise InputError unless `env` matches the environment that saved agents were trained in.

    `spaces`, `traits` and `identity` are the saved repr of its spaces, its fingerprint and, for a
    JAX environment, its identity.
    """
    if not isinstance(env, learning.Environment | learning.Gymnasium):
        raise InputError(f"own= has {env!r}. Pass the environment that train was given.")
    if repr(env._pool().spaces) != spaces or identity not in (None, env._identity()):
        trait: str | None = "its arguments"
    else:
        trait = difference(traits, fingerprint(env))
    if trait is not None:
        raise InputError(
            f"The agents were trained in another environment than {env!r}, which differs in "
            f"{trait}. {remedy(trait)}Load them with the one that they had. To play in this one, "
            "then pass it to episodes as env=."
        )
