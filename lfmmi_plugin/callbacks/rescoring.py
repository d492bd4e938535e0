"""The callback that logs the word error rate in validation and testing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from pytorch_lightning import LightningModule, Trainer

from ..decoding.decoder import get_ctc_lm_scale
from ..decoding.evaluation.error_rates import ErrorMetric, format_alignment
from ..decoding.evaluation.evaluator import DecodingEvaluator, DecodingResults
from ..decoding.evaluation.sweep import (
    DEFAULT_LM_SCALE_FACTORS,
    DEFAULT_WORD_PENALTIES,
    LMWeights,
    LMWeightSweep,
    validate_sweep_values,
)
from ..decoding.lattice.confidence import Calibration, validate_calibration
from ..decoding.lattice.scorers import Scorer
from ..decoding.outputs import RESULT_FILE_KINDS, ResultFiles, SegmentLocation
from ..decoding.search.hotwords import Hotwords, load_hotwords
from ..decoding.two_pass import TwoPassDecoder, TwoPassOptions
from ..files import StrPath
from ..language.ngram import NgramLM
from ..language.words import require_list
from ..loss.module import LFMMILoss
from ..loss.result import LFMMIResult
from ..utils.validation import LFMMIError, validate_float, validate_int
from ..visualization.canvas import Canvas
from ..visualization.error_rate_plots import plot_lm_scale_sweep
from ..visualization.reliability_plot import plot_reliability
from . import state
from .listener import LossListener
from .ranks import gather_to_rank_zero
from .reporter import StageReporter, sample_ids


class RescoringCallback(LossListener[DecodingEvaluator]):
    """A callback that decodes the loss's scores, and logs `val/wer` or `test/wer` as a fraction.

    Validation sweeps LM scales and word penalties on each rescored lattice, widens the grid if the
    best setting is at an edge, and also tries greedy decoding. It then fits the calibration
    of the word confidences. The checkpoint stores both results, and testing uses them. Without
    them, characters and pieces that the loss has not trained are tested with an LM scale for
    CTC-trained models.

    >>> from pytorch_lightning.callbacks import ModelCheckpoint
    >>> wer = RescoringCallback(hotwords=["lhotse"], every_n_runs=2)
    >>> trainer = Trainer(callbacks=[wer, ModelCheckpoint(monitor="val/wer")], logger=False)

    Args:
        lm: the first-pass n-gram, or the path of its ARPA file. See `Decoder` for the default.
        rescore_lm: an n-gram, a `NeuralLM` or another scorer; see `TwoPassDecoder`.
        method: "one_best", "nbest", "lattice" or "posterior"; see `TwoPassDecoder`.
        lm_scale: the LM's weight in the first pass, as for `Decoder`. If it is given without
            `lm_scales`, the scale is fixed.
        lm_scales: the scales to sweep. By default from half to twice the first pass's scale.
        word_penalty: the score added per word in the first pass, by default 0. If it is given
            without `word_penalties`, the penalty is fixed.
        word_penalties: the penalties to sweep. By default from -2 to 2, unless the scale is fixed.
        unit: "word", or "character" for languages without spaces. The tags then use `cer`.
        every_n_runs: decode only every nth validation run of a fit, and in its last epoch.
        max_batches: the maximum batches to decode per validation loader. Testing decodes all.
        examples: the number of utterances to log as text, those with errors first.
        figure_interval: the minimum seconds between two updates of the figures in a fit.
        output_dir: the directory or fsspec URL for the files in `write`, figures and examples.
        write: the files to write: any of "hyp", "ctm" and "lattices".
        loss: the name of the `LFMMILoss` in the module, if there are several.
        name: distinguishes two of these callbacks in tags, as in `val/name/...`.
        rescore_weight, nbest, max_rescored_arcs: as for `TwoPassDecoder`.
        open_vocabulary, hotwords, beam, max_active, lattice_beam, max_arcs, acoustic_scale: as
            for `Decoder`.
        frame_shift: the seconds per frame, by default the loss's `frame_shift`.

    Attributes:
        calibration: the weights for word confidences that validation fitted, for `Decoder`. None
            before the first validation run.
        places: each utterance's location in its recording, by id, for CTM files. By default each
            utterance is a separate recording.
    """

    def __init__(
        self,
        lm: NgramLM | StrPath | None = None,
        rescore_lm: NgramLM | StrPath | Scorer | None = None,
        *,
        method: str | None = None,
        lm_scale: float | None = None,
        lm_scales: Iterable[float] | None = None,
        word_penalty: float | None = None,
        word_penalties: Iterable[float] | None = None,
        unit: str = "word",
        every_n_runs: int = 1,
        max_batches: int | None = None,
        examples: int = 8,
        figure_interval: float = 30.0,
        output_dir: StrPath | None = None,
        write: Sequence[str] = ("hyp",),
        loss: str | None = None,
        name: str | None = None,
        rescore_weight: float | None = None,
        nbest: int = 100,
        max_rescored_arcs: int = 1_000_000,
        open_vocabulary: bool | None = None,
        hotwords: Hotwords | None = None,
        beam: float | None = None,
        max_active: int | None = None,
        lattice_beam: float | None = None,
        max_arcs: int = 100_000,
        acoustic_scale: float | None = None,
        frame_shift: float | None = None,
    ) -> None:
        super().__init__(loss, name, figure_interval, every_n_runs, output_dir)
        if lm_scale is not None:
            validate_float("lm_scale", lm_scale, minimum=0)
            lm_scales = [lm_scale] if lm_scales is None else lm_scales
        self._lm_scales = (
            None if lm_scales is None else validate_sweep_values("lm_scales", lm_scales, 0)
        )
        self._has_scale_sweep = self._lm_scales is None or len(self._lm_scales) > 1
        penalty = 0.0 if word_penalty is None else validate_float("word_penalty", word_penalty)
        if word_penalties is None:
            is_swept = word_penalty is None and self._has_scale_sweep
            word_penalties = DEFAULT_WORD_PENALTIES if is_swept else [penalty]
        self._penalties = validate_sweep_values("word_penalties", word_penalties)
        self.has_tuned_settings = self._has_scale_sweep or len(self._penalties) > 1
        self._configure_sweep(LMWeights(1.0 if lm_scale is None else lm_scale, penalty))
        self._tuned_settings: dict[str, float] = {}  # the `LMWeights` fields that validation tuned
        self.calibration: Calibration | None = None

        self._metric = ErrorMetric(unit)
        if max_batches is not None:
            validate_int("max_batches", max_batches, minimum=1)
        self.max_batches = max_batches
        self.examples = validate_int("examples", examples, minimum=0)
        require_list(write, "write", "outputs")
        if not set(write) <= set(RESULT_FILE_KINDS):
            raise LFMMIError(f"write must be a subset of {RESULT_FILE_KINDS}, not {list(write)}.")
        self.write = set() if output_dir is None else set(write)
        # By path stem. It persists across runs, so that an utterance keeps its lattice file.
        self._lattice_owners: dict[str, dict[str, str]] = {}
        self.places: Mapping[str, SegmentLocation] | None = None
        self._options = TwoPassOptions(
            lm=lm,
            rescore_lm=rescore_lm,
            rescore_weight=rescore_weight,
            method=method,
            nbest=nbest,
            max_rescored_arcs=max_rescored_arcs,
            open_vocabulary=open_vocabulary,
            hotwords=load_hotwords(hotwords),
            beam=beam,
            max_active=max_active,
            lattice_beam=lattice_beam,
            max_arcs=max_arcs,
            acoustic_scale=acoustic_scale,
            lm_scale=lm_scale,
            word_penalty=penalty,
            frame_shift=frame_shift,
        )
        self._two_pass: TwoPassDecoder | None = None
        self._two_pass_lm_scale = lm_scale  # the argument that `_two_pass` was built with
        self._is_testing = False

    def _configure_sweep(self, first_pass: LMWeights) -> None:
        default_scales = [
            round(first_pass.lm_scale * factor, 6) for factor in DEFAULT_LM_SCALE_FACTORS
        ]
        self.lm_scales = self._lm_scales or default_scales
        self._sweep = LMWeightSweep(first_pass, self.lm_scales, self._penalties)

    @property
    def chosen_scale(self) -> float:
        """The LM scale that testing will use."""
        return self._tuned_settings.get("lm_scale", self._sweep.initial_weights.lm_scale)

    @property
    def chosen_penalty(self) -> float:
        """The word penalty that testing will use. If it and the scale are 0, decoding is greedy."""
        return self._tuned_settings.get("word_penalty", self._sweep.initial_weights.word_penalty)

    @property
    def hotwords(self) -> Hotwords | None:
        """The boosted words and phrases, as for `Decoder`. The property is assignable."""
        return self._options.hotwords

    @hotwords.setter
    def hotwords(self, hotwords: Hotwords | None) -> None:
        hotwords = load_hotwords(hotwords)
        if self._two_pass is not None:
            self._two_pass.decoder.hotwords = hotwords
        self._options = replace(self._options, hotwords=hotwords)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        self._is_testing = trainer.state.fn == "test"

    def configure_for_loss(self, loss: LFMMILoss) -> None:
        lm_scale = self._options.lm_scale
        is_untuned_test = self._is_testing and self._has_scale_sweep and not self._tuned_settings
        if lm_scale is None and is_untuned_test and not loss.has_trained:
            lm_scale = get_ctc_lm_scale(loss.compiler, self._options.open_vocabulary)
        if (
            self._two_pass is None
            or self._two_pass.decoder.compiler is not loss.compiler
            or self._two_pass_lm_scale != lm_scale
        ):
            options = replace(self._options, lm_scale=lm_scale)
            if options.frame_shift is None:
                options = replace(options, frame_shift=loss.frame_shift)
            self._two_pass = TwoPassDecoder(loss.compiler, threads=loss.threads, **vars(options))
            self._two_pass_lm_scale, scales = lm_scale, self._two_pass.decoder.scales
            self._configure_sweep(LMWeights(scales.lm_scale, scales.word_penalty))

    def needs_batch(self, trainer: Trainer, batch_idx: int) -> bool:
        is_within_limit = (
            trainer.testing or self.max_batches is None or batch_idx < self.max_batches
        )
        return is_within_limit and super().needs_batch(trainer, batch_idx)

    def create_evaluator(self, reporter: StageReporter) -> DecodingEvaluator:
        assert self._two_pass is not None
        sweep = self._sweep
        if reporter.stage == "test":
            sweep = LMWeightSweep.from_fixed_weights(
                LMWeights(self.chosen_scale, self.chosen_penalty)
            )
        elif len(sweep.grid) == 1:
            sweep = LMWeightSweep.from_fixed_weights(*sweep.grid)
        self._two_pass.decoder.calibration = self.calibration
        return DecodingEvaluator(
            self._two_pass,
            self._metric,
            sweep,
            self._create_result_files(reporter),
            is_writer=reporter.trainer.is_global_zero,
            fits_calibration=reporter.stage == "val",
        )

    def on_loss_result(
        self, evaluator: DecodingEvaluator, result: LFMMIResult, ids: Sequence[str]
    ) -> None:
        if not result.has_words:
            raise LFMMIError(
                "RescoringCallback compares words, but the loss received unit indices of phones, "
                "which do not determine the words. Pass the transcripts as text in validation and "
                "testing."
            )
        evaluator.update(result.host_scores, result.lengths, result.texts, ids)

    def log_results(self, evaluator: DecodingEvaluator, reporter: StageReporter) -> None:
        assert self._two_pass is not None
        if "lattices" in self.write:
            for lattices in gather_to_rank_zero(reporter.trainer, evaluator.pending_lattices):
                evaluator.write_lattices(lattices)
        results, metric = evaluator.compute(self.places), self._metric.name
        if not results.scalars:
            self.warn_once("logging no error rate, because the transcripts have no words.")
            return
        if reporter.stage == "val" and reporter.loader_index == 0:
            self._tuned_settings = results.best_weights._asdict()
            self.calibration = results.confidences.calibration
        scalars = results.scalars | results.best_weights._asdict()
        if self._two_pass.method == "one_best":
            del scalars["pruned"]
        reporter.log_scalars({metric: scalars.pop(metric)}, prog_bar=True)
        reporter.log_scalars(scalars)
        step = reporter.trainer.global_step
        self._figure_queue.submit_figures(
            reporter, lambda: self._draw_figures(results, reporter, step)
        )
        self._log_examples(evaluator, results, reporter)

    def list_output_files(self, reporter: StageReporter, ids: Iterable[str]) -> list[StrPath]:
        report_paths = reporter.get_output_paths(
            f"{self._metric.name}_by_scale.png", "reliability.png", "hypotheses.txt"
        )
        return self._create_result_files(reporter).list_output_paths(ids) + report_paths

    def _create_result_files(self, reporter: StageReporter) -> ResultFiles:
        stem = reporter.get_path_stem(self.output_dir or "")
        return ResultFiles(stem, self.write, self._lattice_owners.setdefault(str(stem), {}))

    def _draw_figures(self, results: DecodingResults, reporter: StageReporter, step: int) -> None:
        if reporter.stage == "val" and len(self.lm_scales) > 1:
            reporter.log_figure(f"{self._metric.name}_by_scale", self._plot_sweep(results), step)
        words = results.confidences
        if len(words.is_correct):
            figure = plot_reliability(words.confidences, words.is_correct, words.nce)
            reporter.log_figure("reliability", figure, step)

    def _plot_sweep(self, results: DecodingResults) -> Canvas:
        """Plot the error rate against the LM scale at the best penalty, over the swept range."""
        metric = self._metric.name
        scale, penalty = results.best_weights
        min_scale, max_scale = (
            min(self.lm_scales[0], scale / 1.5),
            max(self.lm_scales[-1], scale * 1.5),
        )
        rates_by_scale = {
            weights.lm_scale: rate
            for weights, rate in zip(self._sweep.grid[:-1], results.error_rates, strict=False)
            if weights.word_penalty == penalty and min_scale <= weights.lm_scale <= max_scale
        } | {scale: results.scalars[metric]}
        suffix, scalars = f"_{metric}", results.scalars
        baselines = {tag.removesuffix(suffix): x for tag, x in scalars.items() if suffix in tag}
        return plot_lm_scale_sweep(rates_by_scale, scale, penalty, baselines, metric)

    def _log_examples(
        self, evaluator: DecodingEvaluator, results: DecodingResults, reporter: StageReporter
    ) -> None:
        """Log up to `examples` aligned hypotheses, those with errors first."""
        references = results.references
        hypotheses = {
            name: evaluator.to_symbols(words) for name, words in results.hypotheses.items()
        }
        ids = sorted(
            sample_ids(references, len(references)),
            key=lambda name: references[name] == hypotheses[name],
        )
        blocks = [
            f"{x}\n{format_alignment(references[x], hypotheses[x])}" for x in ids[: self.examples]
        ]
        if blocks:
            reporter.log_text("hypotheses", "\n\n".join(blocks))

    def state_dict(self) -> dict[str, Any]:
        scale, penalty = map(self._tuned_settings.get, LMWeights._fields)
        return {
            "version": state.FORMAT_VERSION,
            "chosen_scale": scale,
            "chosen_penalty": penalty,
            "calibration": self.calibration and list(self.calibration),
        }

    def restore_state(self, state_dict: dict[str, Any]) -> None:
        """Restore the calibration, and the tuned scale and penalty unless the user fixed them."""
        calibration = state_dict.get("calibration")  # Formats 1 and 2 have none.
        scale, penalty = state_dict["chosen_scale"], state_dict.get("chosen_penalty")
        if (
            scale is not None
            and not self._has_scale_sweep
            and scale != self._sweep.initial_weights.lm_scale
        ):
            calibration = None  # It was fitted at another LM scale than the one that the user set.
        self.calibration = None if calibration is None else validate_calibration(calibration)
        self._tuned_settings = {}
        if scale is not None and self._has_scale_sweep:
            self._tuned_settings["lm_scale"] = scale
        if penalty is not None and (
            len(self._penalties) > 1 or self._tuned_settings.get("lm_scale") == 0
        ):
            self._tuned_settings["word_penalty"] = penalty
