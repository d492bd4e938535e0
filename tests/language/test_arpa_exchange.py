"""ARPA interoperability with other toolkits."""

import math

import numpy as np
import pytest
import torch

from lfmmi_plugin import Decoder, GraphCompiler, NgramLM

LN_10 = math.log(10)
UNK = "-1.5\t<unk>\t0"


def build_arpa_text(unigrams=(UNK,), bigrams=()):
    unigram_lines = ["0\t<s>\t-0.5", "-1\t</s>\t0", "-0.7\tgo\t-0.2", *unigrams]
    bigram_lines = ["-0.2\t<s> go", "-0.1\tgo </s>", *bigrams]
    lines = [
        "\\data\\",
        f"ngram 1={len(unigram_lines)}",
        f"ngram 2={len(bigram_lines)}",
        "",
        "\\1-grams:",
        *unigram_lines,
    ]
    return "\n".join([*lines, "", "\\2-grams:", *bigram_lines, "", "\\end\\", ""])


# Each value is (file content, sentence, expected log10 probability).
EDGE_CASE_FILES = {
    "repeated end": (build_arpa_text(["-2\t</s>\t-0.5"]), [], -1.5),
    "repeated word": (build_arpa_text(["-2\tgo\t-0.9", "-3\tup"]), ["go", "up"], -4.4),
    "repeated unk": (build_arpa_text([UNK, "-2\t<unk>\t-0.9"]), ["zebra"], -4.4),
    "repeated bigram": (build_arpa_text(bigrams=["-0.9\t<s> go"]), ["go"], -0.3),
    "control characters": (build_arpa_text(["-3\ta\0\x1c\x85\xa0"]), ["a\0\x1c\x85\xa0"], -4.5),
    "vertical tab": (
        build_arpa_text(["-3\t\v\t-0.1", "-3\ta\fb"], ["-1\tgo \v"]),
        ["go", "\v"],
        -2.3,
    ),
    "blank form feeds": (build_arpa_text().replace("\n\n", "\n\f\v\n"), ["go"], -0.3),
    "unk in two cases": (build_arpa_text(bigrams=["-0.3\tgo <UNK>"]), ["go", "zebra"], -1.5),
    "unk in a bigram only": (build_arpa_text([], ["-0.3\tgo <unk>"]), ["zebra"], -101.5),
    "more in a count": (build_arpa_text().replace("1=4", "1=+4 words"), ["go"], -0.3),
}


def compute_kenlm_score(path, words):
    kenlm = pytest.importorskip("kenlm")
    model, state, total = kenlm.Model(str(path)), kenlm.State(), 0.0
    model.BeginSentenceWrite(state)
    for word in *words, "</s>":
        total += model.BaseScore(state, word, state := kenlm.State())
    return total


@pytest.mark.parametrize("name", EDGE_CASE_FILES)
def test_edge_case_files_match_expected_scores(write, tmp_path, name):
    text, words, expected = EDGE_CASE_FILES[name]
    lm = NgramLM.from_arpa(write(text))
    lm.to_arpa(tmp_path / "again")
    for model in lm, NgramLM.from_arpa(tmp_path / "again"):
        assert model.score(words) / LN_10 == pytest.approx(expected)


@pytest.mark.kenlm
@pytest.mark.parametrize("name", sorted(EDGE_CASE_FILES.keys() - {"control characters"}))
def test_kenlm_matches_expected_scores(write, name):
    """The control-character case is excluded: kenlm cannot look up a word with a NUL byte."""
    text, words, expected = EDGE_CASE_FILES[name]
    assert compute_kenlm_score(write(text), words) == pytest.approx(expected)


