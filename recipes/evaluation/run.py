"""One run of `lfmmi-eval`: decoding or aligning a corpus with a model."""

import json
import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from hydra.utils import instantiate
from lhotse.cut import Cut
from omegaconf import DictConfig, ListConfig
from torch import Tensor
from tqdm import tqdm

from lfmmi_plugin import GraphCompiler, Hypothesis, TwoPassDecoder, align
from lfmmi_plugin.decoding import outputs
from lfmmi_plugin.decoding.decoder import get_ctc_lm_scale
from lfmmi_plugin.decoding.evaluation.error_rates import ErrorMetric
from lfmmi_plugin.decoding.evaluation.evaluator import DecodingEvaluator
from lfmmi_plugin.decoding.evaluation.sweep import LMWeights, LMWeightSweep
from lfmmi_plugin.files import write_text
from lfmmi_plugin.graphs.transcripts import make_separator_optional
from lfmmi_plugin.inputs.scores import validate_host_scores
from lfmmi_plugin.language.words import collect_text_segments
from lfmmi_plugin.utils.validation import LFMMIError
from lfmmi_plugin.visualization import curves, page, tables
from lfmmi_plugin.visualization.canvas import Canvas
from lfmmi_plugin.visualization.reliability_plot import plot_reliability

from ..cli.app import TRAINED, format_error_rates, format_exit_metrics, to_container
from ..cli.output_manifest import OutputManifest
from ..cli.schema import check_options
from ..data.audio import check_audio_files
from ..data.features import enable_audio_cache
from ..manifests import get_transcript, read_utterances
from ..manifests.audio_files import read_audio_files
from ..manifests.locations import locate_cuts
from ..networks.pretrained import HuggingFaceModel
from ..trained import TrainedModel
from ..training.lm_files import LM_OPTIONS, describe_missing_lm
from .exit_report import ExitReport
from .transcript_confidence import TranscriptConfidenceEvaluator, find_spelling_error

_BATCH_SECONDS = 120
_REPORT_FILE_NAMES = "eval_doubts.tsv", "report.html"


def run_evaluation(config: DictConfig) -> float | None:
    """Write hypotheses or alignments under `config.out`, and return the error rate, if any."""
    check_options(config, "eval")
    if (config.cuts is None) == (config.audio is None):
        raise LFMMIError(
            "set either cuts=MANIFEST or audio=FILE. Got "
            f"{'neither' if config.cuts is None else 'both'}."
        )
    if (config.checkpoint is None) == (config.model.get("name") is None):
        raise LFMMIError(
            "set either checkpoint=FILE or, for a pretrained model, model.name=NAME. Got "
            f"{'neither' if config.checkpoint is None else 'both'}."
        )
    if config.cuts is None:
        paths = config.audio if isinstance(config.audio, ListConfig) else [config.audio]
        cuts = read_audio_files(paths)
    else:
        cuts = read_utterances(
            config.cuts, require_text=config.align, allow_commands=config.allow_commands
        )
        check_audio_files(cuts)
    if config.align and config.cuts is None:
        raise LFMMIError("align=true requires transcripts, but cuts is null. Pass cuts=MANIFEST.")
    model = _adapt_to_transcripts(
        _load_model(config), list(filter(None, map(get_transcript, cuts)))
    )
    if not config.align:
        return _decode_cuts(model, cuts, config)
    _align_cuts(model, cuts, Path(config.out))
    return None


def _load_model(config: DictConfig) -> TrainedModel:
    overrides = {
        key: value for key, value in to_container(config.model).items() if value is not None
    }
    if config.checkpoint is not None:
        return TrainedModel.load(config.checkpoint, config.device, overrides)
    if unsupported_keys := overrides.keys() - {"name"}:
        raise LFMMIError(f"model.{min(unsupported_keys)} is not an option for a pretrained model.")
    return TrainedModel.from_pretrained(overrides["name"], config.device)


def _adapt_to_transcripts(model: TrainedModel, texts: list[str]) -> TrainedModel:
    """Report how `texts` are normalised. For unspaced ones, adapt a pretrained model's lexicon."""
    if isinstance(model.net, HuggingFaceModel):
        segments, is_unspaced = collect_text_segments(texts)
        lexicon, token_lm = model.compiler.lexicon, model.compiler.token_lm
        if is_unspaced and not len(lexicon):  # A checkpoint's lexicon lists words, and is adapted.
            lexicon, silence = make_separator_optional(lexicon, None)
            model = replace(model, compiler=GraphCompiler(lexicon, token_lm, silence=silence))
        lexicon.list_words_of(texts, segments)  # It rejects texts in another script.
    model.compiler.lexicon.normalizer.report_changes(texts)
    return model


