"""A writer for HTK lattices.

HTK stores a word on its end node, so all links into a node must have the same word. Where they
differ, each word gets a separate node with the same time, and a *join* connects that to the
original node: a `!NULL` link without scores. The joins are the last links. The header stores their
number, so that `read_slf` can remove them.
"""

import math
from collections.abc import Iterable

import numpy as np

from ....files import StrPath, write_text
from ....language.words import escape_htk_word
from ..table import NULL_LABEL, ArcTable, Scales

# Custom header fields, which other readers skip. HTK allows only letters and digits in a name.
JOIN_COUNT_FIELD = "joins"
# The header field of each boolean attribute of `Lattice`.
FLAG_FIELDS = {"partial": "partial", "open_vocabulary": "openvocabulary"}

LOG_ZERO = "-1.0E10"  # HTK's value for -inf, in a format that `repr` never produces


def write_slf(
    path: StrPath, table: ArcTable, scales: Scales, name: str | None, flags: Iterable[str]
) -> None:
    """Write `table` as SLF, with words on links and natural log scores at full precision."""
    labels = list(map(escape_htk_word, table.labels))
    src, dst, times, joins = _split_nodes(table)
    links = zip(
        src,
        dst,
        table.label.tolist(),
        _format_scores(table.am),
        _format_scores(table.lm),
        strict=True,
    )
    with write_text(path) as file:
        file.write("VERSION=1.0\n")
        if name:
            file.write(f"UTTERANCE={escape_htk_word(name)}\n")
        file.writelines(f"{FLAG_FIELDS[flag]}=1\n" for flag in flags)
        file.write("acscale={!r} lmscale={!r} wdpenalty={!r}\n".format(*scales))
        file.write(f"start=0 end={len(times) - 1} {JOIN_COUNT_FIELD}={len(joins)}\n")
        file.write(f"N={len(times)} L={len(src) + len(joins)}\n")
        file.writelines(
            f"I={i}\n" if math.isnan(time) else f"I={i} t={time!r}\n"
            for i, time in enumerate(times)
        )
        file.writelines(
            f"J={j} S={start} E={end} W={labels[label]} a={am} l={lm}\n"
            for j, (start, end, label, am, lm) in enumerate(links)
        )
        file.writelines(
            f"J={j} S={start} E={end} W={NULL_LABEL}\n"
            for j, (start, end) in enumerate(joins, len(src))
        )


def _split_nodes(table: ArcTable) -> tuple[list[int], list[int], list[float], list[list[int]]]:
    """Return each arc's new source and destination, each node's time, and each join's endpoints."""
    num_nodes, width = len(table.times), len(table.labels) + 1
    label, dst = table.label.astype(np.int64), table.dst.astype(np.int64)
    sample_label = np.empty(num_nodes, np.int64)
    sample_label[dst] = label
    is_mixed = np.bincount(dst, label != sample_label[dst], num_nodes) > 0
    is_null = np.array([text == NULL_LABEL for text in table.labels])
    is_redirected = is_mixed[dst] & ~is_null[label]

    # The keys order the nodes: an original node directly follows the new nodes that lead to it.
    old_keys = np.arange(num_nodes) * width + width - 1
    keys, new_id = np.unique(
        np.append(old_keys, np.where(is_redirected, dst * width + label, old_keys[dst])),
        return_inverse=True,
    )
    old_node, added_nodes = keys // width, np.flatnonzero(keys % width < width - 1)
    joins = np.column_stack([added_nodes, new_id[old_node[added_nodes]]])
    src, times = new_id[table.src], table.times[old_node]
    return src.tolist(), new_id[num_nodes:].tolist(), times.tolist(), joins.tolist()


def _format_scores(scores: np.ndarray) -> list[str]:
    return [LOG_ZERO if score == -math.inf else repr(score) for score in scores.tolist()]
