"""From products about some shifts to `Sums`, which are about the means."""

import functools
from typing import Any

import jax.numpy as jnp

from jaxreg._arithmetic.double import Double, Words
from jaxreg._least_squares.products import Products
from jaxreg._least_squares.sums import Columns, Sums, diagonal, or_one, reciprocal, stored


def about_means(found: Products, per_weight: Words) -> tuple[tuple[Any, Any], tuple[Any, Any, Any]]:
    """How far the means of `x` and `y` lie from the shifts, and `xx`, `xy` and `yy` about them."""
    of_x, of_y = found.design[0, 1:], found.cross[:1]
    x, y = of_x * per_weight[None], of_y * per_weight[None]
    if isinstance(x, Double):
        x, y = stored((x, y))
    return (x, y), (
        found.design[1:, 1:] - of_x[:, None] * x[None],
        found.cross[1:] - of_x * y,
        found.own - of_y * y,
    )


def from_products(found: Products, shifts: tuple, units: tuple, eps: tuple) -> Sums:
    """In one word or in two. `units` are those of the constant column, of `x` and of `y`."""
    weight, (constant, *own) = Double.of(found.design[0, 0]), units
    if isinstance(found.own, Double):
        per_weight: Any = stored(Double.of(jnp.ones_like(weight.high)) / or_one(weight))
    else:
        per_weight = 1 / or_one(weight).high
    offsets, centred = about_means(found, per_weight)
    means = tuple(
        Double.of(offset).map(functools.partial(jnp.multiply, unit * reciprocal(constant))) + shift
        for offset, unit, shift in zip(offsets, own, shifts, strict=True)
    )
    weight = weight.map(lambda word: word * constant[0] * constant[0])
    return assembled(weight, tuple(map(Double.of, stored(centred))), stored(means), tuple(own), eps)


def assembled(weight: Double, centred: tuple, means: tuple, units: tuple, eps: tuple) -> Sums:
    xx, xy, yy = centred
    x = Columns.of(means[0], units[0], diagonal(xx.high), weight, eps[0])
    y = Columns.of(means[1], units[1], yy.high, weight, eps[1])
    return Sums.of(weight, x, xx, y, xy, yy)
