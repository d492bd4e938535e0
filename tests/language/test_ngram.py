import bz2
import gzip
import itertools
import json
import math
import pickle
import random
import tracemalloc
import unicodedata
from collections import Counter

import numpy as np
import pytest
from language_cases import ARPA
from oracles import BackoffLMOracle, generate_random_arpa

from lfmmi_plugin import NgramLM
from lfmmi_plugin.language import counting
from lfmmi_plugin.language.trie import ROOT, advance_lm_states


def compute_log10_score(lm, text):
    return lm.score(text.split()) / math.log(10)


@pytest.mark.parametrize("order", [1, 2, 3, 5])
@pytest.mark.parametrize("seed", range(4))
def test_scores_match_backoff_oracle_after_round_trips(write, tmp_path, order, seed):
    rng = random.Random(seed)
    text = generate_random_arpa(rng, "abc", order, density=0.05 + 0.25 * seed)
    lm = NgramLM.from_arpa(write(text))
    lm.to_arpa(tmp_path / "again.arpa.gz")
    models = lm, NgramLM.from_arpa(tmp_path / "again.arpa.gz"), pickle.loads(pickle.dumps(lm))
    for _ in range(50):
        words = rng.choices("abc", k=rng.randrange(8))
        expected = math.log(BackoffLMOracle(text).compute_prefix_probability([*words, "</s>"]))
        assert [model.score(words) for model in models] == pytest.approx([expected] * 3)


def test_public_models_match_expected_scores(data):
    for name, expected in json.loads((data / "arpa/expected.json").read_text())["files"].items():
        lm = NgramLM.from_arpa(data / "arpa" / name)
        assert lm.order == expected["order"]
        for sentence in expected["sentences"]:
            assert compute_log10_score(lm, sentence["text"]) == pytest.approx(
                sentence["log10"], abs=1e-4
            )
        for text, cost in expected.get("origin_neg_ln", {}).items():
            assert compute_log10_score(lm, text) == pytest.approx(-cost / math.log(10), abs=1e-4)
        for case in expected.get("origin_per_word", []):
            state, actual = lm.start if case["bos"] else ROOT, []
            for word in case["words"]:
                (score,), (state,) = advance_lm_states(
                    lm.trie, np.array([state]), np.array([lm.index_or_unk(word)])
                )
                actual.append(score / math.log(10))
            assert actual == pytest.approx(case["log10"], abs=1e-4)


FILE_VARIANTS = {
    "clean": ARPA,
    "windows": "\ufeff" + ARPA.replace("\n", "\r\n"),
    "old mac": ARPA.replace("\n", "\r"),
    "spaces": ARPA.replace("\t", "   ").replace("\n", " \n").replace("=", "= "),
    "no blank lines": ARPA.replace("\n\n", "\n").rstrip(),
    "preamble": b"It starts with \\data\\\nngram 1=nr\n\\1-grams:\n" + b"\xa9\n" + ARPA.encode(),
    "comments": ARPA.replace("\n-1\t", "\n# the end\n-1\t").replace("2=1", "2=1 # bigrams"),
    "decomposed": unicodedata.normalize("NFD", ARPA),
    "upper-case markers": ARPA.replace("s>", "S>"),
    "an empty order": ARPA.replace("2=1\n", "2=1\nngram 3=0\n"),
    "gzip": gzip.compress(ARPA.encode()),
    "bzip2": bz2.compress(ARPA.encode()),
}


@pytest.mark.parametrize("name", FILE_VARIANTS)
def test_encoding_and_layout_variants_parse(write, name):
    assert compute_log10_score(
        NgramLM.from_arpa(write(FILE_VARIANTS[name])), "bé a"
    ) == pytest.approx(-2.55284)


@pytest.mark.parametrize(
    "number",
    ["-1.5e-05", "-2E+1", "-.5", "+0.25", "-3.", "-inf", "-1e-300", "-0.12345678901234567"],
)
def test_number_formats_parse(write, number):
    lm = NgramLM.from_arpa(write(ARPA.replace("-1\t</s>", f"{number}\t</s>")))
    assert compute_log10_score(lm, "") == pytest.approx(float(number), rel=1e-15, abs=0)


def test_words_differing_in_one_byte_stay_distinct(tmp_path):
    words = ["a" * i + "b" + "a" * j for i in range(25) for j in range(25)]
    lm = NgramLM.estimate([words, words[::3]], 2)
    lm.to_arpa(tmp_path / "lm.arpa")
    assert NgramLM.from_arpa(tmp_path / "lm.arpa").score(words) == pytest.approx(lm.score(words))


