"""The forward and backward passes through a small smoothed bigram, one utterance at a time.

`../bigram.py` gives the forward recursion, and explains why it needs no range checks. A SIMD vector
holds consecutive units, so scores and gradients need no transposition. Each frame is multiplied by
a power of 2, `c_t`, that scales the sum of the previous frame's alphas to about `2**_ALPHA_BITS`.

    r_t          = c_t * e_t * beta_token_t
    beta_blank_t = W @ r_{t+1} + c_{t+1} * e_{t+1}[blank] * beta_blank_{t+1} + g_t * w / Z_t
    beta_token_t = beta_blank_t + self_loop_weights * r_{t+1}
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from ...compat.jit import compile_inline_helper, compile_kernel
from ...graphs.graph import Graph
from ..bigram import extract_bigram
from ..total_scores import ENDED, ONGOING
from . import simd
from .batch_scores import BatchScores
from .extended_range import (
    LN_2,
    LOG2_E,
    compute_drift_correction,
    compute_exp,
    compute_rescaling_shift,
    flush_underflow,
    get_expected_sum,
    load_vector,
    store_vector,
)
from .simd import allocate_aligned, get_lane_count, splat_scalar

# With more units the matrix exceeds the L1 cache, and sharing each load among utterances is faster.
MAX_UNITS = 128
_ALPHA_BITS, _BETA_BITS = 70, 50  # Together they keep betas in the middle of float32's range.
# Smaller alphas and betas become 0, since products with them could be denormal, which is slow.
_MIN_WEIGHT = 2.0**-78
_WIDTH_ALIGNMENT = 16  # The padded width is a multiple of the maximum lane count.
_FINALS, _SELF_LOOPS, _TOKEN_MASK = range(3)  # the rows of `SmallBigram.vectors`
_TOKENS, _TOTALS, _EMISSIONS = range(3)  # the rows of a frame's history


class SmallBigram(NamedTuple):
    """A `DenseBigram`, padded to a multiple of the vector width."""

    matrices: np.ndarray  # (2, width, width) W and its transpose, without the final weights
    vectors: np.ndarray  # (3, width) The mask row is 0 for a token's unit, and -inf elsewhere.
    unpadded_size: int
    start_index: int
    has_blank: bool


_bigram_cache: WeakKeyDictionary[Graph, dict[type, SmallBigram]] = WeakKeyDictionary()


def get_small_bigram(graph: Graph) -> dict[type, SmallBigram]:
    """Return `graph` keyed by dtype, or an empty dict if it is not a small smoothed bigram."""
    if (by_dtype := _bigram_cache.get(graph)) is None:
        by_dtype = _bigram_cache[graph] = {}
        if graph.units.max() < MAX_UNITS and (bigram := extract_bigram(graph, np.float64)):
            matrix, self_loop_weights, is_used, start_index, has_blank = bigram
            unpadded_size = len(self_loop_weights)
            is_token = is_used & (np.arange(len(self_loop_weights)) != start_index)
            width = -(-unpadded_size // _WIDTH_ALIGNMENT) * _WIDTH_ALIGNMENT
            for dtype in np.float32, np.float64:
                matrices = allocate_aligned(dtype, 2, width, width)
                vectors = allocate_aligned(dtype, 3, width)
                matrices[:], vectors[:], vectors[_TOKEN_MASK] = 0.0, 0.0, -np.inf
                matrices[:, :unpadded_size, :unpadded_size] = (
                    matrix * is_token,
                    (matrix * is_token).T,
                )
                vectors[:, :unpadded_size] = (
                    matrix[:, start_index],
                    self_loop_weights,
                    np.where(is_token, 0.0, -np.inf),
                )
                by_dtype[dtype] = SmallBigram(
                    matrices, vectors, unpadded_size, start_index, has_blank
                )
    return by_dtype


class CpuBigramPass:
    """The passes of the utterances `rows`, each of which has at least one frame.

    `forward` writes to `total_scores` (B, 2, T).
    """

    def __init__(
        self,
        bigram: SmallBigram,
        batch_scores: BatchScores,
        rows: list[int],
        total_scores: np.ndarray,
    ) -> None:
        dtype, width = bigram.vectors.dtype.type, bigram.vectors.shape[1]
        # `history` and `scaled_totals` hold each utterance's initial state and then its frames.
        frame_count = len(rows) + int(batch_scores.lengths[rows].sum())
        history = allocate_aligned(dtype, frame_count + 1, 3, width)
        scaled_totals = np.empty((frame_count, 2))
        self._arguments = (
            bigram,
            batch_scores,
            np.array(rows),
            history[1:],
            scaled_totals,
            history[0],
        )
        self._total_scores = total_scores

    def forward(self) -> None:
        run_forward(*self._arguments, self._total_scores)

    def backward(self, grad_output: np.ndarray, gradient: np.ndarray) -> None:
        """Backpropagate `grad_output` (B, 2, T), and add the result to `gradient` (B, T, V)."""
        run_backward(*self._arguments, grad_output, gradient)


@compile_inline_helper
def _multiply_vector_matrix(
    matrix: np.ndarray, vector: np.ndarray, row_count: int, first_unit: int
) -> simd.SimdVector:
    """Return the vector of `vector @ matrix` at `first_unit`. Four accumulators hide latency."""
    width, weights = len(vector), matrix[0]
    a = b = c = d = splat_scalar(vector, 0.0)
    for index in range(0, row_count, 4):
        offset = index * width + first_unit
        a = a + load_vector(weights, offset) * simd.load_scalar(vector, index)
        b = b + load_vector(weights, offset + width) * simd.load_scalar(vector, index + 1)
        c = c + load_vector(weights, offset + 2 * width) * simd.load_scalar(vector, index + 2)
        d = d + load_vector(weights, offset + 3 * width) * simd.load_scalar(vector, index + 3)
    return (a + b) + (c + d)


@compile_kernel
def run_forward(
    bigram: SmallBigram,
    batch_scores: BatchScores,
    rows: np.ndarray,
    history: np.ndarray,
    scaled_totals: np.ndarray,
    scratch: np.ndarray,
    total_scores: np.ndarray,
) -> None:
    """Fill `history`, `scaled_totals` and the `rows` of `total_scores`.

    `history` stores the blank's emission at `start_index`.
    """
    matrices, vectors, unpadded_size, start_index, has_blank = bigram
    prototype, index = scratch[0], 0
    width = len(prototype)
    lane_count = get_lane_count(prototype)
    floor = splat_scalar(prototype, _MIN_WEIGHT)
    for row in rows:
        for unit in range(width):
            history[index, _TOKENS, unit] = history[index, _TOTALS, unit] = 0.0
        history[index, _TOTALS, start_index] = 2.0**_ALPHA_BITS
        exponent, rescaling = -float(_ALPHA_BITS), 0.0
        for t in range(batch_scores.lengths[row]):
            # 1. Scale the emissions by the maximum score among the units that the graph uses.
            scores = batch_scores.scores[row, t]
            previous = history[index]
            current = history[index + 1]
            blank_score = scores[start_index] if has_blank else -np.inf
            max_score = splat_scalar(prototype, blank_score)
            for offset in range(0, width, lane_count):
                score = load_vector(vectors[_TOKEN_MASK], offset) + simd.read_scores(
                    prototype, scores, offset
                )
                max_score = simd.compute_maximum(score, max_score)
            log2_max_emission = simd.reduce_max(max_score) * (batch_scores.scale * LOG2_E)
            shift = np.rint(log2_max_emission) + rescaling if log2_max_emission > -np.inf else 0.0
            blank = compute_exp(
                prototype, splat_scalar(prototype, blank_score), batch_scores.scale, shift
            )

            # 2. Advance the alphas, and compute the total scores.
            ended = ongoing = splat_scalar(prototype, 0.0)
            for offset in range(0, width, lane_count):
                score = load_vector(vectors[_TOKEN_MASK], offset) + simd.read_scores(
                    prototype, scores, offset
                )
                emission = compute_exp(prototype, score, batch_scores.scale, shift)
                arc_sum = _multiply_vector_matrix(
                    matrices[0], previous[_TOTALS], unpadded_size, offset
                )
                arc_sum = arc_sum + load_vector(previous[_TOKENS], offset) * load_vector(
                    vectors[_SELF_LOOPS], offset
                )
                token = flush_underflow(arc_sum * emission, floor)
                total = flush_underflow(
                    token + load_vector(previous[_TOTALS], offset) * blank, floor
                )
                store_vector(current[_TOKENS], offset, token)
                store_vector(current[_TOTALS], offset, total)
                store_vector(current[_EMISSIONS], offset, emission)
                ended = ended + total * load_vector(vectors[_FINALS], offset)
                ongoing = ongoing + total
            current[_EMISSIONS, start_index] = simd.extract_lane(blank, 0)
            index, exponent = index + 1, exponent + shift
            scaled_totals[index, ENDED] = simd.reduce_sum(ended)
            scaled_totals[index, ONGOING] = simd.reduce_sum(ongoing)
            for weighting in range(2):
                total_scores[row, weighting, t] = (
                    np.log(scaled_totals[index, weighting]) + LN_2 * exponent
                )
            rescaling = simd.extract_lane(
                compute_rescaling_shift(
                    splat_scalar(prototype, scaled_totals[index, ONGOING]), _ALPHA_BITS
                ),
                0,
            )
        index += 1


@compile_kernel
def run_backward(
    bigram: SmallBigram,
    batch_scores: BatchScores,
    rows: np.ndarray,
    history: np.ndarray,
    scaled_totals: np.ndarray,
    scratch: np.ndarray,
    grad_output: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Backpropagate `grad_output` (B, 2, T): add the occupancies to the `rows` of `gradient`."""
    matrices, vectors, unpadded_size, start_index, has_blank = bigram
    r, blank_terms, products = scratch[0], scratch[1], scratch[2]
    width, lane_count, floor = len(r), get_lane_count(r), splat_scalar(r, _MIN_WEIGHT)
    end = 0
    for row in rows:
        length, norm = batch_scores.lengths[row], 0.0
        first, end = end, end + length + 1
        for t in range(length):
            norm += abs(grad_output[row, ENDED, t]) + abs(grad_output[row, ONGOING, t])
        for unit in range(width):
            r[unit] = blank_terms[unit] = 0.0
        grad_suffix_sum = grad_magnitude_sum = 0.0
        for t in range(length - 1 if norm else -1, -1, -1):
            # 1. Compute the seeds g_t / Z_t, with `grad_output` scaled to the norm 2**_BETA_BITS.
            previous = history[first + t]
            current = history[first + t + 1]
            z = scaled_totals[first + t + 1]
            g_ended = grad_output[row, ENDED, t] / norm * 2.0**_BETA_BITS
            g_ongoing = grad_output[row, ONGOING, t] / norm * 2.0**_BETA_BITS
            grad_suffix_sum = grad_suffix_sum + g_ended + g_ongoing
            grad_magnitude_sum = grad_magnitude_sum + abs(g_ended + g_ongoing)
            ended_seed = g_ended / z[ENDED] if g_ended else 0.0
            ongoing_seed = g_ongoing / z[ONGOING] if g_ongoing else 0.0

            # 2. Advance the betas. `products` then holds the token occupancies.
            for offset in range(0, width, lane_count):
                store_vector(
                    products, offset, _multiply_vector_matrix(matrices[1], r, unpadded_size, offset)
                )
            token_sum = blank_sum = splat_scalar(r, 0.0)
            for offset in range(0, width, lane_count):
                seed = load_vector(vectors[_FINALS], offset) * ended_seed + splat_scalar(
                    r, ongoing_seed
                )
                beta_blank = load_vector(products, offset) + load_vector(blank_terms, offset) + seed
                beta_token = beta_blank + load_vector(vectors[_SELF_LOOPS], offset) * load_vector(
                    r, offset
                )
                blank_term = flush_underflow(beta_blank * current[_EMISSIONS, start_index], floor)
                occupancy = load_vector(current[_TOKENS], offset) * beta_token
                store_vector(
                    r,
                    offset,
                    flush_underflow(beta_token * load_vector(current[_EMISSIONS], offset), floor),
                )
                store_vector(blank_terms, offset, blank_term)
                store_vector(products, offset, occupancy)
                token_sum = token_sum + occupancy
                blank_sum = blank_sum + load_vector(previous[_TOTALS], offset) * blank_term

            # 3. Normalise the occupancies to their expected sum, which corrects rounding drift.
            blank_total = simd.reduce_sum(blank_sum)
            occupancy_sum = splat_scalar(r, simd.reduce_sum(token_sum) + blank_total)
            drift_correction = simd.extract_lane(
                compute_drift_correction(
                    get_expected_sum(grad_suffix_sum, grad_magnitude_sum), occupancy_sum
                ),
                0,
            )
            for offset in range(0, width, lane_count):
                occupancy = load_vector(products, offset) * (drift_correction * 0.5**_BETA_BITS)
                simd.add_to_frame(gradient[row, t], offset, occupancy * norm)
            if has_blank:
                gradient[row, t, start_index] += (
                    blank_total * drift_correction * 0.5**_BETA_BITS * norm
                )
