"""Reinforcement learning from sampled steps, with any aggregator as objective (Tang et al. 2025).

`train` runs a learner in an environment and returns a `Trained`, whose `episodes` can be scored.

These terms recur throughout the package:

- A *statistic* is an aggregator's summary of the rewards still to come, such as their count and
  sum. Its *score* is `aggregator.post(statistic)`. Critics predict statistics, written tau.
- A *seed* is one of several independent agents that are trained side by side.
- A *copy* is one of the instances of the environment in which a seed acts in parallel. A *pool*
  holds the copies of all seeds.
- In a *round*, each copy takes `rollout` steps, and then each seed learns from its steps.
"""

import lazy_loader

# The names are listed in __init__.pyi, and load on first use so that `irlnx.envs` skips Flax.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
