import gzip
import math

import pytest
from lattice_cases import (
    BACKOFF_ARPA,
    EXPECTED_NBEST,
    KALDI_LATTICE,
    SCALES,
    SLF_WORDS_ON_LINKS,
    SLF_WORDS_ON_NODES,
    WORD_SYMBOL_TABLE,
    build_lattice,
    enumerate_lattice_paths,
    generate_random_arcs,
    summarise_nbest,
)

from lfmmi_plugin import Lattice
from lfmmi_plugin.decoding.lattice.command.main import main


@pytest.mark.parametrize(
    "content",
    [
        SLF_WORDS_ON_LINKS,
        SLF_WORDS_ON_NODES,
        "\ufeff" + SLF_WORDS_ON_LINKS.replace(" ", "\t").replace("\n", " \r\n\r\n"),
        SLF_WORDS_ON_LINKS.replace("N=3 L=3", "N= 3 L= 3 # sizes"),
        gzip.compress(SLF_WORDS_ON_NODES.encode()),
    ],
)
def test_read_slf_accepts_format_variants(write, content):
    lattice = Lattice.read_slf(write(content))
    assert (summarise_nbest(lattice), lattice.name, lattice.scales) == (
        EXPECTED_NBEST,
        "utt",
        (1, 2, -1),
    )
    assert lattice.best_words(lm_scale=1) == ["a", "a"]


@pytest.mark.parametrize(("base", "value"), [("10", "-2"), ("0.1", "2"), ("0", "0.01")])
def test_read_slf_converts_logarithm_base(write, base, value):
    lattice = Lattice.read_slf(write(f"base={base}\nN=2 L=1\nJ=0 S=0 E=1 W=a a={value} l={value}"))
    assert lattice.arcs[0][3:] == pytest.approx([math.log(0.01)] * 2)


def test_read_slf_keeps_word_on_start_node(write):
    lattice = Lattice.read_slf(write(SLF_WORDS_ON_NODES.replace("!NULL", "oh")))
    assert lattice.best_words() == ["oh", "b", "a"]


@pytest.mark.parametrize("seed", range(10))
def test_slf_round_trip_is_lossless(tmp_path, seed):
    labels = ["'em", '"q"', "a\\b", "two words", "x=1", "#", "é", "!NULL", "\\101"]
    lattice = (
        build_lattice(generate_random_arcs(seed, labels))
        .with_scales(**SCALES)
        .named('my "first" one')
    )
    lattice.write_slf(tmp_path / "lattice.slf.gz")
    reloaded = Lattice.read_slf(tmp_path / "lattice.slf.gz")
    assert (reloaded.arcs, reloaded.scales, reloaded.name) == (
        lattice.arcs,
        lattice.scales,
        lattice.name,
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not a complete SLF"),
        (KALDI_LATTICE, ":1: expected the fields of an SLF"),
        (SLF_WORDS_ON_LINKS.rpartition("J=2")[0], ":9: .*declares 3 links but 2"),
        (SLF_WORDS_ON_LINKS.replace("-3.0", "-3,0"), ":10: a=-3,0"),
        (SLF_WORDS_ON_LINKS.replace("E=2", "E=5"), ":10: .*not defined"),
        (SLF_WORDS_ON_LINKS.replace("S=1 ", ""), ":10: .*S="),
        (SLF_WORDS_ON_LINKS + SLF_WORDS_ON_LINKS, ":15: I=0 is defined twice"),
        (SLF_WORDS_ON_LINKS.replace("J=1 S=0 E=1", "J=1 S=1 E=0"), "cycle"),
        ("N=2 L=1\nJ=0 S=0 E=7 W=a", ":2: .*beyond N="),
        ("base=1\n" + SLF_WORDS_ON_LINKS, ":1: base="),
        ("SUBLAT=x\n" + SLF_WORDS_ON_LINKS, ":1: sub-lattices"),
    ],
)
def test_read_slf_rejects_malformed_file(write, content, message):
    with pytest.raises(ValueError, match=f"file.txt.*{message}"):
        Lattice.read_slf(write(content))


