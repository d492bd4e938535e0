"""A Hugging Face CTC model as a network of the commands, `model=huggingface`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lhotse.cut import Cut
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from lfmmi_plugin import Lexicon

from ..data.audio import WaveformExtractor
from . import hub
from .base import AcousticModel
from .segmentation import split_recording
from .top_layers import CtcModelModules, ModelSplit, split_model

_PROBE_SECONDS = 2.56  # a multiple of every common frame shift
_MIN_FRAMES = 4  # Shorter input is padded, since the convolutions would reject it.
_MIN_MASKED_FRAMES = 12  # The minimum when SpecAugment runs, whose masks must fit.
_STREAM_CONTEXT_SECONDS = 5.0  # the past audio that a `ScoreStream` keeps
_FORCED_LOGIT = 20.0  # of the blank in a pause, relative to the other units
_AUTOCAST_DTYPES = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


class HuggingFaceModel(AcousticModel):
    """A network for (B, samples, 1) audio or, after `freeze_layers`, the frozen layers' output.

    The scores of many of these models depend on padding. So in `eval()` each clip runs separately,
    and its scores equal those of transformers.

    Args:
        model: the result of `hub.load_model` or `hub.build_untrained_model`.
        description: the `ModelDescription` of `model`.

    Attributes:
        extractor: reads a cut's audio at the model's sampling rate.
    """

    def __init__(self, model: Any, description: hub.ModelDescription) -> None:
        super().__init__()
        self.model, self.description = model.eval(), description
        self._preprocessor = hub.build_preprocessor(description)
        self.extractor = WaveformExtractor(rate := self._preprocessor.sampling_rate)
        self._trainable_modules: list[nn.Module] = []  # All other modules stay in eval().
        self._split: ModelSplit | None = None
        with torch.no_grad():
            added_frames = (
                self._compute_probe_logits(0.5 + _PROBE_SECONDS).shape[1]
                - self._compute_probe_logits(0.5).shape[1]
            )
        self.subsampling = round(_PROBE_SECONDS * rate / added_frames)
        self.context_frames = round(_STREAM_CONTEXT_SECONDS * rate / self.subsampling)

    @property
    def layer_count(self) -> int:
        return len(CtcModelModules.from_model(self.model).layers)

    def freeze_layers(self, trained_layers: int | None) -> None:
        """Freeze all but the output layer and the top `trained_layers`. None trains all layers."""
        if trained_layers is None:
            self._trainable_modules = [self.model]
            getattr(self.model, "freeze_feature_encoder", lambda: None)()
        else:
            modules = CtcModelModules.from_model(self.model)
            self._trainable_modules = modules.get_top_modules(trained_layers)
            self.model.requires_grad_(False)
            for module in self._trainable_modules:
                module.requires_grad_(True)
            self._split = split_model(modules, trained_layers, self._compute_probe_logits)
        # Some models have weights that they never use. DDP would wait for their gradients.
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(
            self._compute_probe_logits().sum(), weights, allow_unused=True
        )
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.requires_grad_(gradient is not None)
        self.train()

    def train(self, mode: bool = True) -> HuggingFaceModel:
        super().train(False)
        self.training = mode
        for module in self._trainable_modules:
            module.train(mode)
        return self

    def create_frozen_extractor(
        self, device: torch.device, precision: str
    ) -> FrozenLayerExtractor | None:
        """Return the frozen layers as an extractor, or None if the model is not split."""
        if self._split is None:
            return None
        with torch.no_grad():
            feature_dim = self._split.run_bottom_layers(self._compute_probe_logits).shape[2]
        return FrozenLayerExtractor(
            self, self._split, feature_dim, device, _AUTOCAST_DTYPES.get(precision)
        )

    def forward(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if not self.training and len(inputs) > 1:
            return _score_clips_separately(self, inputs, lengths)
        is_audio = inputs.shape[2] == 1  # Otherwise it is the output of the frozen layers.
        if self._split is not None and not is_audio:
            logits = self._split.run_top_layers(inputs, lengths)
        else:
            clips = zip(inputs[..., 0].float().cpu().numpy(), lengths.tolist(), strict=True)
            logits = self.compute_logits([samples[:length] for samples, length in clips])
            padding = lengths.max().clamp(min=self._min_samples) - lengths
            lengths = (logits.shape[1] - padding // self.subsampling).clamp(min=1)
        return logits.float().log_softmax(dim=2), lengths

    def forward_in_windows(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the scores of audio `inputs`, which are split at pauses. See `segmentation`."""
        return _score_clips_separately(self._score_recording, inputs, lengths)

    def _score_recording(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Score the (1, N, 1) `inputs` window by window. The frames of pauses are blanks."""
        step = self.subsampling
        frame_count = -(-inputs.shape[1] // step)
        segments = split_recording(inputs[0, :, 0], self.extractor.sampling_rate, step)
        if segments == [[(0, frame_count, 0, frame_count)]]:
            return self(inputs, lengths)
        lexicon = self._lexicon
        scores = self._create_forced_frame(lexicon.blank).repeat(frame_count, 1)
        separator = None if lexicon.separator is None else lexicon.units.index(lexicon.word_end)
        last_unit = None  # the last unit other than the blank in the greedy output
        for windows in segments:
            # Many models emit no separator after a clip's last word, so words would merge.
            if separator not in (None, last_unit) and windows[0].start:
                scores[windows[0].start - 1] = self._create_forced_frame(separator)
                last_unit = separator
            for start, end, context_start, context_end in windows:
                audio = inputs[:, context_start * step : context_end * step]
                output, _ = self(audio, lengths.new_tensor([audio.shape[1]]))
                output = output[0, start - context_start : end - context_start]
                scores[start : start + len(output)] = output
                best_units = output.argmax(dim=1)
                if emitted_units := best_units[best_units != lexicon.blank].tolist():
                    last_unit = emitted_units[-1]
        frame_count = inputs.shape[1] // step  # A partial frame would end after the recording.
        return scores[None, :frame_count], lengths.new_tensor([frame_count])

    @cached_property
    def _lexicon(self) -> Lexicon:
        return hub.build_lexicon(self.description)

    def _create_forced_frame(self, unit: int) -> Tensor:
        """Return the (V,) scores of a frame in which `unit` is almost certain."""
        logits = torch.zeros(self.model.config.vocab_size, device=self.model.device)
        logits[unit] = _FORCED_LOGIT
        return logits.log_softmax(dim=0)

    def compute_logits(self, clips: list[np.ndarray]) -> Tensor:
        """Compute the full model's (B, T, V) logits for `clips` of (N,) samples."""
        min_samples = self._min_samples
        return self._run_model(
            [np.pad(clip, (0, max(min_samples - len(clip), 0))) for clip in clips]
        )

    def export_model(self, directory: Path) -> None:
        """Write the model to `directory`, for transformers' `from_pretrained` to load."""
        hub.export_model(self.model, self.description, directory)

    @property
    def _min_samples(self) -> int:
        return (_MIN_MASKED_FRAMES if self.model.training else _MIN_FRAMES) * self.subsampling

    def _run_model(self, clips: list[np.ndarray]) -> Tensor:
        rate, model = self.extractor.sampling_rate, self.model
        # With a mask, each clip is normalised without its padding.
        options = {"padding": True, "return_attention_mask": True, "return_tensors": "pt"}
        inputs = self._preprocessor(clips, sampling_rate=rate, **options)
        if "attention_mask" in inputs:  # OmniASR's preprocessor returns a padding_mask instead.
            # Some preprocessors pad even a single clip.
            max_length = int(inputs["attention_mask"].sum(dim=1).max())
            inputs.update({name: tensor[:, :max_length] for name, tensor in inputs.items()})
            if not self._preprocessor.return_attention_mask:  # This model was trained without one.
                del inputs["attention_mask"]
        return model(**inputs.to(device=model.device, dtype=model.dtype)).logits

    def _compute_probe_logits(self, seconds: float = 0.5) -> Tensor:
        sample_count = round(seconds * self.extractor.sampling_rate)
        return self._run_model(
            [np.random.default_rng(0).normal(0, 0.1, sample_count).astype(np.float32)]
        )


@dataclass(frozen=True)
class FrozenLayerExtractor:
    """An extractor of the trainable layers' (T, feature_dim) input, for a `FeatureStore`."""

    net: HuggingFaceModel
    split: ModelSplit
    feature_dim: int
    device: torch.device
    autocast_dtype: torch.dtype | None

    @property
    def frame_shift(self) -> float:
        return self.net.extractor.frame_shift * self.net.subsampling

    @property
    def cache_key_fields(self) -> dict[str, Any]:
        description = self.net.description
        config = {
            key: value
            for key, value in description["config"].items()
            if not _is_excluded_from_cache_key(key)
        }
        model = {"weights": description["digest"], "config": config, **description["preprocessor"]}
        return model | {
            "top_layers": self.split.top_layer_count,
            "autocast": str(self.autocast_dtype),
        }

    @torch.no_grad()
    def __call__(self, cut: Cut) -> np.ndarray:
        if self.net.model.device != self.device:
            self.net.to(self.device)
        samples = self.net.extractor(cut)[:, 0]
        with torch.autocast(
            self.device.type, self.autocast_dtype, enabled=self.autocast_dtype is not None
        ):
            hidden = self.split.run_bottom_layers(lambda: self.net.compute_logits([samples]))
        return hidden[0].float().cpu().numpy()


def _score_clips_separately(
    compute_scores: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],
    inputs: Tensor,
    lengths: Tensor,
) -> tuple[Tensor, Tensor]:
    """Score each clip of a batch without its padding."""
    rows = [
        compute_scores(inputs[i : i + 1, :clip_length], lengths[i : i + 1])
        for i, clip_length in enumerate(lengths)
    ]
    scores = pad_sequence([clip_scores[0] for clip_scores, _ in rows], batch_first=True)
    return scores, torch.cat([length for _, length in rows])


def _is_excluded_from_cache_key(key: str) -> bool:
    """Return whether the config `key` has no effect on the output of the frozen layers."""
    return "drop" in key or key.startswith("mask_") or key == "transformers_version"
