"""The compiled CPU kernels, and what connects them to JAX. The C++ is in `src/`."""
