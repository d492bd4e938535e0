"""The static decoding graph that kaldi-decoder needs, built the usual way: T o min(det(L o G))."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import kaldifst

from lfmmi_plugin import Lexicon, NgramLM

# kaldilm exits the process on an error, so it runs in a subprocess.
_ARPA2FST = """import kaldilm, sys
print(kaldilm.arpa2fst(sys.argv[1], disambig_symbol="#0", read_symbol_table=sys.argv[2]))"""


def build_graph(
    lexicon: Lexicon, lm: NgramLM, directory: Path
) -> tuple[kaldifst.StdConstFst, list[str]]:
    """Return the graph, whose input labels are unit + 1, and the word of each output label."""
    word_table = ["<eps>", *lexicon, "#0", "<s>", "</s>"]
    (directory / "words.txt").write_text(
        "".join(f"{word} {i}\n" for i, word in enumerate(word_table))
    )
    lm.to_arpa(directory / "lm.arpa")
    command = [sys.executable, "-c", _ARPA2FST, directory / "lm.arpa", directory / "words.txt"]
    grammar = kaldifst.compile(
        subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    )

    # A disambiguation symbol ends each spelling that has a homophone or is a prefix of another.
    first_disambig, occurrences, lines, state_count = len(lexicon.units) + 1, Counter(), [], 1
    spellings = Counter(s for word in lexicon for s in lexicon.spellings(word))
    prefixes = {s[:i] for s in spellings for i in range(len(s))}
    lines.append(f"0 0 {first_disambig} {word_table.index('#0')}")
    for word_id, word in enumerate(lexicon, 1):
        for spelling in lexicon.spellings(word):
            occurrences[spelling] += 1
            labels = [token + 2 for token in spelling]
            if spellings[spelling] > 1 or spelling in prefixes:
                labels.append(first_disambig + occurrences[spelling])
            states = [0, *range(state_count, state_count + len(labels) - 1), 0]
            state_count += len(labels) - 1
            lines += [
                f"{states[i]} {states[i + 1]} {x} {0 if i else word_id}"
                for i, x in enumerate(labels)
            ]
    lg = _compose_fsts(kaldifst.compile("\n".join([*lines, "0"])), grammar)
    kaldifst.determinize_star(lg)
    kaldifst.minimize_encoded(lg)

    # The topology also maps the disambiguation symbols to epsilon.
    units, disambig_symbols = (
        range(len(lexicon.units)),
        range(first_disambig, first_disambig + max(occurrences.values()) + 1),
    )
    lines = [f"{p} {q} {q + 1} {q + 1 if q and q != p else 0}" for p in units for q in units]
    lines += [f"{p} {p} 0 {symbol}" for p in units for symbol in disambig_symbols]
    graph = _compose_fsts(kaldifst.compile("\n".join([*lines, *map(str, units)])), lg)
    return kaldifst.StdConstFst(graph), word_table


def _compose_fsts(
    left: kaldifst.StdVectorFst, right: kaldifst.StdVectorFst
) -> kaldifst.StdVectorFst:
    kaldifst.arcsort(left, sort_type="olabel")
    kaldifst.arcsort(right, sort_type="ilabel")
    return kaldifst.compose(left, right)
