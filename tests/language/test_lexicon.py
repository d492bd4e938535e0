import pytest
from language_cases import KALDI_LEXICON, LEXICON_FORMATS
from lightning_utilities import apply_to_collection

from lfmmi_plugin import Lexicon

ENTRIES = {"'tis": [["T", "IH", "Z"]], "café": [["K", "AE", "F"], ["K", "AH", "F"]]}


@pytest.mark.parametrize("name", LEXICON_FORMATS)
def test_file_formats_parse_to_same_entries(write, name):
    lexicon = Lexicon.from_file(write(LEXICON_FORMATS[name]))
    assert dict(lexicon) == ENTRIES
    assert lexicon.units == ["<blk>", "AE", "AH", "F", "IH", "K", "T", "Z"]


def test_entries_resembling_probabilities_comments_or_headers_are_preserved(write):
    assert Lexicon.from_file(write("a 1 2\nb 2\n"))["a"] == [["1", "2"]]
    assert Lexicon.from_file(write("hash H S\n#HASH H S\n"))["#HASH"] == [["H", "S"]]
    assert Lexicon.from_file(write("10 1.0 1 0\n"))["10"] == [["1", "0"]]
    assert Lexicon.from_file(write("a 0.5 nan\nb nan\n"))["b"] == [["nan"]]
    assert Lexicon.from_file(write("C# C #\n"))["C#"] == [["C", "#"]]
    assert len(Lexicon.from_file(write("phone phone\nword word\n"))) == 2
    assert len(Lexicon.from_file(write("<sil> SIL\na A\nb A B\n"))) == 3


@pytest.mark.parametrize(
    "line",
    [r"kr\{b k r\ { b", r'r\"E r\ " E', r"kr\{b K R AE B", r"AC\DC EY S IY", "r\\ R", r"\o/ Y EY"],
)
def test_literal_backslash_is_preserved(write, line):
    assert list(Lexicon.from_file(write(line))) == line.split()[:1]


def test_htk_escapes_apply_to_all_words_in_file(write):
    lines = r"\,COMMA K AA M AH", r"A\.M\. EY EH M", r"AC\\DC EY S IY", r"\'RE r\ E"
    assert list(Lexicon.from_file(write("\n".join(lines)))) == [",COMMA", "A.M.", r"AC\DC", "'RE"]


@pytest.mark.parametrize(
    ("name", "word", "pronunciation"),
    [
        ("lexicons/cmudict_first3000.dict", "aalborg", "AO1 L B AO0 R G"),
        ("lexicons/ami_htk_first2000.txt", "AFRICA'S", "AE F R IH K AH Z"),
        ("lexicons/mfa_english_us_reduced.dict", "'d", "t"),
        ("lexicons/thchs30_cn2phone.txt", "一", "ii i4"),
        ("lexicons/cmudict_librispeech.dict.gz", "the", "DH IY0"),
        ("lexicons/ami_htk_first2000.txt", "'CAUSE", "K AH Z"),
        ("an4/etc/an4.dic", "A", "EY"),
    ],
)
def test_public_lexicons_parse(data, name, word, pronunciation):
    lexicon = Lexicon.from_file(data / name)
    assert pronunciation.split() in lexicon[word]
    assert not [unit for unit in lexicon.units if unit[0] in "#.0123456789"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no entries"),
        ("a A\n\nb\n", ":3: 'b' has no pronunciation"),
        ("a 0.5\n", ":1: 'a' has no pronunciation"),
        ("<eps> 0\na 1\n", ":1: .*symbol table"),
        ("a,A B\nb;B A\n", ":1: .*CSV"),
        ("a\tA\nnew york\tN Y\n", ":2: the word 'new york' has white space"),
        ("new\u00a0york N Y\n", ":1: .*white space"),
        ("a 0,7 A\n", ":1: '0,7'"),
        ("a 0.5 A\nb NaN A\n", ":2: 'NaN' could be a unit or a probability"),
        ("a 0.5 A\nnew york 0.5 A\n", ":2: '0.5' could be"),
        ("a -0.35 A\n", ":1: '-0.35'"),
        ('a\t"A B"\n', ":1: .*quotes"),
        ("a A B\nb A # B A\n", ":2: .*comment or units"),
        ("a A B\n#HASH A B C\n", ":2: .*comment or units"),
        (KALDI_LEXICON.encode("latin-1"), ":2: .*UTF-8"),
        (KALDI_LEXICON.encode("utf-16"), ":1: .*UTF-8"),
        ("Wort\tAussprache\na A\nb A B\n", ":1: .*looks like a header row"),
        ("a <blk>\n", "not a valid unit name"),
    ],
)
def test_malformed_files_are_rejected(write, content, message):
    with pytest.raises(ValueError, match=f"file.txt.*{message}"):
        Lexicon.from_file(write(content))


