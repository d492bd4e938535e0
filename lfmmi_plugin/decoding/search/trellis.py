"""The trellis of the hyps that the search has visited, and its pruning.

A hyp has a back-pointer to its best predecessor. Every other incoming step within the lattice beam
is stored as a *link*. Links are Kaldi's forward links, but listed at their destination hyp. Hyps
are stored in frame order, which is a topological order.

The *extra cost* of a hyp or a link is the best path score minus that of the best path through it.
"""

from typing import NamedTuple

import numpy as np

from ...compat.jit import compile_inline_helper, compile_kernel, compute_hash_slot

# A link has the same record type, so that one loop can iterate over all incoming steps of a hyp.
# A link uses only `score` and the last three fields.
HYP_DTYPE = np.dtype(
    [
        ("score", np.float64),  # v_t(s), or for a link the score of the best path through it
        ("history", np.int32),  # the LM state
        ("node", np.int32),
        ("hotword_state", np.int32),
        ("token", np.int32),
        ("hmm_state", np.int32),
        ("previous", np.int32),  # index of the predecessor hyp, in the previous frame
        ("step", np.int32),  # the step from `previous`; see search_config.py
        ("next_link", np.int32),  # index of the next link into the same hyp, or NO_LINK
    ],
    align=True,
)
NO_LINK = -1

HypState = tuple[int, int, int, int, int]  # history, node, hotword_state, token, hmm_state


class Trellis(NamedTuple):
    """Hyps and links. Hyp 0 is the start state. The arrays may have unused capacity."""

    hyps: np.ndarray
    links: np.ndarray
    frame_start: int  # the last frame is hyps[frame_start:frame_end]
    frame_end: int
    num_links: int


class FrameBuffer(NamedTuple):
    """The output buffers for the paths into a new frame."""

    hyps: np.ndarray
    links: np.ndarray
    hash_slots: np.ndarray  # hash table from a search state to its hyp index in this frame
    frame_start: int  # index of the frame's first hyp
    lattice_beam: float


class HotwordDiscount(NamedTuple):
    """The amount that pruning subtracts from the score of a hyp inside an incomplete hotword.

    A partial bonus should keep its hyp in the beam. But it must not cause other hyps to be pruned,
    because the match may still fail. So it is subtracted, up to `max_discount`: the best score
    minus the best score without partial bonuses. In effect, hyps inside and outside a hotword have
    separate beams. Without hotwords, the discount is 0.
    """

    partial_bonus: np.ndarray  # indexed by hotword state
    acoustic_scale: float
    max_discount: float


class PrunedTrellis(NamedTuple):
    """The result of `prune_trellis`."""

    trellis: Trellis
    extra_costs: np.ndarray  # indexed by hyp of `trellis`
    survivor_mask: np.ndarray  # for each hyp of the unpruned last frame, whether it was kept


@compile_inline_helper
def compute_pruning_score(discount: HotwordDiscount, score: float, hotword_state: int) -> float:
    """Return `score` minus the discount for `hotword_state`, for comparison with a cutoff."""
    if not discount.max_discount:
        return score
    return score - min(
        discount.acoustic_scale * discount.partial_bonus[hotword_state], discount.max_discount
    )


@compile_inline_helper
def _find_hash_slot(frame_buffer: FrameBuffer, state: HypState) -> int:
    """Return the slot that stores the hyp of `state`, or else the free slot to insert it in.

    A slot with a hyp of an earlier frame counts as free, so the table is not cleared per frame.
    """
    history, node, hotword_state, token, hmm_state = state
    slots = frame_buffer.hash_slots
    slot = compute_hash_slot(
        history + (hotword_state << 24), (node << 16) + 4 * token + hmm_state, len(slots)
    )
    while slots[slot] >= frame_buffer.frame_start:
        hyp = frame_buffer.hyps[slots[slot]]
        is_match = (
            (hyp.history == history) & (hyp.node == node) & (hyp.hotword_state == hotword_state)
        )
        if is_match & (hyp.token == token) & (hyp.hmm_state == hmm_state):
            break
        slot = (slot + 1) & (len(slots) - 1)
    return slot


