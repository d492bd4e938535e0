"""Transcripts as people write them, through every interface that takes one."""

import random
import warnings

import pytest
import pytorch_lightning as pl
import sentencepiece
import torch
from synthetic_scores import build_letter_compiler, build_subword_compiler, create_spike_scores

from lfmmi_plugin import (
    Decoder,
    EarlyExitCallback,
    GraphCompiler,
    HypothesisScorer,
    Lexicon,
    LFMMIError,
    LFMMILoss,
    NgramLM,
    PrefixCurveCallback,
    RescoringCallback,
    align,
)
from lfmmi_plugin.visualization.page import render_utterance_table

pytestmark = pytest.mark.filterwarnings("ignore:.*(are normalised|Left out of the loss)")

UPPER = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
LOWER = UPPER.lower()


def strip_apostrophes(word):
    return word.strip("'\u2019")


def build_lexicon(characters, *tags):
    return Lexicon.from_tokenizer(["<pad>", "<unk>", "|", *characters, *tags])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("DIDN\u2019T \u2026 COME.", "DIDN'T COME"),
        ("\u201cWell-known,\u201d he said\u2014twice/thrice", "WELL KNOWN HE SAID TWICE THRICE"),
        ("'Hello,' she said. \u2018Go\u2019", "HELLO SHE SAID GO"),
        ("the dogs' bowls", "THE DOGS' BOWLS"),
        ("SAY 'HELLO' TO 'EM", "SAY HELLO TO 'EM"),
        ("[S] go [N]", "GO"),
        ("[noise] a <unk> b[cough], {breath} ++UM++ [door slams] <i>c</i>", "A B C"),
        ("(so) a < b", "SO A B"),
        (
            "Caf\xe9 na\xefve c\u0153ur Stra\xdfe \ufb01n \uff2f\uff2b",
            "CAFE NAIVE COEUR STRASSE FIN OK",
        ),
        ("co\xadop\u200f a\u200bb\xa0c \u266a \U0001f44d\ufe0f", "COOP A B C"),
        ("in 1965, 3.5% & $5.", "IN 1965 3.5% & $5"),
        ("a|b U.S.", "A B U S"),
        ("\u2026 !", ""),
    ],
)
def test_text_is_mapped_to_upper_case_letters(text, expected):
    assert build_lexicon(UPPER + "'").split(text) == expected.split()


@pytest.mark.parametrize(
    ("characters", "text", "expected"),
    [
        (
            UPPER + LOWER + "'.,?\"-",
            "\u201cDon\u2019t, Jo\u2010Ann\u2026\u201d!",
            '"Don\'t, Jo-Ann..."',
        ),
        (LOWER + "\u2019", "Don't", "don\u2019t"),
        (LOWER, "Don't", "dont"),
        (LOWER + "\xe9-", "\xc9t\xe9\u2014peut-\xeatre", "\xe9t\xe9 peut-etre"),
        (LOWER + "\xe7\u011f\u0131", "\u0130ki ILIK", "iki \u0131l\u0131k"),
        ("\u03b4\u03bf\u03c2\u03c3", "\u039f\u0394\u038c\u03a3", "\u03bf\u03b4\u03bf\u03c2"),
        ("\u0643\u062a\u0628", "\u0643\u064e\u062a\u064e\u0628\u064e\u061f", "\u0643\u062a\u0628"),
        ("\u0915\u092e", "\u0915\u093e\u092e\u0964", "\u0915\u093e\u092e"),  # A vowel stays.
    ],
)
def test_the_units_decide_what_is_kept(characters, text, expected):
    assert build_lexicon(characters).split(text) == expected.split()


def test_a_tag_that_is_a_unit_is_kept():
    assert build_lexicon(LOWER, "[noise]").split("[NOISE], A [laugh]") == ["[noise]", "a"]


