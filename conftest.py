import os
from importlib import metadata

# Tests spend most of their time compiling, and their problems are too small to repay optimisation.
# The quickstart in .ci/installed covers the default settings.
flags = "--xla_backend_optimization_level=0"
if metadata.version("jaxlib").startswith("0.10."):
    flags += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", flags)
os.environ.setdefault("MPLBACKEND", "agg")
# `irlnx run` turns on the persistent cache, and tests must not write to the user's own.
os.environ.setdefault("JAX_ENABLE_COMPILATION_CACHE", "false")
