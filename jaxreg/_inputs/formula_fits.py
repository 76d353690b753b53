"""A formula's fit in place of a posterior."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, cast

from jaxreg._inputs.frames import column_labels


def unwrapped(value: Any) -> Any:
    """The posterior of a formula's fit, and anything else as it is."""
    return getattr(value, "posterior", value) if hasattr(value, "formula") else value


def takes_formula_fits[Function: Callable[..., Any]](function: Function) -> Function:
    """Given at most a frame, a formula's fit answers by its own method, which knows the terms.

    Otherwise, or if it has no method of that name, it stands for its posterior.
    """

    @functools.wraps(function)
    def either(*arguments: Any, **options: Any) -> Any:
        first, *rest = arguments or [None]
        method = None if unwrapped(first) is first else getattr(first, function.__name__, None)
        is_own_call = not options.keys() - {"level", "weights"} and len(rest) < 2
        if method and is_own_call and all(isinstance(a, Mapping) or column_labels(a) for a in rest):
            return method(*rest, **options)
        return function(*map(unwrapped, arguments), **{k: unwrapped(v) for k, v in options.items()})

    return cast(Function, either)