def test_a_word_list_is_matched_without_the_surrounding_punctuation():
    words = "MR.", "'EM", "DOGS", "WELL-KNOWN", "OLD", "AGE", ",COMMA", "[NOISE]"
    lexicon = Lexicon({word: [["A"]] for word in words})
    text = "Mr. \u2019em, dogs\u2019 well-known. old-age [noise] [cough]"
    assert lexicon.split(text) == [*words[:6], "[NOISE]"]
    with pytest.raises(LFMMIError, match="'cats' is not in the lexicon"):
        lexicon.known_words("Old cats.")


def test_a_listed_word_is_found_in_any_case_and_tags_get_the_unknown_entry():
    lexicon = Lexicon({"iPhone": [["A"]], "<UNK>": [["spn"]]}, unknown="<UNK>")
    assert lexicon.known_words("IPHONE [NOISE] iphone") == ["iPhone", "<UNK>", "iPhone"]


def test_listed_words_keep_their_apostrophes_and_brackets():
    text = "'okina [door slams] ka'"
    assert Lexicon.from_characters([text]).split(text) == text.split()


def test_pieces_do_not_spell_out_a_tag():
    pieces = ["\u2581", "[noise]", *"[]<>abcnoisukdrlme"]
    lexicon = build_subword_compiler(pieces, ["a"]).lexicon
    assert lexicon.split("a [noise] [cab] <unk> [door slams] b") == ["a", "[noise]", "b"]


def test_byte_fallback_does_not_keep_case_or_punctuation(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["GO HOME NOW"] * 20),
        model_prefix=tmp_path / "model",
        vocab_size=280,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
    )
    lexicon = Lexicon.from_sentencepiece(tmp_path / "model.model")
    assert lexicon.split("Go home, \u5f00!") == ["GO", "HOME", "\u5f00"]


@pytest.mark.parametrize("seed", range(10))
def test_normalisation_is_idempotent_and_never_uses_the_unknown_unit(seed):
    rng = random.Random(seed)
    symbols = [*"abAB\xe9'\u2019\u2018\".,-\u2014[]<>{} 1|\xad\u5f00", " ", " ", "[noise]", "<unk>"]
    lexicon = build_lexicon(rng.choice(["ab", "AB'", "abAB'.,\"-", "ab\xe9\u2019"]))
    compiler, unknown = GraphCompiler.from_texts(["a b"], lexicon=lexicon), 1
    for _ in range(100):
        words = lexicon.split(text := "".join(rng.choices(symbols, k=12)))
        # Two apostrophes that are left may form a pair of quotation marks.
        repeated = lexicon.split(" ".join(words))
        assert len({tuple(map(strip_apostrophes, x)) for x in (words, repeated)}) == 1, text
        if all(map(lexicon.spellings, words)):
            assert unknown not in compiler.numerator(text).units
        else:
            with pytest.raises(LFMMIError, match="cannot spell"):
                compiler.numerator(text)


def test_changes_are_reported_once_with_their_kinds():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        texts = ["GO", "Go home.", "[noise] GO"]
        compiler = GraphCompiler.from_texts(texts, lexicon=build_lexicon(UPPER))
        LFMMILoss(compiler)(torch.zeros(1, 9, compiler.num_outputs), [9], ["Go!"])
    (message,) = (str(warning.message) for warning in caught)
    assert all(x in message for x in ("2 of 3 transcripts", "'Go' to 'GO'", "'.'", "'[noise]'"))


@pytest.mark.parametrize("options", [{}, {"level": "word"}, {"topology": "hmm"}])
def test_the_loss_equals_that_of_the_clean_transcripts(options):
    texts, lexicon = ["Don\u2019t go.", "[noise] Go, go!", "Go 1965"], build_lexicon(UPPER + "'")
    losses = [
        LFMMILoss(GraphCompiler.from_texts(x, lexicon=lexicon, **options), ctc_weight=1.0).eval()
        for x in (texts, ["DON'T GO", "GO GO", "GO"])
    ]
    scores = torch.randn(3, 20, losses[0].compiler.num_outputs, requires_grad=True)
    with pytest.warns(UserWarning, match="utterance 'c'.*cannot spell the word '1965'"):
        result = losses[0](scores, [20] * 3, texts, ids=list("abc"))
    expected = losses[1](scores[:2], [20] * 2, ["DON'T GO", "GO GO"]).loss
    assert (result.texts, result.feasible.tolist()) == (tuple(texts), [True, True, False])
    assert not result.curves.predictive.isnan().any()
    torch.testing.assert_close(result.loss, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, scores)[0] for x in (result.loss, expected))
    )


