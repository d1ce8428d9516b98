"""Speed against peers and against irlnx's own passes. Run `python -m benchmarks --help`."""

import os

# By default JAX takes most of a GPU at once, and would leave none for a benchmark's own processes.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