def test_multi_block_file_parses_with_correct_line_numbers(write):
    words = [f"word{i}" for i in range(150_000)]
    lines = "".join(f"-{1 + i % 7}\t{word}\n" for i, word in enumerate(["</s>", *words]))
    text = f"\\data\\\nngram 1=150001\n\\1-grams:\n{lines}\\end\\\n"
    assert compute_log10_score(NgramLM.from_arpa(write(text)), "word149999") == pytest.approx(-6)
    with pytest.raises(ValueError, match=":150004: expected a log10"):
        NgramLM.from_arpa(write(text.replace("\tword149999", "x\tword149999")))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not an ARPA model"),
        (ARPA.encode("utf-16"), "not an ARPA model in UTF-8"),
        ("iARPA\n\n" + ARPA, ":1: .*compile-lm"),
        (ARPA.replace("-1\t", "1e308\t"), ":7: .*'1e308'"),
        (ARPA.replace("\\end\\", ""), ":12: .*truncated"),
        (gzip.compress(ARPA.encode())[:-20], "truncated"),
        (ARPA.replace("1=4", "1=5"), ":11: .*declares 5 1-grams but 4"),
        (ARPA.replace("ngram 2=1\n", ""), ":10: found .2-grams"),
        (ARPA.replace("ngram 2=1", "ngram two"), ":3: expected 'ngram 2=COUNT'"),
        (ARPA.replace("-0.69897\ta", "-0,69897\ta"), ":8: .*'-0,69897'"),
        (ARPA.replace("-0.69897\ta", "nan\ta"), ":8: .*'nan'"),
        (ARPA.replace("bé </s>", "bé"), ":12: .*2 word"),
        (ARPA.replace("bé </s>", "c </s>"), ":12: 'c' is not among the 1-grams"),
        (ARPA.replace("</s>", "end"), "no 1-gram </s>"),
    ],
)
def test_malformed_files_are_rejected(write, content, message):
    with pytest.raises(ValueError, match=f"file.txt.*{message}"):
        NgramLM.from_arpa(write(content))


def test_sentence_markers_are_not_scored_twice(write):
    assert compute_log10_score(NgramLM.from_arpa(write(ARPA)), "<s> bé a </s>") == pytest.approx(
        -2.55284
    )


def test_missing_file_raises(tmp_path):
    with pytest.raises(ValueError, match=r"absent\.arpa: the file does not exist"):
        NgramLM.from_arpa(tmp_path / "absent.arpa")


def test_oov_word_scores_as_unk_or_raises(write):
    assert compute_log10_score(
        NgramLM.from_arpa(write(ARPA.replace("\ta\n", "\t<UNK>\n"))), "bé zebra"
    ) == (pytest.approx(-2.55284))
    with pytest.raises(ValueError, match="'zebra' is not in the language model"):
        NgramLM.from_arpa(write(ARPA)).score(["zebra"])


def generate_random_corpus(num_sentences):
    rng = random.Random(num_sentences)
    return [
        rng.choices("abcde", [16, 8, 4, 2, 1], k=rng.randrange(7)) for _ in range(num_sentences)
    ]


@pytest.mark.parametrize("order", [1, 2, 3, 6])
@pytest.mark.parametrize(
    "corpus", [[], [[]], [["a"]], [["a"]] * 9, *map(generate_random_corpus, [3, 200])]
)
def test_estimates_are_normalised(tmp_path, order, corpus):
    NgramLM.estimate(corpus, order, vocabulary=list("abcdef")).to_arpa(tmp_path / "lm.arpa")
    model = BackoffLMOracle((tmp_path / "lm.arpa").read_text())
    for history in [*model.ngrams, *itertools.product("af", repeat=2)]:
        probabilities = [model.compute_probability(history, word) for word in [*"abcdef", "</s>"]]
        assert sum(probabilities) == pytest.approx(1, abs=1e-7)
        assert min(probabilities) > 0


