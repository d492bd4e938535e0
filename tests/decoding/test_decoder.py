import itertools
import math
import random
from dataclasses import replace

import pytest
import torch
from oracles import (
    BackoffLMOracle,
    enumerate_ctc_paths,
    enumerate_token_sequences,
    generate_random_arpa,
)

from lfmmi_plugin import Decoder, GraphCompiler, Lexicon, NgramLM, align

# A word that is a prefix of another, homophones, a repeated token and pronunciation variants.
PRONUNCIATIONS = {
    "w": [["a"]],
    "x": [["a", "b"], ["c"]],
    "y": [["a", "b"]],
    "z": [["b", "b"], ["b", "c", "a"]],
}


def create_one_hot_scores(compiler, frames, peak=30.0):
    """Return one-hot scores for `frames`, which has one unit, or "-" for the blank, per frame."""
    path = [0 if unit == "-" else compiler.lexicon.units.index(unit) for unit in frames]
    return peak * torch.nn.functional.one_hot(torch.tensor([path]), compiler.num_outputs)


@pytest.mark.parametrize("seed", range(25))
def test_infinite_beam_equals_exhaustive_search(write, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    compiler = GraphCompiler.from_texts(["w"], lexicon=Lexicon(PRONUNCIATIONS))
    arpa = generate_random_arpa(rng, list(PRONUNCIATIONS), order=rng.randint(1, 3))
    scales = {"acoustic_scale": rng.uniform(0.5, 2), "lm_scale": rng.uniform(0.1, 2)}
    penalty, scores = rng.uniform(-2, 2), 3 * torch.randn(1, 5, 4).double()

    am_scores, lm, totals = {}, BackoffLMOracle(arpa), {}
    for tokens, score in enumerate_ctc_paths(scores[0].tolist(), compiler.lexicon.units):
        am_scores[tokens] = max(score, am_scores.get(tokens, -math.inf))
    for word_count in range(6):
        for words in itertools.product(PRONUNCIATIONS, repeat=word_count):
            am = max(
                am_scores.get(u, -math.inf)
                for u in enumerate_token_sequences(PRONUNCIATIONS, words)
            )
            lm_score = math.log(lm.compute_prefix_probability([*words, "</s>"]))
            total = (
                scales["acoustic_scale"] * am + scales["lm_scale"] * lm_score + penalty * word_count
            )
            totals[words] = total, am, lm_score

    decoder = Decoder(compiler, write(arpa), beam=math.inf, word_penalty=penalty, **scales)
    (best,) = decoder.best_paths(scores, [5])
    total, am, lm_score = totals[tuple(best.words)]
    assert total == pytest.approx(max(totals.values())[0])
    assert (best.am_score, best.lm_score) == pytest.approx((am, lm_score))
    assert not best.partial

    # The lattice contains every word sequence within `lattice_beam`, with its exact scores.
    for lattice_beam in math.inf, 4.0:
        decoder = Decoder(
            compiler,
            write(arpa),
            beam=math.inf,
            lattice_beam=lattice_beam,
            word_penalty=penalty,
            **scales,
        )
        (lattice,) = decoder.lattices(scores, [5])
        actual = {tuple(h.words): (h.am_score, h.lm_score) for h in lattice.nbest(10_000)}
        expected = [w for w in totals if totals[w][0] > total - lattice_beam]
        assert set(list(actual)[: len(expected)]) == set(expected)
        for words in expected:
            assert actual[words] == pytest.approx(totals[words][1:])

    for words in rng.sample(sorted(totals)[:400], 20) + expected[:5]:
        (aligned,) = align(compiler, scores, [5], [" ".join(words)])
        assert (aligned.am_score if aligned else -math.inf) == pytest.approx(totals[words][1])


def test_word_times_equal_forced_alignment(compiler):
    scores = create_one_hot_scores(compiler, "-GGO-OO-NNNN-NO--")
    (in_frames,) = Decoder(compiler).best_paths(scores, [17])
    (in_seconds,) = Decoder(compiler, frame_shift=0.5).best_paths(scores, [17])
    assert in_frames.text == "go on no"
    assert (
        in_frames.times
        == align(compiler, scores, [17], ["go on no"])[0].times
        == [(1, 4), (5, 12), (13, 15)]
    )
    assert in_seconds.times == [(0.5, 2), (2.5, 6), (6.5, 7.5)]
    assert in_frames.lm_score == pytest.approx(4 * math.log(1 / 4))
    assert align(compiler, scores, [5], ["go on no"]) == [None]


def test_default_decoder_corrects_greedy_decoding_error():
    compiler = GraphCompiler.from_texts(["cat", "act"])
    frames = ["c", "a", "t", "<space>"]
    scores = create_one_hot_scores(compiler, frames, 5.0) + create_one_hot_scores(
        compiler, ["c", "t", "t", "<space>"], 5.5
    )
    assert Decoder(compiler).best_paths(scores, [4])[0].words == ["cat"]


def test_character_lexicon_decodes_lm_vocabulary():
    compiler = GraphCompiler.from_texts(["cat"])
    decoder = Decoder(compiler, NgramLM.estimate([["cat", "at", "dog"]], 2))
    assert decoder.best_paths(create_one_hot_scores(compiler, ["a", "t", "<space>"]), [3])[
        0
    ].words == ["at"]


def test_audio_ending_mid_word_returns_partial_hypothesis(compiler):
    (best,) = Decoder(compiler).best_paths(create_one_hot_scores(compiler, "NO-G"), [4])
    assert (best.words, best.times, best.partial) == (["no", "go"], [(0, 2), (3, 4)], True)


@pytest.mark.parametrize(("letters", "peak", "word"), [("on", 10.0, "on"), ("lig", 6.0, "lights")])
def test_last_word_is_not_pruned_when_shorter_sentence_is_in_beam(letters, peak, word):
    compiler = GraphCompiler.from_texts(["turn on", "turn off", "turn on lights"])
    frames = [*"turn", "<space>", *letters]
    (best,) = Decoder(compiler).best_paths(
        create_one_hot_scores(compiler, frames, peak), [len(frames)]
    )
    assert (best.words, best.partial) == (["turn", word], letters != word)


@pytest.mark.parametrize(("unigram", "lm_scale"), [(-6.5, 2.0), (-99, 1.0)])
@pytest.mark.parametrize("spelling", ["F", "FO"])
def test_lookahead_keeps_rare_word_with_high_bigram_probability(write, unigram, lm_scale, spelling):
    arpa = f"-99 <s>\n-0.5 </s>\n-0.5 san\n{unigram} francisco\n\\2-grams:\n-0.01 san francisco\n"
    path = write(f"\\data\\\nngram 1=4\nngram 2=1\n\\1-grams:\n{arpa}\\end\\\n")
    lexicon = Lexicon({"san": [["S"]], "francisco": [list(spelling)]})
    compiler = GraphCompiler.from_texts(["san"], lexicon=lexicon)
    scores = create_one_hot_scores(compiler, f"S-{spelling}-", peak=7.0)
    (best,) = Decoder(compiler, path, lm_scale=lm_scale).best_paths(scores, [scores.shape[1]])
    assert best.text == "san francisco"


def test_empty_and_impossible_utterances_return_no_words(compiler):
    empty, impossible = Decoder(compiler).best_paths(torch.full((2, 3, 5), -math.inf), [0, 3])
    assert (empty.words, empty.am_score, empty.partial) == ([], 0, False)
    assert (impossible.words, impossible.am_score, impossible.partial) == ([], -math.inf, True)


def test_long_utterance_decodes_with_large_vocabulary():
    """The trellis and the hash table both overflow many times."""
    rng = random.Random(0)
    words = sorted({"".join(rng.choices("abcdefgh", k=rng.randint(2, 7))) for _ in range(5000)})
    sentence = rng.choices(words, k=150)
    compiler = GraphCompiler.from_texts(words)
    frames = [x for word in sentence for unit in [*word, "<space>"] for x in (unit, "-")]
    scores = create_one_hot_scores(compiler, frames, 7.0) + 0.3 * torch.randn(
        len(frames), compiler.num_outputs
    )
    lm = NgramLM.estimate([sentence], 2, vocabulary=words)
    for max_active in 50, 20_000:
        decoder = Decoder(compiler, lm, beam=30, max_active=max_active)
        assert decoder.best_paths(scores, [len(frames)])[0].words == sentence
    assert decoder.best_paths(torch.zeros_like(scores), [200])[0].am_score == 0


@pytest.mark.parametrize("noise", [0.0, 0.1, 3.0])
@pytest.mark.parametrize("max_arcs", [1, 300, 5000])
def test_lattice_of_random_scores_respects_max_arcs_and_keeps_best_path(noise, max_arcs):
    compiler = GraphCompiler.from_texts(["w"], lexicon=Lexicon(PRONUNCIATIONS))
    lm = NgramLM.estimate([list("wxyzzyw"), list("xxwz")], 3)
    scores = noise * torch.randn(1, 400, 4)
    (one_best,) = Decoder(compiler, lm, lattice_beam=0).lattices(scores, [400])
    (lattice,) = Decoder(compiler, lm, max_arcs=max_arcs).lattices(scores, [400])
    assert one_best.num_arcs <= lattice.num_arcs <= max(max_arcs, one_best.num_arcs)
    best = lattice.best_path()
    assert best.am_score + best.lm_score == pytest.approx(one_best.total_score())


def test_competing_words_lower_confidence(compiler):
    scores = create_one_hot_scores(compiler, "NO-GO-") + create_one_hot_scores(compiler, "NO-NO-")
    (lattice,) = Decoder(compiler).lattices(scores, [6])
    assert replace(lattice, calibration=None).best_path().confidences == pytest.approx([1.0, 0.5])
    first, second = Decoder(compiler).best_paths(scores, [6])[0].confidences
    assert second <= 0.5 < 0.99 < first


def test_lexicon_and_lm_vocabulary_mismatch_is_reported(compiler):
    with pytest.warns(UserWarning, match="1 of the lexicon's 3 words .* 'on'"):
        Decoder(compiler, NgramLM.estimate([["go", "no"]], 1), open_vocabulary=False)
    with pytest.raises(ValueError, match="share only 0 words"):
        Decoder(compiler, NgramLM.estimate([["ALLER", "NON", "SUR"]], 1))
    with pytest.raises(ValueError, match="LM over words"):
        Decoder(compiler, compiler.token_lm)


@pytest.mark.parametrize("option", [{"beam": 0}, {"max_active": 0}, {"lm_scale": math.nan}])
def test_decoder_rejects_invalid_options(compiler, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Decoder(compiler, **option)


@pytest.mark.parametrize("topology", ["ctc", "hmm", "chain"])
def test_long_forced_alignment_equals_exhaustive_decoding(topology):
    text = " ".join(random.Random(0).choices(list(PRONUNCIATIONS), k=40))
    options = {"lexicon": Lexicon(PRONUNCIATIONS), "topology": topology, "silence": "S"}
    compiler = GraphCompiler.from_grammar([text], **options)
    scores = 3 * torch.randn(1, 300, compiler.num_outputs).double()
    (aligned,) = align(compiler, scores, [300], [text])
    (best,) = Decoder(compiler, beam=math.inf).best_paths(scores, [300])
    assert aligned.am_score == pytest.approx(best.am_score)
    assert topology == "hmm" or aligned.times == best.times  # Under "hmm", repeats tie.
