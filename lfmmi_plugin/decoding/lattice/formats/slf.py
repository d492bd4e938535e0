"""A reader for HTK's Standard Lattice Format (SLF)."""

import math
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ....files import FormatError, StrPath, iterate_lines, read_bytes, wrap_format_errors
from ....language.words import unescape_htk_word
from ..table import NON_WORD_LABELS, NULL_LABEL, ArcTable, Scales, build_arc_table
from .kaldi_entries import is_binary_archive
from .slf_writer import FLAG_FIELDS, JOIN_COUNT_FIELD, LOG_ZERO

_FIELD_PATTERN = re.compile(
    r"""\s* (?: \#.*
        | ([^\s=]+) = (?: \s(?=\d) )?  # a name, and then its value:
          (?: "((?:\\.|[^"\\])*)"(?!\S) | '([^'=\s]*\s[^'=]*)'(?!\S) | ((?:\\.|\S)*) )
        | (\S+) )  # no field""",
    re.VERBOSE,
)
_FIELD_ABBREVIATIONS = {
    "UTTERANCE": "U",
    "SUBLAT": "S",
    "NODES": "N",
    "LINKS": "L",
    "time": "t",
    "WORD": "W",
    "START": "S",
    "END": "E",
    "acoustic": "a",
    "language": "l",
}
_KALDI_HINT = "For a Kaldi archive, use Lattice.read_kaldi or --words."


class _SlfLine(NamedTuple):
    path: StrPath
    line_number: int
    fields: dict[str, str]

    def create_error(self, message: str) -> FormatError:
        return FormatError(self.path, self.line_number, message)

    def parse_int_field(self, name: str) -> int:
        if not (text := self.fields.get(name, "")).isdecimal() or len(text) > 18:
            raise self.create_error(
                f"expected a non-negative integer as {name}=, but found {text!r:.40}. Correct the "
                "line."
            )
        return int(text)

    def parse_float_field(self, name: str, default: float) -> float:
        if name not in self.fields:
            return default
        try:
            if (value := float(self.fields[name])) < math.inf:
                return value
        except ValueError:
            pass
        raise self.create_error(
            f"{name}={self.fields[name]} is not a number below +inf. Correct the line."
        )


def _parse_lines(path: StrPath, content: bytes) -> Iterator[_SlfLine]:
    if is_binary_archive(content):
        raise FormatError(path, None, f"this is not an SLF lattice. {_KALDI_HINT}")
    for line_number, text in iterate_lines(path, [content]):
        fields = {}
        for name, *values, invalid_text in _FIELD_PATTERN.findall(text.strip()):
            if invalid_text:
                message = (
                    f"expected the fields of an SLF lattice, as in J=0 S=0, "
                    f"found {invalid_text!r:.40}. {_KALDI_HINT}"
                )
                raise FormatError(path, line_number, message)
            if name:
                fields[_FIELD_ABBREVIATIONS.get(name, name)] = unescape_htk_word("".join(values))
        if fields:
            yield _SlfLine(path, line_number, fields)


def _is_complete_line(last_line: _SlfLine, peer_lines: Collection[_SlfLine]) -> bool:
    """Return whether `last_line` has all fields common to `peer_lines`, and as many decimals."""
    other_fields = [peer_line.fields for peer_line in peer_lines if peer_line is not last_line]
    name, value = list(last_line.fields.items())[-1]
    if (
        len(other_fields) > 1
        and set(other_fields[0]).intersection(*other_fields) - last_line.fields.keys()
    ):
        return False
    decimals = (_count_decimal_digits(fields.get(name, "")) for fields in other_fields)
    return bool(value) and _count_decimal_digits(value) >= max(decimals, default=0)


def _count_decimal_digits(value: str) -> int:
    return len(match[1]) if (match := re.fullmatch(r"[-+\d]*\.([-+\deE]*)", value)) else 0


def _remove_join_links(
    links: dict[int, _SlfLine], header_line: _SlfLine
) -> tuple[list[_SlfLine], dict[int, int]]:
    """Return the links without the joins that `write_slf` added, and each join's src -> dst."""
    first_join, word_links, join_targets = (
        len(links) - header_line.parse_int_field(JOIN_COUNT_FIELD),
        [],
        {},
    )
    for link_number, link in links.items():
        if (
            link_number >= first_join
            and link.fields.keys() == set("JSEW")
            and link.fields["W"] == NULL_LABEL
        ):
            join_targets[link.parse_int_field("S")] = link.parse_int_field("E")
        else:
            word_links.append(link)
    endpoints = [*join_targets.values(), *(link.parse_int_field("S") for link in word_links)]
    has_all_links = len(word_links) + len(join_targets) == len(links)
    if has_all_links and join_targets.keys().isdisjoint(endpoints):
        return word_links, join_targets
    return list(links.values()), {}  # The file was edited: other links leave the join nodes.


