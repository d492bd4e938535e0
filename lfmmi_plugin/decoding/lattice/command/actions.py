"""The implementations of the `lfmmi-lattice` subcommands."""

import math
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

from tqdm import tqdm

from ....files import FormatError, MissingFileError, StrPath, join_path, read_lines, write_text
from ....language.ngram import NgramLM
from ....language.words import split_words
from ....utils.validation import LFMMIError
from ...evaluation.error_rates import ErrorMetric
from ...outputs import encode_lattice_stem, format_ctm_lines, iterate_field_candidates
from ..lattice import Lattice
from .explain import explain_ngram_scores

_COMPRESSED_SUFFIXES = ".gz", ".bz2", ".xz", ".zst"


def run_command(options: Namespace) -> int:
    """Process all inputs, and return the number of failures. A failure is reported and skipped."""
    runner = _LatticeCommandRunner(options)
    for path in tqdm(runner.input_paths, unit="file", delay=1, leave=False, disable=None):
        with runner.catch_input_errors(path):
            for lattice, file_name in runner.read_lattices(path):
                with runner.catch_input_errors(path):
                    runner.process_lattice(lattice, file_name)
    if options.command == "oracle":
        rate = runner.word_error_count / max(runner.reference_word_count, 1)
        print(
            f"Oracle WER: {rate:.2%} "
            f"({runner.word_error_count} of {runner.reference_word_count} words)",
            file=sys.stderr,
        )
    return runner.failure_count


