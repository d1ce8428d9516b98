"""The evidence to which a model is fitted."""

from irlnx.data.demonstrations import Demonstrations

__all__ = ["Demonstrations"]
