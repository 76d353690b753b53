"""The compiled program that generates, fits and tallies a block of replicates on every device."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreg._jax.records import is_traced
from jaxreg._least_squares.tuning import CPU, GPU
from jaxreg.simulation._replicate import Outcome, Protocol
from jaxreg.simulation._study import numeric
from jaxreg.simulation._tally import Block, tally_block


class Program:
    """For one condition, and for any other that differs from it only in its numbers."""

    def __init__(
        self,
        protocol: Protocol,
        condition: dict[str, Any],
        replicates: int,
        keep: bool,
        block_size: int | None,
        devices: Sequence[Any],
    ):
        self.replicates, self.devices = replicates, len(devices)
        self.key = np.asarray(jax.random.key_data(protocol.key))
        key_kind = jax.random.key_impl(protocol.key)

        def outcome(key: Any, numbers: dict[str, Any], index: jax.Array) -> Outcome:
            keyed = dataclasses.replace(protocol, key=jax.random.wrap_key_data(key, impl=key_kind))
            return keyed.outcome(index, condition | numbers)

        rows, self.k = _size(protocol, condition)
        tuning = CPU if devices[0].platform == "cpu" else GPU
        suited = max(1, 3 * tuning.chunk // 2 // (rows * (self.k + 1)))
        self.size = min(block_size or suited, -(-replicates // self.devices))

        def on_device(key: Any, numbers: dict[str, Any], start: jax.Array, stop: jax.Array) -> Any:
            first = start + jax.lax.axis_index("replicates").astype(jnp.uint32) * self.size
            index = first + jax.lax.iota(jnp.uint32, self.size)
            outcomes = jax.vmap(functools.partial(outcome, key, numbers))(index)
            self.layout = jax.tree.map(
                lambda a: jax.ShapeDtypeStruct(a.shape[1:], a.dtype), outcomes
            )
            block = tally_block(outcomes, index, index < stop)
            return jax.tree.map(lambda leaf: leaf[None], block), outcomes if keep else None

        mesh, whole = Mesh(np.array(devices), ("replicates",)), PartitionSpec()
        spread = jax.shard_map(
            on_device,
            mesh=mesh,
            in_specs=whole,
            out_specs=PartitionSpec("replicates"),
            check_vma=False,
        )
        step = jax.jit(spread, out_shardings=NamedSharding(mesh, whole))
        traced = step.trace(self.key, numeric(condition), np.uint32(0), np.uint32(0))
        lowered = traced.lower()
        text = lowered.as_text()
        if "_callback" in text:  # the text does not say which Python function is called
            self.step = lowered.compile()
        else:
            constants = _constants(traced.jaxpr)  # the text leaves out the large ones
            identity = text, tuple(constants), lowered.out_tree, lowered.in_tree, tuple(devices)
            self.step = _compiled(_Source(identity, lowered))

    def blocks(
        self, condition: dict[str, Any]
    ) -> Iterator[tuple[list[Block], Outcome | None, int]]:
        """Each device's tally, the outcomes if they are kept, and how many replicates they hold."""
        stride, stop = self.size * self.devices, np.uint32(self.replicates)

        def launch(start: int) -> Any:
            return (
                self.step(self.key, numeric(condition), np.uint32(start), stop)
                if start < stop
                else None
            )

        running = launch(0)
        for start in range(0, self.replicates, stride):
            # The host reads one block while the next runs.
            done, running = running, launch(start + stride)
            tallies, outcomes = jax.tree.map(
                lambda leaf: np.asarray(leaf.addressable_data(0)), done
            )
            count = min(stride, self.replicates - start)
            kept = jax.tree.map(lambda leaf, count=count: leaf[:count], outcomes)
            yield [Block(*parts) for parts in zip(*tallies, strict=True)], kept, count


def signature(condition: dict[str, Any]) -> tuple[Any, ...]:
    """Equal for conditions that can share a program."""
    numbers = numeric(condition)
    return tuple(jax.typeof(v) if name in numbers else id(v) for name, v in condition.items())


def _size(protocol: Protocol, condition: dict[str, Any]) -> tuple[int, int]:
    """The rows and coefficients of a replicate, which must depend on its key alone."""

    def traced() -> Any:
        return jax.make_jaxpr(
            lambda numbers: protocol.data(protocol.replicate(0, condition | numbers))
        )(numeric(condition))

    try:
        first, second = traced(), traced()
    except TypeError as error:
        if numeric(condition) and "concrete" in str(error).lower():
            error.add_note(
                "Numeric conditions are traced, so they cannot set a shape. To vary n, generate "
                "the largest size and return Replicate(..., mask=jnp.arange(largest) < n)."
            )
        raise
    if _constants(first) != _constants(second):
        raise ValueError(
            "generate gave different data for the same key. It runs only once, so every replicate "
            "would share NumPy's or Python's random numbers. Draw from the key with jax.random, "
            "and make any fixed design outside generate."
        )
    n, p = first.out_avals[0].shape
    return max(n, 1), p + protocol.intercept


def _constants(program: Any) -> list[bytes]:
    """A digest of each constant of a traced program, and of the programs inside it."""
    body = getattr(program, "jaxpr", program)
    atoms = [*(atom for step in body.eqns for atom in step.invars), *body.outvars]
    values = [*getattr(program, "consts", ()), *(a.val for a in atoms if isinstance(a, Literal))]
    is_key = functools.partial(jax.dtypes.issubdtype, b=jax.dtypes.prng_key)
    values = [
        jax.random.key_data(v) if is_key(jax.typeof(v).dtype) else v
        for v in values
        if not is_traced(v)
    ]
    own = [hashlib.sha256(np.asarray(value).tobytes()).digest() for value in values]
    settings = jax.tree.leaves([step.params for step in body.eqns])
    return own + [
        found for inner in settings if hasattr(inner, "eqns") for found in _constants(inner)
    ]


@dataclasses.dataclass(frozen=True)
class _Source:
    """Programs are reused by text and constants. By function, a changed global would be missed."""

    identity: tuple[Any, ...]
    lowered: Any = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=8)
def _compiled(source: _Source) -> Any:
    return source.lowered.compile()
