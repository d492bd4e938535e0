import random

import pytest
import torch
from oracles import (
    BackoffLMOracle,
    assert_nearly_equal,
    assert_values_close,
    compute_bigram_curves,
    compute_log,
    generate_random_arpa,
)

from lfmmi_plugin import Graph, GraphCompiler, Lexicon, LFMMILoss, NgramLM, prefix_scores

pytestmark = pytest.mark.filterwarnings("ignore:Left out of the loss")


def build_identity_lexicon(names):
    return Lexicon({name: [[name]] for name in names})


@pytest.mark.parametrize("order", [2, 3, 4])
@pytest.mark.parametrize("density", [0.02, 0.2, 0.9])
def test_the_denominator_gives_each_sentence_its_probability_once(write, order, density):
    """Nine tokens make the back-off epsilon states several levels deep."""
    rng, names = random.Random(order), list("abcdefghi")
    arpa = generate_random_arpa(rng, [*names, "unused"], order, density)
    compiler = GraphCompiler(build_identity_lexicon(names), NgramLM.from_arpa(write(arpa)))
    sentences = [rng.choices(range(1, 10), k=6) for _ in range(100)]
    paths = torch.tensor(
        [[unit for token in sentence for unit in (token, 0)] for sentence in sentences]
    )
    scores = torch.nn.functional.one_hot(paths, 10).double().log()
    lm = BackoffLMOracle(arpa)
    expected = [
        compute_log(
            lm.compute_prefix_probability(
                [*(names[token - 1] for token in sentence), "</s>"], names
            )
        )
        for sentence in sentences
    ]
    assert_nearly_equal(prefix_scores(scores, [12] * 100, compiler.denominator).total, expected)


@pytest.mark.parametrize("seed", range(12))
def test_curves_match_the_oracle_with_a_single_unit(write, seed):
    arpa = generate_random_arpa(random.Random(seed), ["a"], 2, density=0.7)
    compiler = GraphCompiler(build_identity_lexicon("a"), NgramLM.from_arpa(write(arpa)))
    scores = torch.randn(1, 6, 2).double()
    expected = compute_bigram_curves(
        scores[0], compiler.lexicon.units, BackoffLMOracle(arpa), ["a", "a"]
    )
    assert_nearly_equal(LFMMILoss(compiler)(scores, [6], ["a a"]).curves.ended[0], expected[0])


def test_the_denominator_grows_with_the_ngrams_rather_than_with_units_squared():
    rng, names = random.Random(0), [f"u{i}" for i in range(3000)]
    texts = [" ".join(rng.choices(names, k=10)) for _ in range(2000)]
    compiler = GraphCompiler.from_texts(texts, lexicon=build_identity_lexicon(names))
    assert len(compiler.denominator.arcs.src) < 3000**2 / 50


def test_curves_match_the_float64_oracle_with_many_units(tmp_path):
    rng, names = random.Random(0), [f"u{i}" for i in range(40)]
    texts = [" ".join(rng.choices(names[:30], k=10)) for _ in range(30)]
    compiler = GraphCompiler.from_texts(texts, lexicon=build_identity_lexicon(names))
    compiler.token_lm.to_arpa(tmp_path / "lm.arpa")
    lm = BackoffLMOracle((tmp_path / "lm.arpa").read_text())
    scores = 4 * torch.randn(1, 20, 41).double()
    expected = compute_bigram_curves(scores[0], compiler.lexicon.units, lm, ["u3", "u3", "u39"])
    assert_nearly_equal(
        LFMMILoss(compiler)(scores, [20], ["u3 u3 u39"]).curves.ended[0], expected[0]
    )


def test_ambiguous_spellings_count_once():
    """40 copies of "x" spell 40 to 80 tokens in 2**40 ways, and each length counts once."""
    lexicon = Lexicon({"x": [["a"], ["a", "a"]], "y": [["a"]]})
    compiler = GraphCompiler.from_texts(["x x"], lexicon=lexicon)
    scores = torch.randn(1, 200, 2).double()
    graphs = [compiler.numerator("y " * count) for count in range(40, 81)]
    totals_by_length = prefix_scores(scores.expand(41, -1, -1), [200] * 41, graphs).total
    combined_total = prefix_scores(scores, [200], [compiler.numerator("x " * 40)]).total
    assert_nearly_equal(combined_total[0], totals_by_length.logsumexp(dim=0))


