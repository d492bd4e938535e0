"""Lattice exchange with HTK and Kaldi, and the detection of truncated files.

`stored/kaldi_*` were written by `lattice-copy` of Kaldi 5.5.1172: as text, as binary, and as binary
with `--write-compact=false`. Each contains `KALDI_LATTICE`, an empty lattice, and a lattice that
starts in state 1 and has a state that is not coaccessible.
"""

import gzip
import math
import re
from dataclasses import replace

import pytest
from lattice_cases import (
    COMPACT_ARCHIVE,
    EXPECTED_NBEST,
    FRAME_LEVEL_ARCHIVE,
    KALDI_LATTICE,
    SLF_WORDS_ON_LINKS,
    TEXT_ARCHIVE,
    WORD_SYMBOL_TABLE,
    build_lattice,
    enumerate_lattice_paths,
    generate_random_arcs,
    summarise_nbest,
)

from lfmmi_plugin import Lattice, files
from lfmmi_plugin.decoding.lattice.command.main import main


@pytest.mark.parametrize(
    "content",
    [TEXT_ARCHIVE, COMPACT_ARCHIVE, FRAME_LEVEL_ARCHIVE],
    ids=["text", "compact", "frame_level"],
)
@pytest.mark.parametrize("block_bytes", [64, 1 << 20])
def test_read_kaldi_parses_lattice_copy_output(write, monkeypatch, content, block_bytes):
    monkeypatch.setattr(files, "_BLOCK_BYTES", block_bytes)
    path, errors = write(gzip.compress(content), "lat.1.gz"), []
    first, last = Lattice.read_kaldi(
        path, write(WORD_SYMBOL_TABLE), frame_shift=0.1, on_error=errors.append
    )
    assert (first.name, last.name, len(errors)) == ("utt", "last", 1)
    assert re.search(r"lat\.1\.gz.*no final state.*'empty'", str(errors[0]))
    nbest = summarise_nbest(first.with_scales(lm_scale=2))
    assert [(h[0], *h[2:]) for h in nbest] == [(h[0], *h[2:]) for h in EXPECTED_NBEST]
    assert content is FRAME_LEVEL_ARCHIVE or nbest == EXPECTED_NBEST
    assert summarise_nbest(last) == [(["b"], [(0, 0.1)], -2, -1)]
    assert last.table.times[-1] == pytest.approx(0.3)


def test_cli_reads_binary_archives(write, capsys):
    path = str(write(gzip.compress(COMPACT_ARCHIVE[: COMPACT_ARCHIVE.index(b"empty")]), "lat.1.gz"))
    main(["best", "--words", str(write(WORD_SYMBOL_TABLE)), path])
    assert capsys.readouterr().out == "utt a a\n"
    with pytest.raises(SystemExit):
        main(["best", path])
    assert "--words" in capsys.readouterr().err


def test_read_kaldi_rejects_non_lattice_arc_type(write):
    content = COMPACT_ARCHIVE.replace(b"\x10\0\0\0compactlattice44", b"\x08\0\0\0standard")
    with pytest.raises(ValueError, match=r"file\.txt: .*standard arcs is not a lattice.*'utt'"):
        list(Lattice.read_kaldi(write(content)))


TWO_FINAL_STATES = b"u \n0 1 1 1,2,7\n0 2 2 1,2,7\n1 2 1 0.5,1,9\n1 0,2.25,\n2 0,0.5,9_9\n\n"
EARLY_FINAL_STATE = b"u \n0 2 1 1,2,7\n1 0,2.25,\n2 1 2 0.5,1,9\n2 1 1 0.5,1,9\n\n"


@pytest.mark.parametrize(
    "content",
    [
        TWO_FINAL_STATES,
        EARLY_FINAL_STATE,
        COMPACT_ARCHIVE[COMPACT_ARCHIVE.index(b"last") :],
        FRAME_LEVEL_ARCHIVE[FRAME_LEVEL_ARCHIVE.index(b"last") :],
    ],
    ids=["two_final_states", "early_final_state", "compact", "frame_level"],
)
def test_read_kaldi_rejects_truncation_at_any_offset(write, content):
    assert len(list(Lattice.read_kaldi(write(content)))) == 1
    # `TWO_FINAL_STATES` is complete without its blank line.
    for length in range(len(content) - (content is TWO_FINAL_STATES)):
        with pytest.raises(ValueError, match=r"file\.txt"):
            list(Lattice.read_kaldi(write(content[:length])))


