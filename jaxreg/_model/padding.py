"""How plain calls on modest data share their programs.

Compiling such a call takes thousands of times as long as running it. So its rows and columns are
padded to one of a few sizes, with the new ones left out of the model, and its results are trimmed
on the host. No other axis has one of those sizes, so an axis's length says how to trim it.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreg._inputs.data import Data
from jaxreg._inputs.digits import Digits
from jaxreg._jax.devices import is_spread
from jaxreg._jax.records import is_concrete, is_traced, unchecked
from jaxreg._jax.transfers import Packed, aligned, is_placed, is_staging, to_device
from jaxreg._least_squares import tuning


class Padding(NamedTuple):
    """`n` rows are padded to `rows`, and `p` predictors to `columns`."""

    n: int
    p: int
    rows: int
    columns: int

    @staticmethod
    def coarse(n: int, p: int, m: int, with_columns: bool) -> Padding | None:
        """For `m` responses, if the data are so few that their size hardly counts."""
        rows = next((size for size in tuning.PADDED_ROWS if size >= n), None)
        columns = next((size for size in tuning.PADDED_COLUMNS if size >= p), None)
        if not rows or not columns or rows * (columns + m) > tuning.COARSELY_PADDED_VALUES:
            return None
        return Padding(n, p, rows, columns if with_columns else p)

    @staticmethod
    def of(data: Data, with_columns: bool = False) -> Padding | None:
        """For a fit, unless it is traced or its data are so many that a copy would count."""
        (n, p), m = data.X.shape, math.prod(data.y.shape[1:])
        if n * (p + m) > tuning.PADDED_VALUES or is_traced(data) or is_spread(data):
            return None
        step = max(32, 2 ** max(n - 1, 1).bit_length() // (1 if n <= 1024 else 8))
        fine = Padding(n, p, max(1, -(-n // step)) * step, p)
        return Padding.coarse(n, p, m, with_columns) or fine

    def grown(self, array: Any, axes: str, fill: Any = 0) -> Any:
        """`axes` has "n" or "p" for each of the array's first axes."""
        array = np.asarray(array)
        sizes = [self.rows if axis == "n" else self.columns for axis in axes]
        whole = aligned((*sizes, *array.shape[len(axes) :]), array.dtype)
        if fill:
            whole[:] = fill
        whole[tuple(map(slice, array.shape))] = array
        return whole

    def digits(self, of_X: Digits | None) -> Digits | None:
        if of_X is None or self.p == self.columns:
            return of_X
        eps = self.grown(of_X.eps, "p", np.finfo(of_X.eps.dtype).eps)
        return Digits(of_X.origin.map(lambda word: self.grown(word, "p")), eps)

    def data(self, data: Data) -> Data:
        weights = data.row_weights(np)
        weights = self.grown(np.ones(self.n, bool) if weights is None else weights, "n")
        weights, mask = (None, weights) if weights.dtype == bool else (weights, None)
        digits: Any = data.digits and (self.digits(data.digits[0]), data.digits[1])
        return Data(self.grown(data.X, "np"), self.grown(data.y, "n"), weights, mask, digits)

    def trimmed(self, array: Any, intercept: bool) -> Any:
        sizes = {self.rows: self.n, self.columns: self.p}
        sizes[self.columns + intercept] = self.p + intercept
        return array[(*[slice(sizes.get(size)) for size in array.shape], ...)]


class Padded(NamedTuple):
    """A fit with padded columns, on the host."""

    packed: Packed
    padding: Padding
    intercept: bool
    device: Any  # the default one, when it was made

    def leaf(self, index: int) -> np.ndarray:
        return self.padding.trimmed(self.packed.leaf(index), self.intercept)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Trimming:
    """How a program makes a record from the array of a padded one."""

    indices: Any
    padding: Padding
    intercept: bool


