"""OOV words, alternative segmentations, token LMs and hotwords."""

import itertools
import math
import random
import tracemalloc
from dataclasses import replace

import pytest
import torch
from oracles import BackoffLMOracle, enumerate_ctc_paths, generate_random_arpa
from synthetic_scores import (
    TEXTS,
    build_letter_compiler,
    build_subword_compiler,
    create_frame_scores,
    create_spike_scores,
)

from lfmmi_plugin import (
    Decoder,
    GraphCompiler,
    Lattice,
    Lexicon,
    LFMMILoss,
    NgramLM,
    TwoPassDecoder,
)
from lfmmi_plugin.decoding.lattice.command.main import main as lattice_command
from lfmmi_plugin.language.open_vocabulary import decode_token_text

WORDS = ["a", "ab", "bab"]


def build_small_compiler(unit_type):
    """Return a compiler for `unit_type`, and a function from a unit sequence to its words."""
    if unit_type == "characters":
        compiler = GraphCompiler.from_texts(["a ab", "bb"])
        return compiler, lambda units: "".join(units).replace("<space>", " ").split()
    if unit_type == "unspaced":
        lexicon = Lexicon.from_characters(["abc"], spaces=False)
        compiler = GraphCompiler.from_texts(["abc"], lexicon=lexicon)
        return compiler, lambda units: [unit for unit in units if unit != "<space>"]
    pytest.importorskip("tokenizers")
    compiler = build_subword_compiler(["▁", "a", "b", "▁a", "ab"], ["a ab", "bb"])
    return compiler, lambda units: "".join(units).replace("▁", " ").split()


def build_open_vocabulary_oracle(arpa, words, directory):
    """Return a reference sentence scorer, with an independently estimated spelling 6-gram."""
    path = directory / "spelling.arpa"
    NgramLM.estimate(map(list, words), 6, vocabulary=["?"]).to_arpa(path)
    lm, spelling = BackoffLMOracle(arpa), BackoffLMOracle(path.read_text())
    min_probability = min(lm.compute_probability([], word) for word in words)
    lm.ngrams.setdefault(("<unk>",), (min(len(words) * min_probability, 0.2), 1.0))

    def score_sentence(sentence):
        probability = lm.compute_prefix_probability(
            [*(w if w in words else "<unk>" for w in sentence), "</s>"]
        )
        for word in (word for word in sentence if word not in words):
            letters = [c if (c,) in spelling.ngrams else "?" for c in word]
            probability *= spelling.compute_prefix_probability([*letters, "</s>"])
        return math.log(probability)

    return score_sentence


def assert_equals_exhaustive_search(decoder, scores, totals):
    """Assert that the best path and the lattice match `totals`: (total, am, lm) per sentence."""
    (best,) = decoder.best_paths(scores, [scores.shape[1]])
    assert totals[tuple(best.words)][0] == pytest.approx(max(totals.values())[0], abs=1e-4)
    (lattice,) = decoder.lattices(scores, [scores.shape[1]])
    actual = {tuple(h.words): (h.am_score, h.lm_score) for h in lattice.nbest(50_000)}
    assert actual.keys() == totals.keys()
    for words, path_scores in actual.items():
        assert path_scores == pytest.approx(totals[words][1:], abs=1e-4)
    return lattice


