"""The interface of every network, and the base class of those trained from scratch."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from lfmmi_plugin import GraphCompiler, measure_look_ahead

from ..data.features import FbankExtractor


class AcousticModel(nn.Module):
    """A network whose `forward` maps (B, frames, feature_dim) inputs and their lengths to (B, T, V)
    log probabilities and their lengths.

    Attributes:
        subsampling: input frames per output frame.
        context_frames: the receptive field on either side, in output frames; None if unknown.
        window_frames: the number of output frames that `forward_in_windows` computes at a time.
    """

    subsampling: int
    context_frames: int | None = None
    window_frames = 2000

    def forward_in_windows(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Compute `forward`, splitting long `inputs` into windows with context on either side."""
        step, context, window = self.subsampling, self.context_frames, self.window_frames
        frame_count = -(-inputs.shape[1] // step)
        if context is None or frame_count <= window + 2 * context:
            return self(inputs, lengths)
        scores, output_lengths = inputs.new_empty(0), torch.zeros_like(lengths)
        for start in range(0, frame_count, window):
            context_start = max(start - context, 0)
            window_inputs = inputs[:, context_start * step : (start + window + context) * step]
            window_scores, window_lengths = self(
                window_inputs, (lengths - context_start * step).clamp(0, window_inputs.shape[1])
            )
            if start == 0:
                scores = window_scores.new_zeros(
                    len(window_scores), frame_count, window_scores.shape[2]
                )
            window_scores = window_scores[:, start - context_start :][:, :window]
            scores[:, start : start + window_scores.shape[1]] = window_scores
            output_lengths += (window_lengths - (start - context_start)).clamp(0, window)
        return scores, output_lengths


class FbankModel(AcousticModel):
    """A network that starts from random weights, and takes log-mel features."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, num_inputs: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(num_inputs))
        self.register_buffer("deviation", torch.ones(num_inputs))

    @property
    def output_bias(self) -> Tensor:
        """The (V,) bias that is added to the units' scores."""
        raise NotImplementedError

    def fit_normalisation(self, frames: np.ndarray) -> None:
        """Set each feature's mean and deviation from a sample of (N, num_inputs) `frames`."""
        sample = torch.tensor(frames[:: math.ceil(len(frames) / 1e6)])
        self.mean, self.deviation = sample.mean(dim=0), sample.std(dim=0).clamp(min=1e-3)

    def normalise_features(self, inputs: Tensor, lengths: Tensor) -> Tensor:
        """Normalise `inputs` to mean 0 and deviation 1, and set the padding to zero."""
        return (
            (inputs - self.mean)
            / self.deviation
            * create_length_mask(lengths, inputs.shape[1])[..., None]
        )

    def initialise_blank_bias(
        self, compiler: GraphCompiler, texts: Iterable[str], frame_count: int
    ) -> None:
        """Bias the blank towards its prior: the fraction of output frames without a token.

        `frame_count` is the total number of input frames of the utterances in `texts`.

        With uniform unit probabilities, the network predicts a new token in most frames. If tokens
        are sparse, the loss falls fastest by repeating one unit for many frames, and a token can do
        that as well as the blank. If one token occupies all speech frames, the other words are
        aligned to silence, where they are indistinguishable, and training does not recover. CTC
        loss has the same local minimum.
        """
        if not compiler.has_blank:
            return
        lexicon, non_blank_count = compiler.lexicon, compiler.num_outputs - 1
        words = (word for text in texts for word in lexicon.split(text))
        token_count = sum(
            len(lexicon.spell([word])[0][0]) for word in words if not lexicon.is_unspellable(word)
        )
        # The odds of the blank against all other tokens.
        odds = frame_count / self.subsampling / max(token_count, 1) - 1
        with torch.no_grad():
            self.output_bias[lexicon.blank] += math.log(max(odds * non_blank_count, 1))

    def estimate_look_ahead(self, extractor: FbankExtractor) -> float:
        """Measure the look-ahead in seconds, including the feature window of `extractor`."""
        frame_count = 4 * self.subsampling * (self.context_frames or 32)
        noise = torch.randn(
            2, frame_count, len(self.mean), generator=torch.Generator().manual_seed(0)
        )
        inputs = self.mean + self.deviation * noise.to(self.mean)
        lengths = torch.full((2,), frame_count, device=inputs.device)
        network_look_ahead = measure_look_ahead(
            self, inputs, lengths, input_shift=extractor.frame_shift
        )
        return network_look_ahead + extractor.window_look_ahead


def create_length_mask(lengths: Tensor, frame_count: int) -> Tensor:
    """Return a (B, frame_count) mask that is true for the frames that are not padding."""
    return torch.arange(frame_count, device=lengths.device) < lengths[:, None]