def test_the_scorer_normalises_candidates_and_refuses_unspellable_ones():
    compiler = build_letter_compiler()
    scorer = HypothesisScorer(compiler, create_spike_scores(compiler, "go home ")[0][0])
    assert scorer.log_posteriors(["go home", "Go, HOME!"]).exp().tolist() == pytest.approx([1, 1])
    with pytest.raises(LFMMIError, match="cannot spell the word '2'"):
        scorer.log_posteriors(["go 2"])


def test_alignments_and_reports_show_the_original_words():
    compiler, text = build_letter_compiler(), "We [cough] walk-home, \u2026 <b>Dog</b>!"
    scores, lengths = create_spike_scores(compiler, "we walk home cat ")
    (best,) = align(compiler, scores, lengths, [text])
    assert best.words == ["We", "walk-home,", "<b>Dog</b>!"]
    assert best.times[:2] == [(0, 3), (6, 23)]
    result = LFMMILoss(compiler)(scores, lengths, [text])
    assert [x.heard for x in result.word_scores()] == ["We", "walk-home,", "cat"]
    page = render_utterance_table([result.curves.defer_word_scores(0).resolve_utterance()])
    assert "We [cough] walk-home, \u2026 <mark" in page
    assert "<b>" not in page


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("go 61 home", [(0, 3), (10, 27), (32, 39)]),
        ("61 home", [(0, 27), (32, 39)]),
        ("go 60 01 home", [(0, 3), (10, 18), (18, 27), (32, 39)]),
        ("go sixty one 1", [(0, 3), (10, 19), (22, 27), (32, 39)]),
    ],
)
def test_an_unspellable_word_spans_its_speech(text, expected):
    compiler = build_letter_compiler()
    (best,) = align(compiler, *create_spike_scores(compiler, "go __sixty one _home "), [text])
    assert (best.words, best.times) == (text.split(), expected)
    assert [x > 0.99 for x in best.confidences] == [x.isalpha() for x in best.words]


def test_an_unspellable_word_spans_its_pieces():
    compiler = build_subword_compiler(["\u2581go", "\u2581six", "ty", *"\u2581gosixty"], ["go"])
    scores, lengths = create_spike_scores(
        compiler, ["\u2581go", "_", "\u2581six", "ty", "\u2581go"]
    )
    assert align(compiler, scores, lengths, ["go 60 go"])[0].times == [(0, 1), (4, 7), (8, 9)]


