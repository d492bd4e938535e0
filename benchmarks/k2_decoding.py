"""Decoding and whole-lattice rescoring against k2, on one thread each.

It runs in the environment of `make test-k2`, on the task of `decoding.py`. k2 gets an HLG graph
that is built as in icefall, and its construction is not timed. Rescoring is with a 4-gram, followed
by the best path at ten LM scales.
"""

from collections import Counter

import k2
import numpy as np
import torch
from common import describe_machine
from decoding_task import LM_SCALES, DecodingTask

from lfmmi_plugin import Decoder, Lexicon, NgramLM
from lfmmi_plugin.k2.arcs import make_fsa
from lfmmi_plugin.language.trie import compute_parent_nodes

BATCH_SIZE = 10


def build_sorted_fsa(src, dst, label, score, aux=None) -> k2.Fsa:
    order = np.argsort(src, kind="stable")
    fsa = make_fsa(
        *(np.asarray(column)[order] for column in (src, dst, label, np.asarray(score, float)))
    )
    if aux is not None:
        fsa.aux_labels = torch.tensor(aux, dtype=torch.int32)[order]
    return k2.arc_sort(fsa)


def build_grammar_fsa(lm: NgramLM, backoff_label: int) -> k2.Fsa:
    """Build the grammar acceptor G of `lm`, in which word `w` has the label `w + 1`."""
    trie, node_count = lm.trie, len(lm.trie.word)
    nodes = np.flatnonzero(trie.score[1:] > -np.inf) + 1
    states = np.flatnonzero(trie.state[1:] == np.arange(1, node_count)) + 1
    is_end = trie.word[nodes] == lm.eos
    state_ids = np.arange(node_count + 1)
    state_ids[[0, lm.start]] = lm.start, 0
    fsa = build_sorted_fsa(
        state_ids[np.append(compute_parent_nodes(trie)[nodes], states)],
        state_ids[
            np.append(
                np.where(is_end, node_count, trie.state[nodes]), trie.state[trie.suffix[states]]
            )
        ],
        np.append(np.where(is_end, -1, trie.word[nodes] + 1), np.full(len(states), backoff_label)),
        np.append(trie.score[nodes], trie.backoff[states]),
    )
    return k2.arc_sort(k2.connect(fsa))


def build_hlg(lexicon: Lexicon, lm: NgramLM) -> k2.Fsa:
    first_disambig, backoff_label = len(lexicon.units), len(lm.words) + 1
    spellings = Counter(s for word in lexicon for s in lexicon.spellings(word))
    prefixes, occurrences = {s[:i] for s in spellings for i in range(len(s))}, Counter()
    arcs, state_count = [(0, 0, first_disambig, backoff_label)], 1
    for word in lexicon:
        for spelling in lexicon.spellings(word):
            occurrences[spelling] += 1
            labels = [token + 1 for token in spelling]
            labels += [first_disambig + occurrences[spelling]] * (
                spellings[spelling] > 1 or spelling in prefixes
            )
            states = [0, *range(state_count, state_count := state_count + len(labels) - 1), 0]
            arcs += [
                (*states[i : i + 2], x, 0 if i else lm.index(word) + 1)
                for i, x in enumerate(labels)
            ]
    src, dst, label, aux = zip(*arcs, (0, state_count, -1, -1), strict=True)
    g = build_grammar_fsa(lm, backoff_label)
    g.aux_labels = g.labels.clone()
    lg = k2.connect(k2.compose(build_sorted_fsa(src, dst, label, np.zeros(len(src)), aux), g))
    lg = k2.connect(k2.determinize(lg))
    lg.labels = lg.labels.masked_fill(lg.labels >= first_disambig, 0)
    lg.aux_labels.values[lg.aux_labels.values == backoff_label] = 0
    lg = k2.connect(k2.remove_epsilon(lg))
    lg.aux_labels = lg.aux_labels.remove_values_eq(0)
    graph = k2.arc_sort(
        k2.connect(
            k2.compose(k2.ctc_topo(first_disambig - 1), k2.arc_sort(lg), inner_labels="tokens")
        )
    )
    graph.lm_scores = graph.scores.clone()
    return k2.create_fsa_vec([graph])


