"""How a study is divided into blocks, and compiled, to suit the device."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxreg.simulation._replicate import Trial

MB = 2**20


class Budget(NamedTuple):
    """In bytes. It changes the speed, and never a replicate."""

    aim: int  # for the arrays of one block
    limit: int  # for all that one call of the compiled program plans to use
    turns: int  # the most blocks that one call works through
    threads: int  # the most calls at once


class Plan(NamedTuple):
    """In one call, each device works through `turns` blocks of `size` replicates."""

    size: int
    turns: int


_VECTOR_BLOCK = 64  # smaller blocks do not fill a CPU's vectors, or repay a shared design
_LARGEST_BLOCK = 2**22  # so that float32 can count a call's replicates
_MANY_CALLS = 32
_ALL_THREADS = 2048 * MB


def budget_of(devices: Sequence[Any]) -> Budget:
    """On a CPU, a block that fits a core's cache on each thread beats XLA's own threading.

    Calls that span devices must start in one order everywhere, so they get one thread.
    """
    if devices[0].platform != "cpu":
        limit = min(4096 * MB, _memory_of(devices[0]) // 4)
        return Budget(limit // 4, limit, turns=1, threads=1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return Budget(MB, 32 * MB, turns=32, threads=(cores or 1) if len(devices) == 1 else 1)


def compiler_options(platform: str) -> dict[str, int]:
    """Random bits are a third quicker in the widest vectors, on a CPU that has them."""
    return {"xla_cpu_prefer_vector_width": 512} if platform == "cpu" else {}


def first_guess(layout: Trial, budget: Budget) -> Plan:
    """The largest plan that suits a replicate's data. The compiled program has the last word."""
    outcome = _bytes(layout.outcome)
    each = 2 * (_bytes(layout.drawn) + outcome)
    size = max(1, budget.aim // each, min(_VECTOR_BLOCK, budget.limit // 4 // each))
    return Plan(size, min(budget.turns, max(1, budget.limit // 8 // (size * outcome))))


def evened(most: Plan, replicates: int, threads: int) -> Plan:
    """For one device's replicates, so that the last block is nearly full and no thread is idle."""

    def parts(count: int, size: int) -> int:
        return -(-count // (size * threads)) * threads

    size = min(most.size, _LARGEST_BLOCK // most.turns)
    blocks = parts(replicates, size)
    calls = parts(blocks, most.turns)
    if calls > _MANY_CALLS * threads:  # little is wasted, and all longer studies share a program
        return Plan(size, most.turns)
    turns = -(-blocks // calls)
    return Plan(-(-replicates // (calls * turns)), turns)


def planned_memory(compiled: Any) -> int:
    """Of one call, on one device."""
    analysis = compiled.memory_analysis()
    return analysis.temp_size_in_bytes + analysis.output_size_in_bytes if analysis else 0


def threads_for(compiled: Any, budget: Budget) -> int:
    return max(1, min(budget.threads, _ALL_THREADS // max(1, planned_memory(compiled))))


def _memory_of(device: Any) -> int:
    """Every process must come to the same plan, so each looks at a device of its own."""
    own = [d for d in jax.local_devices() if d.platform == device.platform]
    return ((own[0].memory_stats() if own else None) or {}).get("bytes_limit", 2**62)


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
