"""Lexicons from tokenizers: the targets must equal the tokenizer's ids, or it must be rejected."""

import copy
import io
import json
import pickle
import subprocess
import sys
import unicodedata

import pytest
import sentencepiece
import torch
from hydra import compose, initialize_config_module
from hydra.utils import instantiate

from lfmmi_plugin import GraphCompiler, Lexicon, LFMMILoss, load_compiler

pytestmark = pytest.mark.filterwarnings("ignore:.*(are normalised|Left out of the loss)")

TEXTS = ["we walk", "we walked home", "the cat sat", "go home", "i am here", "among the cats"]
UNSEEN_TEXTS = ["the hog walked", "cats here sat among them", "a"]
LETTERS = sorted(set("".join(TEXTS)) - {" "})


def encode_targets(lexicon, text):
    """Return the unit indices of the unnormalised `text`, with separators only between words."""
    words = text.split() if lexicon.spaces else list(text)
    tokens = [token for first, *_ in lexicon.spell(words) for token in first]
    tokens = tokens if lexicon.separator is None else tokens[:-1]
    return [lexicon.units.index(lexicon.tokens[token]) for token in tokens]


def get_spelled_text(lexicon, word):
    (spelling,) = lexicon.spellings(word)
    text = "".join(lexicon.written[token] for token in spelling)
    return text.encode(errors="surrogateescape").decode()


def compute_posterior(compiler, unit_indices, text):
    """Return the posterior of `text` under near-one-hot scores for `unit_indices`."""
    lexicon = compiler.lexicon
    if lexicon.separator is not None:
        unit_indices = [*unit_indices, lexicon.units.index(lexicon.word_end)]
    frames = [frame for unit_index in unit_indices for frame in (unit_index, lexicon.blank)]
    scores = 30.0 * torch.nn.functional.one_hot(torch.tensor(frames), compiler.num_outputs)
    return LFMMILoss(compiler)(scores[None], [len(frames)], [text]).log_posterior.exp().item()


def assert_spells_like(lexicon, encode, expected_num_outputs, blank, edge_case_texts=()):
    """Assert that `lexicon` and its serialized copies produce the same ids as `encode`.

    `edge_case_texts` are texts with unknown words, or with words that the tokenizer normalises.
    """
    compiler = GraphCompiler.from_texts(TEXTS, lexicon=lexicon)
    assert (compiler.num_outputs, lexicon.blank) == (expected_num_outputs, blank)
    restored_compiler = load_compiler(LFMMILoss(compiler).state_dict())
    copies = restored_compiler.lexicon, pickle.loads(pickle.dumps(lexicon)), copy.deepcopy(lexicon)
    for lexicon_copy in lexicon, Lexicon(lexicon), *copies:
        assert (lexicon_copy.units, lexicon_copy.blank, lexicon_copy.written) == (
            lexicon.units,
            blank,
            lexicon.written,
        )
        for text in *TEXTS, *UNSEEN_TEXTS, *edge_case_texts:
            assert encode_targets(lexicon_copy, text) == encode(text), text
    for word in " ".join(UNSEEN_TEXTS).split():
        assert get_spelled_text(lexicon, word).strip() == word
        assert get_spelled_text(lexicon, word) != word, "the text must mark a word boundary"
    assert not [text for text in lexicon.written if " " in text.strip()]
    assert bool(lexicon.pieces) == (lexicon.separator is None)
    for text in UNSEEN_TEXTS[0], *edge_case_texts:
        words = lexicon.split(text)
        posterior = compute_posterior(restored_compiler, encode(" ".join(words)), text)
        assert posterior > 0.99 if all(map(lexicon.spellings, words)) else posterior == 0


# SentencePiece


def train_sentencepiece(path, texts=TEXTS, **options):
    model = io.BytesIO()
    options = {"vocab_size": 40, "model_type": "bpe", "hard_vocab_limit": False} | options
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts * 20), model_writer=model, minloglevel=2, **options
    )
    path.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture
def path(tmp_path):
    return tmp_path / "pieces.model"