@pytest.mark.parametrize("order", [1, 2, 3, 6])
@pytest.mark.parametrize("chunk_size", [1, 7, 1000])
def test_counts_do_not_depend_on_chunk_size(monkeypatch, order, chunk_size):
    monkeypatch.setattr(counting, "CHUNK_SIZE", chunk_size)
    rng = random.Random(order)
    sentences = [(0, *rng.choices(range(2, 9), k=rng.randrange(12)), 1) for _ in range(300)]
    counter = counting.NgramCounter(order)
    for start in range(0, 300, 60):
        counter.add_sentences(np.concatenate(sentences[start : start + 60]))
    # One of the ten words never occurs.
    new_word_ids = np.array([0, 1, *rng.sample(range(2, 10), 8)], np.int32)
    sentences = [tuple(new_word_ids[list(word_ids)]) for word_ids in sentences]
    lower_order_ngrams = [()]
    for n, level in enumerate(counter.build_sorted_counts(new_word_ids), 1):
        expected_counts = Counter(s[i : i + n] for s in sentences for i in range(len(s) - n + 1))
        ngrams = sorted(expected_counts) if n > 1 else [(word,) for word in range(10)]
        assert list(map(tuple, level.words)) == ngrams
        assert level.occurrences.tolist() == [expected_counts[word_ids] for word_ids in ngrams]
        assert [lower_order_ngrams[i] for i in level.history] == [
            word_ids[:-1] for word_ids in ngrams
        ]
        assert [lower_order_ngrams[i] for i in level.suffix] == [
            word_ids[1:] for word_ids in ngrams
        ]
        lower_order_ngrams = ngrams


def test_estimation_memory_is_constant_for_repeated_text():
    def measure_peak_memory(num_repeats):
        tracemalloc.start()
        NgramLM.estimate(itertools.repeat(list("abcdefgh" * 20), num_repeats), 3)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_memory(1)  # Trigger JIT compilation before measuring.
    assert measure_peak_memory(10_000) < 1.2 * measure_peak_memory(1000)


def test_kneser_ney_matches_worked_example():
    # a, b and </s> have continuation counts 1, 2 and 1. Discounts of 0.5 and 1 take half the mass.
    a, b, end = (0.5 / 4 + 0.5 / 3, 1 / 4 + 0.5 / 3, 0.5 / 4 + 0.5 / 3)
    expected = (0.5 / 2 + 0.5 * a) * (0.5 / 1 + 0.5 * b) * (1 / 2 + 0.5 * end)
    lm = NgramLM.estimate([["a", "b"], ["<s>", "b", "</s>"]], 2)
    assert lm.score(["a", "b"]) == pytest.approx(math.log(expected))


def test_estimated_discounts_match_worked_example():
    # Counts 1, 1, 1 (</s>), 2, 3 and 4 give Y = 0.6 and the discounts 0.6, 0.2 and 0.6.
    lm = NgramLM.estimate([list("abccdddeeee")], 1)
    uniform = (5 * 0.6 + 0.2) / 12 / 6
    assert lm.score(["c"]) == pytest.approx(math.log((1.8 / 12 + uniform) * (0.4 / 12 + uniform)))


@pytest.mark.parametrize(
    ("sentences", "order", "message"),
    [
        (["a b"], 2, "list of words"),
        ([["a b"]], 2, "white space"),
        ([["a", "</s>", "b"]], 2, "inside a sentence"),
        ([], 2, "at least one sentence"),
        ([["a"]], 0, "order"),
    ],
)
def test_invalid_estimation_arguments_are_rejected(sentences, order, message):
    with pytest.raises(ValueError, match=message):
        NgramLM.estimate(sentences, order)


@pytest.mark.parametrize("max_ngrams", [0, 7, 40, 150])
def test_pruned_model_is_normalised_for_every_history(max_ngrams, tmp_path):
    rng, words = random.Random(max_ngrams), list("abcdef")
    corpus = [rng.choices(words, [8, 4, 2, 1, 1, 1], k=6) for _ in range(60)]
    NgramLM.estimate(corpus, 4).prune(max_ngrams).to_arpa(tmp_path / "lm.arpa")
    pruned = BackoffLMOracle((tmp_path / "lm.arpa").read_text())
    assert sum(len(ngram) > 1 for ngram in pruned.ngrams) == max_ngrams
    for history in itertools.product(["<s>", *words], words, words):
        assert sum(
            pruned.compute_probability(history, word) for word in [*words, "</s>"]
        ) == pytest.approx(1, abs=1e-5)


def test_pruning_keeps_most_important_ngrams():
    rng = random.Random(0)
    corpus = [
        [*rng.choices("abcd", k=3), "new", "york", *rng.choices("abcd", k=3)] for _ in range(200)
    ]
    lm = NgramLM.estimate(corpus, 3)
    likelihoods = [sum(map(lm.prune(max_ngrams).score, corpus)) for max_ngrams in (0, 1, 10, 10**6)]
    assert likelihoods == sorted(likelihoods)
    assert [lm.words[i] for i in lm.prune(1).ngrams()[1].words[0]] == ["new", "york"]