@pytest.mark.parametrize("unit_type", ["characters", "pieces", "unspaced"])
@pytest.mark.parametrize("seed", range(6))
def test_infinite_beam_equals_exhaustive_search(write, tmp_path, unit_type, seed):
    rng, (compiler, units_to_words) = random.Random(seed), build_small_compiler(unit_type)
    torch.manual_seed(seed)
    words = ["a", "b"] if unit_type == "unspaced" else WORDS
    arpa = generate_random_arpa(rng, words + ["<unk>"] * (seed % 2), order=rng.randint(1, 3))
    scale = rng.uniform(0.1, 2)
    penalty = rng.uniform(-2, 2)
    lm_score = build_open_vocabulary_oracle(arpa, words, tmp_path)
    scores = 3 * torch.randn(1, 4 if unit_type == "pieces" else 5, compiler.num_outputs).double()
    # An in-vocabulary word, an OOV word, and phrases that overlap with them and with each other.
    phrases = {("a",): 1.5, ("b",): -2.0, ("a", "b"): 3.0, ("b", "a", "b"): 4.0} if seed > 2 else {}

    am_scores = {}
    for units, score in enumerate_ctc_paths(scores[0].tolist(), compiler.lexicon.units):
        sentence = tuple(units_to_words(units))
        am_scores[sentence] = max(score, am_scores.get(sentence, -math.inf))
    totals = {}
    for sentence, am in am_scores.items():
        subsequences = [
            sentence[i:j] for i, j in itertools.combinations(range(len(sentence) + 1), 2)
        ]
        am, lm = (
            am + sum(phrases.get(subsequence, 0) for subsequence in subsequences),
            lm_score(sentence),
        )
        totals[sentence] = am + scale * lm + penalty * len(sentence), am, lm

    hotwords = {" ".join(phrase): weight for phrase, weight in phrases.items()}
    options = {"lm_scale": scale, "word_penalty": penalty, "hotwords": hotwords}
    decoder = Decoder(compiler, write(arpa), beam=math.inf, **options)
    lattice = assert_equals_exhaustive_search(decoder, scores, totals)

    # After an SLF round trip and rescoring with another LM, OOV words still get a spelling score.
    lattice.write_slf(tmp_path / "lattice.slf")
    rescore_words = [*words[1:], "bb"] if unit_type != "unspaced" else ["b", "c"]
    arpa = generate_random_arpa(rng, rescore_words + ["<unk>"] * (seed % 3 == 0), order=2)
    rescored = Lattice.read_slf(tmp_path / "lattice.slf").rescore(write(arpa), quiet=True)
    lm_score = build_open_vocabulary_oracle(arpa, rescore_words, tmp_path)
    for hypothesis in rescored.nbest(50):
        assert hypothesis.lm_score == pytest.approx(lm_score(hypothesis.words), abs=1e-4)


@pytest.mark.parametrize("unit_type", ["characters", "pieces"])
@pytest.mark.parametrize("seed", range(3))
def test_token_lm_decoding_equals_exhaustive_search(write, unit_type, seed):
    rng, (compiler, units_to_words) = random.Random(seed), build_small_compiler(unit_type)
    torch.manual_seed(seed)
    arpa = generate_random_arpa(rng, compiler.lexicon.tokens, order=seed + 1)
    scores = 3 * torch.randn(1, 4, compiler.num_outputs).double()
    lm = BackoffLMOracle(arpa)
    totals = {}
    for units, am in enumerate_ctc_paths(scores[0].tolist(), compiler.lexicon.units):
        words = tuple(units_to_words(units))
        lm_score = math.log(lm.compute_prefix_probability([*units, "</s>"]))
        path_scores = am + 0.7 * lm_score - len(words), am, lm_score
        totals[words] = max(path_scores, totals.get(words, path_scores))
    decoder = Decoder(compiler, write(arpa), beam=math.inf, lm_scale=0.7, word_penalty=-1)
    assert_equals_exhaustive_search(decoder, scores, totals)


@pytest.mark.parametrize("text", ["the hog sat", "xylophone", "we wal", "walks home", "i qqq zzz"])
@pytest.mark.parametrize("lm", [None, NgramLM.estimate(map(str.split, TEXTS), 3)])
def test_oov_word_is_decoded_with_default_options(text, lm):
    compiler = build_letter_compiler()
    (best,) = Decoder(compiler, lm).best_paths(*create_spike_scores(compiler, text))
    assert (best.text, best.partial) == (text, False)
    assert best.confidences == pytest.approx([1] * len(best.words), abs=0.01)
    assert best.times[-1][1] == 2 * len(text) - 1