def test_read_kaldi_parses_compact_and_frame_level_lattices(write):
    frame_level_lattice = "17 \n0 1 5 2 1,2\n1 2 5 0\n2 3 0 1 0.5,3\n3\n"
    first, second = Lattice.read_kaldi(
        write(KALDI_LATTICE + frame_level_lattice),
        write(WORD_SYMBOL_TABLE, "words"),
        frame_shift=0.1,
    )
    assert (first.name, summarise_nbest(first.with_scales(lm_scale=2))) == ("utt", EXPECTED_NBEST)
    assert (second.name, second.best_words(), second.total_score()) == ("17", ["b", "a"], -6.5)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (KALDI_LATTICE.replace("2 0,2,", ""), ":1: .*no final state"),
        (KALDI_LATTICE.replace("1 2 1 0", "1 2 3 0"), ":4: .*no id 3"),
        (KALDI_LATTICE.replace("0.5,1,", "x,1,"), ":4: expected"),
        (SLF_WORDS_ON_LINKS, ":2: expected"),
    ],
)
def test_read_kaldi_rejects_malformed_archive(write, content, message):
    with pytest.raises(ValueError, match=f"file.txt{message}"):
        list(Lattice.read_kaldi(write(content), write(WORD_SYMBOL_TABLE, "words")))


def test_read_kaldi_rejects_duplicate_word_id(write):
    with pytest.raises(ValueError, match="words:4: id 2 is already assigned to 'b'"):
        list(Lattice.read_kaldi(write(KALDI_LATTICE), write(WORD_SYMBOL_TABLE + "c 2", "words")))


@pytest.mark.parametrize(
    ("name", "shape", "path_count", "best_score", "total_score", "text"),
    [
        ("theanolm_lattice.slf", (24, 39), 32, -22674.192, -22674.192, "it didn't elaborate"),
        ("ami_ES2011a.lat.gz", (27, 36), 11, 160.406, 160.8441, "HERE WE GO"),
        (
            "sphinx4_correct.slf",
            (54, 96),
            232,
            -26671.0018,
            -26670.3086,
            "the green one right in the middle [SPEECH]",
        ),
    ],
)
def test_public_lattices_match_reference_scores(
    data, tmp_path, name, shape, path_count, best_score, total_score, text
):
    lattice = Lattice.read_slf(data / "lattices" / name).with_scales(word_penalty=0)
    best_path = lattice.best_path()
    assert (lattice.num_nodes, lattice.num_arcs) == shape
    assert len(enumerate_lattice_paths(lattice)) == path_count
    assert best_path.text == text
    assert best_path.am_score + lattice.scales.lm_scale * best_path.lm_score == pytest.approx(
        best_score, abs=1e-3
    )
    assert lattice.total_score() == pytest.approx(total_score, abs=1e-3)
    lattice.write_slf(tmp_path / "again.slf")
    assert Lattice.read_slf(tmp_path / "again.slf").nbest(20) == lattice.nbest(20)


