"""Dynamax's filter of a hidden Markov model, mapped over episodes, with and without a gradient."""

import jax
from common import given, reply, timed
from dynamax.hidden_markov_model import hmm_filter

jax.config.update("jax_enable_x64", True)


def log_likelihood(arrays: tuple[jax.Array, ...]) -> jax.Array:
    return jax.vmap(hmm_filter, (None, None, 0))(*arrays).marginal_loglik.sum()


arrays = jax.device_put((given["initial"], given["matrix"], given["emissions"]))
alone, with_gradient = jax.jit(log_likelihood), jax.jit(jax.value_and_grad(log_likelihood))
(_, slopes), seconds = timed(lambda: jax.block_until_ready(with_gradient(arrays)))
reply(slope=slopes[1], seconds=seconds, alone=timed(lambda: alone(arrays).block_until_ready())[1])