def test_closed_vocabulary_and_grammar_exclude_oov_words():
    compiler = build_letter_compiler()
    for decoder in Decoder(compiler, open_vocabulary=False), Decoder(compiler.with_grammar(TEXTS)):
        assert (
            decoder.best_paths(*create_spike_scores(compiler, "the hat sat", 8))[0].text
            == "the cat sat"
        )
    with pytest.raises(ValueError, match="grammar"):
        Decoder(compiler.with_grammar(TEXTS), open_vocabulary=True)
    with pytest.raises(ValueError, match="over tokens"):
        Decoder(compiler, compiler.token_lm, open_vocabulary=False)


def test_competing_oov_spellings_split_confidence():
    compiler = build_letter_compiler()
    scores = torch.logaddexp(
        create_spike_scores(compiler, "go zyx")[0], create_spike_scores(compiler, "go zyq")[0]
    )
    (lattice,) = Decoder(compiler).lattices(scores, [scores.shape[1]])
    assert {hypothesis.text for hypothesis in lattice.nbest(2)} == {"go zyx", "go zyq"}
    posteriors = replace(lattice, calibration=None).best_path().confidences
    assert posteriors == pytest.approx([1, 0.5], abs=0.01)


def test_cli_explain_scores_oov_word(tmp_path, capsys):
    compiler, lm = build_letter_compiler(), NgramLM.estimate(map(str.split, TEXTS), 2)
    (lattice,) = Decoder(compiler, lm).lattices(*create_spike_scores(compiler, "the hog sat"))
    lattice.write_slf(tmp_path / "a.slf")
    lm.to_arpa(tmp_path / "lm.arpa")
    lattice_command(["explain", "--lm", str(tmp_path / "lm.arpa"), str(tmp_path / "a.slf")])
    rows = {row[0]: row[1:] for row in map(str.split, capsys.readouterr().out.splitlines()) if row}
    assert rows["hog"][-1] == "<unk>"
    total = lattice.best_path().lm_score / math.log(10)
    assert float(rows["total"][0]) == pytest.approx(total, abs=1e-4)


@pytest.mark.parametrize("units", [["▁the", "▁cat"], [*"▁the▁cat"], ["t", "he", "▁c", "at", "▁"]])
def test_every_segmentation_decodes_to_the_same_words(units):
    pytest.importorskip("tokenizers")
    compiler = build_subword_compiler([*"▁theca", "▁the", "▁cat", "he", "▁c", "at"], ["the cat"])
    grammar = Decoder(compiler.with_grammar(["the cat", "the"]))
    for decoder in Decoder(compiler), Decoder(compiler, open_vocabulary=False), grammar:
        (best,) = decoder.best_paths(*create_spike_scores(compiler, units))
        assert (best.text, best.am_score) == ("the cat", pytest.approx(0, abs=1e-4))
        assert best.lm_score == pytest.approx(decoder.lm.score(["the", "cat"]))


def test_combining_accents_decode_as_separate_units():
    lexicon = Lexicon.from_characters(["é"], units=["<blk>", " ", "e", "é", "\u0301", "t"])
    compiler = GraphCompiler.from_texts(["é"], lexicon=lexicon)
    scores = create_spike_scores(compiler, ["e", "\u0301", " ", "t", "e", "\u0301"])
    assert Decoder(compiler).best_paths(*scores)[0].words == ["é", "té"]


def test_phone_lexicon_decodes_words_missing_from_lm(tmp_path):
    entries = {"go": [["G", "O"]], "no": [["N", "O"]], "on": [["O", "N"]], "<SIL>": [["S"]]}
    compiler = GraphCompiler.from_texts(["go"], lexicon=Lexicon(entries), silence="S")
    lm = NgramLM.estimate([["go", "no"]], 2)
    lm.to_arpa(tmp_path / "lm.arpa")
    expected = build_open_vocabulary_oracle(
        (tmp_path / "lm.arpa").read_text(), ["go", "no"], tmp_path
    )(["go", "on"])
    ((first, final),) = TwoPassDecoder(compiler, lm, lm)(*create_spike_scores(compiler, "GOSON"))
    for best in first.best_path(), final.best_path():
        assert (best.text, best.lm_score) == ("go on", pytest.approx(expected, abs=1e-4))