def run_validation(compiler, units, text, tmp_path, *other_callbacks):
    """Validate on scores that spell `units`. Return the scalars and the hypothesis."""

    class Model(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.loss = LFMMILoss(compiler)

        def validation_step(self, *_):
            self.loss(*create_spike_scores(compiler, units), [text], ids=["a"])

    callbacks = [
        RescoringCallback(output_dir=tmp_path),
        PrefixCurveCallback(utterances=0),
        *other_callbacks,
    ]
    trainer = pl.Trainer(callbacks=callbacks, logger=False, enable_progress_bar=False)
    (scalars,) = trainer.validate(Model(), torch.utils.data.DataLoader([0]), verbose=False)
    return scalars, (tmp_path / "val.hyp").read_text().split()[1:]


def test_the_error_rate_ignores_what_the_model_cannot_write(tmp_path):
    scalars, _ = run_validation(build_letter_compiler(), "go home ", "Go \u2026 HOME, 2.", tmp_path)
    assert [scalars[f"val/{x}"] for x in ("wer", "unknown_words")] == pytest.approx([1 / 3, 1])


def test_empty_references_have_no_error_rate(tmp_path):
    scalars, hypothesis = run_validation(build_letter_compiler(), "go home ", "[noise]", tmp_path)
    assert (hypothesis, [tag for tag in scalars if "wer" in tag]) == (["go", "home"], [])


@pytest.mark.parametrize("training_text", ["I DON'T KNOW.", "NOW"])
def test_a_bert_tokenizer_gives_whole_lower_case_words(tmp_path, training_text):
    tokenizers = pytest.importorskip("tokenizers")
    pieces = ["[PAD]", "[UNK]", "i", "don", "'", "t", "know", "now", "."]
    units = [*pieces[2:7], "'", *pieces[7:]]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    lexicon = Lexicon.from_tokenizer(tokenizer, blank=0)
    compiler = GraphCompiler.from_texts([training_text], lexicon=lexicon)
    scalars, hypothesis = run_validation(compiler, units, "I DON\u2019T KNOW\u2019 NOW.", tmp_path)
    assert hypothesis == ["i", "don't", "know", "'", "now", "."]
    assert scalars["val/wer"] == scalars["val/greedy_wer"] == scalars["val/oracle_wer"] == 0


def test_quotation_marks_and_segmentation_are_no_errors(tmp_path):
    compiler = GraphCompiler.from_texts(["今天 好", "go 好"], lexicon=build_lexicon("今天好go'"))
    names = {" ": "|", "_": "<pad>"}
    units = [names.get(x, x) for x in "今天好 go"]
    assert run_validation(compiler, units, "今天 好 'go", tmp_path)[0]["val/wer"] == 0


@pytest.mark.parametrize("uses_pieces", [False, True])
def test_unspaced_text_is_scored_by_character(tmp_path, uses_pieces):
    text, characters = "今天天气很好， 我们去公园。", "今天气很好我们去公园"  # noqa: RUF001
    compiler = (
        build_subword_compiler(["\u2581", *characters], [text])
        if uses_pieces
        else GraphCompiler.from_texts([text], lexicon=build_lexicon(characters))
    )
    units = [*"\u2581" * uses_pieces, *"今天天气很好我们去好园"]
    scalars, _ = run_validation(compiler, units, text, tmp_path)
    assert scalars["val/wer"] == pytest.approx(1 / 11)


def test_the_commonest_variant_of_an_lm_word_is_used():
    lm = NgramLM.estimate([["THE", "Caf\xe9"]] * 9 + [["the", "end"]], 2)
    converted = Decoder(build_letter_compiler(), lm).lm
    assert converted.score(["the", "cafe"]) == lm.score(["THE", "Caf\xe9"])


def test_an_lm_in_another_letter_case_is_converted():
    compiler, sentences = build_letter_compiler(), [["THE", "CAT"], ["GO", "HOME"]]
    scores, lengths = create_spike_scores(compiler, "the cat ")
    upper_lm = NgramLM.estimate(sentences, 2)
    lower_lm = NgramLM.estimate([[word.lower() for word in words] for words in sentences], 2)
    actual, expected = (
        Decoder(compiler, x).best_paths(scores, lengths) for x in (upper_lm, lower_lm)
    )
    assert actual == expected
    actual, expected = (
        LFMMILoss(compiler.with_word_lm(x))(scores, lengths, ["The cat"]).loss
        for x in (upper_lm, lower_lm)
    )
    assert actual == expected


@pytest.mark.parametrize(("text", "expected"), [("Go, home!", 0), ("[noise]", None)])
def test_early_exit_is_scored_on_the_normalised_words(tmp_path, text, expected):
    callback = EarlyExitCallback(look_ahead=0.0)
    scalars, _ = run_validation(build_letter_compiler(), "go home ", text, tmp_path, callback)
    assert scalars.get("val_exit/full_wer") == expected