def main() -> None:
    task = DecodingTask()
    graph, word_table = build_hlg(task.lexicon, task.trigram), ["", *task.trigram.words]
    rescorer = k2.create_fsa_vec(
        [k2.arc_sort(k2.add_epsilon_self_loops(build_grammar_fsa(task.fourgram, 0)))]
    )
    rescorer.lm_scores = rescorer.scores.clone()
    order = sorted(range(len(task.lengths)), key=lambda row: -task.lengths[row])

    def find_best_words(lattices: k2.Fsa) -> list[list[str]]:
        paths = k2.shortest_path(lattices, use_double_scores=True)
        labels = (paths[i].aux_labels for i in range(paths.shape[0]))
        flat = (
            path_labels if isinstance(path_labels, torch.Tensor) else path_labels.values
            for path_labels in labels
        )
        return [[word_table[x] for x in path_labels.tolist() if x > 0] for path_labels in flat]

    def rescore_lattices(lattices: k2.Fsa) -> list[list[str]]:
        lattices.scores = lattices.scores - lattices.lm_scores
        del lattices.lm_scores
        words, fsa_indices = k2.invert(lattices), torch.zeros(lattices.shape[0], dtype=torch.int32)
        words = k2.intersect_device(rescorer, words, fsa_indices, sorted_match_a=True)
        lattices = k2.invert(k2.top_sort(k2.connect(words)))
        acoustic, hypotheses = lattices.scores - lattices.lm_scores, {}
        for scale in LM_SCALES:
            lattices.scores = acoustic + scale * lattices.lm_scores
            hypotheses[scale] = find_best_words(lattices)
        return hypotheses[1.0]

    def decode_with_k2(beam: float, extract_words) -> list[list[str]]:
        hypotheses = {}
        for start in range(0, len(order), BATCH_SIZE):
            rows = order[start : start + BATCH_SIZE]
            segments = torch.tensor(
                [(row, 0, task.lengths[row]) for row in rows], dtype=torch.int32
            )
            frames = k2.DenseFsaVec(task.scores, segments)
            lattices = k2.intersect_dense_pruned(graph, frames, beam, beam / 2, 30, 5000)
            hypotheses.update(zip(rows, extract_words(lattices), strict=True))
        return [hypotheses[row] for row in sorted(hypotheses)]

    def decode_with_lfmmi(decoder: Decoder) -> list[list[str]]:
        lattices = (x.rescore(task.fourgram) for x in decoder.lattices(task.scores, task.lengths))
        return [{s: x.best_words(lm_scale=s) for s in LM_SCALES}[1.0] for x in lattices]

    print(f"{describe_machine()}, {sum(task.lengths)} frames, HLG of {graph.num_arcs} arcs")
    print("| Decoder | Beam | WER | Seconds |\n|---|---|---|---|")
    # k2 needs a wider beam for the same WER.
    for beam, k2_beam in (8, 11), (9, 12), (10, 14):
        decoder = Decoder(task.compiler, task.trigram, beam=beam)
        task.print_timing_row(
            "k2, best path",
            k2_beam,
            lambda b=k2_beam: decode_with_k2(b, find_best_words),
            round_count=1,
        )
        task.print_timing_row("best_paths", beam, lambda d=decoder: task.decode_best_words(d))
        task.print_timing_row(
            "k2, rescored at ten scales",
            k2_beam,
            lambda b=k2_beam: decode_with_k2(b, rescore_lattices),
            round_count=1,
        )
        task.print_timing_row(
            "lattices, rescored at ten scales", beam, lambda d=decoder: decode_with_lfmmi(d)
        )


if __name__ == "__main__":
    main()
