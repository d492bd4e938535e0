import itertools
import math
import random

import numpy as np
import pytest
import torch
from synthetic_scores import build_letter_compiler, create_frame_scores, create_spike_scores

from lfmmi_plugin import GraphCompiler, Lexicon, LFMMILoss, align
from lfmmi_plugin.alignment import word_confidence

WORDS = ["we", "walk", "home", "the", "cat", "sat", "go", "i", "am", "here", "among", "a"]


def compute_confidences(compiler, scores, text):
    return align(compiler, scores, [scores.shape[1]], [text])[0].confidences


@pytest.mark.parametrize("seed", range(5))
def test_the_confidence_of_one_word_matches_enumeration(seed):
    """With scores as peaked as these, the window is the utterance and the LM has no part."""
    compiler = GraphCompiler.from_texts(["x"], lexicon=Lexicon({"x": [["a", "b"], ["b"]]}))
    noise = torch.randn(5, 3, generator=torch.Generator().manual_seed(seed)).double()
    log_posteriors = (5 * torch.eye(3)[[0, 1, 1, 2, 0]] + noise / 2).log_softmax(dim=1)
    evidence = sum(
        log_posteriors[range(5), path].sum().exp().item()
        for path in itertools.product(range(3), repeat=5)
        if [unit for unit, _ in itertools.groupby(path) if unit] in ([1, 2], [2])
    )
    entropy = -(log_posteriors.exp() * log_posteriors).sum().item()
    feature = math.asinh(math.log(evidence / (1 - evidence)) / (3 + 2 * entropy + 2 / 2))
    logit = np.dot(word_confidence.WEIGHTS, [feature, 1])
    (confidence,) = compute_confidences(compiler, log_posteriors[None], "x")
    assert math.log(confidence / (1 - confidence)) == pytest.approx(logit, abs=1e-4)


@pytest.mark.parametrize("peak_logit", [4.0, 12.0])
@pytest.mark.parametrize("grammar", [False, True])
def test_no_word_is_confident_in_silence(grammar, peak_logit):
    text, compiler = "thank you for watching a", build_letter_compiler()
    compiler = compiler.with_grammar([text]) if grammar else compiler
    scores, lengths = create_frame_scores(compiler, "_" * 100, peak_logit)
    word_scores = LFMMILoss(compiler)(scores, lengths, [text]).word_scores()
    assert [(x.word, x.heard) for x in word_scores] == [(word, "") for word in text.split()]
    assert max(x.confidence for x in word_scores) < 0.5


@pytest.mark.parametrize("seed", range(20))
def test_unspoken_words_are_low_wherever_they_stand(seed):
    rng, compiler = random.Random(seed), build_letter_compiler()
    spoken = rng.sample(WORDS[:9], 5)
    scores, _ = create_spike_scores(compiler, " ".join(spoken) + "______")
    index = rng.randint(0, len(spoken))
    extra = rng.choices(["buy", "of", "up"], k=rng.randint(1, 2))
    text = " ".join([*spoken[:index], *extra, *spoken[index:]])
    confidences = np.array(compute_confidences(compiler, scores, text))
    assert confidences[index : index + len(extra)].max() < 0.1
    assert np.delete(confidences, range(index, index + len(extra))).min() > 0.9


def test_an_unspoken_word_does_not_move_the_times_of_other_words():
    compiler = build_letter_compiler()
    scores, lengths = create_spike_scores(compiler, "the cat sat ")
    clean, wrong = align(compiler, scores[[0, 0]], lengths * 2, ["the cat sat", "the the cat sat"])
    pairs = zip(wrong.times, wrong.confidences, strict=True)
    assert [span for span, confidence in pairs if confidence > 0.5] == clean.times


def test_a_word_that_is_split_in_two_is_flagged():
    compiler = build_letter_compiler()
    scores, _ = create_spike_scores(compiler, "alive today ")
    assert np.round(compute_confidences(compiler, scores, "a live to day")).tolist() == [0, 1, 0, 1]


def test_errors_are_located_in_a_long_transcript():
    compiler, spoken = build_letter_compiler(), random.Random(0).choices(WORDS, k=400)
    scores, lengths = create_spike_scores(compiler, " ".join(spoken))
    words = ["buy" if index % 37 == 0 else word for index, word in enumerate(spoken)]
    word_scores = LFMMILoss(compiler)(scores, lengths, [" ".join(words)]).word_scores()
    assert [x.heard for x in word_scores] == spoken
    assert all(x.end <= y.start for x, y in itertools.pairwise(word_scores))


def test_a_mismatch_counts_less_where_the_network_is_unsure():
    compiler = build_letter_compiler()
    clear_scores, _ = create_spike_scores(compiler, "the cat ", peak_logit=14.0)
    unsure_scores = clear_scores.clone()
    for frame in 8, 9:  # The odds of "h" against "c" stay as they are.
        unsure_scores[0, frame, [compiler.outputs.index(x) for x in "bdfgkp"]] = 0.0
    clear, unsure = (
        compute_confidences(compiler, x, "the hat")[1] for x in (clear_scores, unsure_scores)
    )
    assert clear < 0.2 < 0.4 < unsure


def test_a_network_that_relies_on_its_denominator_is_judged_with_it():
    """Each token ties with units that never occur in the LM, as after LF-MMI alone."""
    compiler = build_letter_compiler(["the cat sat", "the hat sat"] * 200, order=1)
    scores, _ = create_spike_scores(compiler, "the cat sat ", peak_logit=14.0)
    for parity, letters in enumerate(["bdfgj", "kqxyz"]):
        scores[0, parity::2, [compiler.outputs.index(x) for x in letters]] = 0.0
    assert min(compute_confidences(compiler, scores, "the cat sat")) > 0.9
    first, wrong, last = compute_confidences(compiler, scores, "the hat sat")
    assert wrong < 0.5 < min(first, last)


@pytest.mark.parametrize("topology", ["ctc", "hmm", "chain"])
def test_the_end_token_and_silence_do_not_lower_a_confidence(topology):
    lexicon = Lexicon({"go": [["G", "O"]], "no": [["N", "O"]]})
    compiler = GraphCompiler.from_texts(
        ["go no"], lexicon=lexicon, topology=topology, silence="SIL", end_token=True
    )
    scores, _ = create_frame_scores(compiler, ["SIL", *"GO", "SIL", *"NO", "SIL", "<eou>"])
    assert min(compute_confidences(compiler, scores, "go no")) > 0.99
    right, wrong = compute_confidences(compiler, scores, "go go")
    assert wrong < 0.2 < 0.99 < right
