"""Conversion of a complete search trellis to a word lattice.

Lattice nodes are the word-boundary hyps at which a word ends or the next one starts. An arc is the
best path between two nodes: one word, or a pause. So the lattice contains every word sequence
within the beams, with the score of its best alignment. Unlike Kaldi's, the lattice is not
determinised: a sequence may have several paths, with different word times.

Hyps do not store the spelling of an OOV word. The traceback recovers it, last letter first.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...compat.jit import (
    compile_function,
    compile_inline_helper,
    compile_kernel,
    compute_hash_slot,
    int64,
)
from ...graphs.topology import get_unit_index
from ...language.open_vocabulary import decode_token_text, score_next_word
from ...language.vocabulary import Vocabulary
from ..lattice.confidence import Calibration
from ..lattice.lattice import Lattice
from ..lattice.table import NULL_LABEL, ArcTable, connect_and_sort
from .acoustic_costs import AcousticCostModel, FrameCosts
from .lexicon_trie import NO_WORD, NODES_PER_GRAMMAR_STATE, OOV_WORD, PAUSE_NODE
from .search_config import (
    NO_NEW_TOKEN,
    NO_OOV_SCORER,
    SearchConfig,
    compute_step_scores,
    get_step_word,
    get_trie_node,
    score_oov_end,
    score_oov_start,
)
from .trellis import NO_LINK, PrunedTrellis, Trellis, prune_trellis

_RECORDS_PER_ARC = 2  # initial limit on hyps and links, which is halved until the arcs fit
_MAX_TRACES_PER_ARC = 50  # bounds the work of `_trace_arcs`
# The fraction of `beam` by which a path that ends mid-word must exceed every complete path.
_PARTIAL_MARGIN_FRACTION = 0.25
# The minimum extra cost of every final hyp except the best, so that ties can be pruned.
_TIE_BREAK_COST = 1e-9

# `word` is a vocabulary index, NO_WORD, or `OOV_WORD - n` for the n-th OOV spelling.
_WORD_AND_SCORE_FIELDS = [
    ("word", np.int64),
    ("am", np.float64),
    ("lm", np.float64),
    ("network_score", np.float64),  # `am` without the hotword and pronunciation scores
]
_LATTICE_ARC_DTYPE = np.dtype([("src", np.int64), ("dst", np.int64), *_WORD_AND_SCORE_FIELDS])
# A trace: the suffix of an arc that has been traced back so far.
_TRACEBACK_DTYPE = np.dtype(
    [
        ("key", np.int64),  # 2 * index of the current hyp, plus 1 if the arc starts there
        ("next", np.int64),  # the next older trace in the same hash bucket
        ("extra_cost", np.float64),
        *_WORD_AND_SCORE_FIELDS,
    ]
)
# The scores that are added to a hyp of the last frame.
_FINAL_SCORE_DTYPE = np.dtype(
    [
        ("total", np.float64),  # the hyp's scaled score, including the terms below
        ("word", np.int64),  # the hyp's incomplete word, or NO_WORD
        ("word_lm", np.float64),  # the remaining LM score of `word`
        ("am", np.float64),  # cancels the partial bonus of an incomplete hotword
        ("lm", np.float64),  # the LM score of the sentence end
        ("is_complete", np.bool_),  # whether the hyp is at a word boundary where a sentence may end
    ],
    align=True,
)


class LatticeOutputOptions(NamedTuple):
    """The data that maps word indices to text, frames to times, and scores to confidences."""

    vocabulary: Vocabulary
    letters: str  # the character of each symbol
    frame_shift: float
    is_open_vocabulary: bool
    cost_model: AcousticCostModel
    calibration: Calibration


def build_lattice(
    config: SearchConfig, scores: np.ndarray, trellis: Trellis, output_options: LatticeOutputOptions
) -> Lattice:
    """Build the lattice from `trellis`, the result of the search through `scores` (T, V)."""
    frame_costs = output_options.cost_model.compute_frame_costs(scores)
    create_lattice = functools.partial(
        Lattice,
        scales=config.scales,
        open_vocabulary=output_options.is_open_vocabulary,
        calibration=output_options.calibration,
        flatness=frame_costs.flatness,
    )
    if trellis.frame_start == trellis.frame_end:  # No path is possible.
        times = {0: 0.0, 1: len(scores) * output_options.frame_shift}
        table = Lattice.from_arcs([(0, 1, NULL_LABEL, -np.inf, 0.0)], times=times).table
        return create_lattice(table._replace(acoustic_cost=np.zeros(1)), partial=True)

    # 1. Add the final scores to the hyps of the last frame, and derive their extra costs.
    final_hyps = trellis.hyps[trellis.frame_start : trellis.frame_end]
    final_scores = np.empty(len(final_hyps), _FINAL_SCORE_DTYPE)
    _compute_final_scores(
        config,
        output_options.vocabulary.ids,
        output_options.vocabulary.spelling_scores,
        final_hyps,
        final_scores,
    )
    costs, partial = _compute_final_costs(
        final_scores, final_hyps["score"], _compute_partial_margin(config)
    )

    max_records = _RECORDS_PER_ARC * config.max_arcs  # excludes the best path's one hyp per frame
    while True:
        # 2. Prune the trellis to the lattice beam.
        pruned = prune_trellis(trellis, costs, config.lattice_beam, max_records + len(scores))
        trellis = pruned.trellis
        costs, final_scores = costs[pruned.survivor_mask], final_scores[pruned.survivor_mask]

        # 3. Trace back the arcs. If they exceed the capacity, retry with half of the trellis.
        is_single_path = trellis.frame_end == len(scores) + 1 and not trellis.num_links
        capacity = 2 * trellis.frame_end if is_single_path else config.max_arcs
        arcs = np.empty(max(capacity - len(final_scores), 0), _LATTICE_ARC_DTYPE)
        arc_count, frames, spelling_table = _trace_arcs(config, scores, pruned, final_scores, arcs)
        if arc_count >= 0:
            table = _build_arc_table(
                arcs[:arc_count],
                final_scores,
                frame_costs,
                frames,
                spelling_table.tolist(),
                output_options,
            )
            return create_lattice(table, partial=partial)
        max_records = (trellis.frame_end + trellis.num_links - len(scores)) // 2


@compile_kernel
def _compute_final_scores(
    config: SearchConfig,
    lm_ids: np.ndarray,
    spelling_scores: np.ndarray,
    hyps: np.ndarray,
    final_scores: np.ndarray,
) -> None:
    """Fill `final_scores` for `hyps`. `lm_ids` and `spelling_scores` are the `Vocabulary`'s."""
    trie = config.trie
    acoustic_scale, lm_scale, word_penalty = config.scales
    for i in range(len(hyps)):
        hyp, final_score = hyps[i], final_scores[i]
        node = get_trie_node(trie, hyp.node)

        # 1. Inside a word, complete it to the most probable vocabulary word. Treat it as a complete
        #    OOV word if none matches, or if OOV scoring is on and a blank follows its last letter.
        word, word_lm, history = NO_WORD, 0.0, int64(hyp.history)
        if hyp.node >= trie.first_word_node:
            has_word_ended = (
                config.oov_model.scorer_kind != NO_OOV_SCORER
                and config.topology.is_blank[hyp.hmm_state]
            )
            if node.best_word == NO_WORD or has_word_ended:
                word = OOV_WORD
                word_lm, history, spelling_state = score_oov_start(config, history, hyp.node)
                word_lm += score_oov_end(config, spelling_state)
            else:
                word = node.best_word
                word_lm, history = score_next_word(config.lm, history, lm_ids[word])
                word_lm += spelling_scores[word]
        final_score.word, final_score.word_lm = word, word_lm

        # 2. Add the sentence end, and subtract the partial bonus and the LM look-ahead.
        final_score.am = -config.hotwords.partial_bonus[hyp.hotword_state]
        final_score.lm = score_next_word(config.lm, history, config.lm.eos)[0]
        final_score.is_complete = (
            word == NO_WORD and trie.is_final[hyp.node // NODES_PER_GRAMMAR_STATE]
        )
        final_score.total = (
            hyp.score + acoustic_scale * final_score.am + word_penalty * (word != NO_WORD)
        )
        if lm_scale:
            final_score.total += lm_scale * (word_lm + final_score.lm - node.lm_lookahead)
        if node.is_word:  # Do not complete "am" to "among": another hyp has ended it as "am".
            final_score.total = -np.inf


def _compute_partial_margin(config: SearchConfig) -> float:
    """Return the margin by which a path that ends mid-word must exceed every complete path.

    With OOV scoring, the same letters also form a complete sentence. Only the LM score then
    distinguishes the two, so the margin shrinks with `lm_scale`.
    """
    lm_scale, can_spell_oov = config.scales.lm_scale, config.oov_model.scorer_kind != NO_OOV_SCORER
    return (
        _PARTIAL_MARGIN_FRACTION
        * config.beam
        * (lm_scale if can_spell_oov and 0 < lm_scale < 1 else 1)
    )


def _compute_final_costs(
    final_scores: np.ndarray, scores: np.ndarray, margin: float
) -> tuple[np.ndarray, bool]:
    """Return the extra cost of each final hyp, and whether the best is partial.

    If the best hyp is partial, all other hyps get an infinite cost.
    """
    totals = final_scores["total"]
    complete_totals = np.where(final_scores["is_complete"], totals, -np.inf)
    if totals.max() == -np.inf:  # for example, in the middle of a grammar's sentence
        totals = scores
    best = complete_totals.max()
    partial = best == -np.inf or best < totals.max() - margin
    costs = (
        np.full(len(totals), np.inf)
        if partial
        else np.maximum(best - complete_totals, _TIE_BREAK_COST)
    )
    costs[(totals if partial else complete_totals).argmax()] = 0.0
    return costs, bool(partial)


def _build_arc_table(
    arcs: np.ndarray,
    final_scores: np.ndarray,
    frame_costs: FrameCosts,
    frames: np.ndarray,
    spelling_table: Sequence,
    output_options: LatticeOutputOptions,
) -> ArcTable:
    """Label the arcs from `_trace_arcs`, and connect the final hyps to a single end node."""

    def get_word_text(word: int) -> str:
        if word >= NO_WORD:
            return NULL_LABEL if word == NO_WORD else output_options.vocabulary.words[word]
        letters = []
        while word != OOV_WORD:
            symbol, word = spelling_table[OOV_WORD - word]
            letters.append(output_options.letters[symbol])
        return decode_token_text("".join(letters))

    end_node = len(frames)
    final_nodes = np.arange(end_node - len(final_scores), end_node)
    words, word_indices = np.unique(
        np.append(arcs["word"], [NO_WORD] * len(final_nodes)), return_inverse=True
    )
    labels: dict[str, int] = {}
    label_indices = np.array(
        [labels.setdefault(get_word_text(word), len(labels)) for word in words.tolist()]
    )
    costs = frame_costs.compute_arc_costs(
        frames[arcs["src"]], frames[arcs["dst"]], arcs["network_score"]
    )
    table = ArcTable(
        src=np.append(arcs["src"], final_nodes),
        dst=np.append(arcs["dst"], np.full(len(final_nodes), end_node)),
        label=label_indices[word_indices],
        am=np.append(arcs["am"], final_scores["am"]),
        lm=np.append(arcs["lm"], final_scores["lm"]),
        times=np.append(frames, frames[-1]) * float(output_options.frame_shift),
        labels=tuple(labels),
        acoustic_cost=np.append(costs, np.zeros(len(final_nodes))),
    )
    return connect_and_sort(table, 0, end_node)


@compile_function
def _trace_arcs(
    config: SearchConfig,
    scores: np.ndarray,
    pruned: PrunedTrellis,
    final_scores: np.ndarray,
    arcs: np.ndarray,
) -> tuple[int, np.ndarray, np.ndarray]:
    """Fill `arcs`, with hyp indices as node numbers.

    From each lattice node, in reverse order, a breadth-first traceback finds the start hyps of its
    incoming arcs, which become nodes in turn. Traces with the same hyp and word recombine.

    Returns:
        The number of arcs, or -1 if the capacity or the work limit is exceeded; the frame of each
        hyp; and the OOV spellings, each as its first symbol and the word id of the remainder.
    """
    hyps, links, frame_start, _, _ = pruned.trellis
    # The queue of one traceback.
    traces = np.empty(len(hyps) + len(links) + len(arcs), _TRACEBACK_DTYPE)
    spelling_table = np.empty((len(traces) + len(config.symbols), 2), np.int64)
    spelling_index = {0: 0}  # deduplicates spellings; the first entry is the empty spelling
    # A hash table of trace indices plus `base_index`, the number of traces of all earlier
    # tracebacks. Stale entries thus give a negative index, so the table is never cleared.
    buckets = np.full(1 << int(np.log2(len(hyps) + 1024) + 1), -1, np.int64)
    frames, is_node = np.empty(len(hyps), np.int64), np.empty(len(hyps), np.bool_)
    for i in range(len(hyps)):
        frames[i] = frames[hyps[i].previous] + 1 if i else 0
        is_node[i] = i >= frame_start
    arc_count, base_index = 0, 0

    for dst in range(len(hyps) - 1, 0, -1):
        if not is_node[dst]:
            continue
        # 1. Enqueue the initial trace. In the last frame, it has the word from `final_scores`.
        trace = traces[0]
        trace.key, trace.extra_cost = 2 * dst, pruned.extra_costs[dst]
        trace.word, trace.am, trace.lm, trace.network_score = NO_WORD, 0.0, 0.0, 0.0
        if dst >= frame_start:
            trace.word, trace.lm = (
                final_scores[dst - frame_start].word,
                final_scores[dst - frame_start].word_lm,
            )
        queue_head, queue_end = 0, 1
        while queue_head < queue_end:
            trace = traces[queue_head]
            queue_head += 1
            i, is_complete = trace.key >> 1, trace.key & 1

            # 2. Emit a trace that has reached the start of its word or pause as an arc.
            if is_complete:
                if arc_count == len(arcs):
                    return -1, frames, spelling_table
                arc = arcs[arc_count]
                arc.src, arc.dst, arc.word, arc.am, arc.lm = i, dst, trace.word, trace.am, trace.lm
                arc.network_score = trace.network_score
                is_node[i] = True
                arc_count += 1
                continue

            # 3. Extend any other trace back by one frame, along the hyp's best step and each of its
            #    links, within the lattice beam. Prepend the token's letters to an OOV word.
            hyp = link = hyps[i]
            unit_score = scores[
                frames[i] - 1, get_unit_index(config.topology, hyp.token, hyp.hmm_state)
            ]
            while True:
                cost = trace.extra_cost + (hyp.score - link.score)
                if cost < config.lattice_beam or cost == 0:
                    previous_hyp = hyps[link.previous]
                    ended_word = get_step_word(config, link.step)
                    word = ended_word if trace.word == NO_WORD else trace.word
                    if word <= OOV_WORD and link.step != NO_NEW_TOKEN:
                        if len(spelling_index) > len(traces):
                            return -1, frames, spelling_table
                        word = _prepend_token_letters(
                            config, hyp.token, word, spelling_table, spelling_index
                        )
                    is_start = link.previous == 0 or _is_arc_start(
                        config, previous_hyp, hyp, ended_word
                    )

                    # 4. Find the queued trace with the same key and word, or enqueue a new one.
                    key = 2 * link.previous + is_start
                    bucket = compute_hash_slot(key, word, len(buckets))
                    k = buckets[bucket] - base_index
                    while k >= queue_head and (traces[k].key != key or traces[k].word != word):
                        k = traces[k].next - base_index
                    if k < queue_head:
                        if queue_end == len(
                            traces
                        ) or base_index + queue_end > _MAX_TRACES_PER_ARC * len(arcs):
                            return -1, frames, spelling_table
                        k = queue_end
                        queue_end += 1
                        traces[k].key, traces[k].word, traces[k].extra_cost = key, word, np.inf
                        traces[k].next = buckets[bucket]
                        buckets[bucket] = base_index + k

                    # 5. Store the unscaled scores of the path with the minimum extra cost.
                    if cost < traces[k].extra_cost:
                        am, lm = compute_step_scores(config, previous_hyp, hyp, link.step)
                        traces[k].am, traces[k].lm = trace.am + unit_score + am, trace.lm + lm
                        traces[k].network_score = trace.network_score + unit_score
                        traces[k].extra_cost = cost
                if link.next_link == NO_LINK:
                    break
                link = links[link.next_link]
        base_index += queue_end
    return arc_count, frames, spelling_table[: len(spelling_index)]


@compile_inline_helper
def _is_arc_start(config: SearchConfig, previous_hyp: Any, hyp: Any, ended_word: int) -> bool:
    """Return whether the step from `previous_hyp` to `hyp` starts a word or a pause."""
    in_word = hyp.node >= config.trie.first_word_node or ended_word != NO_WORD
    starts_pause = _is_blank_or_filler(config, hyp) and not _is_blank_or_filler(
        config, previous_hyp
    )
    return previous_hyp.node < config.trie.first_word_node and (in_word or starts_pause)


@compile_inline_helper
def _is_blank_or_filler(config: SearchConfig, hyp: Any) -> bool:
    """Return whether `hyp` emits a blank, or a token that belongs to no word."""
    is_pause = (
        hyp.node < config.trie.first_word_node and hyp.node % NODES_PER_GRAMMAR_STATE == PAUSE_NODE
    )
    return is_pause or config.topology.is_blank[hyp.hmm_state]


@compile_function
def _prepend_token_letters(
    config: SearchConfig, token: int, word: int, spelling_table: np.ndarray, spelling_index: Any
) -> int:
    """Return the id of the OOV word spelled by the letters of `token` and then those of `word`."""
    for i in range(config.tokens[token].end - 1, config.tokens[token].first - 1, -1):
        symbol = int64(config.symbols[i])
        key = word * len(config.symbols) + symbol  # negative, unlike the empty spelling's key
        if key not in spelling_index:
            spelling_table[len(spelling_index)] = symbol, word
            spelling_index[key] = OOV_WORD - len(spelling_index)
        word = spelling_index[key]
    return word
