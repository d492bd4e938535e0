"""The `Lattice` class, which validates arguments and delegates to the modules of this package."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ...alignment.hypothesis import Hypothesis
from ...files import StrPath, fetch_file
from ...language.ngram import NgramLM
from ...language.words import normalize_nfc, require_list, split_words
from ...utils.validation import LFMMIError, validate_float, validate_frame_shift, validate_int
from . import confidence, expansion, paths, posteriors
from .formats import dot, kaldi, slf, slf_writer
from .scorers import Scorer, compute_sentence_scores
from .table import (
    NULL_LABEL,
    Arc,
    ArcTable,
    Scale,
    Scales,
    build_arc_table,
    build_path_union,
    connect_and_sort,
    expand_to_characters,
    find_arc_table_violation,
)

if TYPE_CHECKING:
    from k2 import Fsa, SymbolTable

MAX_NBEST = 100_000
MAX_ORACLE_CELLS = 300_000_000  # nodes times reference words, 12 bytes each
MAX_CONFIDENCE_CELLS = 2_000_000_000  # hypotheses times arcs
MAX_RESCORED_ARCS = 100_000_000

_MAX_ARC_WEIGHT = 1e100  # so that no sum overflows

_logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False, repr=False)
class Lattice:
    """An immutable, acyclic graph of word hypotheses, with separate acoustic and LM scores.

    A path scores `acoustic_scale * am + lm_scale * lm + word_penalty * words`. Every method that
    ranks paths accepts these three as keywords, where None means the value in `scales`.

    >>> lattice = Lattice.from_arcs([(0, 1, "wreck", -1.0, -4.0), (0, 1, "rec", -2.0, -1.0)])
    >>> lattice.best_path().words, lattice.best_path(lm_scale=0.1).words
    (['rec'], ['wreck'])

    Attributes:
        table: the arcs as arrays.
        scales: the three weights above, from the decoder or from the file's header.
        name: the utterance's id, if known.
        partial: whether the audio ended mid-word. See `Hypothesis`.
        pruned: the fraction of arcs that rescoring removed to stay within `max_arcs`.
        open_vocabulary: whether OOV words are scored by their spelling.
        calibration: the decoder's weights for word confidences. If None, as for a lattice from a
            file, a word's confidence is its lattice posterior.
        flatness: from 0 for peaky network scores to 1 for flat ones. `calibration` uses it.
    """

    table: ArcTable
    scales: Scales = Scales()  # noqa: RUF009
    name: str | None = None
    partial: bool = False
    pruned: float = 0.0
    open_vocabulary: bool = False
    calibration: confidence.Calibration | None = None
    flatness: float = 0.0

    def __post_init__(self) -> None:
        if violation := find_arc_table_violation(self.table):
            raise LFMMIError(f"table is not a valid ArcTable: {violation}. Use Lattice.from_arcs.")

    @classmethod
    def from_arcs(
        cls,
        arcs: Iterable[tuple[int, int, str, float, float]],
        *,
        start: int | None = None,
        end: int | None = None,
        times: Mapping[int, float] | None = None,
    ) -> Lattice:
        """Build a lattice from `(src, dst, word, am_score, lm_score)` arcs and node `times`.

        By default `start` is the node without incoming arcs, and `end` that without outgoing arcs.
        """
        return cls(build_arc_table(arcs, start, end, times or {}))

    @classmethod
    def read_slf(cls, path: StrPath, *, start_times: bool = False) -> Lattice:
        """Read an HTK lattice, which may be compressed.

        Args:
            path: the path or fsspec URL of the SLF file.
            start_times: whether a node's time is the start time of its word, as Sphinx writes it.
                In HTK it is the end time.
        """
        with fetch_file(path) as local_path:
            table, scales, name, flags = slf.read_slf(local_path, start_times)
        return cls(table, scales, name, calibration=None, **flags)

    @classmethod
    def read_kaldi(
        cls,
        path: StrPath,
        words: StrPath | None = None,
        *,
        frame_shift: float = 0.01,
        on_error: Callable[[LFMMIError], None] | None = None,
    ) -> Iterator[Lattice]:
        """Read each lattice of a Kaldi archive, binary or text. Graph costs become LM scores.

        Args:
            path: the archive, which may be compressed.
            words: the word symbol table (`words.txt`). If None, labels are used unchanged.
            frame_shift: seconds per frame of the alignments.
            on_error: is called with the error of each malformed or empty lattice, which is skipped.
        """
        shift = validate_float("frame_shift", frame_shift, greater_than=0)
        return (
            cls(table, name=key)
            for key, table in kaldi.read_kaldi_archive(path, words, shift, on_error)
        )

    @classmethod
    def from_k2(
        cls,
        fsa: Fsa,
        words: SymbolTable | Mapping[int, str] | None = None,
        *,
        frame_shift: float | None = None,
    ) -> Lattice:
        """Convert an acyclic `k2.Fsa`. The acoustic scores are `scores` minus `lm_scores`.

        Args:
            fsa: its words are its `aux_labels`, plain or ragged, or else its labels.
            words: a mapping from ids to words. By default, the symbol table attached to `fsa`.
            frame_shift: seconds per arc, if each arc consumes a frame. If None, there are no times.
        """
        from ...k2.word_lattices import from_k2

        frame_shift = validate_frame_shift(frame_shift)
        arcs = from_k2(fsa, words, normalize_nfc, NULL_LABEL)
        src, dst, node_count = arcs.src, arcs.dst, arcs.num_nodes
        table = ArcTable(
            src, dst, arcs.label, arcs.am, arcs.lm, np.full(node_count, np.nan), arcs.labels
        )
        if not (src < dst).all():
            if frame_shift is not None:
                raise LFMMIError(
                    "frame_shift requires a top-sorted Fsa. Call k2.top_sort, or omit frame_shift."
                )
            rows = ((a, b, table.labels[i], am, lm) for a, b, i, am, lm in table.iterate_arcs())
            return cls(build_arc_table(rows, 0, node_count - 1, {}))
        if frame_shift is not None:  # A node's time follows from the frame count of its paths.
            order = np.argsort(src, kind="stable")
            frames = paths.compute_shortest_distance(
                src[order], dst[order], arcs.frames[order], node_count, 0
            )
            table = table._replace(times=frames * frame_shift)
        return cls(connect_and_sort(table, 0, node_count - 1))

    def to_k2(
        self,
        words: SymbolTable | Mapping[str, int] | None = None,
        *,
        acoustic_scale: Scale = None,
        lm_scale: Scale = None,
        word_penalty: Scale = None,
    ) -> Fsa:
        """Return a `k2.Fsa` of `arcs` and a final arc, with scaled float32 scores.

        Args:
            words: a mapping from words to ids. By default a table is built and attached to the Fsa.
            acoustic_scale, lm_scale, word_penalty: override the lattice's `scales`.
        """
        from ...k2.word_lattices import to_k2

        weights = self._compute_weighted_arcs(acoustic_scale, lm_scale, word_penalty).weights
        lm = self._compute_weighted_arcs(0.0, lm_scale, word_penalty).weights
        label = np.where(self.table.compute_word_mask(), self.table.label, -1)
        arcs = self.table.src, self.table.dst, label, weights
        return to_k2(arcs, lm, self.table.labels, words)

    def write_slf(self, path: StrPath) -> None:
        """Write an HTK lattice at full precision, compressed if `path` ends in `.gz`."""
        flags = [flag for flag in slf_writer.FLAG_FIELDS if getattr(self, flag)]
        slf_writer.write_slf(path, self.table, self.scales, self.name, flags)

    def to_dot(
        self, *, acoustic_scale: Scale = None, lm_scale: Scale = None, word_penalty: Scale = None
    ) -> str:
        """Return Graphviz source that shows the scores, the posteriors and the best path."""
        graph = self._compute_weighted_arcs(acoustic_scale, lm_scale, word_penalty)
        return dot.to_dot(
            self.table, posteriors.compute_arc_posteriors(graph), paths.find_best_path(graph)
        )

    @property
    def num_nodes(self) -> int:
        """The number of nodes, including the start and the end."""
        return len(self.table.times)

    @property
    def num_arcs(self) -> int:
        """The number of arcs, including those without a word."""
        return len(self.table.src)

    @property
    def arcs(self) -> list[Arc]:
        """Each arc as `(src, dst, word, am_score, lm_score)`, sorted by source.

        Each arc has `src < dst`. Node 0 is the start, and the last node is the end.
        """
        labels = self.table.labels
        return [
            Arc(src, dst, labels[i], am, lm) for src, dst, i, am, lm in self.table.iterate_arcs()
        ]

    def named(self, name: str) -> Lattice:
        """Return a copy of the lattice with the utterance id `name`."""
        return replace(self, name=name)

    def spelled(self) -> Lattice:
        """Return the same paths with one arc per character, as the oracle CER requires."""
        return replace(self, table=expand_to_characters(self.table))

    def with_scales(
        self, *, acoustic_scale: Scale = None, lm_scale: Scale = None, word_penalty: Scale = None
    ) -> Lattice:
        """Return a copy with other default scales. A scale that is None is unchanged."""
        return replace(
            self, scales=self.scales.apply_overrides(acoustic_scale, lm_scale, word_penalty)
        )

    def best_path(
        self, *, acoustic_scale: Scale = None, lm_scale: Scale = None, word_penalty: Scale = None
    ) -> Hypothesis:
        """Return the path with the highest score."""
        graph = self._compute_weighted_arcs(acoustic_scale, lm_scale, word_penalty)
        return self._build_hypotheses(graph, lm_scale, [paths.find_best_path(graph)])[0]

    def best_words(
        self, *, acoustic_scale: Scale = None, lm_scale: Scale = None, word_penalty: Scale = None
    ) -> list[str]:
        """Return the words of `best_path`. This is much faster, as it skips the confidences."""
        graph = self._compute_weighted_arcs(acoustic_scale, lm_scale, word_penalty)
        return self.words_of(paths.find_best_path(graph))

    def best_arcs_at(self, settings: Sequence[Sequence[float]]) -> tuple[list, np.ndarray]:
        """Find the best path for each `(lm_scale, word_penalty)` pair in `settings`.

        Returns:
            One path per distinct word sequence, as an array of indices into `arcs`, and for each
            pair the index of its path.
        """
        acoustic = self._compute_weighted_arcs(None, 0.0, 0.0)
        rows = np.array(settings, np.float64).reshape(-1, 2)
        arcs, offsets, path_indices = paths.find_best_paths_for_grid(acoustic, self.table.lm, rows)
        return np.split(arcs, offsets)[1:-1], path_indices

    def nbest(
        self,
        n: int,
        *,
        acoustic_scale: Scale = None,
        lm_scale: Scale = None,
        word_penalty: Scale = None,
    ) -> list[Hypothesis]:
        """Return the best path of each of the `n` best word sequences, best first."""
        graph = self._compute_weighted_arcs(acoustic_scale, lm_scale, word_penalty)
        return self._build_hypotheses(graph, lm_scale, _find_nbest_paths(graph, n))

    def oracle(
        self,
        reference: str | Sequence[str],
        *,
        acoustic_scale: Scale = None,
        lm_scale: Scale = None,
        word_penalty: Scale = None,
    ) -> Hypothesis:
        """Return the path with the fewest word errors against `reference`. Scores break ties."""
        words = (
            split_words(reference) if isinstance(reference, str) else map(normalize_nfc, reference)
        )
        ids = {label: i for i, label in enumerate(self.table.labels)}
        reference_ids = np.array([ids.get(word, len(ids)) for word in words], np.int64)
        if self.num_nodes * len(reference_ids) > MAX_ORACLE_CELLS:
            raise LFMMIError(
                f"{self} is too large for a reference of {len(reference_ids)} words: nodes "
                f"times words exceeds {MAX_ORACLE_CELLS:,}. Call prune() first."
            )
        graph = self._compute_weighted_arcs(acoustic_scale, lm_scale, word_penalty)
        costs = -np.nan_to_num(graph.weights, neginf=-1e9)
        costs /= 4 * np.abs(costs).sum() + 1  # so that path costs differ by less than one error
        arcs = paths.find_oracle_path(graph._replace(weights=costs), reference_ids)
        return self._build_hypotheses(graph, lm_scale, [arcs])[0]

    def total_score(
        self, *, acoustic_scale: Scale = None, lm_scale: Scale = None, word_penalty: Scale = None
    ) -> float:
        """Return the log-sum of the scores of all paths."""
        src, dst, _, weights, node_count = self._compute_weighted_arcs(
            acoustic_scale, lm_scale, word_penalty
        )
        return float(
            paths.compute_shortest_distance(src, dst, weights, node_count, 0, log_semiring=True)[-1]
        )

    def arc_posteriors(
        self, *, acoustic_scale: Scale = None, lm_scale: Scale = None, word_penalty: Scale = None
    ) -> np.ndarray:
        """Return the posterior of each of `arcs`: the fraction of path probability through it."""
        return posteriors.compute_arc_posteriors(
            self._compute_weighted_arcs(acoustic_scale, lm_scale, word_penalty)
        )

    def prune(
        self,
        threshold: float = 0.0,
        *,
        max_arcs: int | None = None,
        acoustic_scale: Scale = None,
        lm_scale: Scale = None,
        word_penalty: Scale = None,
    ) -> Lattice:
        """Remove improbable arcs, and then disconnected arcs. The best path is always kept.

        Args:
            threshold: the minimum posterior of a kept arc.
            max_arcs: the maximum number of arcs to keep. Arcs on the best paths have priority.
            acoustic_scale, lm_scale, word_penalty: rank the paths. The result keeps its `scales`.
        """
        if validate_float("threshold", threshold, minimum=0) > 1:
            raise LFMMIError(f"threshold is a posterior, so it must be at most 1, not {threshold}.")
        limit = None if max_arcs is None else validate_int("max_arcs", max_arcs, minimum=1)
        graph = self._compute_weighted_arcs(acoustic_scale, lm_scale, word_penalty)
        pruned_table = self.table.select_arcs(
            posteriors.compute_pruning_mask(graph, threshold, limit)
        )
        return replace(self, table=connect_and_sort(pruned_table, 0, self.num_nodes - 1))

    def prune_around(self, kept_paths: list[np.ndarray], max_arcs: int) -> Lattice:
        """Return `prune(max_arcs=max_arcs)` plus `kept_paths`, which are arrays of arc indices."""
        graph = self._compute_weighted_arcs(*self.scales)
        is_kept = posteriors.compute_pruning_mask(graph, 0.0, max_arcs)
        is_kept[np.concatenate(kept_paths)] = True
        table = connect_and_sort(self.table.select_arcs(is_kept), 0, self.num_nodes - 1)
        used_labels, label = np.unique(table.label, return_inverse=True)
        labels = tuple(table.labels[i] for i in used_labels)
        return replace(self, table=table._replace(label=label, labels=labels))

    def rescore(
        self,
        lm: NgramLM | StrPath,
        *,
        weight: float = 1.0,
        open_vocabulary: bool | None = None,
        max_arcs: int = 1_000_000,
        fillers: Collection[str] = (),
        quiet: bool = False,
        acoustic_scale: Scale = None,
        lm_scale: Scale = None,
        word_penalty: Scale = None,
    ) -> Lattice:
        """Replace the LM scores, so that every arc has its word's exact conditional probability.

        Args:
            lm: an n-gram of any order, or the path of its ARPA file.
            weight: the interpolation weight of the new scores. The old scores have `1 - weight`.
            open_vocabulary: whether an OOV word gets a spelling score in addition to `<unk>`.
                By default, the lattice's `open_vocabulary`.
            max_arcs: the maximum number of arcs in the result. If that would be exceeded, the
                lattice is first pruned under its current scores; `pruned` reports the fraction.
            fillers: words that the LM skips, like `!NULL`. Unless the vocabulary is open, words
                like `[NOISE]`, `<sil>`, `++UM++` or `!SIL` are also skipped if `lm` lacks them.
            quiet: suppress the warnings about pruning and OOV words, as for a caller that
                aggregates them.
            acoustic_scale, lm_scale, word_penalty: rank the paths, if the lattice must be pruned.
        """
        lm = NgramLM.load(lm)
        require_list(fillers, "fillers", "words")
        scales = self.scales.apply_overrides(acoustic_scale, lm_scale, word_penalty)._asdict()
        is_open = self.open_vocabulary if open_vocabulary is None else bool(open_vocabulary)
        if not quiet and (is_open or lm.unk is not None):
            # An open-vocabulary lattice has many improbable spellings, so check only its best path.
            labels = self.best_words(**scales) if is_open else self.table.labels
            expansion.warn_on_high_oov_rate(labels, lm)
        weight = _validate_interpolation_weight(weight)
        arc_limit = validate_int("max_arcs", max_arcs, minimum=1, maximum=MAX_RESCORED_ARCS)
        source = self
        while not (
            table := expansion.expand_lattice(source.table, lm, fillers, is_open, weight, arc_limit)
        ):
            source = source.prune(
                max_arcs=max(1, min(arc_limit, source.num_arcs * 2 // 3)), **scales
            )
            if source.num_arcs == source.num_nodes - 1:  # Only the best path is left.
                arc_limit = source.num_arcs + 1
        if source is not self and not quiet:
            message = "Pruned %s to %d arcs, so that the rescored lattice has at most %d arcs."
            _logger.warning(message, self, source.num_arcs, arc_limit)
        pruned = 1 - source.num_arcs / self.num_arcs
        return replace(self, table=table, pruned=pruned, open_vocabulary=is_open)

    def best_sequences(
        self,
        n: int,
        *,
        acoustic_scale: Scale = None,
        lm_scale: Scale = None,
        word_penalty: Scale = None,
    ) -> Lattice:
        """Return a lattice that contains only the paths of `nbest(n)`."""
        nbest_paths = _find_nbest_paths(
            self._compute_weighted_arcs(acoustic_scale, lm_scale, word_penalty), n
        )
        table = build_path_union(self.table, nbest_paths)
        return replace(self, table=connect_and_sort(table, 0, len(table.times) - 1))

    def rescore_nbest(
        self,
        scorer: Scorer,
        n: int = 100,
        *,
        weight: float = 1.0,
        field: str = "lm_score",
        acoustic_scale: Scale = None,
        lm_scale: Scale = None,
        word_penalty: Scale = None,
    ) -> Lattice:
        """Return a lattice of the `n` best word sequences, rescored by `scorer`.

        Args:
            scorer: a function from a list of words to its natural log score, like `NgramLM.score`,
                or an object whose `score_sentences` method is called once with all sequences.
            n: the number of sequences.
            weight: the interpolation weight of the new score. The old score has `1 - weight`.
            field: the score to replace: "lm_score" or "am_score".
            acoustic_scale, lm_scale, word_penalty: select the `n` best, by their old scores.
        """
        if field not in ("lm_score", "am_score"):
            raise LFMMIError(f"field must be 'lm_score' or 'am_score', not {field!r}.")
        weight = _validate_interpolation_weight(weight)
        nbest_paths = _find_nbest_paths(
            self._compute_weighted_arcs(acoustic_scale, lm_scale, word_penalty), n
        )
        old_scores = self.table.lm if field == "lm_score" else self.table.am
        new_scores = compute_sentence_scores(scorer, list(map(self.words_of, nbest_paths)))
        scores = expansion.interpolate_scores(
            np.array([old_scores[arcs].sum() for arcs in nbest_paths]), new_scores, weight
        )
        table = build_path_union(self.table, nbest_paths)
        arc_scores = np.zeros(len(table.src))
        arc_scores[table.dst == len(table.times) - 1] = scores  # on the last arc of each path
        rescored = (
            table._replace(lm=arc_scores) if field == "lm_score" else table._replace(am=arc_scores)
        )
        return replace(self, table=connect_and_sort(rescored, 0, len(table.times) - 1))

    def words_of(self, arcs: np.ndarray) -> list[str]:
        """Return the words of the path `arcs`, an array of indices into the lattice's arcs."""
        return [
            self.table.labels[i] for i in self._arc_symbols[arcs].tolist() if i != paths.NO_SYMBOL
        ]

    def hypotheses_of(self, found: list[np.ndarray]) -> list[Hypothesis]:
        """Return a `Hypothesis` for each array of arc indices in `found`.

        The confidences are computed with the lattice's `scales`.
        """
        return self._build_hypotheses(self._compute_weighted_arcs(*self.scales), None, found)

    def compute_word_features(self, arcs: np.ndarray) -> np.ndarray:
        """Return the features that `calibration` weights, for each word of the path `arcs`."""
        if self.table.acoustic_cost is None:
            raise LFMMIError(f"{self} has no acoustic costs. Use a lattice from Decoder.lattices.")
        graph = self._compute_weighted_arcs(*self.scales)
        return next(
            confidence.compute_word_features(
                self.table, graph, [arcs], self.scales.lm_scale, self.flatness, self.partial
            )
        )

    def __repr__(self) -> str:
        name = "" if self.name is None else f"{self.name!r}, "
        return f"Lattice({name}nodes={self.num_nodes}, arcs={self.num_arcs})"

    @cached_property
    def _arc_symbols(self) -> np.ndarray:
        return np.where(self.table.compute_word_mask(), self.table.label, paths.NO_SYMBOL)

    def _compute_weighted_arcs(self, *overrides: Scale) -> paths.WeightedArcs:
        """Return the weighted arcs under `overrides`, three scales in the order of `Scales`."""
        acoustic_scale, lm_scale, word_penalty = self.scales.apply_overrides(*overrides)
        weights = word_penalty * (self._arc_symbols != paths.NO_SYMBOL)
        for scale, scores in (acoustic_scale, self.table.am), (lm_scale, self.table.lm):
            if scale:  # 0 times -inf would be NaN.
                with np.errstate(over="ignore", invalid="ignore"):
                    weights += scale * scores
        if not weights.max() < _MAX_ARC_WEIGHT:
            raise LFMMIError(
                f"{self} has a scaled score of {weights.max():g}, but scores must be below "
                f"{_MAX_ARC_WEIGHT:g}. Check its scales."
            )
        src, dst = self.table.src, self.table.dst
        return paths.WeightedArcs(src, dst, self._arc_symbols, weights, self.num_nodes)

    def _build_hypotheses(
        self, graph: paths.WeightedArcs, lm_scale: Scale, arc_paths: list[np.ndarray]
    ) -> list[Hypothesis]:
        if len(arc_paths) * self.num_arcs > MAX_CONFIDENCE_CELLS:
            raise LFMMIError(
                f"{self} is too large for {len(arc_paths):,} hypotheses: hypotheses times "
                f"arcs exceeds {MAX_CONFIDENCE_CELLS:,}. Call prune() first."
            )
        table = self.table
        word_arc_paths = [arcs[graph.symbols[arcs] != paths.NO_SYMBOL] for arcs in arc_paths]
        if self.calibration is None or table.acoustic_cost is None:
            confidences = posteriors.compute_word_posteriors(graph, table.times, word_arc_paths)
        else:
            lm_scale = self.scales.lm_scale if lm_scale is None else lm_scale
            features = confidence.compute_word_features(
                table, graph, arc_paths, lm_scale, self.flatness, self.partial
            )
            confidences = map(self.calibration.compute_confidences, features)
        hypotheses = []
        for arcs, word_arcs, word_confidences in zip(
            arc_paths, word_arc_paths, confidences, strict=True
        ):
            starts, ends = table.times[table.src[word_arcs]], table.times[table.dst[word_arcs]]
            times = list(zip(starts.tolist(), ends.tolist(), strict=True))
            am, lm = float(table.am[arcs].sum()), float(table.lm[arcs].sum())
            hypotheses.append(
                Hypothesis(
                    self.words_of(arcs), times, word_confidences.tolist(), am, lm, self.partial
                )
            )
        return hypotheses


def _find_nbest_paths(graph: paths.WeightedArcs, n: int) -> list[np.ndarray]:
    """Return the paths for `Lattice.nbest`. If all paths score -inf, return one of them."""
    if validate_int("n", n, minimum=1) > MAX_NBEST:
        raise LFMMIError(
            f"n must be at most {MAX_NBEST:,}, not {n:,}. Rescore the full lattice instead."
        )
    return paths.find_distinct_paths(graph, int(n)) or [paths.find_best_path(graph)]


def _validate_interpolation_weight(weight: float) -> float:
    if validate_float("weight", weight, minimum=0) > 1:
        raise LFMMIError(f"weight is for interpolation, so it must be at most 1, not {weight}.")
    return float(weight)
