import os

# Tests spend most of their time compiling, and these problems are too small to repay optimisation.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("MPLBACKEND", "agg")