def test_icefall_model_ids_match(path):
    markers = ["<blk>", "<sos/eos>"]
    model = train_sentencepiece(path, user_defined_symbols=markers, unk_id=2, bos_id=-1, eos_id=-1)
    for source in model, path, str(path):
        lexicon = Lexicon.from_tokenizer(source)
        assert_spells_like(lexicon, model.encode, 40, 0, ["go zoé"])
    assert lexicon.written[:2] == ["", "<unk>"]
    assert not lexicon.spellings("zoé")


@pytest.mark.parametrize("num_outputs", [None, 41])
def test_nemo_blank_follows_last_piece(path, num_outputs):
    model = train_sentencepiece(path, bos_id=-1, eos_id=-1)
    lexicon = Lexicon.from_tokenizer(model, blank=40, num_outputs=num_outputs)
    assert_spells_like(lexicon, model.encode, 41, 40, ["go zoé"])
    assert lexicon.units == Lexicon.from_sentencepiece(path, blank=40).units
    with pytest.raises(ValueError, match="40 is one past the last unit"):
        Lexicon.from_tokenizer(model, num_outputs=num_outputs)
    with pytest.raises(ValueError, match="which occurs in word spellings"):
        Lexicon.from_tokenizer(model, blank=39)


@pytest.mark.parametrize("blank", [0, "<unk>"])
@pytest.mark.parametrize("read", [Lexicon.from_tokenizer, Lexicon.from_sentencepiece])
def test_speechbrain_blank_replaces_unknown_piece(path, read, blank):
    model = train_sentencepiece(path, bos_id=-1, eos_id=-1)
    lexicon = read(path, blank=blank)
    assert_spells_like(lexicon, model.encode, 40, 0)
    assert "zoé" not in lexicon
    with pytest.raises(ValueError, match=r"'zoé'.*no unit for unknown characters"):
        lexicon.spell(["zoé"])


@pytest.mark.parametrize(("blank_name", "unknown"), [("<blank>", "<unk>"), ("", "\u2047")])
def test_espnet_and_pyctcdecode_tables_map_missing_pieces_to_unknown(path, blank_name, unknown):
    model = train_sentencepiece(path)
    used_pieces = {
        piece for text in TEXTS + UNSEEN_TEXTS for piece in model.encode(text, out_type=str)
    }
    table = [blank_name, unknown, *sorted(used_pieces), "<sos/eos>"]

    def encode_text(text):
        return [table.index(x) if x in table else 1 for x in model.encode(text, out_type=str)]

    lexicon = Lexicon.from_sentencepiece(path, units=table)
    assert 1 in encode_text("kin")
    assert_spells_like(lexicon, encode_text, len(table), 0, ["go kin"])
    assert not lexicon.spellings("kin")
    with pytest.raises(ValueError, match="pieces that spell words"):
        Lexicon.from_sentencepiece(path, units=table[:5])


def test_user_defined_symbol_can_be_blank(path):
    model = train_sentencepiece(path, user_defined_symbols=["<ctc>"])
    assert_spells_like(Lexicon.from_tokenizer(model, blank="<ctc>"), model.encode, 40, 3)


def test_wenet_model_ids_match_unit_table(data):
    path = data / "lexicons/wenet_librispeech_unigram5000.model"
    table = data / "lexicons/wenet_librispeech_units.txt"
    model, unit_names = (
        sentencepiece.SentencePieceProcessor(str(path)),
        table.read_text().split()[::2],
    )
    lexicon = Lexicon.from_sentencepiece(path, units=table)
    for text in map(str.upper, TEXTS + UNSEEN_TEXTS):
        assert encode_targets(lexicon, text) == list(
            map(unit_names.index, model.encode(text, out_type=str))
        )


