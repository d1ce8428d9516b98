"""Minimising objectives, one or thousands at a time. Nothing here knows of worlds or agents."""
