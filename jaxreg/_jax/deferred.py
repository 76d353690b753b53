"""Calls that are traced only when their program is compiled, and so know its platform.

Until then a call is one opaque step, which costs `jit`, `vmap` and `grad` nothing to pass over.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxreg._jax.records import depending_on

_call = Primitive("jaxreg")
_call.multiple_results = True


def deferred[T](function: Callable[[Any, bool], T], argument: Any, like: T) -> T:
    """`function(argument, on_cpu)`, whose result has the shapes and types of `like`.

    It has no rule for `vmap` or for derivatives: the caller supplies those.
    """
    leaves, structure = jax.tree.flatten(argument)
    results, layout = jax.tree.flatten(like)
    types = tuple((result.shape, result.dtype) for result in results)
    varying = depending_on(leaves)  # the results vary over every mesh axis that this does
    flat = _call.bind(varying, *leaves, function=function, structure=structure, types=types)
    return jax.tree.unflatten(layout, flat)


def _run(on_cpu: bool, _: Any, *leaves: Any, function: Any, structure: Any, types: Any) -> Any:
    results = jax.tree.leaves(function(jax.tree.unflatten(structure, leaves), on_cpu))
    assert tuple((result.shape, result.dtype) for result in results) == types
    return results


def _lower(on_cpu: bool, context: Any, *leaves: Any, **parameters: Any) -> Any:
    plain = [jax.core.ShapedArray(leaf.shape, leaf.dtype) for leaf in context.avals_in]
    rule = mlir.lower_fun(functools.partial(_run, on_cpu))
    return rule(context.replace(avals_in=plain), *leaves, **parameters)


@_call.def_abstract_eval
def _result_types(varying: Any, *_: Any, types: Any, **__: Any) -> list[Any]:
    return [varying.update(shape=shape, dtype=dtype) for shape, dtype in types]


_call.def_impl(lambda *leaves, **rest: _run(jax.default_backend() == "cpu", *leaves, **rest))
mlir.register_lowering(_call, functools.partial(_lower, True), platform="cpu")
mlir.register_lowering(_call, functools.partial(_lower, False))