@pytest.mark.parametrize(
    "options",
    [
        {"model_type": "unigram"},
        {"byte_fallback": True, "vocab_size": 296},
        {"treat_whitespace_as_suffix": True},
        {"model_type": "char"},
        {"model_type": "char", "add_dummy_prefix": False},  # The space piece acts as a separator.
    ],
)
def test_sentencepiece_model_variants_match(path, options):
    model = train_sentencepiece(path, **options)
    lexicon = Lexicon.from_tokenizer(model, blank=len(model))
    assert_spells_like(lexicon, model.encode, len(model) + 1, len(model), ["go zoé"])
    assert lexicon.characters == ("add_dummy_prefix" in options)
    if "byte_fallback" in options:
        assert get_spelled_text(lexicon, "zoé") == " zoé"
        assert lexicon.written[lexicon.tokens.index("<0xC3>")] == "\udcc3"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_by_whitespace": False}, "pieces that cross words"),
        ({"split_by_whitespace": False, "add_dummy_prefix": False}, "pieces that cross words"),
        ({"add_dummy_prefix": False}, "add_dummy_prefix=true"),
    ],
)
def test_sentencepiece_models_without_per_word_encoding_are_rejected(path, options, message):
    train_sentencepiece(path := path.with_name("bpe.model"), **options)
    path.with_name("tokens.txt").write_text("<blk>\n")
    for read in Lexicon.from_tokenizer, Lexicon.from_sentencepiece:
        with pytest.raises(ValueError, match=rf"bpe\.model: .*{message}"):
            read(path, blank=0)
    with pytest.raises(ValueError, match=message):
        Lexicon.from_lang(path.parent)


# Characters


@pytest.mark.parametrize(("ending", "blank"), [([""], None), ([""], ""), ([], len(LETTERS) + 1)])
def test_pyctcdecode_and_nemo_label_lists_match(ending, blank):
    labels = [" ", *LETTERS, *ending]
    for lexicon in (
        Lexicon.from_tokenizer(labels, blank=blank),
        Lexicon.from_characters(TEXTS, units=labels, blank=blank),
    ):
        blank_index = len(LETTERS) + 1
        assert_spells_like(
            lexicon, lambda text: list(map(labels.index, text)), blank_index + 1, blank_index
        )
        with pytest.raises(ValueError, match="character 'z'"):
            lexicon.spell(["zoo"])


@pytest.mark.parametrize("units", [None, ["<blk>", "<unk>", " ", "g", "o"]])
def test_unknown_character_maps_to_unknown_unit(units):
    lexicon = Lexicon.from_characters(["go"], units=units, unknown="<unk>")
    assert lexicon["g,,o"] == [["g", "<unk>", "<unk>", "o", "<space>"]]
    assert lexicon["<unk>"] == [["<unk>", "<space>"]]
    assert (lexicon.spellings("go,"), lexicon.spellings("<unk>"), lexicon.unknown) == ((), (), None)
    assert sorted(lexicon.written) == [" ", "<unk>", "g", "o"]
    compiler = load_compiler(
        LFMMILoss(GraphCompiler.from_texts(["go"], lexicon=lexicon)).state_dict()
    )
    assert (
        compute_posterior(compiler, [lexicon.units.index(x) for x in ("g", "o", "<unk>")], "go7")
        > 0.99
    )


@pytest.mark.parametrize("unknown", [None, "<unk>"])
def test_only_spellable_words_of_texts_are_listed(unknown):
    units = ["<blk>", "<unk>", " ", "g", "o"]
    assert list(Lexicon.from_characters(["Go go, 7"], units=units, unknown=unknown)) == ["go"]
    with pytest.raises(ValueError, match=r"2 of the 3 words.*'da', 'net'"):
        Lexicon.from_characters(["go da net"], units=units, unknown=unknown)


def test_multi_character_units_match_and_whitespace_units_are_escaped():
    units = ["<blk>", "\xa0", " ", *"achils", "ch", "[noise]", "sil", "<sos/eos>"]
    lexicon = Lexicon.from_characters(["chic [noise] silica"], units=units)
    assert lexicon["chic"] == [["ch", "i", "c", "<space>"]]
    assert lexicon["[noise]"] == [["[noise]", "<space>"]]
    assert lexicon["silica"] == [[*"silica", "<space>"]]
    assert lexicon.units[1:3] == ["<U+00A0>", "<space>"]
    assert lexicon.written == ["", " ", *"achils", "ch", "[noise]", "", ""]


