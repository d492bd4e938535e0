"""Decoding of a set of utterances, and scoring against their reference transcripts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...inputs.scores import Lengths, split_batch_scores
from ..greedy import GreedyDecoder
from ..lattice.lattice import Lattice
from ..lattice.table import add_parallel_path
from ..outputs import ResultFiles, SegmentLocation
from ..two_pass import TwoPassDecoder
from .error_rates import ERROR_KINDS, ErrorMetric
from .sweep import GREEDY_WEIGHTS, LMWeights, LMWeightSweep
from .word_confidences import ConfidenceResults, PathRecord, evaluate_confidences

_MAX_ORACLE_CELLS = 20_000_000  # symbols on arcs, times symbols in the reference
_STORED_ARCS_PER_PATH_ARC = 16


class UtteranceErrors(NamedTuple):
    """The error counts of one utterance's hypotheses against its reference."""

    reference: list[str]  # words or characters
    error_counts: np.ndarray  # (hypotheses, len(ERROR_KINDS))
    baseline_error_counts: dict[str, int]  # for "first_pass", "oracle" and optionally "greedy"
    oov_count: int  # reference words that are not in the first-pass LM
    word_count: int


class DecodedUtterance(NamedTuple):
    """The stored result of one utterance. Grid points with the same hypothesis share one copy.

    Confidences depend on the grid point, which is selected only after the last utterance. So the
    best arcs of the lattice are stored until then.
    """

    hypotheses: list[list[str]]
    sweep_lattice: Lattice | None  # for all grid points except the last, if there are any
    last_path: PathRecord  # for the last grid point
    hypothesis_indices: np.ndarray  # the index of the hypothesis at each grid point
    pruned_fraction: float
    errors: UtteranceErrors | None  # None without a transcript


class DecodingResults(NamedTuple):
    """The metrics and hypotheses of a set of utterances, at the weights with the fewest errors."""

    best_weights: LMWeights
    scalars: dict[str, float]  # empty if the transcripts have no word
    error_rates: np.ndarray  # the error rate at each grid point of the sweep
    hypotheses: dict[str, list[str]]  # keyed by utterance id, like `references`
    references: dict[str, list[str]]
    confidences: ConfidenceResults