class Untrimmed(NamedTuple):
    """A record as one argument of a program, in place of an array for each of its leaves."""

    packed: Packed
    how: Trimming

    def record(self) -> Any:
        packed = Packed(jnp.asarray(self.packed.numbers), self.packed.layout)
        padded = Padded(packed, self.how.padding, self.how.intercept, None)
        return jax.tree.map(padded.leaf, self.how.indices)


class Trimmed:
    """A record that may stand for a padded one, and then reads each field from it at first use.

    Most fields are never read, and making their arrays would take longer than the fit.
    """

    _padded: Padded | None = None
    _indices: Any  # a record like this one, of places in `_padded`

    @classmethod
    def _standing_for(cls, padded: Padded, indices: Self, **known: Any) -> Self:
        return unchecked(cls, _padded=padded, _indices=indices, _read={}, **known)

    def _field(self, name: str) -> Any:
        state = vars(self)
        if "_indices" not in state or name not in vars(state["_indices"]):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        padded, read = state["_padded"], state["_read"]  # which relabelled copies share
        if name in read:
            return read[name]
        with jax.default_device(padded.device):
            found = to_device(jax.tree.map(padded.leaf, getattr(state["_indices"], name)))
        # Under a mesh it is placed on that, which would not suit a later reader.
        return found if is_placed(jax.tree.leaves(found)) else read.setdefault(name, found)

    def _untrimmed(self, padded: Padded) -> Untrimmed:
        any_rows = padded.padding._replace(n=0, rows=0)
        return Untrimmed(padded.packed, Trimming(self._indices, any_rows, padded.intercept))

    def __dir__(self) -> list[str]:
        return list({*super().__dir__(), *vars(vars(self).get("_indices", self))})

    def _nearest(self, name: str) -> Any:
        """A field that is one array, from the host if it is there."""
        if self._padded is None:
            return getattr(self, name)
        return self._padded.leaf(getattr(vars(self)["_indices"], name))

    def __getstate__(self) -> dict[str, Any]:
        """Copies and pickles are ordinary records."""
        return {name: getattr(self, name) for name in vars(vars(self).get("_indices", self))}


Trimmed.__getattr__ = Trimmed._field  # type: ignore[attr-defined]  # so that mypy still sees typos


def sharing[T](
    function: Callable[..., T],
    pad: Callable[[Padding, Any], Any] | None = None,
    static: tuple[int, ...] = (),
) -> Callable[..., T]:
    """For a compiled `function(post, rows, ...)` to which padding is rows and columns left out.

    `rows` is a tuple whose first entry has one for each row, and `pad` pads it.
    """

    def of_packed(packed: Packed, *arguments: Any) -> T:
        return function(packed.unpacked(), *arguments)

    # On the fewest rows, LLVM's optimiser takes a thousand times as long as it saves in a call.
    hasty, careful = (
        jax.jit(of_packed, static_argnums=static, compiler_options=options)
        for options in ({"xla_backend_optimization_level": 0}, None)
    )

    def call(post: Any, *arguments: Any) -> T:
        padded, n = post._padded, len(arguments[0][0]) if pad else 0
        is_plain = padded or (is_concrete(post) and not post._batch and not is_placed([post.s]))
        is_plain = (
            is_plain and not is_traced(arguments) and not is_placed(jax.tree.leaves(arguments))
        )
        padding = Padding.coarse(n, post._p, 1, bool(padded)) if is_plain else None
        if padding is None or is_staging():
            return function(post, *arguments)
        program = hasty if padding.rows == tuning.PADDED_ROWS[0] else careful
        grown = (pad(padding, arguments[0]), *arguments[1:]) if pad else arguments
        with unchecked_values():
            result = program(padded.packed, *grown) if padded else function(post, *grown)
        return to_device(
            jax.tree.map(lambda leaf: padding.trimmed(np.asarray(leaf), post.intercept), result)
        )

    return call


@contextmanager
def unchecked_values() -> Iterator[None]:
    """A NaN in the padding, or from a method that is only tried, says nothing of the data."""
    with jax.debug_nans(False), jax.debug_infs(False):
        yield