def test_vocabulary_without_delimiter_implies_unspaced_script():
    lexicon = Lexicon.from_tokenizer({"<pad>": 0, "<unk>": 1, "开": 2, "灯": 3})
    assert (lexicon.separator, encode_targets(lexicon, "开灯吧")) == (None, [2, 3, 1])
    assert list(lexicon.listing(["开灯"])) == ["开", "灯"]


NON_NFC_TEXTS = {
    "a Hindi letter that NFC splits": "\u095b\u0930",
    "the same in two characters": "\u091c\u093c\u0930",
    "both in one word": "\u095b\u091c\u093c",
    "decomposed accents": "cafe\u0301",
    "half-composed Vietnamese": "vi\xea\u0323t",
    "Korean jamo": unicodedata.normalize("NFD", "안녕하세요반갑습니다"),
    "an Arabic shadda before its vowel": "\u0631\u064e\u0628\u0651\u064e",
    "a Bengali vowel in two parts": "\u0995\u09c7\u09be",
    "the Angstrom sign beside its letter": "\u212b\xc5",
    "a Tibetan letter that NFC splits": "\u0f43\u0f40",
}


@pytest.mark.parametrize("text", NON_NFC_TEXTS.values(), ids=NON_NFC_TEXTS)
def test_non_nfc_texts_keep_their_spelling(path, text):
    units = ["<pad>", "|", *sorted({*text, *unicodedata.normalize("NFC", text)})]
    model = train_sentencepiece(path, [text], normalization_rule_name="identity", vocab_size=30)
    for lexicon, unit_indices in (
        (Lexicon.from_tokenizer(units), list(map(units.index, text))),
        (Lexicon.from_characters([text], units=units, word_end="|"), list(map(units.index, text))),
        (Lexicon.from_tokenizer(model, blank=len(model)), model.encode(text)),
    ):
        compiler = GraphCompiler.from_texts([text], lexicon=lexicon)
        for tested_compiler in compiler, load_compiler(LFMMILoss(compiler).state_dict()):
            assert compute_posterior(tested_compiler, unit_indices, text) > 0.99


# Hugging Face


@pytest.fixture
def wav2vec2(write):
    transformers = pytest.importorskip("transformers")

    def create_tokenizer(vocabulary, **options):
        if isinstance(vocabulary, list):
            vocabulary = {name: i for i, name in enumerate(vocabulary)}
        file = write(json.dumps(vocabulary), "source.json")
        return transformers.Wav2Vec2CTCTokenizer(str(file), **options)

    return create_tokenizer


def create_encoder(tokenizer):
    return lambda text: tokenizer.encode(text, add_special_tokens=False)


def save_tokenizer_sources(tokenizer, directory, file_name):
    tokenizer.save_pretrained(directory)
    return tokenizer, directory, directory / file_name


def test_wav2vec2_spells_lower_case_text_with_upper_case_units(wav2vec2, tmp_path):
    from transformers import Wav2Vec2FeatureExtractor, Wav2Vec2Processor

    units = ["<pad>", "<s>", "</s>", "<unk>", "|", *map(str.upper, LETTERS)]
    tokenizer = wav2vec2(units, do_lower_case=True)
    processor = Wav2Vec2Processor(Wav2Vec2FeatureExtractor(), tokenizer)
    for source in processor, *save_tokenizer_sources(tokenizer, tmp_path / "saved", "vocab.json"):
        lexicon = Lexicon.from_tokenizer(source)
        assert_spells_like(
            lexicon, create_encoder(tokenizer), len(units), 0, ["Go zoé, maß", "go|home"]
        )
        assert lexicon.written[:3] == ["<unk>", " ", "a"]


