"""The `lfmmi-lattice` command: argument parsing and exit status."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from ....utils.validation import LFMMIError

_COMMAND_DESCRIPTIONS = {
    "best": "print each lattice's id and best words",
    "nbest": "print the best word sequences: id, rank, acoustic score, LM score, words",
    "oracle": "print the paths closest to the references, and their WER",
    "explain": "print the best path word by word, with the n-gram and back-off that score each",
    "draw": "print Graphviz text",
    "rescore": "write lattices with the scores of another n-gram",
    "prune": "write lattices without their low-posterior arcs",
}


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lfmmi-lattice", description="Process HTK SLF lattices and Kaldi lattices."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    subparsers = {
        name: commands.add_parser(name, help=text, description=text)
        for name, text in _COMMAND_DESCRIPTIONS.items()
    }
    subparsers["best"].add_argument(
        "--ctm", action="store_true", help="print times and confidences"
    )
    subparsers["nbest"].add_argument("-n", type=int, default=10, help="list size (default: 10)")
    subparsers["oracle"].add_argument("--text", required=True, help="a file of ids and references")
    subparsers["prune"].add_argument(
        "--threshold", type=float, default=0.0, help="the minimum arc posterior"
    )
    subparsers["prune"].add_argument("--max-arcs", type=int, help="the maximum number of arcs")
    for name, command in subparsers.items():
        add_argument = command.add_argument
        add_argument("lattices", nargs="+", metavar="LATTICE", help="a lattice file or a directory")
        if name in ("rescore", "prune", "draw"):
            help_text = "the output directory, with one file per lattice"
            add_argument("-o", "--out", required=name != "draw", metavar="DIR", help=help_text)
        if name != "prune":
            help_text = "rescore with this n-gram first"
            add_argument(
                "--lm", required=name in ("rescore", "explain"), metavar="ARPA", help=help_text
            )
            add_argument("--max-arcs", type=int, default=1_000_000, help="arc limit for rescoring")
            help_text = "a word that the LM skips"
            add_argument("--filler", action="append", default=[], metavar="WORD", help=help_text)
        for scale in "--acoustic-scale", "--lm-scale", "--word-penalty":
            add_argument(scale, type=float, metavar="X", help="overrides the value in the header")
        add_argument(
            "--start-times", action="store_true", help="SLF nodes have start times (Sphinx)"
        )
        add_argument("--words", help="read Kaldi archives, with this words.txt")
        add_argument(
            "--frame-shift", type=float, default=0.01, help="seconds per frame of Kaldi alignments"
        )
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = _build_parser().parse_args(arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):  # The output is UTF-8 in every locale.
        sys.stdout.reconfigure(encoding="utf-8")

    # Imported here because importing Numba is slow, and --help does not need it.
    from .actions import run_command

    try:
        failure_count = run_command(options)
        sys.stdout.flush()
    except BrokenPipeError:  # The reader closed the pipe, as `head` does.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return
    except (LFMMIError, OSError) as error:
        sys.exit(f"error: {error}")
    if failure_count:
        sys.exit(f"error: {failure_count} of the inputs failed.")