def _iterate_scored_batches(
    model: TrainedModel, cuts: list[Cut]
) -> Iterator[tuple[list[Cut], Tensor, Tensor, list[np.ndarray]]]:
    """Yield batches of `cuts` of similar durations, with their scores, lengths and features."""
    cuts = sorted(cuts, key=lambda cut: cut.duration)
    progress = tqdm(total=len(cuts), unit="cut", delay=1, leave=False, disable=None)
    with progress, enable_audio_cache():
        while cuts:
            batch_size = min(len(cuts), 1 + int(_BATCH_SECONDS / max(cuts[-1].duration, 1)))
            batch = [cuts.pop() for _ in range(batch_size)]
            features = list(map(model.extractor, batch))
            scores, lengths = model.scores(features)
            # On a NaN score, this raises an error that names the cut.
            validate_host_scores(scores, lengths.cpu().numpy(), [cut.id for cut in batch])
            yield batch, scores, lengths, features
            progress.update(len(batch))


def _build_decoder(model: TrainedModel, config: DictConfig) -> tuple[TwoPassDecoder, LMWeights]:
    """Build the decoder, and return it with the LM scale and word penalty of its final lattices."""
    configured = to_container(config.decode)
    overrides = {key: value for key, value in configured.items() if value != TRAINED}
    stored_options = {
        key: model.decoding[key] for key in configured.keys() - overrides if key in model.decoding
    }
    if "rescore_lm" in overrides:
        stored_options.pop("method", None)
    if overrides.get("method") == "one_best":
        stored_options.pop("rescore_lm", None)
    for key in stored_options.keys() & LM_OPTIONS:
        if message := describe_missing_lm(model.decoding, key):
            raise LFMMIError(
                f"{message} Pass decode.{key}=PATH, or decode.{key}=null to disable it."
            )
    if isinstance(overrides.get("rescore_lm"), dict):
        overrides["rescore_lm"] = instantiate(overrides["rescore_lm"])
    options = {
        key: value for key, value in (stored_options | overrides).items() if value is not None
    }
    if not len(model.compiler.lexicon) and not options.keys() & LM_OPTIONS:
        options.setdefault("lm_scale", 0.0)  # The lexicon is empty, so use acoustic scores only.
    elif config.checkpoint is None:  # A pretrained model is CTC-trained.
        ctc_lm_scale = get_ctc_lm_scale(model.compiler, options.get("open_vocabulary"))
        options.setdefault("lm_scale", ctc_lm_scale)
    two_pass = TwoPassDecoder(model.compiler, frame_shift=model.frame_shift, **options)

    # Validation's results are valid only if no override changes the lattice scores.
    score_options = {"lm_scale", "method", "rescore_lm", "rescore_weight", "acoustic_scale"}
    score_options |= {"open_vocabulary"} | ({"lm"} if "rescore_lm" not in options else set())
    _, scale, penalty = two_pass.decoder.scales
    if not overrides.keys() & score_options:
        scale = scale if model.chosen_scale is None else model.chosen_scale
        if model.chosen_penalty is not None and "word_penalty" not in overrides:
            penalty = model.chosen_penalty
        if "calibration" not in overrides:
            two_pass.decoder.calibration = model.calibration
    return two_pass, LMWeights(scale, penalty)


def _create_exit_report(
    model: TrainedModel, config: DictConfig, two_pass: TwoPassDecoder, metric: ErrorMetric
) -> ExitReport | None:
    """Create the report, or return None if `config.exit` is null or the look-ahead is infinite."""
    if config.exit and model.look_ahead < math.inf:
        return ExitReport(model, config.exit, two_pass.decoder.lm, metric)
    if config.exit and (
        overrides := [key for key, value in config.exit.items() if value != TRAINED]
    ):
        raise LFMMIError(
            f"this network depends on the full clip, so exit.{overrides[0]!s} has no effect. "
            "Remove it."
        )
    return None