def test_num_outputs_can_exclude_wav2vec2_added_tokens(wav2vec2, tmp_path):
    units = [*LETTERS, "_", "[UNK]", "[PAD]"]
    tokenizer = wav2vec2(units, unk_token="[UNK]", pad_token="[PAD]", word_delimiter_token="_")
    for source in save_tokenizer_sources(tokenizer, tmp_path / "saved", "vocab.json"):
        for num_outputs in None, len(units), len(units) + 5:
            lexicon = Lexicon.from_tokenizer(source, num_outputs=num_outputs)
            expected_num_outputs = num_outputs or len(tokenizer)
            assert_spells_like(
                lexicon, create_encoder(tokenizer), expected_num_outputs, len(units) - 1, ["zoo"]
            )
    for num_outputs, message in (
        (5, "occur in word spellings"),
        (len(units) - 1, "excludes the blank"),
    ):
        with pytest.raises(ValueError, match=message):
            Lexicon.from_tokenizer(tokenizer, num_outputs=num_outputs)


def test_mms_uses_target_language_table(wav2vec2, tmp_path):
    markers = ["<pad>", "<s>", "</s>", "<unk>", "|"]
    letters = {"eng": LETTERS, "xyz": ["z", *reversed(LETTERS)]}
    tables = {k: {x: i for i, x in enumerate(markers + v)} for k, v in letters.items()}
    tokenizer = wav2vec2(tables, target_lang="eng")
    for language in "eng", "xyz":
        tokenizer.set_target_lang(language)
        for source in (
            tables[language],
            *save_tokenizer_sources(tokenizer, tmp_path / language, "vocab.json"),
        ):
            lexicon = Lexicon.from_tokenizer(source)
            assert_spells_like(
                lexicon, create_encoder(tokenizer), len(tables[language]), 0, ["zoo"]
            )
    for call in (
        lambda: Lexicon.from_tokenizer(tmp_path / "source.json"),
        lambda: Lexicon.from_tokenizer(tables),
        lambda: Lexicon.from_characters(TEXTS, units=tables, word_end="|"),
    ):
        with pytest.raises(ValueError, match="a table per language: 'eng', 'xyz'"):
            call()


def test_wav2vec2_drops_spaces_adjacent_to_multi_character_unit(wav2vec2):
    tokenizer = wav2vec2(["<pad>", "<unk>", "|", *LETTERS, "al", "alk"])
    lexicon = Lexicon.from_tokenizer(tokenizer)
    for text in "we walked", "stale kale", "walk":
        assert encode_targets(lexicon, text) == create_encoder(tokenizer)(text)
    with pytest.raises(ValueError, match=r"texts\[0\]: .*'walk home'.*get_vocab"):
        GraphCompiler.from_texts(["walk home"], lexicon=lexicon)
    with_spaces = Lexicon.from_tokenizer(tokenizer.get_vocab())
    assert encode_targets(with_spaces, "walk home") == create_encoder(tokenizer)("walk|home")


def test_tokenizer_with_python_text_transform_is_rejected(wav2vec2):
    tokenizer = wav2vec2(["<pad>", "<unk>", "|", *LETTERS])

    class TextRewritingTokenizer(type(tokenizer)):
        def _tokenize(self, text, **options):
            return super()._tokenize(text.replace("c", "k"), **options)

    tokenizer.__class__ = TextRewritingTokenizer
    with pytest.raises(ValueError, match="custom Python code"):
        Lexicon.from_tokenizer(tokenizer)