def test_public_lattices_match_reference_nbest_lists(data):
    directory = data / "lattices"
    slf = Lattice.read_slf(directory / "theanolm_lattice.slf")
    (kaldi,) = Lattice.read_kaldi(
        directory / "theanolm_lattice.lat", directory / "theanolm_words.txt"
    )
    assert (kaldi.name, kaldi.num_nodes, kaldi.num_arcs) == (slf.name, 24, 39)
    for nbest in slf.nbest(99), kaldi.nbest(99, **slf.scales._asdict()):
        assert len(nbest) == 12
        assert [
            (h.text, h.am_score / math.log(10), h.lm_score / math.log(10))
            for h in (*nbest[:2], nbest[-1])
        ] == [
            (
                f"{prefix}it didn't elaborate",
                pytest.approx(am, abs=0.01),
                pytest.approx(lm, abs=0.01),
            )
            for prefix, am, lm in [
                ("", -8686.28, -94.3896),
                ("but ", -8743.96, -111.488),
                ("a ", -8696.26, -178.0),
            ]
        ]

    expected = {}
    for line in (directory / "ami_ES2011a.nbest").read_text().splitlines():
        score_fields, text = line.split("|")
        text = text.replace("<s>", "").replace("</s>", "").strip()
        expected[text] = pytest.approx(tuple(map(float, score_fields.split()[1:3])), abs=1e-3)
    nbest = Lattice.read_slf(directory / "ami_ES2011a.lat.gz").nbest(99)
    assert {h.text: (h.am_score, h.lm_score) for h in nbest} == expected


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path, write):
    """A function that runs `lfmmi-lattice` in a directory of sample files and returns stdout."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    write(SLF_WORDS_ON_LINKS, "in/one.slf")
    write(gzip.compress(SLF_WORDS_ON_LINKS.replace("UTTERANCE=utt", "").encode()), "in/two.lat.gz")
    write(BACKOFF_ARPA, "lm.arpa")

    def run_cli(arguments):
        main(arguments.split())
        return capsys.readouterr().out

    return run_cli


def test_cli_prints_best_nbest_oracle_and_dot_output(run_cli, write):
    assert run_cli("best in") == "utt b a\ntwo b a\n"
    assert run_cli("best in/one.slf --lm-scale 1") == "utt a a\n"
    assert (
        run_cli("best --ctm in/one.slf") == "utt 1 0.000 0.500 b 0.622\nutt 1 0.500 0.400 a 1.000\n"
    )
    assert run_cli("nbest in/one.slf") == "utt 1 -5.0000 -1.5000 b a\nutt 2 -3.5000 -2.5000 a a\n"
    assert run_cli("draw in/one.slf").count("->") == 3
    write("utt a a a\ntwo\n", "text")
    assert run_cli("oracle --text text in") == "utt a a\ntwo b a\n"
    write(KALDI_LATTICE, "lat.txt")
    write(WORD_SYMBOL_TABLE, "words.txt")
    assert run_cli("best --words words.txt lat.txt") == "utt a a\n"


def test_cli_explain_prints_ngram_breakdown(run_cli):
    output = run_cli("explain --lm lm.arpa --acoustic-scale 0 --filler a in/one.slf")
    assert "a        0.00000   0.00000      -  (filler)" in output
    main(["prune", "--threshold", "0.5", "--out", "best", "in/one.slf"])
    assert run_cli("explain --lm lm.arpa best").splitlines() == [
        "utt",
        "word     log10 P  back-off  order  n-gram",
        "b       -0.15490   0.00000      1  b",
        "a       -1.39794  -0.69897      1  a",
        "</s>    -1.00000   0.00000      1  </s>",
        "total   -2.55284",
        "",
    ]


def test_cli_does_not_overwrite_inputs(run_cli, tmp_path):
    run_cli("rescore --lm lm.arpa --out out in")
    assert run_cli("nbest out") == run_cli("nbest --lm lm.arpa in")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["one.slf", "two.lat.gz"]
    with pytest.raises(SystemExit, match="2 of the inputs failed"):
        run_cli("prune --max-arcs 2 --out in in")
    assert (tmp_path / "in/one.slf").read_text() == SLF_WORDS_ON_LINKS


def test_cli_continues_after_malformed_file(run_cli, write, capsys):
    write("nonsense", "in/bad.slf")
    with pytest.raises(SystemExit, match="1 of the inputs failed"):
        run_cli("best in")
    out, err = capsys.readouterr()
    assert (out, err.startswith("error: in/bad.slf:1:")) == ("utt b a\ntwo b a\n", True)


def test_cli_continues_after_malformed_archive_entry(run_cli, write, capsys):
    write(KALDI_LATTICE + "empty \n\n" + KALDI_LATTICE.replace("utt", "spk,3"), "lat.txt")
    write(WORD_SYMBOL_TABLE, "words.txt")
    with pytest.raises(SystemExit, match="1 of the inputs failed"):
        run_cli("best --words words.txt lat.txt")
    out, err = capsys.readouterr()
    assert (out, "'empty'" in err) == ("utt a a\nspk,3 a a\n", True)


def test_read_slf_supports_sphinx_start_times(write):
    best = Lattice.read_slf(write(SLF_WORDS_ON_NODES), start_times=True).best_path()
    assert (best.words, best.times, best.am_score) == (["b", "a"], [(0.5, 0.9), (0.9, 0.9)], -5)


def test_read_slf_parses_single_quotes_and_empty_values(write):
    lattice = Lattice.read_slf(write("U='my utt'\nN=3 L=2\nJ=0 S=0 E=1 W= a=-3\nJ=1 S=1 E=2 W='n'"))
    assert (lattice.name, [arc[2:4] for arc in lattice.arcs]) == (
        "my utt",
        [("!NULL", -3), ("'n'", 0)],
    )