def test_from_texts_counts_every_pronunciation():
    lm = GraphCompiler.from_texts(["a", "a"], lexicon=Lexicon({"a": [["X"], ["Y"]]})).token_lm
    assert lm.score(["X"]) == pytest.approx(lm.score(["Y"]))


def test_from_texts_cycles_through_silence_and_separator_variants():
    lm = GraphCompiler.from_texts(["a b"] * 800, silence="S", order=3).token_lm
    variants = ["Sa_Sb_S", "a_b", "Sa__Sb_S", "a_b", "Sa_Sb_S", "_a_b", "Sa_Sb_S", "a_b"]
    token_sequences = [
        ["<space>" if unit == "_" else unit for unit in variant] for variant in variants
    ]
    expected = NgramLM.estimate(token_sequences * 100, 3)
    assert lm.words == expected.words
    assert all(
        (actual_array == expected_array).all()
        for actual_array, expected_array in zip(lm.trie, expected.trie, strict=True)
    )


def test_from_texts_defaults_to_a_character_lexicon():
    compiler = GraphCompiler.from_texts(text for text in ["ab", "b a"])
    assert compiler.lexicon.units == ["<blk>", "<space>", "a", "b"]
    assert compiler.num_outputs == 4
    assert isinstance(compiler.numerator("baba"), Graph)


def test_a_unit_missing_from_the_token_lm_maps_to_unk_or_raises():
    lexicon, sentences = build_identity_lexicon("abc"), [["a", "b"]]
    with pytest.raises(ValueError, match="lacks 1 of the lexicon's units: 'c'"):
        GraphCompiler(lexicon, NgramLM.estimate(sentences, 2))
    with pytest.warns(UserWarning, match="'c'.*<unk>"):
        unk_compiler = GraphCompiler(lexicon, NgramLM.estimate(sentences, 2, vocabulary=["<unk>"]))
    explicit_compiler = GraphCompiler(lexicon, NgramLM.estimate(sentences, 2, vocabulary=["c"]))
    scores = torch.randn(1, 5, 4)
    assert_nearly_equal(
        *(
            LFMMILoss(compiler)(scores, [5], ["a c"]).log_posterior
            for compiler in (unk_compiler, explicit_compiler)
        )
    )


def test_from_texts_rejects_invalid_arguments():
    with pytest.raises(ValueError, match="list of transcripts"):
        GraphCompiler.from_texts("one text")
    with pytest.raises(ValueError, match="topology"):
        GraphCompiler.from_texts(["a"], topology="ring")
    with pytest.raises(ValueError, match="must be a Lexicon"):
        GraphCompiler.from_texts(["a"], lexicon="lexicon.txt")
    with pytest.raises(ValueError, match=r"texts\[1\]: the word 'c' is not in the lexicon"):
        GraphCompiler.from_texts(["a", "c"], lexicon=build_identity_lexicon("ab"))


def test_max_ngrams_bounds_the_denominator_state_count(write):
    rng = random.Random(0)
    texts = ["".join(rng.choices("abcdef", k=8)) for _ in range(200)]
    unpruned, pruned = (GraphCompiler.from_texts(texts, order=4, max_ngrams=n) for n in (None, 30))
    assert pruned.denominator.num_states <= 2 * (30 + 8) < unpruned.denominator.num_states / 4
    pruned.token_lm.to_arpa(path := write(""))
    scores = torch.randn(1, 20, pruned.num_outputs)
    compilers = pruned, GraphCompiler(pruned.lexicon, path)
    assert_values_close(
        *(LFMMILoss(compiler)(scores, [20], texts[:1]).log_posterior for compiler in compilers)
    )
