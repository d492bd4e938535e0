import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from synthetic_scores import TEXTS, build_letter_compiler, create_frame_scores, create_spike_scores

from lfmmi_plugin import Decoder, GraphCompiler, Lattice, Lexicon, NgramLM, TwoPassDecoder
from lfmmi_plugin.decoding.evaluation import calibration
from lfmmi_plugin.decoding.lattice.confidence import Calibration

LM = NgramLM.estimate(map(str.split, TEXTS), 2)


def create_noisy_scores(compiler, text, seed):
    scores, lengths = create_spike_scores(compiler, text, 12.0)
    noise = torch.randn(scores.shape, generator=torch.Generator().manual_seed(seed))
    return (scores + 2.5 * noise).double(), lengths


@pytest.mark.parametrize(
    ("frame", "unit", "score"),
    [
        (2, "<blk>", -0.3),  # an uncertain end of "g", which has no cost
        (5, "o", -0.3),  # likewise for "o"
        (4, "<blk>", -0.3),  # a possible deletion
        (4, "a", -0.3),  # a possible substitution
        (4, "a", 3.0),  # The greedy path is "ga", which is outside the vocabulary.
        (7, "x", -1.0),  # a possible insertion
    ],
)
def test_acoustic_costs_sum_to_the_ctc_loss(frame, unit, score):
    compiler = build_letter_compiler()
    scores, lengths = create_frame_scores(compiler, "_gg_o____")
    scores[0, frame, compiler.outputs.index(unit)] = score
    decoder = Decoder(compiler, open_vocabulary=False, lattice_beam=0)
    (lattice,) = decoder.lattices(scores, lengths)
    targets = torch.tensor([[compiler.outputs.index(letter) for letter in "go"]])
    expected = torch.nn.functional.ctc_loss(
        scores.log_softmax(2).transpose(0, 1), targets, lengths, [2], compiler.lexicon.blank, "sum"
    )
    assert lattice.table.acoustic_cost.sum() == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("hotwords", [None, {"cat": 50}])
def test_mismatched_word_without_a_competitor_has_a_low_confidence(hotwords):
    compiler = build_letter_compiler()
    decoder = Decoder(compiler.with_grammar(["the cat sat"]), hotwords=hotwords, beam=math.inf)
    (lattice,) = decoder.lattices(*create_spike_scores(compiler, "the hog sat", 12.0))
    assert replace(lattice, calibration=None).best_path().confidences == pytest.approx([1, 1, 1])
    first, second, third = lattice.best_path().confidences
    assert second < 0.1 < 0.9 < min(first, third)


@pytest.mark.parametrize("peak_logit", [0.0, 12.0])
def test_grammar_has_a_low_confidence_on_uniform_scores_and_silence(peak_logit):
    compiler = build_letter_compiler()
    decoder = Decoder(compiler.with_grammar(["home"]), beam=math.inf)
    (best,) = decoder.best_paths(*create_frame_scores(compiler, "_" * 100, peak_logit))
    assert best.words == ["home"]
    assert best.confidences[0] < 0.1


def test_confidences_of_homophones_sum_to_at_most_one():
    lexicon = Lexicon({"to": [["t", "u"]], "two": [["t", "u"]], "too": [["t", "u"]]})
    compiler = GraphCompiler.from_texts(["to"], lexicon=lexicon)
    lm = NgramLM.estimate([["to"]] * 6 + [["two"]] * 3 + [["too"]], 1)
    (lattice,) = Decoder(compiler, lm).lattices(*create_spike_scores(compiler, "tu"))
    confidences = [hypothesis.confidences[0] for hypothesis in lattice.nbest(3)]
    assert confidences == sorted(confidences, reverse=True)
    assert 0.5 < sum(confidences) <= 1


@pytest.mark.parametrize("topology", ["ctc", "hmm", "chain"])
def test_flat_scores_without_a_competitor_have_a_high_confidence(topology):
    lexicon = Lexicon({"go": [["g", "o"]], "stay": [["s", "t", "e"]]})
    compiler = GraphCompiler.from_texts(["go", "stay"], lexicon=lexicon, topology=topology)
    units = [compiler.outputs.index(unit) for unit in "ste"]
    frames = [unit + (topology == "chain" and i > 0) for unit in units for i in range(4)]
    scores = 3 * torch.eye(compiler.num_outputs)[None, frames]
    (best,) = Decoder(compiler).best_paths(scores, [12])
    assert best.words == ["stay"]
    assert best.confidences[0] > 0.95


def test_completed_word_of_a_partial_hypothesis_is_uncertain():
    compiler = build_letter_compiler()
    decoder = Decoder(compiler, LM, open_vocabulary=False)
    (best,) = decoder.best_paths(*create_frame_scores(compiler, "go h"))
    assert (best.text, best.partial) == ("go home", True)
    assert best.confidences[1] < 0.6 < 0.95 < best.confidences[0]