def test_case_conversion_merges_words_and_skips_markers(write):
    lexicon = Lexicon.from_file(write("us A S\nUS U S\n<unk> X"), case="upper", unknown="<unk>")
    assert dict(lexicon) == {"US": [["A", "S"], ["U", "S"]], "<unk>": [["X"]]}


def test_units_do_not_depend_on_the_order_of_entries():
    assert Lexicon(ENTRIES).units == Lexicon(dict(reversed(ENTRIES.items()))).units


def test_character_lexicon_spells_unlisted_words():
    lexicon = Lexicon.from_characters(["a|b  ba"])
    assert list(lexicon) == ["a|b", "ba"]
    assert lexicon["bb"] == [["b", "b", "<space>"]]
    assert "abc" not in lexicon
    with pytest.raises(ValueError, match="character 'c'"):
        lexicon.spell(["abc"])


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({}, "at least one word"),
        ({"cat": ["K", "AE", "T"]}, "list of pronunciations"),
        ({"cat": [[]]}, "at least one unit"),
        ({True: [["Y"]]}, "in quotes"),
        ({"a": [[1]]}, "not a valid unit name"),
    ],
)
def test_invalid_mappings_are_rejected(entries, message):
    with pytest.raises(ValueError, match=message):
        Lexicon(entries)


@pytest.mark.parametrize(
    "lexicon",
    [
        Lexicon({"go": [["G", "O"]], "?": [["O"]]}, units=["O", "_", "G"], blank="_", unknown="?"),
        Lexicon({"go": [["G"], ["O"]]}, probabilities={"go": [1, 0.5]}, spaces=False, blank=2),
        Lexicon.from_characters(["go"], units=[*"og|", "?!", "<b>"], word_end="|", unknown="?!"),
    ],
)
def test_copy_preserves_settings_except_probabilities(lexicon):
    copy = Lexicon(lexicon)
    assert copy.settings() == lexicon.settings() | {"probabilities": {}}
    assert copy.spell(copy.split("go")) == lexicon.spell(["go"])
    renumbered = Lexicon(lexicon, units=["<blk>", *reversed(lexicon.tokens)])
    assert (renumbered.blank, dict(renumbered)) == (0, dict(lexicon))


@pytest.mark.parametrize(
    ("options", "units", "blank_index"),
    [
        ({"blank": 1}, ["A", "<blk>", "B"], 1),
        ({"blank": 2}, ["A", "B", "<blk>"], 2),
        ({"units": ["B", "A", "#0"], "blank": 2}, ["B", "A", "<blk>"], 2),
        ({"units": ["B", "-", "A"], "blank": 1}, ["B", "-", "A"], 1),
        ({"units": ["B", "A", ""], "blank": ""}, ["B", "A", "<blk>"], 2),
        ({"units": {"B": 0, "": 1, "A": 2}}, ["B", "<blk>", "A"], 1),
    ],
)
def test_blank_is_resolved_by_name_or_index(write, options, units, blank_index):
    path = write("x A B\n")
    for lexicon in Lexicon({"x": [["A", "B"]]}, **options), Lexicon.from_file(path, **options):
        assert (lexicon.units, lexicon.blank) == (units, blank_index)
    lexicon = Lexicon.from_characters(["AB"], spaces=False, **options)
    assert (lexicon.units[blank_index], lexicon.blank) == (units[blank_index], blank_index)


@pytest.mark.parametrize(
    ("blank", "message"),
    [(3, "0 to 2"), (-1, "0 to 2"), (True, "0 to 2"), (1.0, "0 to 2"), (0, "defines as the blank")],
)
def test_invalid_blank_is_rejected(blank, message):
    with pytest.raises(ValueError, match=message):
        Lexicon({"x": [["A", "B"]]}, units=["A", "B"], blank=blank)


def test_takes_unknown_reflects_unknown_option():
    assert not Lexicon(ENTRIES).takes_unknown
    assert Lexicon(ENTRIES, unknown="café").takes_unknown
    assert not Lexicon.from_characters(["on"]).takes_unknown
    assert Lexicon.from_characters(["on"], unknown="<unk>").takes_unknown


def test_lightning_can_copy_lexicon_without_entries():
    lexicon = Lexicon.from_tokenizer({"<pad>": 0, "|": 1, "O": 2})
    assert len(apply_to_collection({"lexicon": lexicon}, float, abs)["lexicon"]) == 0