@compile_inline_helper
def recombine_path(
    frame_buffer: FrameBuffer,
    counts: tuple[int, int],
    score: float,
    state: HypState,
    previous: int,
    step: int,
) -> tuple[int, int]:
    """Merge a path into the hyp of `state`. This is the max of the Viterbi recursion.

    `counts` are the numbers of hyps and links in use. Return the updated counts.
    """
    hyp_end, num_links = counts
    slot = _find_hash_slot(frame_buffer, state)

    # 1. The first path into a state creates its hyp.
    if frame_buffer.hash_slots[slot] < frame_buffer.frame_start:
        frame_buffer.hash_slots[slot] = hyp_end
        hyp = frame_buffer.hyps[hyp_end]
        hyp.score, hyp.previous, hyp.step, hyp.next_link = score, previous, step, NO_LINK
        hyp.history, hyp.node, hyp.hotword_state, hyp.token, hyp.hmm_state = state
        return hyp_end + 1, num_links

    # 2. If the new path scores higher, swap it with the path stored in the hyp.
    hyp = frame_buffer.hyps[frame_buffer.hash_slots[slot]]
    if score > hyp.score:
        hyp.score, score = score, hyp.score
        hyp.previous, previous = previous, hyp.previous
        hyp.step, step = step, hyp.step

    # 3. Store the lower-scoring path as a link, if it is within the lattice beam.
    if hyp.score - score >= frame_buffer.lattice_beam:
        return counts
    link = frame_buffer.links[num_links]
    link.score, link.previous, link.step, link.next_link = score, previous, step, hyp.next_link
    hyp.next_link = num_links
    return hyp_end, num_links + 1


@compile_kernel
def get_cutoff(
    hyps: np.ndarray, discount: HotwordDiscount, beam: float, max_active: int, histogram: np.ndarray
) -> tuple[int, float]:
    """Return the index of the best of `hyps`, and the minimum pruning score for expansion.

    The cutoff is `beam` below the best score, or higher if more than `max_active` hyps would reach
    it. `histogram` is a scratch buffer.
    """
    # 1. Beam pruning.
    best, max_score, min_score = 0, -np.inf, np.inf
    for i in range(len(hyps)):
        score = compute_pruning_score(discount, hyps[i].score, hyps[i].hotword_state)
        min_score = min(min_score, score)
        if score > max_score:
            best, max_score = i, score
    if len(hyps) <= max_active or min_score == max_score:
        return best, max_score - beam

    # 2. Histogram pruning. Bin k counts the hyps k to k + 1 bin widths below the best, and the last
    #    bin all others. The cutoff is the upper edge of the bin at which `max_active` is exceeded.
    last_bin = len(histogram) - 1
    bin_width = min(max_score - min_score, beam) / last_bin
    histogram[:] = 0
    for hyp in hyps:
        score = compute_pruning_score(discount, hyp.score, hyp.hotword_state)
        histogram[np.uint64(min((max_score - score) / bin_width, last_bin))] += 1
    hyp_count = 0
    for k in range(last_bin):
        if (hyp_count := hyp_count + histogram[k]) > max_active:
            return best, max_score - k * bin_width
    return best, max_score - min(beam, last_bin * bin_width)


@compile_kernel
def prune_to_max_active(
    frame_buffer: FrameBuffer,
    hyp_end: int,
    discount: HotwordDiscount,
    cutoff: float,
    max_active: int,
) -> int:
    """Compact the frame to at most `max_active` hyps that reach `cutoff`. Return its end offset."""
    frame_buffer.hash_slots[:] = -1
    new_end = frame_buffer.frame_start
    for i in range(frame_buffer.frame_start, hyp_end):
        hyp = frame_buffer.hyps[i]
        if (
            compute_pruning_score(discount, hyp.score, hyp.hotword_state) >= cutoff
            and new_end - frame_buffer.frame_start < max_active
        ):
            frame_buffer.hyps[new_end] = hyp
            state = hyp.history, hyp.node, hyp.hotword_state, hyp.token, hyp.hmm_state
            frame_buffer.hash_slots[_find_hash_slot(frame_buffer, state)] = new_end
            new_end += 1
    return new_end