@pytest.mark.parametrize("seed", range(3))
def test_confidences_are_independent_of_the_call_and_of_score_offsets(seed, tmp_path):
    compiler = build_letter_compiler()
    scores, lengths = create_noisy_scores(compiler, "we walked among the cats", seed)
    weights = Calibration(lm_weight=-0.5)
    decoder = Decoder(compiler, LM, calibration=weights)
    expected = decoder.best_paths(scores, lengths)[0].confidences
    assert max(expected) - min(expected) > 0.05
    ((lattice, rescored),) = TwoPassDecoder(compiler, LM, LM, calibration=weights)(scores, lengths)
    offsets = 100 * torch.randn(1, lengths[0], 1)
    for hypothesis in (
        lattice.best_path(),
        lattice.nbest(3)[0],
        lattice.with_scales(lm_scale=0.2).best_path(lm_scale=1),
        rescored.best_path(),
        decoder.best_paths(scores + offsets, lengths)[0],
        Decoder(compiler.scaled(0.25), LM, calibration=weights).best_paths(4 * scores, lengths)[0],
    ):
        assert hypothesis.confidences == pytest.approx(expected, abs=1e-4)

    lattice.write_slf(tmp_path / "a.slf")
    posteriors = replace(lattice, calibration=None).best_path().confidences
    assert Lattice.read_slf(tmp_path / "a.slf").best_path().confidences == pytest.approx(posteriors)


@pytest.mark.parametrize("weights", [[1.0], "abcdef", 0.5, [0, 0, 0, 0, 0, math.nan]])
def test_invalid_calibration_is_rejected(compiler, weights):
    with pytest.raises(ValueError, match="calibration"):
        Decoder(compiler, calibration=weights)


def test_words_are_correct_if_all_their_symbols_match():
    words = [["a"], ["x"], ["c"], ["c"], ["e"]]
    assert calibration.mark_correct_words(list("abcce"), words).tolist() == [1, 0, 1, 1, 1]
    words = [list("ab"), list("cx"), list("e")]
    assert calibration.mark_correct_words(list("abcde"), words).tolist() == [1, 0, 1]
    assert calibration.mark_correct_words([], [["a"]]).tolist() == [0]
    assert calibration.mark_correct_words(["a"], []).tolist() == []


def test_nce_follows_the_nist_definition():
    confidences, is_correct = np.array([0.9, 0.8, 0.6, 0.3]), np.array([True, True, True, False])
    max_entropy = -3 * math.log2(0.75) - math.log2(0.25)
    expected = (max_entropy + math.log2(0.9 * 0.8 * 0.6 * 0.7)) / max_entropy
    assert calibration.compute_nce(confidences, is_correct) == pytest.approx(expected)
    assert calibration.compute_nce(confidences[:3], is_correct[:3]) is None


def generate_features(word_count):
    features = np.random.default_rng(0).normal(0, 3, (word_count, len(Calibration())))
    features[:, 0] = 1
    return features


def test_fit_recovers_the_weights_that_generated_many_words():
    expected, features = Calibration(0.5, 0.2, 0.6, 0.0, -0.1, -0.4), generate_features(50_000)
    probabilities = torch.tensor(features @ expected).sigmoid().numpy()
    is_correct = np.random.default_rng(1).random(len(features)) < probabilities
    assert calibration.fit_calibration(features, is_correct) == pytest.approx(expected, abs=0.04)


@pytest.mark.parametrize(("word_count", "is_correct"), [(3, True), (1, False), (5000, True)])
def test_fit_to_words_of_one_class_still_separates_words(word_count, is_correct):
    compiler = build_letter_compiler()
    decoder = Decoder(compiler.with_grammar(["the cat"]), beam=math.inf)
    scores = create_spike_scores(compiler, "the hog", 12.0)
    (lattice,) = decoder.lattices(*scores)
    (arcs,), _ = lattice.best_arcs_at([(1, 0)])
    features = lattice.compute_word_features(arcs)[[0] * word_count]
    decoder.calibration = calibration.fit_calibration(features, np.full(word_count, is_correct))
    matched, mismatched = decoder.best_paths(*scores)[0].confidences
    assert mismatched < 0.1 < 0.9 < matched


def test_cross_validated_confidence_is_independent_of_its_own_utterance():
    features, is_correct = generate_features(40), np.arange(40) % 3 > 0
    before = calibration.cross_validate_confidences(features, is_correct, [4] * 10)
    is_correct[:4] ^= True
    after = calibration.cross_validate_confidences(features, is_correct, [4] * 10)
    assert (before[:4] == after[:4]).all()
    assert (before[8:] != after[8:]).all()