def build_tokenizer_json(tokenizer_type):
    """Return the content of a small `tokenizer.json` that `tokenizers` 0.x and 1.x both load."""

    def build_vocabulary(*names):
        return {name: i for i, name in enumerate(["<pad>", "<unk>", *names])}

    def build_bpe_model(names, merges, **options):
        model = {
            "type": "BPE",
            "vocab": build_vocabulary(*names),
            "merges": merges,
            "unk_token": "<unk>",
        }
        return model | options

    whitespace_split = {"type": "WhitespaceSplit"}
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    byte_level = {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}
    byte_names = map(chr, [*range(33, 127), *range(161, 173), *range(174, 324)])
    byte_model = build_bpe_model([*byte_names, "Ġt", "he"], ["Ġ t", "h e"], unk_token=None)
    byte_pieces = [f"<0x{byte:02X}>" for byte in range(256)]
    unigram_vocabulary = [[x, -1.0] for x in build_vocabulary("▁", "▁the", "at", *LETTERS)]
    word_piece = {"type": "WordPiece", "unk_token": "<unk>", "max_input_chars_per_word": 100}
    word_piece["vocab"] = build_vocabulary("walk", "##ed", *LETTERS, *(f"##{x}" for x in LETTERS))
    suffix_pieces = [*LETTERS, *(f"{x}</w>" for x in LETTERS), "at</w>"]
    words = build_vocabulary(*sorted(set(" ".join(TEXTS + UNSEEN_TEXTS).split())))
    pre_tokenizer, model = {
        "unigram": (metaspace, {"type": "Unigram", "unk_id": 1, "vocab": unigram_vocabulary}),
        "byte fallback": (
            metaspace,
            build_bpe_model(["▁", *LETTERS, "▁t", *byte_pieces], ["▁ t"], byte_fallback=True),
        ),
        "byte level": (byte_level, byte_model),
        "word piece": (whitespace_split, word_piece | {"continuing_subword_prefix": "##"}),
        "suffix": (
            whitespace_split,
            build_bpe_model(suffix_pieces, ["a t</w>"], end_of_word_suffix="</w>"),
        ),
        "words": (whitespace_split, {"type": "WordLevel", "vocab": words, "unk_token": "<unk>"}),
        "characters": (None, build_bpe_model([" ", *LETTERS], [])),
        "no prefix space": (byte_level | {"add_prefix_space": False}, byte_model),
        "unmarked": (whitespace_split, build_bpe_model(LETTERS, [])),
        "crossing": (
            None,
            build_bpe_model([" ", *LETTERS, "e ", "e c"], [["e", " "], ["e ", "c"]]),
        ),
    }[tokenizer_type]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added_tokens = {"<pad>": 0, "<unk>": 1, "<|en|>": len(model["vocab"])}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": x, "special": True, **flags} for x, i in added_tokens.items()
        ],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": pre_tokenizer,
        "model": model,
    }


TOKENIZER_TYPES = [
    "unigram",
    "byte fallback",
    "byte level",
    "word piece",
    "suffix",
    "words",
    "characters",
]


@pytest.mark.parametrize("tokenizer_type", TOKENIZER_TYPES)
def test_tokenizers_library_ids_match(write, tokenizer_type):
    tokenizers = pytest.importorskip("tokenizers")
    description = build_tokenizer_json(tokenizer_type)
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
    compiled = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    truncation = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    file = write(json.dumps(description | {"truncation": truncation}), "tokenizer.json")
    vocabulary_size = len(description["model"]["vocab"])
    for source, num_outputs in (tokenizer, None), (file, vocabulary_size):
        lexicon = Lexicon.from_tokenizer(source, num_outputs=num_outputs)
        expected_num_outputs = num_outputs or vocabulary_size + 1
        assert_spells_like(
            lexicon, lambda text: compiled.encode(text).ids, expected_num_outputs, 0, ["Go zoé"]
        )
        assert "<|en|>" not in lexicon.written
    assert lexicon.characters == (tokenizer_type == "characters")
    if tokenizer_type.startswith("byte"):
        assert get_spelled_text(lexicon, "zoé开") == " zoé开"
    else:
        assert not lexicon.spellings("zoé")


@pytest.mark.parametrize(
    ("tokenizer_type", "message"),
    [
        ("no prefix space", "add_prefix_space=True"),
        ("unmarked", "does not mark where words begin"),
        ("crossing", "pieces that cross words: 'e c'"),
    ],
)
def test_tokenizers_without_per_word_encoding_are_rejected(write, tokenizer_type, message):
    pytest.importorskip("tokenizers")
    with pytest.raises(ValueError, match=rf"tokenizer\.json: .*{message}"):
        Lexicon.from_tokenizer(
            write(json.dumps(build_tokenizer_json(tokenizer_type)), "tokenizer.json")
        )


