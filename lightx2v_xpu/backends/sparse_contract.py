"""The constants and tensors that every implementation of the sparse passes shares. `sparse.py` has the passes.

They are of one sample, with its heads first: H heads, R sampled rows, M query blocks and N key blocks. Logarithms are
natural.
"""

from typing import NamedTuple

from torch import Tensor

INT8_MAX = 127
# What a table of kinds says of a block. An edge block is one that a mask cuts.
ABSENT, OPTIONAL, KEPT, EDGE = range(4)
# A block is never skipped if its farthest key or value has this many times the usual distance. Blocks whose log of
# it lies so far below the mean, such as constant ones, do not count as usual.
LOUD, QUIET = 4.0, 3.0
# The thresholds that a head may take, in standard deviations from its mean block score. Level 0 skips nothing.
LEVELS, LOWEST_LEVEL, LEVEL_STEP = 32, -2.4, 0.18
# A block's score is no lower than this, so that its weight in the fill never underflows.
LOWEST_SCORE = -40.0
# Rounding to int8 gives a score this variance, in units of D * (scale * q's step * k's step)^2, if channels are normal.
INT8_VARIANCE = 270.0
# A row is suspect by the eighth power of its query's relative distance, and by what a far key would take of it.
FAR_KEY_SUSPICION, MOST_SUSPICION = 1e4, 1e3
# Rows are drawn from interleaved strata of up to this many. Size and suspicion each share out one ticket, fill the
# second number, and the rows with the most suspicion possible, if there are any, the third.
STRATUM, FILL_TICKETS, SUSPECT_TICKETS = 4096, 3.0, 10.0
# A sample misses the rare skipped key that scores very high, so its effect is modelled: a row's log shares are taken to
# be normal about the blocks' scores, with RARE_SPREAD times the deviation that they show. The mean squared share, times
# RARE_WEIGHT, is added to the row's error, up to RARE_LIMIT, since the check mends worse rows. These three and the
# weight of the error that the sample does show were fitted to synthetic tokens, the bundled model and DINOv2.
RARE_SPREAD, RARE_WEIGHT, RARE_LIMIT, SEEN_WEIGHT = 1.3, 0.11, 0.02, 1.1
# The squared error of rounding the kernel's result and the output to bf16.
ROUNDING = 0.003**2
# Each of these steps halves the range of the log of the price, which is the error paid for a skipped block.
PRICE_STEPS, LOWEST_PRICE, PRICE_RANGE = 16, -24.0, 32.0
COLUMNS = 4
TINY = 1e-30


class Moments(NamedTuple):
    """Of each channel, [heads, D], over a few hundred tokens."""

    q_variance: Tensor
    q_mean: Tensor
    k_variance: Tensor
    k_mean: Tensor


class Packed(NamedTuple):
    """Q, K and V in the new order, each padded to whole blocks by repeating its last token.

    A token's distance is the squared one from the mean of its KEY_BLOCK tokens, with each channel weighted by its
    effect on scores.
    """

    q: Tensor
    """[H, padded Lq, D]. In int8, Q and K are turned by `rotation`, and K has its mean taken off first."""
    k: Tensor
    v: Tensor
    q_scales: Tensor | None
    """[H, Lq]"""
    k_scales: Tensor | None
    """[H, N]"""
    q_means: Tensor
    """[H, padded Lq / KEY_BLOCK, D], turned as `q` is."""
    v_means: Tensor
    """[H, N, D]"""
    far_keys: Tensor
    """[H, N, D]: the row of `k` with the greatest distance in each block."""
    peaks: Tensor
    """[2, H, N]: the log of the greatest distance among a block's keys, and among its values."""
    offsets: Tensor
    """[H, padded Lq]: how far a row's log mass for some keys lies above that of its block's mean query, plus a
    number that is the same for all rows."""
    distances: Tensor
    """[H, padded Lq], relative to the geometric mean of its KEY_BLOCK rows."""