def test_placeholder_unk_is_treated_as_absent():
    """KenLM writes an `<unk>` into every model, with the probability of a single unseen word."""
    compiler, rng = build_letter_compiler(), random.Random(0)
    sentences = [["".join(rng.choices("abcdefgh", k=5))] for _ in range(1500)]
    lms = [NgramLM.estimate(sentences, 2, vocabulary=x) for x in ([], ["<unk>"])]
    lms.append(NgramLM.estimate([*sentences, *[["a", "<unk>"]] * 3, ["<unk>"]], 2))
    scores = create_spike_scores(compiler, "hog")
    absent, placeholder, counted = (Decoder(compiler, x).best_paths(*scores)[0] for x in lms)
    assert placeholder.lm_score == pytest.approx(absent.lm_score, abs=0.01)
    assert counted.lm_score < absent.lm_score - 3


def test_hotword_assignment_does_not_rebuild_lexicon_trie():
    compiler = build_letter_compiler()
    scores = torch.logaddexp(
        create_spike_scores(compiler, "the cat sat", 9)[0],
        create_spike_scores(compiler, "the kat sat", 9)[0],
    )
    decoder, second_words = Decoder(compiler), []
    trie = decoder.search_space.lexicon_trie
    for hotwords in None, ["kat"], {"kat": 0.1}, ["kat sat"], ["kat ran"], ["ka"], []:
        decoder.hotwords = hotwords
        second_words.append(decoder.best_paths(scores, [scores.shape[1]])[0].words[1])
    assert second_words == ["cat", "kat", "cat", "kat", "cat", "cat", "cat"]
    assert decoder.search_space.lexicon_trie is trie


def test_hotword_disambiguates_homophones_after_rescoring():
    entries = {"to": [["T", "U"]], "two": [["T", "U"], ["T", "O"]], "go": [["G", "O"]]}
    compiler = GraphCompiler.from_texts(["go to"], lexicon=Lexicon(entries))
    lm = NgramLM.estimate([["go", "to"]] * 9, 2, vocabulary=entries)
    for method in "lattice", "nbest", "posterior":
        decoder = TwoPassDecoder(compiler, lm, lm, method=method, hotwords={"go two": 9})
        assert decoder(*create_spike_scores(compiler, "GOTU"))[0][1].best_words() == ["go", "two"]
        assert decoder(*create_spike_scores(compiler, "TU"))[0][1].best_words() == ["to"]


@pytest.mark.parametrize(
    ("hotwords", "message"),
    [
        ("cat", "does not exist.*pass a list"),
        (["猫"], "is not a unit"),
        ([" "], "a word or a phrase"),
        ({"cat": math.nan}, "weight"),
        (["cat " * 99], "too long"),
    ],
)
def test_invalid_hotwords_leave_previous_hotwords_unchanged(hotwords, message):
    decoder = Decoder(build_letter_compiler(), hotwords={"hog": 10})
    with pytest.raises(ValueError, match=message):
        decoder.hotwords = hotwords
    assert decoder.hotwords == {"hog": 10}
    with pytest.raises(ValueError, match="not in the decoder's vocabulary"):
        Decoder(build_letter_compiler(), open_vocabulary=False, hotwords=["hog"])


@pytest.mark.parametrize("noise", [0.0, 0.1, 3.0])
@pytest.mark.parametrize("spaces", [False, True])
def test_max_active_bounds_the_memory_for_any_scores_and_units(noise, spaces):
    rng, characters = random.Random(0), [chr(0x4E00 + i) for i in range(5000)]
    texts = [" ".join(rng.choices(characters, k=20)) for _ in range(1000)] + characters
    compiler = GraphCompiler.from_texts(
        texts, lexicon=Lexicon.from_characters(texts, spaces=spaces)
    )
    decoder = Decoder(compiler, NgramLM.estimate(map(str.split, texts), 2), max_active=2000)
    scores = noise * torch.randn(1, 50, compiler.num_outputs)
    decoder.lattices(scores[:, :1], [1])
    tracemalloc.start()
    (lattice,) = decoder.lattices(scores, [50])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100e6
    assert lattice.best_path().am_score > -math.inf


