"""A config goes in, and a folder of results comes out."""

from irlnx.experiments.runner import run

__all__ = ["run"]
