"""The trace of one replicate, which checks a study and identifies it before anything compiles."""

import hashlib
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from jaxreg._jax.records import is_traced
from jaxreg.simulation._conditions import Condition, as_python
from jaxreg.simulation._replicate import Protocol, Trial


class Traced(NamedTuple):
    identity: Hashable  # equal for studies that differ only in their keys and traced numbers
    layout: Trial  # with shapes in place of arrays


def traced(protocol: Protocol, condition: Condition) -> Traced:
    """A program is its text and its constants. Known by its function, it would miss a new global.

    So a study that is traced twice, and has other constants the second time, draws on the host.
    """
    try:
        program, layout = _trace(protocol, condition)
    except Exception as error:
        if needed := _needed_as_python(protocol, condition):
            raise TypeError(
                f"The condition {needed[0]!r} is traced, but generate needs a concrete value, as "
                f"for a shape or an if. Pass static={needed!r}, which compiles a program for each "
                "value. Or keep one shape, and leave rows out with Replicate(..., mask=)."
            ) from error
        raise
    constants = _digest(program)
    if constants != _digest(_trace(protocol, condition)[0]):
        raise ValueError(
            "The same key gave two different replicates. generate, methods and statistics are "
            "traced, not called each time, so every replicate would share NumPy's or Python's "
            "random numbers. Draw from the key, with jaxreg's distributions or jax.random, and "
            "make any fixed design outside."
        )
    text = str(program)
    # The text cannot say what a Python callback does, so such a program is never reused.
    unique = object() if "callback" in text else None
    trees = jax.tree.structure((condition.numbers, layout.outcome))
    return Traced((text, constants, trees, protocol.settings, unique), layout)


def is_jitted(function: Any) -> bool:
    """By type, since a decorator around a jitted function copies its attributes."""
    return type(function) is type(jax.jit(abs))


def _trace(protocol: Protocol, condition: Condition) -> tuple[Any, Trial]:
    functions: list[Any] = [protocol.generate, protocol.statistics, *protocol.methods.values()]
    for function in filter(is_jitted, functions):
        function.clear_cache()  # or it would repeat its first trace, with that one's constants

    def trial(key: jax.Array, numbers: dict[str, Any], index: jax.Array) -> Trial:
        return protocol.keyed(key).trial(index, condition.values | numbers)

    key = jax.random.key_data(protocol.key)
    return jax.make_jaxpr(trial, return_shape=True)(key, condition.numbers, np.uint32(0))


def _needed_as_python(protocol: Protocol, condition: Condition) -> list[str]:
    """The conditions that bring an error of their own when they alone are traced."""
    plain = condition.values | jax.tree.map(as_python, condition.numbers)

    def fault(*names: str) -> tuple[type, str] | None:
        try:
            _trace(protocol, Condition(plain, names))
        except Exception as error:
            return type(error), str(error).partition("\n")[0]
        return None

    anyway = fault() if condition.traced else None
    return [name for name in condition.traced if fault(name) not in (None, anyway)]


def _digest(program: Any) -> bytes:
    digest = hashlib.sha256()
    for value in _constants(program):
        if is_traced(value):
            continue
        if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            value = jax.random.key_data(value)
        digest.update(b"%d," % value if type(value) is int else np.asarray(value).tobytes())
    return digest.digest()


def _constants(program: Any) -> Iterator[Any]:
    """Of a traced program and of the programs inside it. Its text leaves out the arrays."""
    body = getattr(program, "jaxpr", program)
    atoms = [*(atom for step in body.eqns for atom in step.invars), *body.outvars]
    yield from getattr(program, "consts", ())
    yield from (atom.val for atom in atoms if isinstance(atom, Literal))
    for setting in jax.tree.leaves([step.params for step in body.eqns]):
        if hasattr(setting, "eqns"):
            yield from _constants(setting)
        elif isinstance(setting, int | np.integer):  # such as a position or a size
            yield setting
