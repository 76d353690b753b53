"""Immutable records that JAX treats as pytrees."""

import ast
import dataclasses
import functools
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_ARRAYS = (jax.Array, np.ndarray, np.generic)


def static() -> Any:
    """Mark a field of a record as part of its structure."""
    return dataclasses.field(metadata={"static": True})


def shared() -> Any:
    """Mark a field that belongs to a design, and so is the same for all its responses."""
    return dataclasses.field(metadata={"shared": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, shared))
def record[T](cls: type[T]) -> type[T]:
    """Make `cls` a frozen dataclass and a pytree. It keeps any `__init__` or `__repr__` it has.

    JAX rebuilds pytrees around placeholders, so rebuilding bypasses `__init__` and its checks.
    """
    init, plain_repr = cls.__init__ is object.__init__, cls.__repr__ is object.__repr__
    dataclasses.dataclass(frozen=True, eq=False, init=init, repr=plain_repr)(cls)
    fields = dataclasses.fields(cls)  # type: ignore[arg-type]
    fixed = [field.name for field in fields if field.metadata.get("static")]
    keys = [jax.tree_util.GetAttrKey(field.name) for field in fields if field.name not in fixed]
    names = [key.name for key in keys]
    every_name = names + fixed

    def flatten(self: T) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(self, n) for n in names], tuple([getattr(self, n) for n in fixed])

    def flatten_with_keys(self: T) -> tuple[list[Any], tuple[Any, ...]]:
        children, statics = flatten(self)
        return list(zip(keys, children, strict=True)), statics

    def unflatten(statics: tuple[Any, ...], children: Any) -> T:
        self = object.__new__(cls)
        vars(self).update(zip(every_name, (*children, *statics), strict=True))
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jaxreg.{cls.__name__}",
        serialize_auxdata=lambda statics: repr(statics).encode(),
        deserialize_auxdata=lambda text: ast.literal_eval(text.decode()),
    )
    return cls


def roles(tree: Any, is_shared: bool = False) -> Any:
    """For each leaf, whether it lies in a `shared` field."""
    if type(tree) is tuple:
        return tuple(roles(part, is_shared) for part in tree)
    if is_shared or not dataclasses.is_dataclass(tree):
        return jax.tree.map(lambda _: is_shared, tree)
    fields = [field for field in dataclasses.fields(tree) if not field.metadata.get("static")]
    flags = {f.name: roles(getattr(tree, f.name), f.metadata.get("shared", False)) for f in fields}
    return replace(tree, **flags)


def replace[T](self: T, **changes: Any) -> T:
    """A copy of a record, with some fields changed."""
    return unchecked(type(self), **(self.__getstate__() or {}) | changes)  # type: ignore[operator]


def unchecked[T](cls: type[T], **fields: Any) -> T:
    """Build a record from fields that are known to be in order."""
    self = object.__new__(cls)
    vars(self).update(fields)
    return self


def choose[T](condition: Any, if_true: T, if_false: T) -> T:
    """`jnp.where` on every leaf."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def zero_unless[T](condition: Any, tree: T) -> T:
    if condition is True:
        return tree
    return jax.tree.map(lambda leaf: jnp.where(condition, leaf, jnp.zeros_like(leaf)), tree)


def joined(*arrays: jax.Array) -> jax.Array:
    """Along the first axis. Selects fuse with what makes the parts. Concatenating would not."""
    if len(arrays) == 1:
        return arrays[0]
    first, second = joined(*arrays[: len(arrays) // 2]), joined(*arrays[len(arrays) // 2 :])
    zero, others = np.zeros((), first.dtype), [(0, 0, 0)] * (first.ndim - 1)
    start = lax.pad(first, zero, [(0, len(second), 0), *others])
    end = lax.pad(second, zero, [(len(first), 0, 0), *others])
    return lax.select(lax.broadcasted_iota(jnp.int32, end.shape, 0) < len(first), start, end)


def depending_on(tree: Any) -> jax.Array:
    """False, but batched under `vmap`, and varying inside `shard_map`, wherever any leaf is."""
    flags = [jnp.expand_dims(leaf, 0)[:0].any() for leaf in jax.tree.leaves(tree)]
    return functools.reduce(jnp.logical_or, flags)


def is_traced(tree: Any) -> bool:
    """Whether a JAX transformation is looking at any leaf, so that Python cannot."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_concrete(tree: Any) -> bool:
    """Whether the leaves are numbers, and neither tracers nor placeholders."""
    return not is_traced(tree) and all(isinstance(leaf, _ARRAYS) for leaf in jax.tree.leaves(tree))


def show(result: Any, *names: str) -> str:
    """A one-line repr from these attributes, unless the leaves are tracers or placeholders."""
    if not is_concrete(result):
        return f"{type(result).__name__}(...)"

    def brief(value: Any) -> str:
        if isinstance(value, _ARRAYS):
            with np.printoptions(threshold=12, edgeitems=2, formatter={"float": "{:.5g}".format}):
                return " ".join(np.array2string(np.asarray(value), separator=", ").split())
        return str(value)

    fields = ", ".join(f"{name.strip('_')}={brief(getattr(result, name))}" for name in names)
    return f"{type(result).__name__}({fields})"