def _decode_cuts(model: TrainedModel, cuts: list[Cut], config: DictConfig) -> float | None:
    metric = ErrorMetric(
        model.decoding.get("unit", "word") if config.unit == TRAINED else config.unit
    )
    output_directory, (two_pass, lm_weights) = Path(config.out), _build_decoder(model, config)
    files = outputs.ResultFiles(
        output_directory / "eval", ["hyp", "ctm", *["lattices"] * config.lattices]
    )
    decoding_evaluator = DecodingEvaluator(
        two_pass, metric, LMWeightSweep.from_fixed_weights(lm_weights), files
    )
    exit_report = _create_exit_report(model, config, two_pass, metric)
    confidence_evaluator = (
        TranscriptConfidenceEvaluator(model, config.doubts) if config.doubts else None
    )
    report_paths = [
        output_directory / name
        for name in ("eval.json", *_REPORT_FILE_NAMES, *ExitReport.FILE_NAMES)
    ]
    output_manifest = OutputManifest(
        output_directory, "eval", [*report_paths, *files.list_output_paths(cut.id for cut in cuts)]
    )
    for batch, scores, lengths, features in _iterate_scored_batches(model, cuts):
        if exit_report:
            exit_report.update(batch, scores, lengths, features)
        if confidence_evaluator:
            confidence_evaluator.update(batch, scores, lengths)
        decoding_evaluator.update(
            scores, lengths, list(map(get_transcript, batch)), [cut.id for cut in batch]
        )

    decoded = decoding_evaluator.compute(locate_cuts(cuts))
    scored_count = len(decoded.references)
    results: dict[str, Any] = {
        "utterances": len(cuts),
        "scored": scored_count,
        **lm_weights._asdict(),
    }
    exit_scalars, figures = exit_report.write_files(output_directory) if exit_report else ({}, [])
    results |= (
        exit_scalars
        | decoded.scalars
        | (confidence_evaluator.compute_scalars() if confidence_evaluator else {})
    )
    if metric.name in results:
        title = f"{config.checkpoint or config.model.name} on {config.cuts}"
        words = decoded.confidences
        if len(words.is_correct):
            figures = [plot_reliability(words.confidences, words.is_correct, words.nce), *figures]
        _write_reports(output_directory, title, results, figures, confidence_evaluator)
        print(format_error_rates(results, "", metric.name, f" over {scored_count} utterances"))
        if words.nce is not None:
            print(f"NCE of the word confidences: {words.nce:.2f}")
        if exit_report:
            print(format_exit_metrics(results, "", metric.name))
    else:
        fields = outputs.assign_unique_fields(decoded.hypotheses)
        for cut in cuts:
            print(fields[cut.id], *decoded.hypotheses[cut.id])
    with write_text(output_directory / "eval.json") as file:
        print(json.dumps(results, indent=2), file=file)
    output_manifest.remove_stale_files()
    report_paths = [
        output_directory / name for name in ("exits.tsv", "proposals.tsv", *_REPORT_FILE_NAMES)
    ]
    names = ", ".join(
        ["eval.hyp", "eval.ctm", *(path.name for path in report_paths if path.exists())]
    )
    print(f"Wrote {names} and eval.json in {output_directory}", file=sys.stderr)
    return results.get(metric.name)


def _write_reports(
    output_directory: Path,
    title: str,
    results: dict[str, Any],
    figures: list[Canvas],
    evaluator: TranscriptConfidenceEvaluator | None,
) -> None:
    table_path, report_path = (output_directory / name for name in _REPORT_FILE_NAMES)
    if low_confidence := evaluator.lowest_confidence.get_sorted_utterances() if evaluator else []:
        tables.build_low_confidence_table(low_confidence).write_tsv(table_path)
    if evaluator and (overview := evaluator.compute_overview()):
        figures = [curves.plot_overview(overview, step=None), *figures]
    with write_text(report_path) as file:
        file.write(page.render_report(title, results, figures, low_confidence))


def _align_cuts(model: TrainedModel, cuts: list[Cut], output_directory: Path) -> None:
    alignments: dict[str, Hypothesis] = {}
    spellable_cuts = []
    for cut in cuts:
        lexicon = model.compiler.lexicon  # Characters and pieces can align any word.
        if lexicon.written is None and (message := find_spelling_error(cut, lexicon.known_words)):
            print(f"Not aligned: {message}", file=sys.stderr)
        else:
            spellable_cuts.append(cut)
    for batch, scores, lengths, _ in _iterate_scored_batches(model, spellable_cuts):
        texts, ids = [get_transcript(cut) or "" for cut in batch], [cut.id for cut in batch]
        paths = align(
            model.compiler, scores, lengths, texts, ids=ids, frame_shift=model.frame_shift
        )
        for cut_id, path in zip(ids, paths, strict=True):
            if path is None:
                tqdm.write(
                    f"Not aligned: the transcript of {cut_id!r} has no path through its frames.",
                    sys.stderr,
                )
            else:
                alignments[cut_id] = path
    outputs.write_ctm(output_directory / "aligned.ctm", alignments, locate_cuts(cuts))
    print(
        f"Aligned {len(alignments)} of {len(cuts)} utterances: {output_directory / 'aligned.ctm'}"
    )
