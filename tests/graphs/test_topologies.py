"""Every entry of `TOPOLOGIES` works in all components, without topology-specific code."""

import itertools
import math
from collections import defaultdict

import pytest
import torch

from lfmmi_plugin import Decoder, ExitDecoder, GraphCompiler, Lexicon, LFMMILoss, align
from lfmmi_plugin.graphs.topology import TOPOLOGIES, HmmState

EXAMPLES = {
    "chain_blank": (
        HmmState(0, next_states=(1, 2)),
        HmmState(1, next_states=(1, 2)),
        HmmState(None, next_states=(2,)),
    ),
    "three outputs": (
        HmmState(0, (0, 1), can_repeat=False),
        HmmState(1, (1, 2)),
        HmmState(2, (2,)),
    ),
}
LEXICON = Lexicon({"a": [["a"]], "b": [["b"]]})
GRAMMAR = ["a", "a a", "a b", "b b a"]
FRAME_COUNT = 4


@pytest.fixture(params=[*TOPOLOGIES, *EXAMPLES])
def topology(request, monkeypatch):
    if request.param in EXAMPLES.keys() - TOPOLOGIES.keys():
        monkeypatch.setitem(TOPOLOGIES, request.param, EXAMPLES[request.param])
    return request.param


def enumerate_path_scores(compiler):
    """Return random scores, and for each text the score of every path that spells it."""
    hmm_states, get_first_index = TOPOLOGIES[compiler.topology], compiler.outputs.index
    scores = torch.randn(1, FRAME_COUNT, compiler.num_outputs).double().log_softmax(dim=2)

    def get_unit_index(tokens, hmm_state):
        output = hmm_states[hmm_state].output
        return get_first_index("<blk>") if output is None else get_first_index(tokens[-1]) + output

    def iterate_successors(tokens, hmm_state):
        yield from (
            (tokens, i)
            for i in hmm_states[hmm_state].next_states
            if tokens or hmm_states[i].output is None
        )
        for token in "ab":
            if hmm_states[hmm_state].can_repeat or tokens[-1:] != (token,):
                yield (*tokens, token), 0

    partial_paths = [(((), 0), 0.0)]
    for frame in scores[0].tolist():
        partial_paths = [
            (next_state, path_score + frame[get_unit_index(*next_state)])
            for state, path_score in partial_paths
            for next_state in iterate_successors(*state)
        ]
    path_scores = defaultdict(list)
    for (tokens, _), score in partial_paths:
        path_scores[" ".join(tokens)].append(score)
    return scores, path_scores


def assert_posteriors(compiler, lm, texts):
    scores, path_scores = enumerate_path_scores(compiler)
    joint = [
        sum(map(math.exp, path_scores[text])) * math.exp(lm.score(text.split())) for text in texts
    ]
    expected = [probability / sum(joint) for probability in joint]
    result = LFMMILoss(compiler)(
        scores.expand(len(texts), -1, -1), [FRAME_COUNT] * len(texts), texts
    )
    assert result.log_posterior.exp().tolist() == pytest.approx(expected, abs=1e-5)
    return scores, expected


def test_topology_satisfies_the_invariants(topology):
    first_state, *later_states = hmm_states = TOPOLOGIES[topology]
    outputs = {hmm_state.output for hmm_state in hmm_states} - {None}
    assert first_state.output == 0
    assert not any(0 in hmm_state.next_states for hmm_state in later_states)
    assert outputs == set(range(len(outputs)))
    blanks = [i for i, hmm_state in enumerate(hmm_states) if hmm_state.output is None]
    assert len(blanks) <= 1
    assert all(
        hmm_states[i] == HmmState(None, (i,)) and i in first_state.next_states for i in blanks
    )
    assert not (0 in first_state.next_states and first_state.can_repeat and later_states)


@pytest.mark.filterwarnings("ignore:Left out of the loss")
@pytest.mark.parametrize("order", [2, 3])
def test_token_lm_posteriors_match_enumeration(topology, order):
    compiler = GraphCompiler.from_texts(GRAMMAR, lexicon=LEXICON, order=order, topology=topology)
    texts = [" ".join(x) for n in range(FRAME_COUNT + 1) for x in itertools.product("ab", repeat=n)]
    assert_posteriors(compiler, compiler.token_lm, texts)


def test_grammar_posteriors_and_early_exit_match_enumeration(topology):
    compiler = GraphCompiler.from_grammar(GRAMMAR, lexicon=LEXICON, topology=topology)
    scores, expected = assert_posteriors(compiler, compiler.word_lm, GRAMMAR)
    (trace,) = ExitDecoder(compiler, beam=math.inf).traces(scores, [FRAME_COUNT])
    assert trace.ended.confidence[-1] == pytest.approx(max(expected), abs=1e-5)


def test_decoding_and_alignment_scores_match_enumeration(topology):
    compiler = GraphCompiler.from_grammar(GRAMMAR, lexicon=LEXICON, topology=topology)
    scores, path_scores = enumerate_path_scores(compiler)
    best_scores = [max(path_scores[text]) for text in GRAMMAR]
    (decoded,) = Decoder(compiler, compiler.word_lm, beam=100).best_paths(scores, [FRAME_COUNT])
    assert decoded.am_score == pytest.approx(max(best_scores), abs=1e-4)
    aligned = align(
        compiler, scores.expand(len(best_scores), -1, -1), [FRAME_COUNT] * len(best_scores), GRAMMAR
    )
    assert [hypothesis.am_score for hypothesis in aligned] == pytest.approx(best_scores, abs=1e-4)