def test_fast_tokenizer_with_added_tokens_matches(write, tmp_path):
    transformers = pytest.importorskip("transformers")
    file = write(json.dumps(build_tokenizer_json("word piece")), "source.json")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(file), pad_token="<|en|>")
    blank = len(tokenizer) - 1
    tokenizer.add_tokens(["[noise]"])
    for source in save_tokenizer_sources(tokenizer, tmp_path / "saved", "tokenizer.json"):
        lexicon = Lexicon.from_tokenizer(source)
        assert_spells_like(
            lexicon, create_encoder(tokenizer), blank + 2, blank, ["go [noise] home"]
        )
    assert not Lexicon.from_tokenizer(tokenizer, num_outputs=blank + 1).spellings("[noise]")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("facebook/wav2vec2-base-960h", {"do_lower_case": True}),
        ("google-t5/t5-small", {}),
        ("google-bert/bert-base-uncased", {}),
        ("distilbert/distilgpt2", {"add_prefix_space": True, "pad_token": "<|endoftext|>"}),
    ],
)
def test_published_tokenizer_ids_match(name, options):
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    lexicon, edge_case_texts = Lexicon.from_tokenizer(tokenizer), ["It's Zoé's 42nd platypus, 开灯"]
    assert_spells_like(
        lexicon, create_encoder(tokenizer), len(tokenizer), tokenizer.pad_token_id, edge_case_texts
    )


def test_checkpoint_loads_without_transformers_and_reports_missing_tokenizers(write, tmp_path):
    pytest.importorskip("tokenizers")
    lexicon = Lexicon.from_tokenizer(
        write(json.dumps(build_tokenizer_json("unigram")), "tokenizer.json")
    )
    loss = LFMMILoss(GraphCompiler.from_texts(TEXTS, lexicon=lexicon))
    torch.save(loss.state_dict(), tmp_path / "model.pt")
    program = """
import sys
from lfmmi_plugin import load_compiler
sys.modules["transformers"] = None
print(len(load_compiler("model.pt").lexicon["that"][0]))
sys.modules["tokenizers"] = None
load_compiler("model.pt")
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert int(run.stdout) == len(lexicon["that"][0])
    assert b"pip install tokenizers" in run.stderr.splitlines()[-1]
    assert b"corrupt" not in run.stderr.splitlines()[-1]


# Files and configs


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{\n"<pad>": 0,\n', ":3: this is not JSON"),
        ('["a"]', "expected a JSON object"),
        ("{}", "must map units to their ids"),
        ('{"<pad>": 0, "|": "1"}', "invalid index '1'"),
        ('{"<pad>": 0, "|": 1, "a": 1}', "both have the id 1"),
        ('{"<pad>": 0, "|": 1, "a": 999999999999}', "outputs exceed"),
        ('{"<pad>": 0, "a": 1}', "no unit between words"),
        ('{"|": 0, "a": 1}', "Set blank="),
        ('{"<pad>": 0, "|": 1, "Ġthe": 2}', "not the rules"),
    ],
)
def test_invalid_vocabularies_are_rejected(write, content, message):
    with pytest.raises(ValueError, match=rf"vocab\.json.*{message}"):
        Lexicon.from_tokenizer(write(content, "vocab.json"))


def test_unsupported_object_and_hub_name_are_rejected():
    with pytest.raises(ValueError, match="cannot use a Linear"):
        Lexicon.from_tokenizer(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"does not exist.*AutoTokenizer"):
        Lexicon.from_tokenizer("facebook/wav2vec2-base-960h")


def test_tokenizer_config_group_builds_compiler(write):
    file = write('{"a": 0, " ": 1, "|": 1, "b": 3}', "vocab.json")
    overrides = [f"lfmmi.compiler.lexicon.{x}" for x in (f"tokenizer={file}", "blank=2")]
    with initialize_config_module("lfmmi_plugin.configs", version_base="1.3"):
        config = compose("train", ["recipe=manifests", "lfmmi/compiler=tokenizer", *overrides])
    assert instantiate(config.lfmmi.compiler)(["ab a"]).outputs == ["a", "|", "<blk>", "b"]