def test_read_kaldi_yields_lattices_before_truncation(write):
    errors = []
    (lattice,) = Lattice.read_kaldi(
        write(KALDI_LATTICE + KALDI_LATTICE[:-5]), on_error=errors.append
    )
    assert (lattice.num_arcs, len(errors)) == (4, 1)
    assert ":11: the file ends" in str(errors[0])


def test_read_slf_rejects_truncation_at_any_offset(write, tmp_path):
    Lattice.from_arcs([(0, 1, "a", -1.0, 0.0), (1, 2, "bc", -2.5, -0.25)]).write_slf(tmp_path / "x")
    for content in (tmp_path / "x").read_text(), SLF_WORDS_ON_LINKS.rstrip():
        assert Lattice.read_slf(write(content))
        for length in range(len(content)):
            with pytest.raises(ValueError, match=r"file\.txt"):
                Lattice.read_slf(write(content[:length]))


def assert_valid_for_htk(text):
    """Assert the conditions under which HTK 3.4.1 reads the SLF `text`, with words on links."""
    lines = [dict(field.split("=", 1) for field in line.split()) for line in text.splitlines()]
    assert all(name.isalnum() for line in lines for name in line)
    body_start = 1 + next(i for i, line in enumerate(lines) if "N" in line)
    nodes, links = ([line for line in lines[body_start:] if id_field in line] for id_field in "IJ")
    assert [int(node["I"]) for node in nodes] == list(range(int(lines[body_start - 1]["N"])))
    assert [int(link["J"]) for link in links] == list(range(int(lines[body_start - 1]["L"])))
    assert all(re.match(r"-?\d", link.get(name, "0")) for link in links for name in "al")
    assert len({link["S"] for link in links}) == len(nodes) - 1  # one end
    assert len({link["E"] for link in links}) == len(nodes) - 1  # one start
    assert len({(link["E"], link["W"]) for link in links}) == len(nodes) - 1  # a word for each node


def list_timed_paths(lattice):
    times = lattice.table.times
    return sorted(
        [(arc.word, times[arc.src], times[arc.dst], *arc[3:]) for arc in path if any(arc[3:])]
        for path in enumerate_lattice_paths(lattice)
    )


@pytest.mark.parametrize("seed", range(20))
def test_write_slf_output_is_valid_for_htk(write, tmp_path, seed):
    arcs = [*build_lattice(generate_random_arcs(seed)).arcs, (0, 1, "b", -math.inf, -1e10)]
    lattice = Lattice.from_arcs(arcs, times={node: node / 10 for node in range(9)})
    replace(lattice, partial=True, open_vocabulary=True).write_slf(tmp_path / "x")
    assert_valid_for_htk(text := (tmp_path / "x").read_text())
    reloaded = Lattice.read_slf(tmp_path / "x")
    assert (reloaded.arcs, reloaded.table.times.tolist()) == (
        lattice.arcs,
        lattice.table.times.tolist(),
    )
    # A reader that ignores the `joins=` header field finds the same paths.
    standard_slf = re.sub(r"joins=\d+", "", text).replace("-1.0E10", "-inf")
    assert list_timed_paths(Lattice.read_slf(write(standard_slf))) == list_timed_paths(lattice)


@pytest.mark.parametrize("flags", [(False, False), (False, True), (True, False)])
def test_slf_round_trip_preserves_flags(write, tmp_path, flags):
    lattice = replace(
        Lattice.read_slf(write(SLF_WORDS_ON_LINKS)), partial=flags[0], open_vocabulary=flags[1]
    )
    lattice.write_slf(tmp_path / "x")
    reloaded = Lattice.read_slf(tmp_path / "x")
    assert (reloaded.partial, reloaded.open_vocabulary, reloaded.pruned) == (*flags, 0)


def test_read_slf_accepts_legacy_file_without_joins(write):
    header = "VERSION=1.0\npartial=1\nacscale=1.0 lmscale=1.0 wdpenalty=0.0\nstart=0 end=1\nN=2 L=2"
    body = "I=0\nI=1\nJ=0 S=0 E=1 W=a a=-1.5 l=0.0\nJ=1 S=0 E=1 W=b a=-inf l=-2.0"
    lattice = Lattice.read_slf(write(f"{header}\n{body}\n"))
    assert lattice.arcs == [(0, 1, "a", -1.5, 0), (0, 1, "b", -math.inf, -2)]
    assert lattice.partial
