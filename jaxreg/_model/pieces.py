"""Data of many lengths, packed into a few fixed shapes so that each is compiled once."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxreg._inputs.data import Data, as_data, as_flag, column_names
from jaxreg._jax.chunks import chunk_values
from jaxreg._jax.records import is_traced
from jaxreg._least_squares.rows import BLOCK_ROWS
from jaxreg._model.diagnosis import explain_rows, raise_if_failed
from jaxreg._model.fit import REFERENCE, fit_data, update_batch
from jaxreg._model.moments import Moments, merge, moments
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Prior, as_prior
from jaxreg._model.status import FitError, Status


def fit_blocks(
    blocks: Iterable[tuple[Any, ...]], *, intercept: bool = True, prior: Prior = REFERENCE
) -> Posterior:
    """One fit to all the rows of an iterable, in one pass and constant memory.

    Each block is `(X, y)`, `(X, y, weights)` or `(X, y, weights, mask)`, of any length.

    >>> jaxreg.fit_blocks([([1, 2], [1.0, 3.5]), ([3, 4], [4.0, 6.5])])
    Posterior(coef=[-0.5, 1.7], se=[0.7746, 0.28284], s=0.63246, df=2, status=OK)
    """
    prior, intercept = as_prior(prior), as_flag(intercept, "intercept")
    buffer = None
    for position, data, names in _checked(blocks, "Block"):
        buffer = buffer or _Buffer(data, names)
        buffer.add(position, data)
    assert buffer is not None
    post = update_batch(buffer.flush(), prior, intercept)
    raise_if_failed(post, names=buffer.names)
    return post


def fit_each(
    data_sets: Iterable[tuple[Any, ...]], *, intercept: bool = True, prior: Prior = REFERENCE
) -> Posterior:
    """A batch of separate fits to data sets of different lengths, each given as for `fit_blocks`.

    A loop over `fit` would compile once for every length.

    >>> posts = jaxreg.fit_each([([1, 2, 3], [1, 3, 4]), ([1, 2, 3, 4], [1, 3, 4, 7])])
    >>> print(posts.df)
    [1. 2.]
    """
    prior, intercept = as_prior(prior), as_flag(intercept, "intercept")
    sets = [jax.tree.map(np.array, data) for _, data, _ in _checked(data_sets, "Data set")]
    order = np.argsort([-len(data.X) for data in sets], kind="stable")
    fit_batch = jax.vmap(lambda data: fit_data(data, prior, intercept))
    batches = [fit_batch(_stacked(group)) for group in _groups([sets[i] for i in order])]
    place = np.argsort(order)
    return jax.device_put(jax.tree.map(lambda *leaves: np.concatenate(leaves)[place], *batches))


def _checked(pieces: Iterable[Any], noun: str) -> Iterator[tuple[int, Data, Any]]:
    first, first_names = None, None
    for position, piece in enumerate(pieces):
        try:
            if not isinstance(piece, tuple | list) or not 2 <= len(piece) <= 4:
                raise TypeError("Expected (X, y), (X, y, weights) or (X, y, weights, mask).")
            if hasattr(piece[1], "columns") and np.ndim(piece[0]) == 0:
                raise TypeError(
                    "For groups, pass ((g[columns], g.y) for _, g in frame.groupby(key))."
                )
            data, names = as_data(*piece), column_names(piece[0])
            if is_traced(data):
                raise TypeError("It is traced. Under jit, use jaxreg.moments and jaxreg.merge.")
            first, first_names = first or _form(data), first_names or names
            if _form(data) != first:
                raise ValueError(f"It has {_form(data)}, but the first had {first}.")
            if names and names != first_names:
                raise ValueError(f"It has the columns {names}, but earlier ones had {first_names}.")
        except (TypeError, ValueError) as error:
            raise type(error)(f"{noun} {position}: {error}") from None
        yield position, jax.tree.map(np.asarray, data), names
    if first is None:
        raise ValueError("There are no data. An iterator can be read only once.")


def _form(data: Data) -> str:
    responses = "".join(f" and {m} responses" for m in data.y.shape[1:])
    return f"{data.X.shape[1]} predictors{responses} in {data.X.dtype}"


class _Buffer:
    """Rows on their way into the moments. Copying them frees the caller to reuse its arrays."""

    def __init__(self, like: Data, names: Any):
        width = like.X.shape[1] + like.y[:1].size + 1
        rows = BLOCK_ROWS * max(4, 2 * chunk_values() // (BLOCK_ROWS * width))
        self.X, self.y = (_aligned((rows, *a.shape[1:]), a.dtype) for a in (like.X, like.y))
        self.weights, self.names = _aligned((rows,), like.X.dtype), names
        self.filled, self.weighted = 0, False
        self.sources: list[tuple[int, int, int]] = []  # block, its first row here, and its start
        self.total: Moments | None = None

    def add(self, position: int, data: Data) -> None:
        weights, start = data.row_weights(np), 0
        while start < len(data.X):
            count = min(len(data.X) - start, len(self.X) - self.filled)
            there, here = slice(start, start + count), slice(self.filled, self.filled + count)
            self.X[here], self.y[here] = data.X[there], data.y[there]
            self.weights[here] = 1 if weights is None else weights[there]
            self.weighted |= weights is not None
            self.sources.append((position, self.filled, start))
            self.filled, start = self.filled + count, start + count
            if self.filled == len(self.X):
                self.flush()

    def flush(self) -> Moments:
        if self.total is not None and not self.filled:
            return self.total
        self.weights[self.filled :] = 0
        is_plain = self.filled == len(self.X) and not self.weighted
        piece = moments(self.X, self.y, weights=None if is_plain else self.weights)
        fault = np.asarray(jax.block_until_ready(piece)._fault)
        if fault.all():
            self._raise(Status(int(fault.min())))
        self.total = piece if self.total is None else merge(self.total, piece)
        self.filled, self.weighted, self.sources = 0, False, []
        return self.total

    def _raise(self, status: Status) -> None:
        """Name the first block that is at fault, unless only some of many responses are."""
        stops = [first for _, first, _ in self.sources[1:]] + [self.filled]
        for (position, first, start), stop in zip(self.sources, stops, strict=True):
            rows = Data(self.X[first:stop], self.y[first:stop], self.weights[first:stop], None)
            if reason := explain_rows(status, rows, self.names, start):
                raise FitError(status, f"Block {position}: {reason}")


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> Any:
    """Zeros that JAX on a CPU can read in place."""
    size = int(np.prod(shape)) * dtype.itemsize
    raw = np.zeros(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def _groups(longest_first: list[Data]) -> Iterator[list[Data]]:
    """As few as keep the padding within a small multiple of the data."""
    group: list[Data] = []
    values = 0
    for data in longest_first:
        values += data.X.size + data.y.size
        padded = (len(group) + 1) * (group[0].X.size + group[0].y.size) if group else 0
        if padded > max(4 * values, 4 * chunk_values()):
            yield group
            group, values = [], data.X.size + data.y.size
        group.append(data)
    yield group


def _stacked(group: list[Data]) -> Data:
    longest = group[0]
    X, y = (_aligned((len(group), *a.shape), a.dtype) for a in (longest.X, longest.y))
    is_weighted = any(data.weights is not None for data in group)
    weights = _aligned(X.shape[:2], X.dtype if is_weighted else np.dtype(bool))
    for i, data in enumerate(group):
        own, rows = data.row_weights(np), slice(len(data.X))
        X[i, rows], y[i, rows], weights[i, rows] = data.X, data.y, 1 if own is None else own
    return Data(X, y, weights, None) if is_weighted else Data(X, y, None, weights)
