import itertools
import math
import random
from collections import defaultdict

import numpy as np
import pytest
import torch
from oracles import BackoffLMOracle, enumerate_curves, generate_random_arpa
from synthetic_scores import build_letter_compiler, build_subword_compiler, create_spike_scores
from word_lm_cases import WordLMCase

from lfmmi_plugin import GraphCompiler, Lexicon, LFMMILoss, NgramLM, align
from lfmmi_plugin.graphs import word_model

pytestmark = pytest.mark.filterwarnings(
    "ignore:Left out of the loss", "error:.*without word scores"
)

UNITS = ["<blk>", "a", "b"]
SPELLINGS = {"x": ("a",), "y": ("b",), "z": ("a", "b")}


def enumerate_suffix_max(frames, lm, tokens):
    """Compute C by its definition, from all labellings. A state is (token prefix, is blank)."""
    alphas, totals = [], []
    for t in range(1, len(frames) + 1):
        alpha = defaultdict(float)
        for path in itertools.product(range(3), repeat=t):
            prefix = tuple(UNITS[unit] for unit, _ in itertools.groupby(path) if unit)
            weight = math.exp(sum(frame[unit] for frame, unit in zip(frames, path, strict=False)))
            alpha[prefix, path[-1] == 0] += weight * lm.compute_prefix_probability(
                prefix, UNITS[1:]
            )
        alphas.append(alpha)
        totals.append(sum(alpha.values()))

    states = [max([(tokens, False), (tokens, True)], key=alphas[-1].__getitem__)]
    for alpha in alphas[-2::-1]:
        prefix, in_blank = states[0]
        sources = [states[0], (prefix, False)]
        if not in_blank:
            sources += [(prefix[:-1], True)]
            sources += [(prefix[:-1], False)] * (prefix[-2:-1] != prefix[-1:])
        weights = [alpha[x] / lm.compute_prefix_probability(x[0], UNITS[1:]) for x in sources]
        states.insert(0, sources[np.argmax(weights)])
    total = enumerate_curves(frames, UNITS, lm, {tokens})[0][-1]
    g = [0, *(math.log(a[s] / z) for a, s, z in zip(alphas, states, totals, strict=True))]
    return [max([*g[t:-1], total]) for t in range(len(g))]


@pytest.mark.parametrize("seed", range(30))
def test_word_scores_match_enumeration(seed, write):
    rng = random.Random(seed)
    arpa = generate_random_arpa(rng, UNITS[1:], order=rng.randint(1, 3))
    lexicon = Lexicon({word: [list(units)] for word, units in SPELLINGS.items()})
    compiler = GraphCompiler(lexicon, NgramLM.from_arpa(write(arpa)))
    words = rng.choice(["x y", "y z", "z x y", "x x", "y x y", "z"]).split()
    scores = 2 * torch.randn(1, 7, 3, generator=torch.Generator().manual_seed(seed)).double()
    tokens = tuple(unit for word in words for unit in SPELLINGS[word])
    suffix_max = enumerate_suffix_max(scores[0].tolist(), BackoffLMOracle(arpa), tokens)

    word_scores = LFMMILoss(compiler)(scores, [7], [" ".join(words)]).word_scores()
    assert [word_score.word for word_score in word_scores if word_score.word] == words
    cumulative_scores = np.cumsum([word_score.score for word_score in word_scores])
    assert cumulative_scores[-1] == pytest.approx(suffix_max[-1], abs=1e-6)
    for total, (previous_word, next_word) in zip(
        cumulative_scores, itertools.pairwise(word_scores), strict=False
    ):
        # A gap is attributed entirely to one adjacent word. The first frame of `next_word` may be
        # attributed to `previous_word`.
        start = int(next_word.start)
        boundaries = [int(previous_word.end)] * bool(previous_word.word) + [
            start,
            start + 1,
        ] * bool(next_word.word)
        assert min(abs(total - suffix_max[boundary]) for boundary in boundaries) < 1e-6


@pytest.mark.parametrize("seed", range(24))
def test_word_scores_sum_to_the_log_posterior_with_word_level_denominators(seed, tmp_path):
    case = WordLMCase(seed, tmp_path, frame_count=5)
    sentences = random.Random(seed).sample(case.sentences, 4)
    texts, scores = list(map(" ".join, sentences)), case.scores.expand(4, -1, -1)
    result = LFMMILoss(case.compiler)(scores, [5] * 4, texts)
    expected_curves = case.compute_expected_curves(5, sentences)
    aligned = align(case.compiler, scores, [5] * 4, texts)
    for row, words in enumerate(sentences):
        word_scores, posterior = result.word_scores(row), expected_curves[words][0]
        if not posterior:
            assert word_scores == []
            continue
        assert tuple(word_score.word for word_score in word_scores if word_score.word) == words
        assert max(word_score.score for word_score in word_scores) <= 0
        assert sum(word_score.score for word_score in word_scores) == pytest.approx(
            math.log(posterior), abs=1e-6
        )
        assert aligned[row].confidences == pytest.approx(
            [word_score.confidence for word_score in word_scores if word_score.word]
        )


def find_low_confidence_words(compiler, acoustic_units, text, **options):
    result = LFMMILoss(compiler, **options)(*create_spike_scores(compiler, acoustic_units), [text])
    word_scores = result.word_scores()
    assert sum(word_score.score for word_score in word_scores) == pytest.approx(
        result.log_posterior.item()
    )
    for word_score in word_scores:
        is_right = word_score.confidence > 0.99 and word_score.score > -0.1
        assert is_right or (word_score.confidence < 0.2 and word_score.score < -5)
    return [
        (word_score.word, word_score.heard)
        for word_score in word_scores
        if word_score.confidence < 0.5
    ]