class DecodingEvaluator:
    """An accumulator that decodes batches in `update` and returns error rates from `compute`.

    Args:
        two_pass: the decoder.
        metric: the unit of the error rate.
        sweep: the LM scales and word penalties to evaluate on each final lattice.
        files: the result files to write. By default none.
        is_writer: whether this process writes the files.
        fits_calibration: whether to fit a `Calibration` instead of applying the decoder's.

    Attributes:
        records: each utterance's id and result. Distributed runs gather them before `compute`.
        pending_lattices: lattices by id, to pass to `write_lattices` in the writer process.
    """

    def __init__(
        self,
        two_pass: TwoPassDecoder,
        metric: ErrorMetric,
        sweep: LMWeightSweep,
        files: ResultFiles = ResultFiles(),  # noqa: B008
        is_writer: bool = True,
        fits_calibration: bool = False,
    ) -> None:
        self.records: list[tuple[str, DecodedUtterance]] = []
        self.pending_lattices: dict[str, Lattice] = {}
        self._written_ids: set[str] = set()
        self._two_pass_decoder, self._decoder = two_pass, two_pass.decoder
        self._metric, self._sweep = metric, sweep
        self._normalizer = self._decoder.compiler.lexicon.normalizer
        self._result_files, self._is_writer = files, is_writer
        self._fits_calibration = fits_calibration
        self._greedy_decoder = None
        if GreedyDecoder.is_applicable(self._decoder.compiler):
            self._greedy_decoder = GreedyDecoder(
                self._decoder.compiler, self._decoder.frame_shift or 1
            )
        # `GREEDY_WEIGHTS` selects greedy decoding only if the search space contains that path.
        has_unmodified_scores = two_pass.method != "posterior" and not self._decoder.hotword_weights
        self._allows_greedy = (
            self._greedy_decoder is not None
            and self._decoder.search_space.can_spell_oov
            and has_unmodified_scores
        )

    def update(
        self, scores: Tensor, lengths: Lengths, texts: Sequence[str | None], names: Sequence[str]
    ) -> None:
        """Decode `scores` (B, T, V). An utterance whose text is None is not scored."""
        utterances = split_batch_scores(scores, lengths, self._decoder.compiler.num_outputs)
        batch = zip(names, texts, utterances, self._two_pass_decoder(scores, lengths), strict=True)
        for name, text, frames, (first_lattice, final_lattice) in batch:
            greedy = self._greedy_decoder(frames) if self._greedy_decoder else None
            # The last grid point is evaluated separately, because it may be `GREEDY_WEIGHTS`.
            paths, hypothesis_indices = final_lattice.best_arcs_at(self._sweep.grid[:-1])
            last_path = self._find_last_path(final_lattice, greedy)
            hypotheses = [*map(final_lattice.words_of, paths), last_path.hypothesis.words]
            hypotheses = list(map(self._normalizer.normalize_hypothesis, hypotheses))
            sweep_lattice = None
            if paths:
                max_arcs = _STORED_ARCS_PER_PATH_ARC * max(map(len, paths))
                sweep_lattice = final_lattice.prune_around(paths, max_arcs)
            if "lattices" in self._result_files.kinds:
                weights = self._sweep.first_pass_weights
                lattice = self._apply_lm_weights(weights, final_lattice, greedy).named(name)
                if self._is_writer:  # Write immediately, because lattices are large.
                    self._write_lattice(name, lattice)
                else:
                    self.pending_lattices.setdefault(name, lattice)
            errors = (
                None
                if text is None
                else self._count_errors(text, hypotheses, first_lattice, greedy)
            )
            hypothesis_indices = np.append(hypothesis_indices, len(paths)).astype(np.int32)
            utterance = DecodedUtterance(
                hypotheses,
                sweep_lattice,
                last_path,
                hypothesis_indices,
                final_lattice.pruned,
                errors,
            )
            self.records.append((name, utterance))

    def write_lattices(self, lattices: Mapping[str, Lattice]) -> None:
        """Write another process's `lattices`, skipping the ids that are already written."""
        for name in lattices.keys() - self._written_ids:
            self._write_lattice(name, lattices[name])

    def _write_lattice(self, name: str, lattice: Lattice) -> None:
        lattice.write_slf(self._result_files.get_lattice_path(name))
        self._written_ids.add(name)

    def compute(self, locations: Mapping[str, SegmentLocation] | None = None) -> DecodingResults:
        """Select the best weights, and write the result files. `locations` is for the CTM file."""
        utterances = dict(self.records)
        scored = [
            (utterance, utterance.errors)
            for utterance in utterances.values()
            if utterance.errors is not None
        ]
        reference_length = sum(len(errors.reference) for _, errors in scored)
        error_counts = np.zeros((len(self._sweep.grid), len(ERROR_KINDS)))
        for utterance, errors in scored:
            error_counts += errors.error_counts[utterance.hypothesis_indices]
        rates = error_counts.sum(axis=1) / (reference_length or math.inf)
        best = self._sweep.select_best_index(rates, self._allows_greedy)
        words = {
            name: utterance.hypotheses[utterance.hypothesis_indices[best]]
            for name, utterance in utterances.items()
        }
        references = {
            name: utterance.errors.reference
            for name, utterance in utterances.items()
            if utterance.errors
        }

        scalars: dict[str, float] = {}
        if reference_length:
            utterance_errors = [errors for _, errors in scored]
            scalars[self._metric.name] = float(rates[best])
            for baseline in utterance_errors[0].baseline_error_counts:
                error_count = sum(
                    errors.baseline_error_counts[baseline] for errors in utterance_errors
                )
                scalars[f"{baseline}_{self._metric.name}"] = error_count / reference_length
            scalars |= dict(
                zip(ERROR_KINDS, (error_counts[best] / reference_length).tolist(), strict=True)
            )
            if not self._decoder.search_space.has_token_lm:
                oov_count = sum(errors.oov_count for errors in utterance_errors)
                word_count = sum(errors.word_count for errors in utterance_errors)
                scalars["oov_rate"] = oov_count / max(word_count, 1)
            pruned_sum = sum(utterance.pruned_fraction for utterance, _ in scored)
            scalars["pruned"] = pruned_sum / len(scored)

        confidences = evaluate_confidences(
            {name: self._find_path(utterance, best) for name, utterance in utterances.items()},
            references,
            lambda word: self.to_symbols(self._normalizer.normalize_hypothesis([word])),
            self._fits_calibration,
        )
        if confidences.nce is not None:
            scalars["nce"] = confidences.nce
        if self._is_writer:
            self._result_files.write_hypotheses(words, confidences.hypotheses, locations)
        return DecodingResults(
            self._sweep.grid[best], scalars, rates, words, references, confidences
        )

    def _find_path(self, utterance: DecodedUtterance, grid_index: int) -> PathRecord:
        if utterance.sweep_lattice is None or grid_index == len(self._sweep.grid) - 1:
            return utterance.last_path
        weights = self._sweep.grid[grid_index]
        return PathRecord.from_best_path(utterance.sweep_lattice.with_scales(**weights._asdict()))

    def _find_last_path(self, final_lattice: Lattice, greedy: Lattice | None) -> PathRecord:
        lattice = self._apply_lm_weights(self._sweep.grid[-1], final_lattice, greedy)
        if lattice.table is final_lattice.table:
            return PathRecord.from_best_path(lattice)
        # The greedy path is not in `final_lattice`, but that has its competitors.
        table, arcs = add_parallel_path(final_lattice.table, lattice.table)
        return PathRecord.from_arcs(replace(lattice, table=table), arcs)

    def _apply_lm_weights(
        self, weights: LMWeights, final_lattice: Lattice, greedy: Lattice | None
    ) -> Lattice:
        """Return `final_lattice` with `weights`. At `GREEDY_WEIGHTS`, its best path is greedy's."""
        final_lattice = final_lattice.with_scales(**weights._asdict())
        if weights != GREEDY_WEIGHTS or greedy is None or not self._allows_greedy:
            return final_lattice
        if final_lattice.best_words() == greedy.best_words():
            return final_lattice
        return replace(final_lattice, table=greedy.table, partial=False)

    def to_symbols(self, words: Sequence[str]) -> list[str]:
        """Return the symbols of the normalised `words` that the error rate compares."""
        return self._metric.to_symbols(self._normalizer.split_for_scoring(words))

    def _count_errors(
        self, text: str, hypotheses: list[list[str]], first_lattice: Lattice, greedy: Lattice | None
    ) -> UtteranceErrors:
        reference_words = self._decoder.compiler.lexicon.split(text)
        reference = self.to_symbols(reference_words)
        by_character = len(reference) > len(reference_words)
        baselines = {
            "first_pass": first_lattice.best_words(),
            "oracle": _find_oracle_words(first_lattice, reference_words, by_character),
        }
        if greedy is not None:
            baselines["greedy"] = greedy.best_words()

        def count_errors(words: Sequence[str]) -> np.ndarray:
            return self._metric.count_errors(reference, self.to_symbols(words))

        baseline_counts = {
            baseline: int(count_errors(self._normalizer.normalize_hypothesis(words)).sum())
            for baseline, words in baselines.items()
        }
        baseline_counts["oracle"] = min(baseline_counts["oracle"], baseline_counts["first_pass"])
        return UtteranceErrors(
            reference,
            np.array(list(map(count_errors, hypotheses))),
            baseline_counts,
            oov_count=sum(self._decoder.lm.index(word) is None for word in reference_words),
            word_count=len(reference_words),
        )


def _find_oracle_words(lattice: Lattice, words: list[str], by_character: bool) -> list[str]:
    """Return the path closest to `words`. A lattice above `_MAX_ORACLE_CELLS` is pruned first."""
    metric = ErrorMetric.cer if by_character else ErrorMetric.wer
    reference = metric.to_symbols(words)
    label_lengths = np.array([len(metric.to_symbols([label])) for label in lattice.table.labels])
    while (
        cell_count := label_lengths[lattice.table.label].sum() * len(reference)
    ) > _MAX_ORACLE_CELLS:
        lattice = lattice.prune(
            max_arcs=max(1, int(0.9 * lattice.num_arcs * _MAX_ORACLE_CELLS / cell_count))
        )
        if lattice.num_arcs == lattice.num_nodes - 1:  # Only the best path is left.
            return lattice.best_words()
    if by_character:
        return ["".join(lattice.spelled().oracle(reference).words)]
    return lattice.oracle(reference).words
