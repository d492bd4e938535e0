"""Selection of the tokens and arcs that a hyp expands in one frame."""

from typing import Any, NamedTuple

import numpy as np

from ...compat.jit import compile_inline_helper
from ...graphs.topology import can_start_token
from .lexicon_trie import NEEDS_BOUNDARY_NODE, NO_INDEX
from .search_config import SearchConfig

# k = max(_MIN_TOP_K, max_active // _ACTIVE_HYPS_PER_TOKEN)
_MIN_TOP_K, _ACTIVE_HYPS_PER_TOKEN = 64, 32


class TopKTokens(NamedTuple):
    """A frame's top-k tokens. For several frames, `scores` and `ranked_tokens` have a row each."""

    scores: np.ndarray  # the scaled score of every token
    ranked_tokens: np.ndarray  # the top-k tokens, in descending score order
    selected_arcs: np.ndarray  # output buffer of `select_arcs`


def select_top_k_tokens(config: SearchConfig, frames: np.ndarray) -> TopKTokens:
    """Rank the tokens in each of `frames` (T, V) by the score of their first unit."""
    token_scores = frames.take(config.topology.unit_indices[1:, 0], axis=1)
    scores = np.multiply(token_scores, config.scales.acoustic_scale, dtype=np.float64)
    k = min(token_scores.shape[1], max(_MIN_TOP_K, config.max_active // _ACTIVE_HYPS_PER_TOKEN))
    if 2 * k >= token_scores.shape[1]:  # Excluding under half of the tokens would save little.
        ranked_tokens = np.argsort(-token_scores, axis=1)
    else:
        top_tokens = np.argpartition(-token_scores, k, axis=1)[:, :k]
        ranked_tokens = np.take_along_axis(
            top_tokens, np.argsort(-np.take_along_axis(token_scores, top_tokens, 1)), 1
        )
    selected_arcs = np.empty(config.trie.max_out_degree + ranked_tokens.shape[1] + 2, np.int32)
    return TopKTokens(scores, ranked_tokens, selected_arcs)


@compile_inline_helper
def is_oov_continuation(config: SearchConfig, hyp: Any, node: Any, token: int) -> bool:
    """Return whether `token` may continue the word of `hyp` and has no arc from `node`."""
    # 1. Check the word boundary constraints and the topology.
    trie, record = config.trie, config.tokens[token]
    if hyp.node >= trie.first_word_node:
        is_allowed = not record.opens and config.oov_model.marks_word_boundaries
    else:
        is_allowed = record.opens or hyp.node != NEEDS_BOUNDARY_NODE
    if not (is_allowed and config.oov_model.is_token_allowed[token]):
        return False
    if not can_start_token(config.topology, hyp.token, hyp.hmm_state, token):
        return False

    # 2. Look up the arc in the node's row of `token_arc_offsets`, or else by binary search.
    if node.row_offset != NO_INDEX:
        return (
            trie.token_arc_offsets[node.row_offset + token]
            == trie.token_arc_offsets[node.row_offset + token + 1]
        )
    low, high = node.first_arc, node.end_arc
    while low < high:
        middle = (low + high) >> 1
        if trie.arcs[middle].token < token:
            low = middle + 1
        else:
            high = middle
    return low == node.end_arc or trie.arcs[low].token != token


@compile_inline_helper
def select_arcs(
    config: SearchConfig,
    node: Any,
    top_k: TopKTokens,
    min_score: float,
    token_cutoff: float,
    is_best: bool,
) -> int:
    """Write the arcs of `node` that pass pruning to `top_k.selected_arcs`. Return their number.

        token score + lm_scale * arc.lm_lookahead > min_score,  and  token score > token_cutoff

    A node with many arcs considers only the top-k tokens. The frame's best hyp (`is_best`)
    considers all tokens, because it must always have a successor.

    Branch prediction fails on these tests, so the loops are branchless: they write every candidate,
    and advance the output index only if it passed.
    """
    trie, lm_scale = config.trie, config.scales.lm_scale
    scores, ranked_tokens, selected_arcs = top_k
    arcs = trie.arcs

    # 1. Return early if the best token fails even with the best arc look-ahead.
    min_token_score = max(min_score - lm_scale * node.best_arc_lookahead, token_cutoff)
    if scores[ranked_tokens[0]] <= min_token_score:
        return 0

    # 2. Without an index row, test each arc. A raised `token_cutoff` then enforces the top k.
    arc_count = 0
    if node.row_offset == NO_INDEX or is_best:
        exceeds_top_k = node.end_arc - node.first_arc > len(ranked_tokens) and len(
            ranked_tokens
        ) < len(scores)
        token_cutoff = (
            max(token_cutoff, scores[ranked_tokens[-1]])
            if exceeds_top_k and not is_best
            else token_cutoff
        )
        for arc in range(node.first_arc, node.end_arc):
            score = scores[np.uint32(arcs[arc].token)]
            selected_arcs[arc_count] = arc
            arc_count += (score + lm_scale * arcs[arc].lm_lookahead > min_score) & (
                score > token_cutoff
            )
        return arc_count

    # 3. With one, push the tokens whose best arc passes onto a stack at the end of `selected_arcs`.
    lookaheads = trie.token_lookaheads[node.row_offset :]
    stack_top = len(selected_arcs) - 1
    for k in range(len(ranked_tokens)):
        token = np.uint64(ranked_tokens[k])
        if scores[token] <= min_token_score:
            break
        selected_arcs[np.uint64(stack_top)] = token
        stack_top -= scores[token] + lm_scale * lookaheads[token] > min_score

    # 4. Test each arc of the tokens on the stack.
    for k in range(len(selected_arcs) - 1, stack_top, -1):
        row, score = node.row_offset + selected_arcs[k], scores[selected_arcs[k]]
        for arc in range(trie.token_arc_offsets[row], trie.token_arc_offsets[row + 1]):
            selected_arcs[arc_count] = arc
            arc_count += score + lm_scale * arcs[arc].lm_lookahead > min_score
    return arc_count