def test_control_and_non_utf8_words_do_not_affect_decoding(write):
    text = build_arpa_text(["-3\t\v", "-3\t\0", "-3\té\t-1", "-3\tà"], ["-1\té à"]).encode(
        "latin-1"
    )
    with pytest.warns(UserWarning, match=r"file\.txt:11: 2 word\(s\), such as \\xe9, are not UTF"):
        lm = NgramLM.from_arpa(write(text))
    assert lm.score([r"\xe9", r"\xe0"]) / LN_10 == pytest.approx(-5.5)
    compiler = GraphCompiler.from_texts(["go"])
    unit_indices = [compiler.outputs.index(unit) for unit in ("g", "o", "<space>")]
    scores = (20 * torch.eye(compiler.num_outputs)[unit_indices]).log_softmax(1)
    assert Decoder(compiler, lm).best_paths(scores[None], [3])[0].text == "go"


def test_minus_99_is_probability_zero(write):
    lm = NgramLM.from_arpa(
        write(build_arpa_text(["-99.0000\tup", "-1\ton\t-99", "-99.9\tin"], ["-1\tgo up"]))
    )
    assert lm.score(["up"]) == lm.score(["on"]) == -math.inf
    assert lm.score(["go", "up"]) / LN_10 == pytest.approx(-2.2)
    assert lm.score(["in"]) / LN_10 == pytest.approx(-101.4)


def build_extreme_value_lm():
    scores = np.array([-np.inf, -1, -np.inf, -99 * LN_10, -1, -1])
    backoffs = np.array([-1, 0, 0, 0, -np.inf, -99 * LN_10])
    bigrams = [[0, 2], [4, 1], [3, 3]], [-1, -2, -np.inf], np.zeros(3)
    return NgramLM(["<S>", "</S>", *"abcd"], [(np.c_[:6], scores, backoffs), bigrams])


def build_lm_without_bos(words):
    num_words = len(words) + 1
    return NgramLM(
        [*words, "</s>"], [(np.c_[:num_words], [-math.log(num_words)] * num_words, [0] * num_words)]
    )


GRAMMAR = {"a b": 1, "a": 2, "c d": 1, "a b c a": 1}
MODELS = {
    "extreme": build_extreme_value_lm,
    "grammar": lambda: GraphCompiler.from_grammar(GRAMMAR).word_lm,
    "unigram": lambda: NgramLM.estimate([list("abcd")], 1),
    "empty orders": lambda: NgramLM.estimate([["a"]], 5, vocabulary=list("bcd")),
    "no start": lambda: build_lm_without_bos(list("abcd")),
}
SENTENCES = [[], [*"abca"], *([x] for x in "abcd"), *([x, y] for x in "abcd" for y in "abcd")]


@pytest.mark.parametrize("name", MODELS)
def test_round_trip_preserves_structure_and_scores(tmp_path, name):
    (lm := MODELS[name]()).to_arpa(tmp_path / "lm")
    reloaded = NgramLM.from_arpa(tmp_path / "lm")
    assert (reloaded.order, reloaded.is_grammar) == (lm.order, name == "grammar")
    assert [len(x.scores) for x in reloaded.ngrams()[1:]] == [
        len(x.scores) for x in lm.ngrams()[1:]
    ]
    assert [*map(reloaded.score, SENTENCES)] == pytest.approx([*map(lm.score, SENTENCES)], abs=1e-7)


@pytest.mark.kenlm
@pytest.mark.parametrize("name", MODELS)
def test_kenlm_scores_match_on_written_files(tmp_path, name):
    (lm := MODELS[name]()).to_arpa(tmp_path / "lm")
    for words in SENTENCES:  # KenLM reads -99 literally, not as probability 0.
        expected, actual = compute_kenlm_score(tmp_path / "lm", words), lm.score(words) / LN_10
        assert max(expected, -99) == pytest.approx(max(actual, -99), abs=1e-5)


def test_to_arpa_rejects_word_with_space(tmp_path):
    with pytest.raises(ValueError, match="cannot store the word 'new york'"):
        build_lm_without_bos(["new york"]).to_arpa(tmp_path / "lm")


def test_constructor_rejects_missing_unigram():
    with pytest.raises(ValueError, match="exactly one 1-gram"):
        NgramLM(["</s>", "a"], [(np.zeros((2, 1), int), np.zeros(2), np.zeros(2))])
