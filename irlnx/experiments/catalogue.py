"""What a config may name. Each list follows the `__all__` of the module that has its members."""

import inspect
from typing import Any

from irlnx import aggregators, datasets, discounts, envs, machines, rewards, risk
from irlnx.experiments.signatures import subclasses_in

WORLDS = {
    name: getattr(module, name)
    for module in (envs, datasets)
    for name in module.__all__
    if inspect.isfunction(getattr(module, name))
}
DISCOUNTS = subclasses_in(discounts, discounts.Discount)
RISKS = subclasses_in(risk, risk.Risk)
MACHINES = subclasses_in(machines, machines.Machine)

REWARD_MODELS = subclasses_in(rewards, rewards.RewardModel)
del REWARD_MODELS["channels"]  # They have a table of their own.

AGGREGATORS = {x.__name__: x for x in subclasses_in(aggregators, aggregators.Aggregator).values()}
del AGGREGATORS["Discounted"]  # Its argument is a discount, which a formula cannot express.


def optimizers() -> dict[str, Any]:
    """Return the optax optimisers that a config may name. This imports optax, which is slow."""
    import optax

    return {name: getattr(optax, name) for name in ("adam", "adamw", "adagrad", "rmsprop", "sgd")}


def distributions() -> dict[str, Any]:
    """Return NumPyro's distributions by their own names, such as `"LogNormal"`.

    Raise ImportError if NumPyro is not installed.
    """
    from numpyro import distributions as known

    # Some, such as TruncatedNormal, are functions. Its other functions start in lower case.
    return {name: getattr(known, name) for name in known.__all__ if name[0].isupper()}
