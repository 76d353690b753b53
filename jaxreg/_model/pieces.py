"""Data that come in pieces of many lengths, from an iterable on the host."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import jax
import numpy as np

from jaxreg._inputs.data import Data, Given, Labels, as_given
from jaxreg._inputs.frames import column_labels, column_names
from jaxreg._inputs.options import as_flag
from jaxreg._jax.records import is_traced
from jaxreg._jax.transfers import aligned
from jaxreg._least_squares.accuracy import BLOCK_ROWS
from jaxreg._least_squares.status import Status
from jaxreg._least_squares.tuning import CPU
from jaxreg._model.diagnosis import FitError, explain_rows
from jaxreg._model.fit import REFERENCE, posterior
from jaxreg._model.groups import in_groups
from jaxreg._model.moments import Moments, merge, moments_of
from jaxreg._model.posterior import Posterior
from jaxreg._model.priors import Prior, as_prior
from jaxreg._model.reduction import on_rows


def fit_blocks(
    blocks: Iterable[tuple[Any, ...]], *, intercept: bool = True, prior: Prior = REFERENCE
) -> Posterior:
    """One fit to all the rows of an iterable, in one pass and constant memory.

    Args:
        blocks: each `(X, y)`, `(X, y, weights)` or `(X, y, weights, mask)`, of any length, with the
            same columns. They cannot be traced.
        intercept, prior: as for `fit`.

    >>> jaxreg.fit_blocks([([1, 2], [1.0, 3.5]), ([3, 4], [4.0, 6.5])])
    Posterior(coef=[-0.5, 1.7], se=[0.7746, 0.28284], s=0.63246, df=2, status=OK)
    """
    prior, intercept = as_prior(prior), as_flag(intercept, "intercept")
    buffer = None
    for position, given in _checked(blocks, "Block"):
        buffer = buffer or _Buffer(given, intercept)
        buffer.add(position, given)
    assert buffer is not None
    return posterior(buffer.flush()._labelled(buffer.like.labels), prior, intercept=intercept)


def fit_each(
    data_sets: Iterable[tuple[Any, ...]], *, intercept: bool = True, prior: Prior = REFERENCE
) -> Posterior:
    """A batch of separate fits to data sets of different lengths.

    It joins them into one table for `fit_groups`. One that cannot be fitted fails alone, with its
    `status`.

    Args:
        data_sets: each `(X, y)`, `(X, y, weights)` or `(X, y, weights, mask)`, with the same number
            of columns. They cannot be traced.
        intercept, prior: as for `fit`, and the same for them all.

    >>> posts = jaxreg.fit_each([([1, 2, 3], [1, 3, 4]), ([1, 2, 3, 4], [1, 3, 4, 7])])
    >>> print(posts.df)
    [1. 2.]
    """
    prior, intercept = as_prior(prior), as_flag(intercept, "intercept")
    sets = [
        given._replace(rows=jax.tree.map(np.array, given.rows))  # the caller may reuse its arrays
        for _, given in _checked(map(_without_series_name, data_sets), "Data set")
    ]
    rows, last = [given.rows for given in sets], sets[-1]
    weights: Any = None
    if any(data.weights is not None or data.mask is not None for data in rows):
        own = [np.ones(len(data.y)) if (w := data.row_weights(np)) is None else w for data in rows]
        weights = np.concatenate(
            [(w.T * np.ones_like(d.y.T)).T for w, d in zip(own, rows, strict=True)]
        )
    X, y = (cast(Any, np.concatenate([np.asarray(data[i]) for data in rows])) for i in (0, 1))
    eps = jax.tree.map(lambda *each: np.stack(each, 1), *(given.eps for given in sets))
    whole = last._replace(rows=Data(X, y, weights, None), eps=eps)
    groups = np.repeat(np.arange(len(rows), dtype=np.int32), [len(data.X) for data in rows])
    return in_groups(whole, groups, len(rows), prior, intercept, None)


def _without_series_name(piece: Any) -> Any:
    """Separate fits may each be on another column."""
    if (
        isinstance(piece, tuple | list)
        and piece
        and column_labels(piece[0]) is None
        and column_names(piece[0])
    ):
        return piece[0].rename(""), *piece[1:]
    return piece


def _checked(pieces: Iterable[Any], noun: str) -> Iterator[tuple[int, Given]]:
    """Each with the names of the first that had any, and with its columns in that order."""
    first, labels = None, Labels()
    for position, piece in enumerate(pieces):
        try:
            if not isinstance(piece, tuple | list) or not 2 <= len(piece) <= 4:
                raise TypeError("Expected (X, y), (X, y, weights) or (X, y, weights, mask).")
            if hasattr(piece[1], "columns") and np.ndim(piece[0]) == 0:
                raise TypeError(
                    "For groups, pass ((g[columns], g.y) for _, g in frame.groupby(key))."
                )
            given = as_given(*piece, like=labels)
            if is_traced(given.rows):
                raise TypeError("It is traced. Under jit, use jaxreg.moments and jaxreg.merge.")
            first = first or _form(given)
            if _form(given) != first:
                raise ValueError(f"It has {_form(given)}, but the first had {first}.")
        except (TypeError, ValueError) as error:
            raise type(error)(f"{noun} {position}: {error}") from None
        labels = Labels(*(old or new for old, new in zip(labels, given.labels, strict=True)))
        yield position, given._replace(rows=jax.tree.map(np.asarray, given.rows), labels=labels)
    if first is None:
        raise ValueError("There are no data. An iterator can be read only once.")


def _form(given: Given) -> str:
    responses = "".join(f" and {m} responses" for m in given.rows.y.shape[1:])
    return f"{given.rows.X.shape[1]} predictors{responses} in {given.dtype}"


class _Buffer:
    """Rows on their way into the moments. Copying them frees the caller to reuse its arrays."""

    def __init__(self, like: Given, shift: bool):
        X, y = like.rows[:2]
        rows = BLOCK_ROWS * max(4, 3 * CPU.chunk // (BLOCK_ROWS * (X.shape[1] + y[:1].size + 1)))
        # Wide enough for every digit, until the rows are shifted.
        self.X, self.y = (
            aligned((rows, *a.shape[1:]), like.dtype if eps.all() else np.dtype(float))
            for a, eps in zip((X, y), like.eps, strict=True)
        )
        self.weights, self.like, self.shift = aligned((rows,), like.dtype), like, shift
        self.filled, self.weighted = 0, False
        self.sources: list[tuple[int, int, int]] = []  # block, its first row here, and its start
        self.total: Moments | None = None

    def add(self, position: int, given: Given) -> None:
        data, weights, start = given.rows, given.rows.row_weights(np), 0
        self.like = given._replace(
            rows=self.like.rows, eps=jax.tree.map(np.maximum, self.like.eps, given.eps)
        )
        if np.ndim(weights) > self.weights.ndim:
            self.weights = np.repeat(self.weights[:, None], data.y.shape[1], axis=1)
        while start < len(data.X):
            count = min(len(data.X) - start, len(self.X) - self.filled)
            there, here = slice(start, start + count), slice(self.filled, self.filled + count)
            self.X[here], self.y[here] = data.X[there], data.y[there]
            self.weights[here].T[:] = 1 if weights is None else weights[there].T
            self.weighted |= weights is not None
            self.sources.append((position, self.filled, start))
            self.filled, start = self.filled + count, start + count
            if self.filled == len(self.X):
                self.flush()

    def flush(self) -> Moments:
        if self.total is not None and not self.filled:
            return self.total
        self.weights[self.filled :] = 0
        is_full = self.filled == len(self.X) and not self.weighted
        rows = Data(self.X, self.y, None if is_full else self.weights, None)
        data = self.like._replace(rows=rows).rounded(self.shift)
        piece = jax.block_until_ready(on_rows(moments_of, data, None))
        if not np.any(piece._sums.y_is_finite):
            self._raise(Status.NON_FINITE)
        if np.all(piece._sums.has_negative_weight):
            self._raise(Status.NEGATIVE_WEIGHT)
        self.total = piece if self.total is None else merge(self.total, piece)
        self.filled, self.weighted, self.sources = 0, False, []
        return self.total

    def _raise(self, status: Status) -> None:
        """Name the first block that is at fault."""
        stops = [first for _, first, _ in self.sources[1:]] + [self.filled]
        names, dtype = self.like.labels.predictors, self.like.dtype
        for (position, first, start), stop in zip(self.sources, stops, strict=True):
            rows = Data(self.X[first:stop], self.y[first:stop], self.weights[first:stop], None)
            if reason := explain_rows(status, rows, names, dtype, first_row=start):
                raise FitError(status, f"Block {position}: {reason}")