class _LatticeCommandRunner:
    """One method per command, each taking a lattice and the file name for its output."""

    def __init__(self, options: Namespace) -> None:
        self.options = options
        if options.command == "prune" and not options.threshold and options.max_arcs is None:
            raise LFMMIError(
                "prune requires --threshold or --max-arcs. Pass a threshold above 0 or an arc "
                "limit."
            )
        self.input_paths = [
            file for path in options.lattices for file in _list_input_files(Path(path))
        ]
        self.reserved_paths = {path.resolve() for path in self.input_paths}
        self.lm = NgramLM.from_arpa(options.lm) if getattr(options, "lm", None) else None
        self.references = _read_references(options.text) if options.command == "oracle" else {}
        self.field_to_name: dict[str, str] = {}  # from the printed id to the lattice name
        self.stem_owners: dict[str, str] = {}  # the state of `encode_lattice_stem`
        self.word_error_count = self.reference_word_count = self.failure_count = 0

    @contextmanager
    def catch_input_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except LFMMIError as error:
            self.report_error(
                error if isinstance(error, FormatError | MissingFileError) else f"{path}: {error}"
            )

    def report_error(self, error: object) -> None:
        tqdm.write(f"error: {error}", sys.stderr)
        self.failure_count += 1

    def read_lattices(self, path: Path) -> Iterator[tuple[Lattice, str]]:
        if self.options.words:
            for lattice in Lattice.read_kaldi(
                path,
                self.options.words,
                frame_shift=self.options.frame_shift,
                on_error=self.report_error,
            ):
                yield lattice, f"{encode_lattice_stem(self.stem_owners, lattice.name or '')}.slf"
        else:
            lattice = Lattice.read_slf(path, start_times=self.options.start_times)
            yield lattice.named(lattice.name or unquote(_strip_suffixes(path.name))), path.name

    def process_lattice(self, lattice: Lattice, file_name: str) -> None:
        options = self.options
        scales = {name: getattr(options, name) for name in lattice.scales._fields}
        lattice = lattice.with_scales(**scales)
        if self.lm is not None:
            lattice = lattice.rescore(self.lm, max_arcs=options.max_arcs, fillers=options.filler)
        actions = {
            "best": self.print_best_path,
            "nbest": self.print_nbest,
            "oracle": self.print_oracle_path,
            "explain": self.print_ngram_scores,
            "draw": self.write_dot_graph,
            "rescore": self.write_rescored_lattice,
            "prune": self.write_pruned_lattice,
        }
        actions[options.command](lattice, file_name)

    def print_best_path(self, lattice: Lattice, _: str) -> None:
        if not self.options.ctm:
            print(self._get_unique_id(lattice), *lattice.best_words())
            return
        best = lattice.best_path()
        if any(math.isnan(end - start) for start, end in best.times):
            raise LFMMIError(
                "--ctm requires node times, but the lattice has no times on its best path. Omit "
                "--ctm."
            )
        sys.stdout.writelines(format_ctm_lines(self._get_unique_id(lattice), best))

    def print_nbest(self, lattice: Lattice, _: str) -> None:
        for rank, hypothesis in enumerate(lattice.nbest(self.options.n), 1):
            print(
                self._get_unique_id(lattice),
                rank,
                f"{hypothesis.am_score:.4f}",
                f"{hypothesis.lm_score:.4f}",
                *hypothesis.words,
            )

    def print_oracle_path(self, lattice: Lattice, file_name: str) -> None:
        names = [
            name
            for name in (self._get_unique_id(lattice), _strip_suffixes(file_name))
            if name in self.references
        ]
        if not names:
            raise LFMMIError(
                f"{self.options.text} has no line for {self._get_unique_id(lattice)!r}. Add "
                "its reference to the --text file."
            )
        reference = self.references[names[0]]
        words = lattice.oracle(reference).words
        self.word_error_count += int(ErrorMetric.wer.count_errors(reference, words).sum())
        self.reference_word_count += len(reference)
        print(self._get_unique_id(lattice), *words)

    def print_ngram_scores(self, lattice: Lattice, _: str) -> None:
        assert self.lm is not None
        words, fillers = lattice.best_words(), self.options.filler
        breakdowns = list(explain_ngram_scores(words, self.lm, fillers, lattice.open_vocabulary))
        width, log10 = max(len(breakdown.word) for breakdown in breakdowns) + 2, math.log10(math.e)
        print(
            f"{self._get_unique_id(lattice)}\n{'word':{width}}   log10 P  back-off  order  n-gram"
        )
        for word, ngram, score, backoff in breakdowns:
            ngram_columns = f"{len(ngram):5}  {' '.join(ngram)}" if ngram else "    -  (filler)"
            print(f"{word:{width}}{score * log10:10.5f}{backoff * log10:10.5f}  {ngram_columns}")
        print(
            f"{'total':{width}}{sum(breakdown.score for breakdown in breakdowns) * log10:10.5f}\n"
        )

    def write_dot_graph(self, lattice: Lattice, file_name: str) -> None:
        if self.options.out is None:
            sys.stdout.write(lattice.to_dot())
        else:
            with write_text(self._reserve_output_path(f"{_strip_suffixes(file_name)}.dot")) as file:
                file.write(lattice.to_dot())

    def write_rescored_lattice(self, lattice: Lattice, file_name: str) -> None:
        lattice.write_slf(self._reserve_output_path(file_name))

    def write_pruned_lattice(self, lattice: Lattice, file_name: str) -> None:
        pruned = lattice.prune(self.options.threshold, max_arcs=self.options.max_arcs)
        pruned.write_slf(self._reserve_output_path(file_name))

    def _get_unique_id(self, lattice: Lattice) -> str:
        """Return the lattice's name as one field that is distinct from those of other names."""
        name = lattice.name or ""
        return next(
            field
            for field in iterate_field_candidates(name)
            if self.field_to_name.setdefault(field, name) == name
        )

    def _reserve_output_path(self, file_name: str) -> StrPath:
        path = join_path(self.options.out, file_name)
        if (resolved_path := Path(path).resolve()) in self.reserved_paths:
            raise LFMMIError(
                f"{path} is an input or an earlier output, and would be overwritten. Set "
                "--out to a different path."
            )
        self.reserved_paths.add(resolved_path)
        return path


def _list_input_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    if files := sorted(file for file in path.iterdir() if file.is_file() and not file.match(".*")):
        return files
    raise LFMMIError(
        f"{path}: the directory contains no files. Pass a lattice file, or a directory of lattice "
        "files."
    )


def _strip_suffixes(file_name: str) -> str:
    path = Path(file_name)
    return (Path(path.stem) if path.suffix in _COMPRESSED_SUFFIXES else path).stem


def _read_references(path: str) -> dict[str, list[str]]:
    references = {}
    for line, text in read_lines(path):
        name, *words = text.split(maxsplit=1)
        if name in references:
            raise FormatError(
                path, line, f"duplicate utterance id {name!r}. Start each line with a unique id."
            )
        references[name] = split_words("".join(words))
    return references