def prune_trellis(
    trellis: Trellis, final_costs: np.ndarray, beam: float, max_records: int
) -> PrunedTrellis:
    """Return a copy of the hyps and links whose extra cost is below `beam` (lattice pruning).

    Args:
        trellis: the input, which is not modified.
        final_costs: the extra cost of each hyp of the last frame. The best paths into hyps with
            cost 0 are always kept.
        beam: the lattice beam.
        max_records: the approximate limit on kept hyps and links. The beam is narrowed to meet it.
    """
    frame_start = trellis.frame_start
    while True:
        hyp_costs = np.full(trellis.frame_end, np.inf)
        link_costs = np.full(trellis.num_links, np.inf)
        hyp_costs[frame_start:] = np.where(
            (final_costs < beam) | (final_costs == 0), final_costs, np.inf
        )
        num_hyps, num_links = _propagate_extra_costs(trellis, beam, hyp_costs, link_costs)
        if num_hyps + num_links <= max_records or beam == 0:
            break
        beam = float(np.partition(np.append(hyp_costs, link_costs), max_records)[max_records])
        # Stop after the second iteration, even if ties exceed the limit.
        max_records = num_hyps + num_links

    keep_mask = hyp_costs < np.inf
    new_frame_start = num_hyps - int(np.count_nonzero(keep_mask[frame_start:]))
    compacted = Trellis(
        np.empty(num_hyps, HYP_DTYPE),
        np.empty(num_links, HYP_DTYPE),
        new_frame_start,
        num_hyps,
        num_links,
    )
    _compact_trellis(
        trellis, hyp_costs, link_costs, np.empty(trellis.frame_end, np.int32), compacted
    )
    return PrunedTrellis(compacted, hyp_costs[keep_mask], keep_mask[frame_start:])


@compile_kernel
def _propagate_extra_costs(
    trellis: Trellis, beam: float, hyp_costs: np.ndarray, link_costs: np.ndarray
) -> tuple[int, int]:
    """Compute the extra costs below `beam`, backward from the last frame:

        cost(link into s) = cost(s) + score(s) - score(link)
        cost(r) = the minimum cost of the links from r, and of the hyps whose best predecessor is r

    All other costs stay infinite. Return the numbers of hyps and links with a finite cost.
    """
    num_hyps, num_links = 1, 0
    for i in range(len(hyp_costs) - 1, 0, -1):
        if hyp_costs[i] == np.inf:
            continue
        num_hyps += 1
        hyp = trellis.hyps[i]
        hyp_costs[hyp.previous] = min(hyp_costs[hyp.previous], hyp_costs[i])
        k = hyp.next_link
        while k != NO_LINK:
            link = trellis.links[k]
            cost = hyp_costs[i] + (hyp.score - link.score)
            if cost < beam:
                num_links += 1
                link_costs[k] = cost
                hyp_costs[link.previous] = min(hyp_costs[link.previous], cost)
            k = link.next_link
    return num_hyps, num_links


@compile_kernel
def _compact_trellis(
    old: Trellis,
    hyp_costs: np.ndarray,
    link_costs: np.ndarray,
    new_indices: np.ndarray,
    new: Trellis,
) -> None:
    """Copy the hyps and links with a finite cost into `new`. `new_indices` is a scratch buffer."""
    new.hyps[0], new_indices[0] = old.hyps[0], 0
    num_hyps, num_links = 1, 0
    for i in range(1, len(hyp_costs)):
        if hyp_costs[i] == np.inf:
            continue
        new.hyps[num_hyps], new_indices[i] = old.hyps[i], num_hyps
        hyp = new.hyps[num_hyps]
        hyp.previous, hyp.next_link = new_indices[hyp.previous], NO_LINK
        num_hyps += 1
        k = old.hyps[i].next_link
        while k != NO_LINK:
            if link_costs[k] < np.inf:
                new.links[num_links] = old.links[k]
                link = new.links[num_links]
                link.previous, link.next_link = new_indices[link.previous], hyp.next_link
                hyp.next_link = num_links
                num_links += 1
            k = old.links[k].next_link
