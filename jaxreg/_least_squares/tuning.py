"""Every constant that changes the speed and never the answer, by platform."""

from typing import NamedTuple


class Tuning(NamedTuple):
    chunk: int
    """How many numbers the temporaries of one step of a loop should hold."""
    hard_chunk: int
    """The same in double words, where one hard design pays for a whole step."""
    fused_predictors: int
    """Up to here each product is summed straight from the rows. Beyond, a matmul reads a copy."""
    sums_share_a_loop: bool
    """On a GPU such a loop can need more shared memory than there is."""
    looped_predictors: int
    """Up to here a large batch is factored in one loop, where LAPACK would pay a call a matrix."""
    looped_alone: int
    """The same for a few. With no library call in it, XLA makes a caller's `scan` one kernel."""
    large_batch: int = 64
    small_work: int = 500_000
    """Up to this many products, double words are so quick that refining is not worth compiling."""


# Measured with examples/benchmarks. The chunks fit the cache, and XLA stops fusing at 11.
CPU = Tuning(2**19, 2**20, 10, sums_share_a_loop=True, looped_predictors=30, looped_alone=16)
# From the compiler's plans, and not yet timed. The chunks are enough to fill the device.
GPU = Tuning(2**25, 2**23, 10, sums_share_a_loop=False, looped_predictors=16, looped_alone=0)

# A plain call on at most this many numbers is padded, so that other lengths share its program.
PADDED_VALUES = 2**21
# Up to this many after padding, rows and columns go to one of these few sizes. With the intercept
# and the response, each width fills whole vector registers.
COARSELY_PADDED_VALUES = 2**19
PADDED_ROWS, PADDED_COLUMNS = (1024, 4096, 16384, 32768), (14, 30, 62)

# How many numbers the products of one step should hold, for groups and for windows. Both wait
# on memory, so on a CPU they take less than a chunk.
TABLE_CHUNK = 2**18

# Beyond this many predictors, and more than rows, a diagonal prior is fitted in `n × n` matrices.
WIDE_PREDICTORS = 100

# Predictions are written out term by term for up to this many predictors, or for more where many
# rows repay the longer compilation.
WRITTEN_OUT, WRITTEN_OUT_IF_MANY, MANY_ROWS = 6, 23, 20_000
