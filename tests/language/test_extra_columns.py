"""Columns of counts or remarks in a lexicon file never become units."""

import pytest

from lfmmi_plugin import Lexicon, LFMMIError


@pytest.mark.parametrize(
    "content",
    [
        "cafe\tK AE F EY\t120\nlow\tL OW\t37\na\tEY\t2\n",
        "cafe\t120\tK AE F EY\nlow\t37\tL OW\na\t2\tEY\n",
        "cafe\tK AE F EY\t1,200\t0.5\nlow\tL OW\na\tEY\t2\t1e-3\n",
        "word\tphones\tcount\ncafe\t1.0\tK AE F EY\t30 # rare word\nlow\t1.0\tL OW\t3\na\t1\tEY\t3",
        "cafe\tK\tAE\tF\tEY\nlow\tL\tOW\na\tEY\n",
        "cafe\t\tK AE F EY\t\nlow\tL OW\t# checked\na\t[a]\tEY\n",
    ],
)
def test_tab_separated_columns_give_the_clean_lexicon(write, content):
    lexicon = Lexicon.from_file(write(content))
    spellings = {word: [" ".join(units) for units in lexicon[word]] for word in lexicon}
    assert spellings == {"cafe": ["K AE F EY"], "low": ["L OW"], "a": ["EY"]}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cafe\tK AE F EY\nlow\tL OW\tto check\n", ":2: .*columns 'L OW' and 'to check'"),
        ("cafe\tNN\tK AE F EY\nlow\tJJ\tL OW\n", ":1: .*columns 'NN' and 'K AE F EY'"),
        ("cafe\tkafe\tFrench\nlow\tlo\tcommon\n", ":1: .*columns 'kafe' and 'French'"),
        ("cafe\tK AE F EY\t120\nlow\t\t37\n", ":2: '37' could be the pronunciation or a count"),
        ("cafe K AE F EY 120\nlow L OW 37\n", ":1: .*'120', which could be a count"),
        ("cafe 120 K AE F EY\nlow 37 L OW\n", ":1: .*'120', which could be a count"),
        ("a\tAH\tdet\nb\tB\tn\n", ":1: .*columns 'AH' and 'det'"),
        ("a AH 12\nb B IY 3\n", ":1: .*'12', which could be a count"),
        ("a\tAH0\t1\nb\tB IY1\t3\n", ":1: .*'1', which could be a count"),
        ("cafe K AE F EY\t120\n", ":1: .*remove the column"),
        ("low l o\ncafe k a f e (French loan)\n", ":2: '.French loan.' could be a remark"),
        ("low L OW\ncafe K AE F EY checked\n", ":2: 'checked' could be a remark"),
    ],
)
def test_ambiguous_columns_are_rejected_with_their_cause(write, content, message):
    with pytest.raises(LFMMIError, match=message):
        Lexicon.from_file(write(content))


@pytest.mark.parametrize("units", [("m a 1", "n i 3"), ("m a 55", "n i 214"), ("17 4", "120 8")])
def test_tones_and_numeric_units_are_kept(write, units):
    lexicon = Lexicon.from_file(write("ma\t{}\nni\t{}\n".format(*units)))
    assert tuple(" ".join(lexicon[word][0]) for word in ("ma", "ni")) == units


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("ni\tn i\t3\n", ["n i 3"]),
        ("ma\tm\ta\t1\n", ["m a 1"]),
        ("ma\tm\ta\t1\nni\tn\ti\t3\n", ["m a 1", "n i 3"]),
        ("ma\tM A\t55\nni\tN I\t214\n", ["M A 55", "N I 214"]),
        ("ma\tm a\nni\tn i\t3\n", ["m a", "n i 3"]),
        ("ma\tm a\t1\t900\nni\tn i\t3\t4\n", ["m a 1", "n i 3"]),
    ],
)
def test_tab_separated_tones_are_kept(write, content, expected):
    lexicon = Lexicon.from_file(write(content))
    assert [" ".join(lexicon[word][0]) for word in lexicon] == expected