def read_slf(
    path: StrPath, start_times: bool
) -> tuple[ArcTable, Scales, str | None, dict[str, bool]]:
    """Return the arcs, the header's scales, the utterance id, and the `FLAG_FIELDS` values."""
    content = read_bytes(path)
    header: dict[str, _SlfLine] = {}
    nodes: dict[int, _SlfLine] = {}
    links: dict[int, _SlfLine] = {}
    line = _SlfLine(path, 1, {})
    for line in _parse_lines(path, content):
        id_field = "J" if "J" in line.fields else "I" if "I" in line.fields else None
        if id_field != "J" and ("L" if id_field else "S") in line.fields:
            raise line.create_error(
                f"sub-lattices are not supported, but this line has {'L' if id_field else 'S'}=. "
                "Expand them first."
            )
        if id_field is None:
            header |= dict.fromkeys(line.fields, line)
        elif (links if id_field == "J" else nodes).setdefault(
            line.parse_int_field(id_field), line
        ) is not line:
            raise line.create_error(
                f"{id_field}={line.fields[id_field]} is defined twice. Keep one lattice per file."
            )
    for name, entries, entry_type in ("N", nodes, "nodes"), ("L", links, "links"):
        if name not in header:
            raise line.create_error(
                f"the header lacks {name}=, the number of {entry_type}, so this is not a complete "
                "SLF lattice. Copy it again."
            )
        declared_count = header[name].parse_int_field(name)
        if declared_count != len(entries) and (entries or entry_type == "links"):
            raise line.create_error(
                f"the header declares {declared_count} {entry_type} but {len(entries)} are listed. "
                "If the file is truncated, copy it again."
            )
    # Other writers may omit the final newline. `write_slf`, which writes `joins=`, never does.
    has_newline = content.endswith((b"\n", b"\r"))
    is_unterminated = not has_newline and line.line_number == len(content.splitlines())
    peer_lines = (links if "J" in line.fields else nodes).values()
    if is_unterminated and (JOIN_COUNT_FIELD in header or not _is_complete_line(line, peer_lines)):
        raise line.create_error(
            "the file ends inside this line, so it is truncated. "
            "Copy it again, or add a newline if it is complete."
        )

    def parse_header_float(name: str, default: float) -> float:
        return header[name].parse_float_field(name, default) if name in header else default

    base = parse_header_float("base", math.e)
    if base < 0 or base == 1:
        raise header["base"].create_error(
            f"base= must be a valid logarithm base, or 0 for probabilities, not {base:g}."
        )

    def parse_score(line: _SlfLine, name: str) -> float:
        if JOIN_COUNT_FIELD in header and line.fields.get(name) == LOG_ZERO:
            return -math.inf
        if base:
            return line.parse_float_field(name, 0.0) * math.log(base)
        if (probability := line.parse_float_field(name, 1.0)) < 0:
            raise line.create_error(
                f"{name}= is negative ({probability:g}), but base=0 requires a probability."
            )
        return math.log(probability) if probability else -math.inf

    def get_word(*lines: _SlfLine | None) -> str:
        return next(
            (
                source_line.fields["W"]
                for source_line in lines
                if source_line and source_line.fields.get("W")
            ),
            NULL_LABEL,
        )

    acoustic_scale, rows = parse_header_float("acscale", 1.0), []
    pronunciation_weight = parse_header_float("prscale", 1.0) / (acoustic_scale or 1.0)
    word_links, join_targets = (
        _remove_join_links(links, header[JOIN_COUNT_FIELD])
        if JOIN_COUNT_FIELD in header
        else (links.values(), {})
    )
    for link in word_links:
        src, dst = link.parse_int_field("S"), link.parse_int_field("E")
        dst = join_targets.get(dst, dst)
        if nodes and not {src, dst} <= nodes.keys():
            raise link.create_error(
                f"the link's node is not defined: no line has I={dst if src in nodes else src}. "
                f"Correct {'E' if src in nodes else 'S'}=."
            )
        if not nodes and max(src, dst) > header["N"].parse_int_field("N"):
            raise link.create_error(
                f"the link has a node number beyond N={header['N'].parse_int_field('N')}: "
                f"{max(src, dst)}. Correct {'S' if src > dst else 'E'}= or the header."
            )
        am = parse_score(link, "a") + pronunciation_weight * parse_score(link, "r")
        label = get_word(link, nodes.get(src if start_times else dst))
        rows.append((src, dst, label, am, parse_score(link, "l")))
    times = {
        i: node.parse_float_field("t", math.nan) * parse_header_float("tscale", 1.0)
        for i, node in nodes.items()
    }

    start, end = (
        header[key].parse_int_field(key) if key in header else None for key in ("start", "end")
    )
    start_nodes = list(nodes.keys() - {row[1] for row in rows}) if start is None else [start]
    end_nodes = list(nodes.keys() - {row[0] for row in rows}) if end is None else [end]
    if (
        start_times
        and len(end_nodes) == 1
        and get_word(nodes.get(end_nodes[0])) not in NON_WORD_LABELS
    ):
        # The last node has no outgoing link, so add an arc for its word.
        end, times[-2] = -2, times[end_nodes[0]]
        rows.append((end_nodes[0], end, get_word(nodes[end_nodes[0]]), 0.0, 0.0))
    elif len(start_nodes) == 1 and (
        not rows or (not start_times and get_word(nodes.get(start_nodes[0])) not in NON_WORD_LABELS)
    ):
        # The first node has no incoming link, so add an arc for its word.
        start, times[-1] = -1, 0.0
        rows.append((start, start_nodes[0], get_word(nodes.get(start_nodes[0])), 0.0, 0.0))

    penalty = parse_header_float("wdpenalty", 0.0) * (math.log(base) if base else 1.0)
    with wrap_format_errors(path):
        table = build_arc_table(rows, start, end, times)
        scales = Scales().apply_overrides(
            acoustic_scale, parse_header_float("lmscale", 1.0), penalty
        )
    flags = {flag: field in header for flag, field in FLAG_FIELDS.items()}
    return table, scales, header["U"].fields["U"] if "U" in header else None, flags
