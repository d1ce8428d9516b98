"""Differentiable inverse reinforcement learning, for agents with any discount or aggregator."""

import lazy_loader

# The names are listed in __init__.pyi, and load on first use so that `irlnx --help` skips JAX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
