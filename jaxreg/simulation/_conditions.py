"""The conditions of a grid, and which of their values are traced."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

_EXAMPLE = 'as in {"n": [10, 20], "noise": [1.0, 2.0]}'


class Condition(NamedTuple):
    """The arguments of `generate`, and the names of those that are traced."""

    values: dict[str, Any]
    traced: tuple[str, ...] = ()

    @property
    def numbers(self) -> dict[str, Any]:
        return {name: self.values[name] for name in self.traced}

    @property
    def signature(self) -> tuple[Any, ...]:
        """Equal for conditions of one grid that can share a program."""
        return tuple(
            jax.typeof(value) if name in self.traced else id(value)
            for name, value in self.values.items()
        )


def combinations(
    conditions: Mapping[str, Iterable[Any]], static: Sequence[str], reserved: Iterable[str]
) -> list[Condition]:
    """With the last name varying fastest."""
    if not isinstance(conditions, Mapping) or any(
        isinstance(values, str) or not np.iterable(values) for values in conditions.values()
    ):
        raise TypeError(f"conditions must give a list of values for each name, {_EXAMPLE}.")
    if taken := set(conditions) & set(reserved):
        raise ValueError(
            f"{taken.pop()!r} is a column of the study's table. Rename that condition."
        )
    if not np.iterable(static):
        raise TypeError(f'static must list conditions, as in static=["n"]. Got {static!r}.')
    static = [static] if isinstance(static, str) else list(static)
    if unknown := [name for name in static if name not in conditions]:
        raise ValueError(
            f"static names {unknown[0]!r}, but the conditions are {list(conditions)}. Pass its "
            f"values to simulation.grid, {_EXAMPLE}."
        )
    columns = [_column(list(values), name in static) for name, values in conditions.items()]
    cells = [dict(zip(conditions, values, strict=True)) for values in itertools.product(*columns)]
    return [
        Condition(
            cell, tuple(name for name in cell if name not in static and _is_numeric(cell[name]))
        )
        for cell in cells
    ]


def as_python(value: Any) -> Any:
    """A NumPy or JAX scalar as a Python number. Anything else stays as it is."""
    return value.item() if _is_array(value) and not value.ndim else value


def label(value: Any) -> Any:
    """As tables and plots show it."""
    value = as_python(value)
    return value if isinstance(value, int | float | str) else getattr(value, "__name__", str(value))


def _column(values: list[Any], is_static: bool) -> list[Any]:
    if not values:
        raise ValueError(f"Each condition needs at least one value, {_EXAMPLE}.")
    if is_static:
        return list(map(as_python, values))
    # [0, 0.5] would otherwise need a program for integers and another for floats.
    return list(map(float, values)) if set(map(type, values)) == {int, float} else values


def _is_array(value: Any) -> bool:
    return isinstance(value, np.number | np.ndarray | jax.Array)


def _is_numeric(value: Any) -> bool:
    return _is_array(value) or (isinstance(value, int | float) and not isinstance(value, bool))