class Side(NamedTuple):
    """One of Q, K and V, as `pack_tokens` leaves it. All but the tokens are fp32."""

    tokens: Tensor
    """[H, places, D]"""
    means: Tensor
    """[H, places / KEY_BLOCK, D], not turned."""
    distances: Tensor
    """[H, places]"""
    moments: Tensor | None
    """[2, H, places], for Q alone: a token's weighted sum of squares, and its product with K's mean."""
    scales: Tensor | None
    """In int8: [H, places] for Q, and [H, N] for K."""


class Scores(NamedTuple):
    blocks: Tensor
    """[H, M, N]: the log of a block's share of the mean query's attention;
    +inf if it may not be skipped, and -inf if it is absent."""
    lse: Tensor
    """[H, M]: what those shares are relative to."""
    sums: Tensor
    """[H, M, 4]: the number of finite scores, their sum, the sum of their squares, and the number of present blocks."""


class Sample(NamedTuple):
    """Some rows' attention within each key block by itself."""

    rows: Tensor
    """[R], in the new order."""
    out: Tensor
    """[N, R, H, D]"""
    lse: Tensor
    """[N, R, H]"""


class Sums(NamedTuple):
    """For sampled rows. A pull is a sum of (value - output), weighted by shares of the row's attention."""

    skipped: Tensor
    """[7, H, R, LEVELS], over the blocks that a level skips: their number; their true share; the log of their guessed
    share; the products aa, ab and bb of their true pull a and their guessed pull per unit of share, b; and the squared
    error to expect from rare keys."""
    rows: Tensor
    """[3, H, R]: the output's squared size, its squared error from int8, and a block's mean squared pull per share."""


class Pulls(NamedTuple):
    """What `sum_pulls` finds."""

    totals: Tensor
    """[terms, H, R, LEVELS]: each term's sum over the blocks that a level skips."""
    products: Tensor
    """[3, H, R, LEVELS]: aa, ab and bb."""
    blocks: Tensor
    """[H, R, N]: each block's squared pull per share."""
    sizes: Tensor
    """[H, R]: the output's, squared."""


class Curves(NamedTuple):
    table: Tensor
    """[H, LEVELS + 1, COLUMNS]. For each level: its threshold, the log of true over guessed share, and a row's mean
    number of skipped blocks and squared error. Then a row's mean number of blocks, and the means of `Sums.rows`."""


class Limits(NamedTuple):
    error: float
    """Squared, and relative to the whole output."""
    spare_rows: float
    """It is lowered by what this share of a head's rows would add if each had lost all its attention."""
    density: float = 1.0
    rounding: float = 1.0
    """The share of the error that rounding may take."""


class Plan(NamedTuple):
    levels: Tensor
    """[3, H], int64: the levels; those that earlier passes have covered, or LEVELS; the heads by falling work."""
    figures: Tensor
    """[H + 2, 2]: each head's expected error, and its skipped share of all heads' blocks. Then the error from
    rounding, and 1 if the plan is within the limits; if not, all levels are 0, and it covers no block. Then the error
    of the worst head if all its rows lost all their attention, and the same."""


class Selection(NamedTuple):
    index: Tensor  # type: ignore[assignment]  # It hides tuple.index.
    """This and the counts are those of a `BlockList`."""
    counts: Tensor
    fill: Tensor
    """[H, M, D], fp32: the weighted mean of the skipped blocks' values."""
    fill_mass: Tensor
    """[H, M]: the log of their share, with the gain."""


class Unpacked(NamedTuple):
    """In the caller's order."""

    out: Tensor
    """[1, Lq, H, D]"""
    risks: Tensor
    """[3, H, Lq]: each row's squared size, the share of it that is fill, and how suspect it is."""


class Mixed(NamedTuple):
    out: Tensor
    """[Lq, H, D], in the caller's order."""
    found: Tensor
    """[2, H, padded Lq], in the new order: a row's squared size, and its best product with a skipped far key."""


class Draw(NamedTuple):
    rows: Tensor
    """[H, R], stratum by stratum. Row i of the caller's is in stratum i % strata."""
    chances: Tensor
    """[H, R]: of being drawn."""
    sizes: Tensor
    """[H, strata]: the sum of all rows' squared sizes."""


class Compared(NamedTuple):
    out: Tensor
    """As in `Unpacked`. The exact rows are written into it."""
    errors: Tensor
    """[H, R]: each row's squared error until then."""