@pytest.mark.parametrize("acoustic_scale", [1, 0.8])
@pytest.mark.parametrize(
    ("acoustic_units", "text", "expected"),
    [
        ("the cat sat ", "the cat sat", []),
        ("the cat sat ", "the home sat", [("home", "cat")]),
        ("the cat sat ", "the sat", [("", "cat")]),
        ("we walk home ", "walk home", [("", "we")]),
        ("we walk home ", "we walk", [("", "home")]),
        ("i am among cats ", "i am a cats", [("a", "among")]),
        ("go the tree ", "go tree", [("", "the")]),
        ("we ____ walk ", "we go walk", [("go", "")]),
        ("go home now we walk ", "so home now we talk", [("so", "go"), ("talk", "walk")]),
        ("go ", "", [("", "go")]),
    ],
)
def test_every_error_is_reported_with_its_hypothesis(
    acoustic_units, text, expected, acoustic_scale
):
    assert (
        find_low_confidence_words(
            build_letter_compiler(), acoustic_units, text, acoustic_scale=acoustic_scale
        )
        == expected
    )


def test_a_wrong_subword_is_not_attributed_to_the_previous_word():
    names = ["▁the", "▁c", "at", "▁home", "▁sat", *"▁thecasom"]
    compiler = build_subword_compiler(names, ["the cat sat", "the home"])
    acoustic_units = ["▁the", "▁c", "at", "▁sat"]
    assert find_low_confidence_words(compiler, acoustic_units, "the home sat") == [("home", "cat")]
    assert find_low_confidence_words(compiler, acoustic_units, "the sat") == [("", "cat")]


def test_phones_are_formatted_as_a_word_if_they_spell_one(compiler):
    assert find_low_confidence_words(compiler, "GONO", "go go") == [("go", "no")]
    assert find_low_confidence_words(compiler, "GOAO", "go no") == [("no", "/A O/")]


def test_errors_are_located_in_a_script_without_spaces():
    compiler = GraphCompiler.from_texts(["你好世界", "世界很好"])
    assert find_low_confidence_words(compiler, "你好世界", "你很世界") == [("很", "好")]


def test_a_word_that_the_network_writes_is_confident_whatever_the_lm_prefers():
    compiler = build_letter_compiler(["cat", *["cut"] * 20])
    scores, lengths = create_spike_scores(compiler, "cat ")
    scores[0, 2, compiler.outputs.index("u")] = -0.1
    (word,) = LFMMILoss(compiler)(scores, lengths, ["cat"]).word_scores()
    assert (word.heard, word.score < -2, word.confidence > 0.9) == ("cat", True, True)


def test_homophones_divide_their_score_without_lowering_other_words():
    lexicon = Lexicon({"go": [["G", "O"]], "two": [["T", "U"]], "too": [["T", "U"]]})
    compiler = GraphCompiler.from_grammar({"go two go": 3, "go too go": 1}, lexicon=lexicon)
    result = LFMMILoss(compiler)(*create_spike_scores(compiler, "GOTUGO"), ["go too go"])
    probabilities = [math.exp(word_score.score) for word_score in result.word_scores()]
    assert (math.prod(probabilities), probabilities[0]) == pytest.approx((0.25, 1))


def test_align_scores_an_out_of_grammar_text():
    compiler = build_letter_compiler().with_grammar(["go home"])
    (best,) = align(compiler, *create_spike_scores(compiler, "the cat sat "), ["the home sat"])
    assert np.round(best.confidences, 1).tolist() == [1, 0, 1]


def test_align_works_if_the_denominator_exceeds_the_state_limit(monkeypatch):
    compiler = build_letter_compiler(level="word")
    monkeypatch.setattr(word_model, "MAX_STATES", 1)
    with pytest.raises(ValueError, match="the limit is 1"):
        LFMMILoss(compiler)
    (best,) = align(compiler, *create_spike_scores(compiler, "the cat sat "), ["the home sat"])
    assert np.round(best.confidences, 1).tolist() == [1, 0, 1]


def test_custom_numerators_give_no_word_scores(compiler):
    numerators = [compiler.numerator("no").unweighted()]
    result = LFMMILoss(compiler)(
        *create_spike_scores(compiler, "NO"), ["go"], numerators=numerators
    )
    assert result.word_scores() == []


def test_a_missing_word_does_not_lower_its_neighbours():
    (best,) = align(
        build_letter_compiler(),
        *create_spike_scores(build_letter_compiler(), "the cat sat "),
        ["the sat"],
    )
    assert min(best.confidences) > 0.99


def test_word_times_match_align_and_an_invalid_row_is_rejected():
    scores, lengths = create_spike_scores(build_letter_compiler(), "go home ")
    result = LFMMILoss(build_letter_compiler(), frame_shift=0.02)(scores, lengths, ["go home"])
    (best,) = align(build_letter_compiler(), scores, lengths, ["go home"], frame_shift=0.02)
    assert [(word_score.start, word_score.end) for word_score in result.word_scores()] == best.times
    with pytest.raises(ValueError, match="below the batch size 1"):
        result.word_scores(1)


def test_an_utterance_without_frames_or_words_has_no_word_scores(compiler):
    result = LFMMILoss(compiler)(torch.zeros(2, 6, 5), [0, 6], [[2, 4], [2, 4]])
    assert result.word_scores(0) == result.word_scores(1) == []
    assert all(result.curves.plot(row)._repr_png_().startswith(b"\x89PNG") for row in (0, 1))
