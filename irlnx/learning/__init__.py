"""Agents that learn from samples, under any aggregator (Tang et al. 2025).

`train` runs a learner in an environment, and gives a `Trained` whose `episodes` can be scored.
"""

import lazy_loader

# The names are listed in __init__.pyi, and load on first use so that `irlnx.envs` skips Flax.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
