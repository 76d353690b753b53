"""The compiled program that generates, fits and tallies blocks of replicates on every device."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreg.simulation._conditions import Condition
from jaxreg.simulation._plan import (
    Plan,
    budget_of,
    compiler_options,
    evened,
    first_guess,
    planned_memory,
    threads_for,
)
from jaxreg.simulation._replicate import Outcome, Protocol
from jaxreg.simulation._tally import Sums, sums_of
from jaxreg.simulation._tracing import traced


class Part(NamedTuple):
    """What one call gave, for consecutive replicates."""

    sums: Sums  # with a first axis over the devices
    status: np.ndarray  # by replicate and method
    is_settled: np.ndarray
    kept: Outcome | None


class Program:
    """For one condition, and for any other that differs from it only in its traced numbers."""

    def __init__(
        self,
        protocol: Protocol,
        condition: Condition,
        replicates: int,
        keep: bool,
        block_size: int | None,
        devices: Sequence[Any],
    ):
        self.protocol, self.condition, self.replicates = protocol, condition, replicates
        self.keep, self.block_size, self.devices = keep, block_size, tuple(devices)
        self.identity, self.layout = traced(protocol, condition)
        self.key = np.asarray(jax.random.key_data(protocol.key))
        self.budget = budget_of(devices)

    @functools.cached_property
    def compiled(self) -> tuple[Any, Plan]:
        """With smaller blocks, if those of the first guess need too much memory."""
        most, limit = first_guess(self.layout, self.budget), self.budget.limit
        if self.block_size:
            return self._compile(most._replace(size=self.block_size))
        call, plan = self._compile(most)
        while (memory := planned_memory(call)) > limit and plan.size > 1:
            smaller = self._compile(Plan(max(1, plan.size * limit // 2 // memory), plan.turns))
            if planned_memory(smaller[0]) > 0.75 * memory:  # it does not go to the replicates
                break
            call, plan = smaller
        return call, plan

    def parts(self, condition: Condition, first: int = 0) -> Generator[Part]:
        """In order, from the replicate `first` on."""
        call, plan = self.compiled
        stride, stop = plan.size * plan.turns * len(self.devices), self.replicates

        def run(start: int) -> Part:
            with self.protocol.settings.applied():
                done = call(self.key, condition.numbers, np.uint32(start), np.uint32(stop))
            sums, *rest = jax.tree.map(lambda leaf: np.asarray(leaf.addressable_data(0)), done)
            return Part(sums, *jax.tree.map(lambda leaf: leaf[: stop - start], rest))

        starts = range(first, stop, stride)
        parts = _in_threads(run, starts, threads_for(call, self.budget))
        for start, part in zip(starts, parts, strict=True):
            if not part.is_settled.all():
                parts.close()
                yield from self._with_fallbacks.parts(condition, start)
                return
            yield part

    @functools.cached_property
    def _with_fallbacks(self) -> Program:
        protocol = dataclasses.replace(self.protocol, one_pass=False)
        options = self.replicates, self.keep, self.block_size, self.devices
        return Program(protocol, self.condition, *options)

    def _compile(self, most: Plan) -> tuple[Any, Plan]:
        plan = evened(most, -(-self.replicates // len(self.devices)), self.budget.threads)
        identity = self.identity, plan, self.keep, self.devices
        source = _Source(identity, self.devices[0].platform, lambda: self._lower(plan))
        return _compiled(source), plan

    def _lower(self, plan: Plan) -> Any:
        count = plan.size * plan.turns

        def on_device(key: Any, numbers: dict[str, Any], start: jax.Array, stop: jax.Array) -> Any:
            def one(index: jax.Array) -> tuple[Outcome, jax.Array]:
                trial = self.protocol.keyed(key).trial(index, self.condition.values | numbers)
                return trial.outcome, trial.is_settled

            index = start + jax.lax.iota(jnp.uint32, count)
            blocks = jax.lax.map(jax.vmap(one), index.reshape(plan.turns, plan.size))
            outcomes, is_settled = jax.tree.map(lambda a: a.reshape(count, *a.shape[2:]), blocks)
            sums = jax.tree.map(lambda leaf: leaf[None], sums_of(outcomes, index < stop))
            return sums, outcomes.status, is_settled, outcomes if self.keep else None

        def on_each(key: Any, numbers: dict[str, Any], start: jax.Array, stop: jax.Array) -> Any:
            place = jax.lax.axis_index("replicates").astype(jnp.uint32)
            return on_device(key, numbers, start + place * count, stop)

        mesh, whole = Mesh(np.array(self.devices), ("replicates",)), PartitionSpec()
        spread = jax.shard_map(
            on_each,
            mesh=mesh,
            in_specs=whole,
            out_specs=PartitionSpec("replicates"),
            check_vma=False,
        )
        # Under a mesh every function is traced afresh, which one device can do without.
        call = jax.jit(
            spread if mesh.size > 1 else on_device, out_shardings=NamedSharding(mesh, whole)
        )
        return call.lower(self.key, self.condition.numbers, np.uint32(0), np.uint32(0))


@dataclasses.dataclass(frozen=True)
class _Source:
    identity: Hashable
    platform: str
    lower: Callable[[], Any] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=16)
def _compiled(source: _Source) -> Any:
    lowered = source.lower()
    try:
        return lowered.compile(compiler_options(source.platform))
    except jax.errors.JaxRuntimeError as error:
        if "compile option" not in str(error):  # a later XLA may not have them
            raise
        return lowered.compile()


def _in_threads(run: Callable[[int], Part], starts: Iterable[int], threads: int) -> Generator[Part]:
    """`map`, a few calls ahead of its reader. The calls not yet begun end when the reader does."""
    pool, ahead = ThreadPoolExecutor(threads), collections.deque[Future[Part]]()
    try:
        for start in starts:
            ahead.append(pool.submit(run, start))
            if len(ahead) > 2 * threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
