"""The frame-synchronous recursion of the search, and its pruning. `__init__.py` has the equations.

`max_active` bounds the work per frame, for any scores and any number of units: at most that many
hyps are expanded, each with the frame's top-k tokens, and the new frame is pruned whenever it
exceeds `_MAX_HYPS_FACTOR * max_active` hyps.
"""

from typing import Any, NamedTuple

import numpy as np

from ...compat.jit import compile_inline_helper, compile_kernel, int64
from ...graphs.topology import NO_TOKEN, can_start_token, can_transition, get_unit_index
from .lexicon_trie import (
    NEEDS_BOUNDARY_NODE,
    NO_WORD,
    NODES_PER_GRAMMAR_STATE,
    OOV_WORD,
    PAUSE_NODE,
    WORD_END_NODE,
)
from .search_config import (
    NO_NEW_TOKEN,
    NO_OOV_SCORER,
    OOV_LAST_TOKEN,
    OOV_TOKEN,
    SearchConfig,
    compute_arc_lm_score,
    compute_hotword_gain,
    get_trie_node,
    score_oov_end,
    score_oov_start,
    score_oov_token,
)
from .top_k_tokens import TopKTokens, is_oov_continuation, select_arcs, select_top_k_tokens
from .trellis import (
    HYP_DTYPE,
    NO_LINK,
    FrameBuffer,
    HotwordDiscount,
    HypState,
    Trellis,
    compute_pruning_score,
    get_cutoff,
    prune_to_max_active,
    prune_trellis,
    recombine_path,
)

# Where `max_active` narrows the beam, the next frame is filled under an *adaptive beam*: the
# narrowed beam plus `_BEAM_DELTA`. It grows by at most `_MAX_BEAM_INCREASE` per frame. Without that
# limit, frames would fill with hyps that `max_active` then prunes, which doubles the run time.
_BEAM_DELTA, _MAX_BEAM_INCREASE = 0.5, 0.25
_INITIAL_CAPACITY = 1 << 17  # number of hyps at which the trellis is first pruned
_RECORDS_PER_ARC = 8  # pruning keeps this many times `max_arcs` hyps and links
_MAX_HYPS_FACTOR = 4  # a new frame is pruned at this many times `max_active` hyps
_MAX_LINKS_FACTOR = 16  # a frame stores up to this many times `max_active` links
_HISTOGRAM_BIN_COUNT = 256
_MAX_SCORES_PER_CHUNK = 1 << 16  # bounds the memory of `TopKTokens`
_BUFFER_FULL = -1


class _BeamWorkspace(NamedTuple):
    hash_slots: np.ndarray  # see `FrameBuffer`
    histogram: np.ndarray  # scratch buffer for `get_cutoff`
    adaptive_beam: np.ndarray  # (1,) the adaptive beam of the previous frame


class _NewFrameState(NamedTuple):
    """The end offsets and the cutoff of the frame under construction."""

    hyp_end: int  # end offset of the frame's hyps in the trellis
    num_links: int
    cutoff: float  # score that a new path must exceed; increases with the best path score


class _ExpansionContext(NamedTuple):
    """The hyp being expanded, the output buffer for its paths, and their pruning limits."""

    hyp: Any
    hyp_index: int  # index of `hyp` in the trellis
    frame_buffer: FrameBuffer
    discount: HotwordDiscount
    beam: float  # the adaptive beam
    cutoff_slack: float  # infinite if the paths of `hyp` are exempt from the cutoff, otherwise 0
    max_step_gain: float  # upper bound on a step's score without the token's, plus `cutoff_slack`
    token_cutoff: float  # score that a token must exceed to be started


