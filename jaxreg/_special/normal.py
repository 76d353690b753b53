"""The standard normal, with the arguments of `student`. It is several times quicker than a T."""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import log_ndtr, ndtri


def log_density(z: Array, df: Array) -> Array:
    return -(z / 2) * z - math.log(2 * math.pi) / 2


def sf(z: Array, df: Array) -> Array:
    return lax.erfc(z * math.sqrt(0.5)) / 2


def log_sf(z: Array, df: Array) -> Array:
    left = jnp.where(z > 0, 0, z)
    return jnp.where(z > 0, log_ndtr(-jnp.maximum(z, 0), series_order=7), jnp.log1p(-sf(-left, df)))


def isf(p: Array, df: Array) -> Array:
    return -ndtri(p)
