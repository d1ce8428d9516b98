"""The evidence to which a model is fitted."""

from irlnx.data.demonstrations import Demonstrations
from irlnx.data.preferences import Preferences

__all__ = ["Demonstrations", "Preferences"]