def run_beam_search(config: SearchConfig, scores: np.ndarray) -> Trellis:
    """Return the trellis for `scores` (T, V). Its last frame is empty if no path is possible.

    The trellis is pruned whenever it is full, so memory use depends on the beams, not on T.
    """
    trellis = Trellis(
        np.empty(_INITIAL_CAPACITY, HYP_DTYPE), np.empty(_INITIAL_CAPACITY, HYP_DTYPE), 0, 1, 0
    )
    trellis.hyps[0] = (
        0.0,
        config.lm.start,
        0,
        config.hotwords.start_state,
        NO_TOKEN,
        0,
        -1,
        NO_NEW_TOKEN,
        NO_LINK,
    )
    slots = np.full(1 << 12, -1, np.int32)
    workspace = _BeamWorkspace(
        slots, np.empty(_HISTOGRAM_BIN_COUNT, np.int32), np.array([config.beam])
    )
    while len(scores):
        chunk = scores[: max(_MAX_SCORES_PER_CHUNK // scores.shape[1], 1)]
        top_k = select_top_k_tokens(config, chunk)
        decoded_count, frame_start, frame_end, num_links = _decode_frames(
            config, chunk, top_k, workspace, trellis
        )
        trellis = Trellis(trellis.hyps, trellis.links, frame_start, frame_end, num_links)
        scores = scores[decoded_count:]
        if decoded_count == len(chunk):
            continue

        # Kernels do not allocate, so a frame that overflows is decoded again with larger buffers.
        # If the trellis still has enough free capacity, the hash table overflowed.
        capacity, num_slots = len(trellis.hyps), len(workspace.hash_slots)
        if capacity - max(frame_end, num_links) > 2 * num_slots:
            workspace = workspace._replace(hash_slots=np.full(4 * num_slots, -1, np.int32))
            continue
        # Any hyp of the last frame may still be on the best path, so each has an extra cost of 0.
        max_records = _RECORDS_PER_ARC * config.max_arcs
        pruned = prune_trellis(
            trellis, np.zeros(frame_end - frame_start), config.lattice_beam, max_records
        ).trellis
        capacity = max(capacity, 3 * max(pruned.frame_end, pruned.num_links) + 8 * num_slots)
        trellis = pruned._replace(
            hyps=_grow_buffer(pruned.hyps, capacity), links=_grow_buffer(pruned.links, capacity)
        )
        workspace.hash_slots[:] = -1
    return trellis


def _grow_buffer(records: np.ndarray, capacity: int) -> np.ndarray:
    buffer = np.empty(capacity, HYP_DTYPE)
    # Copying as int64 is faster than copying field by field.
    buffer[: len(records)].view(np.int64)[:] = records.view(np.int64)
    return buffer


@compile_kernel
def _decode_frames(
    config: SearchConfig,
    scores: np.ndarray,
    chunk_top_k: TopKTokens,
    workspace: _BeamWorkspace,
    trellis: Trellis,
) -> tuple[int, int, int, int]:
    """Decode the frames of `scores`, and stop early if a buffer is full.

    Returns:
        The number of decoded frames, and the new `frame_start`, `frame_end` and `num_links`.
    """
    hyps, links, frame_start, frame_end, num_links = trellis
    for t in range(len(scores)):
        if frame_start == frame_end:
            break
        top_k = TopKTokens(
            chunk_top_k.scores[t], chunk_top_k.ranked_tokens[t], chunk_top_k.selected_arcs
        )
        current_trellis = Trellis(hyps, links, frame_start, frame_end, num_links)
        new_end, new_num_links = _expand_frame(config, scores[t], top_k, workspace, current_trellis)
        if new_end == _BUFFER_FULL:
            return t, frame_start, frame_end, num_links
        frame_start, frame_end, num_links = frame_end, new_end, new_num_links
    return len(scores), frame_start, frame_end, num_links


@compile_inline_helper
def _expand_frame(
    config: SearchConfig,
    frame_scores: np.ndarray,
    top_k: TopKTokens,
    workspace: _BeamWorkspace,
    trellis: Trellis,
) -> tuple[int, int]:
    """Append one frame's hyps. Return the end offsets of the hyps and links, or `_BUFFER_FULL`."""
    hyps, links, frame_start, frame_end, num_links = trellis
    slots, histogram, last_beam = workspace
    acoustic_scale, lm_scale, word_penalty = config.scales
    max_active = config.max_active

    # 1. Find the previous frame's cutoff: `beam` below its best hyp, or higher under `max_active`.
    discount, best_discounted = _compute_hotword_discount(config, trellis)
    best, cutoff = get_cutoff(
        hyps[frame_start:frame_end], discount, config.beam, max_active, histogram
    )
    best = best_discounted if discount.max_discount else frame_start + best
    boundary_hyp = _find_best_boundary_hyp(config, trellis, best)

    # 2. Set the limits of the new frame: the adaptive beam, the token cutoff and the capacity.
    effective_beam = (
        compute_pruning_score(discount, hyps[best].score, hyps[best].hotword_state) - cutoff
    )
    beam = min(config.beam, effective_beam + _BEAM_DELTA, last_beam[0] + _MAX_BEAM_INCREASE)
    top_score = top_k.scores[top_k.ranked_tokens[0]]
    token_cutoff = max(top_score, _get_blank_score(config, frame_scores)) - config.token_beam
    capacity = (
        min(len(hyps), frame_end + len(slots) // 2),
        min(len(links), num_links + 2 * len(slots)),
    )

    new_frame = _NewFrameState(frame_end, num_links, -np.inf)
    active_count = 0
    for position in range(frame_start, frame_end):
        # 3. Select the next hyp that reaches the cutoff. The best hyp is swapped with the first,
        #    so that the new frame has a tight cutoff from the start.
        i = best if position == frame_start else frame_start if position == best else position
        hyp = hyps[i]
        slack = np.inf if boundary_hyp >= 0 and i in (best, boundary_hyp) else 0.0
        is_pruned = (
            compute_pruning_score(discount, hyp.score, hyp.hotword_state) < cutoff
            or active_count >= max_active
        )
        if is_pruned and not slack:
            continue
        active_count += 1

        # 4. Bound the new frame. Above its link limit, store only the best path into each hyp.
        allows_links = new_frame.num_links - num_links < _MAX_LINKS_FACTOR * max_active
        frame_buffer = FrameBuffer(
            hyps, links, slots, frame_end, config.lattice_beam if allows_links else 0.0
        )
        if new_frame.hyp_end - frame_end > _MAX_HYPS_FACTOR * max_active:
            _, new_cutoff = get_cutoff(
                hyps[frame_end : new_frame.hyp_end], discount, beam, max_active, histogram
            )
            new_end = prune_to_max_active(
                frame_buffer, new_frame.hyp_end, discount, new_cutoff, max_active
            )
            new_frame = _NewFrameState(
                new_end, new_frame.num_links, max(new_frame.cutoff, new_cutoff)
            )

        # 5. Expand the transitions within the token and to a blank.
        hotword_gain = acoustic_scale * config.hotwords.max_gain[hyp.hotword_state]
        max_step_gain = slack + max(word_penalty, 0.0) + hotword_gain
        context = _ExpansionContext(
            hyp, i, frame_buffer, discount, beam, slack, max_step_gain, token_cutoff - hotword_gain
        )
        if not _has_capacity(new_frame, capacity, len(config.topology.is_blank)):
            return _BUFFER_FULL, _BUFFER_FULL
        new_frame = _expand_hmm_transitions(config, frame_scores, context, new_frame)

        # 6. Start a token on a trie arc, unless even the best token would be pruned.
        #    With base_score = v(r) - lm_scale * L(r), an arc's LM score is looked up only if
        #    base_score + token score + lm_scale * arc.lm_lookahead + max_step_gain > cutoff.
        if top_score <= max(context.token_cutoff, new_frame.cutoff - max_step_gain - hyp.score):
            continue
        node = get_trie_node(config.trie, hyp.node)
        base_score = hyp.score - lm_scale * node.lm_lookahead
        min_score = new_frame.cutoff - max_step_gain - base_score
        arc_count = select_arcs(config, node, top_k, min_score, context.token_cutoff, i == best)
        max_path_count = arc_count + 2 * len(top_k.ranked_tokens)  # includes the paths of step 7
        if not _has_capacity(new_frame, capacity, max_path_count):
            return _BUFFER_FULL, _BUFFER_FULL
        for step in top_k.selected_arcs[:arc_count]:
            new_frame = _expand_arc(config, top_k, context, base_score, step, new_frame)

        # 7. Start a token that has no trie arc, as part of an OOV word.
        min_score = new_frame.cutoff - max_step_gain - base_score - lm_scale * node.spelling_score
        if config.oov_model.scorer_kind != NO_OOV_SCORER and top_score > min_score:
            new_frame = _expand_oov_tokens(config, top_k, context, base_score, new_frame)
    last_beam[0] = beam
    return new_frame.hyp_end, new_frame.num_links


@compile_inline_helper
def _has_capacity(new_frame: _NewFrameState, capacity: tuple[int, int], path_count: int) -> bool:
    return (
        new_frame.hyp_end + path_count <= capacity[0]
        and new_frame.num_links + path_count <= capacity[1]
    )


@compile_inline_helper
def _add_path(
    context: _ExpansionContext, new_frame: _NewFrameState, score: float, state: HypState, step: int
) -> _NewFrameState:
    """Add a path to the new frame if `score` exceeds the cutoff, and update the cutoff."""
    discount, hotword_state = context.discount, state[2]
    cutoff = new_frame.cutoff - context.cutoff_slack
    if not compute_pruning_score(discount, score, hotword_state) > cutoff:
        return new_frame
    counts = new_frame.hyp_end, new_frame.num_links
    frame_end, num_links = recombine_path(
        context.frame_buffer, counts, score, state, context.hyp_index, step
    )
    discounted_score = score - discount.acoustic_scale * discount.partial_bonus[hotword_state]
    return _NewFrameState(
        frame_end, num_links, max(new_frame.cutoff, discounted_score - context.beam)
    )


@compile_inline_helper
def _expand_hmm_transitions(
    config: SearchConfig,
    frame_scores: np.ndarray,
    context: _ExpansionContext,
    new_frame: _NewFrameState,
) -> _NewFrameState:
    """Add the steps that start no token (w = 0): one per HMM state that the topology allows."""
    topology, hyp = config.topology, context.hyp
    for hmm_state in range(len(topology.is_blank)):
        if can_transition(topology, hyp.token, hyp.hmm_state, hmm_state):
            unit_score = frame_scores[get_unit_index(topology, hyp.token, hmm_state)]
            node, token = int64(hyp.node), int64(hyp.token)
            if topology.is_blank[hmm_state]:  # Reset the token, so that more paths recombine.
                token = NO_TOKEN
                if (
                    node < config.trie.first_word_node
                    and node % NODES_PER_GRAMMAR_STATE == WORD_END_NODE
                ):
                    node += PAUSE_NODE - WORD_END_NODE
            score = hyp.score + config.scales.acoustic_scale * unit_score
            state = int64(hyp.history), node, int64(hyp.hotword_state), token, hmm_state
            new_frame = _add_path(context, new_frame, score, state, NO_NEW_TOKEN)
    return new_frame


@compile_inline_helper
def _expand_arc(
    config: SearchConfig,
    top_k: TopKTokens,
    context: _ExpansionContext,
    base_score: float,
    step: int,
    new_frame: _NewFrameState,
) -> _NewFrameState:
    """Add the step along trie arc `step`. `base_score` is the hyp's score without look-ahead."""
    hyp, arc = context.hyp, config.trie.arcs[step]
    if not can_start_token(config.topology, hyp.token, hyp.hmm_state, arc.token):
        return new_frame
    acoustic_scale, lm_scale, word_penalty = config.scales
    lm_score, history = compute_arc_lm_score(config, hyp.history, arc)
    gain, hotword_state = compute_hotword_gain(
        config, hyp.hotword_state, arc.token, arc.node, arc.word
    )
    score = base_score + top_k.scores[arc.token] + acoustic_scale * (gain + arc.pronunciation_score)
    if arc.word == NO_WORD:
        score += lm_scale * (lm_score + arc.lm_lookahead)
    else:
        score += lm_scale * lm_score + word_penalty
    state = history, int64(arc.node), hotword_state, int64(arc.token), int64(0)
    return _add_path(context, new_frame, score, state, int64(step))


@compile_inline_helper
def _expand_oov_tokens(
    config: SearchConfig,
    top_k: TopKTokens,
    context: _ExpansionContext,
    base_score: float,
    new_frame: _NewFrameState,
) -> _NewFrameState:
    """Add the steps that spell an OOV word, whose probability is P(<unk> | h) * P(spelling)."""
    acoustic_scale, lm_scale, word_penalty = config.scales
    hyp = context.hyp
    node = get_trie_node(config.trie, hyp.node)

    # 1. If the hyp is still in the trie, add the scores of <unk> and of the word's prefix.
    start_score, start_history, start_spelling_state = score_oov_start(
        config, hyp.history, hyp.node
    )
    base_score += lm_scale * start_score

    # 2. Iterate over the tokens in descending score order, and add their spelling scores.
    for token in top_k.ranked_tokens:
        if not top_k.scores[token] > max(
            context.token_cutoff, new_frame.cutoff - context.max_step_gain - base_score
        ):
            break
        if not is_oov_continuation(config, hyp, node, token):
            continue
        lm_score, history, spelling_state = score_oov_token(
            config, start_history, start_spelling_state, token
        )
        path_score = base_score + top_k.scores[token] + lm_scale * lm_score

        # 3. Add one path that continues the word, unless the token ends it, and one that ends the
        #    word here. The loop counts down from OOV_TOKEN to OOV_LAST_TOKEN.
        ends_word = config.tokens[token].closes
        for step in range(OOV_LAST_TOKEN if ends_word else OOV_TOKEN, OOV_LAST_TOKEN - 1, -1):
            if not path_score + context.max_step_gain > new_frame.cutoff:
                break
            score, next_node, word = path_score, config.trie.oov_node + spelling_state, NO_WORD
            if step == OOV_LAST_TOKEN:
                score += lm_scale * score_oov_end(config, spelling_state) + word_penalty
                next_node, word = WORD_END_NODE if ends_word else NEEDS_BOUNDARY_NODE, OOV_WORD
            gain, hotword_state = compute_hotword_gain(
                config, hyp.hotword_state, token, next_node, word
            )
            state = history, next_node, hotword_state, int64(token), int64(0)
            new_frame = _add_path(context, new_frame, score + acoustic_scale * gain, state, step)
    return new_frame


@compile_inline_helper
def _get_blank_score(config: SearchConfig, frame_scores: np.ndarray) -> float:
    """Return the scaled score of the blank, or -inf if the topology has no blank."""
    for hmm_state in range(len(config.topology.is_blank)):
        if config.topology.is_blank[hmm_state]:
            unit_index = get_unit_index(config.topology, NO_TOKEN, hmm_state)
            return config.scales.acoustic_scale * frame_scores[unit_index]
    return -np.inf


@compile_inline_helper
def _subtract_partial_bonus(config: SearchConfig, hyp: Any) -> float:
    """Return the score of `hyp` without the partial bonus of an incomplete hotword."""
    return (
        hyp.score - config.scales.acoustic_scale * config.hotwords.partial_bonus[hyp.hotword_state]
    )


@compile_inline_helper
def _compute_hotword_discount(
    config: SearchConfig, trellis: Trellis
) -> tuple[HotwordDiscount, int]:
    """Return the last frame's discount, and its best hyp by score without the partial bonus.

    Without hotwords, the hyp index is `trellis.frame_start`.
    """
    best, max_score, max_discounted = trellis.frame_start, -np.inf, -np.inf
    if not config.hotwords.is_empty:
        for i in range(trellis.frame_start, trellis.frame_end):
            max_score = max(max_score, trellis.hyps[i].score)
            discounted_score = _subtract_partial_bonus(config, trellis.hyps[i])
            if discounted_score > max_discounted:
                best, max_discounted = i, discounted_score
    max_discount = max_score - max_discounted if max_score > max_discounted else 0.0
    partial_bonus, acoustic_scale = config.hotwords.partial_bonus, config.scales.acoustic_scale
    return HotwordDiscount(partial_bonus, acoustic_scale, max_discount), best


@compile_inline_helper
def _find_best_boundary_hyp(config: SearchConfig, trellis: Trellis, best: int) -> int:
    """Return the best hyp at a word boundary, or `best` if none is. Return -1 without OOV scoring.

    Ending an OOV word can cost more than the beam while its letters still match the prefix of an
    in-vocabulary word. All hyps that ended it would be pruned, and none could consume the next
    separator. So this hyp and the best hyp are exempt from the cutoffs, with all their steps.
    """
    if config.oov_model.scorer_kind == NO_OOV_SCORER:
        return -1
    max_score = -np.inf
    for i in range(trellis.frame_start, trellis.frame_end):
        discounted_score = _subtract_partial_bonus(config, trellis.hyps[i])
        if (trellis.hyps[i].node < config.trie.first_word_node) & (discounted_score > max_score):
            best, max_score = i, discounted_score
    return best
