"""Data sets of real decisions, each read from a folder that you name or downloaded to a cache."""

from irlnx.datasets.buses import rust_bus
from irlnx.datasets.dataset import Dataset
from irlnx.datasets.ericson import delay_choices
from irlnx.datasets.keane_wolpin import careers
from irlnx.datasets.mice import labyrinth

__all__ = ["Dataset", "careers", "delay_choices", "labyrinth", "rust_bus"]