@pytest.mark.parametrize("lm_type", ["loop", "trigram", "grammar"])
@pytest.mark.parametrize("ending", [["<eou>"], []])
def test_speech_after_the_end_token_is_decoded(lm_type, ending):
    compiler = build_letter_compiler(end_token=True)
    lm = NgramLM.estimate(map(str.split, TEXTS), 3) if lm_type == "trigram" else None
    decoder = Decoder(compiler.with_grammar(TEXTS) if lm_type == "grammar" else compiler, lm)
    scores = create_frame_scores(compiler, [*"we walk", "<eou>", *"__go home", *ending, "_"])
    (best,) = decoder.best_paths(*scores)
    assert (best.text, best.partial) == ("we walk go home", False)
    expected = 2 * math.log(1 / 6) if lm_type == "grammar" else decoder.lm.score(best.words)
    assert best.lm_score == pytest.approx(expected)


@pytest.mark.parametrize("setup_name", ["characters", "pieces", "closed"])
@pytest.mark.parametrize("weight", [None, 90])
@pytest.mark.parametrize("matched_count", [1, 3, 6])
def test_failed_hotword_match_does_not_affect_remaining_words(setup_name, weight, matched_count):
    text = "we walked home among the cats go home i am here"
    compiler, units = build_letter_compiler(), text
    if setup_name == "pieces":
        pytest.importorskip("tokenizers")
        units = ["▁" + word for word in text.split()]
        compiler = build_subword_compiler(
            sorted({*units, *"".join(TEXTS).replace(" ", "▁")}), TEXTS
        )
    hotwords = {" ".join([*text.split()[:matched_count], "sat"]): weight}
    decoder = Decoder(compiler, hotwords=hotwords, open_vocabulary=setup_name != "closed")
    (best,) = decoder.best_paths(*create_spike_scores(compiler, units, peak_logit=100))
    assert (best.text, best.am_score) == (text, pytest.approx(0, abs=1e-4))


def test_piece_missing_from_sentencepiece_model_is_encoded_and_decoded(data):
    """WeNet's SentencePiece model lacks "Z" and returns it unchanged; only `units` lists it."""
    model, table = (
        data / f"lexicons/wenet_librispeech_{x}" for x in ("unigram5000.model", "units.txt")
    )
    lexicon = Lexicon.from_sentencepiece(model, units=table)
    assert lexicon["GAZING"] == [["▁GA", "Z", "ING"]]
    compiler = GraphCompiler.from_texts(["HE WAS THERE"], lexicon=lexicon)
    assert (
        Decoder(compiler).best_paths(*create_spike_scores(compiler, lexicon["GAZING"][0]))[0].text
        == "GAZING"
    )


@pytest.mark.parametrize("ending", [[], ["|"]])
def test_tokenizer_separator_does_not_merge_chinese_words(ending):
    vocabulary = {unit: i for i, unit in enumerate(["<pad>", "|", *"我们喜欢北京"])}
    compiler = GraphCompiler.from_texts(
        ["我们喜欢北京"], lexicon=Lexicon.from_tokenizer(vocabulary)
    )
    scores = create_spike_scores(compiler, [*"喜欢北京", *ending])
    assert LFMMILoss(compiler)(*scores, ["喜欢北京"]).log_posterior.exp() > 0.99
    best = Decoder(compiler, NgramLM.estimate([["我们", "喜欢", "北京"]], 2)).best_paths(*scores)
    assert best[0].words == ["喜欢", "北京"]


def test_token_lm_is_rejected_as_rescore_lm():
    compiler = build_letter_compiler()
    with pytest.raises(ValueError, match="must be over words"):
        TwoPassDecoder(compiler, rescore_lm=compiler.token_lm)


def test_decode_token_text_replaces_control_bytes():
    assert decode_token_text("a\0\n\udcc3\udca9 \udcff") == "a\ufffd\ufffdé \ufffd"
