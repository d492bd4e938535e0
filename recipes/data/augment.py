"""Data augmentation for log-mel features."""

import math

import torch
from torch import Tensor

from ..cli.schema import AugmentOptions

# The approximate standard deviation of the log energy of stationary noise in one mel bin.
_NOISE_LOG_ENERGY_STD = 0.5


class FeatureAugmenter(AugmentOptions):
    """Random augmentation, sampled independently per utterance. A value of 0 disables an option.

    Attributes:
        tempo: the maximum relative change of speed.
        warp: the maximum relative scaling of the frequency axis.
        ripple: the standard deviation of a further scaling that varies along that axis.
        gain: the standard deviation of an offset to all log energies.
        tilt: the standard deviation of smooth offsets over frequency, like a microphone's response.
        band_masks: the number of masked frequency bands.
        band_width: the maximum width of a masked band, as a fraction of all bins.
        time_masks: the number of masked time spans per 100 frames.
        time_width: the maximum length of a masked time span, in frames.
        noise: the fraction of utterances that get a noise floor, of up to about the mean spectrum.
    """

    def __call__(self, inputs: Tensor, lengths: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        """Augment (B, frames, bins) log energies `inputs`, filling masks with `mean` (bins,)."""
        batch_size, _, bin_count = inputs.shape

        def sample_uniform(*shape: int) -> Tensor:
            return torch.rand(batch_size, *shape, device=inputs.device)

        def create_indices(count: int) -> Tensor:
            return torch.arange(count, device=inputs.device)

        def sample_span_mask(
            count: int, width: float, extent: Tensor | int, position_count: int
        ) -> Tensor:
            """Return a (B, position_count) mask of `count` random spans, at most `width` wide."""
            start, span = sample_uniform(count, 1) * extent, sample_uniform(count, 1) * width
            return ((create_indices(position_count) - start).abs() < span / 2).any(dim=1)

        # 1. Change the tempo, then warp the frequency axis.
        speed = 1 + self.tempo * (2 * sample_uniform() - 1)
        max_index, lengths = ((lengths - 1)[:, None], (lengths / speed).round().long().clamp(min=1))
        frame_count = int(lengths.max())
        outputs = _interpolate_axis(
            (create_indices(frame_count) * speed[:, None]).minimum(max_index), inputs, dim=1
        )
        stretch = 1 + self.warp * (2 * sample_uniform(1) - 1)
        ripple_curve = torch.cos(
            2 * math.pi * (create_indices(bin_count) / bin_count + sample_uniform(1))
        )
        stretch = stretch + self.ripple * torch.randn_like(stretch) * ripple_curve
        outputs = _interpolate_axis(
            (create_indices(bin_count) * stretch).clamp(0, bin_count - 1), outputs, dim=2
        )

        # 2. Add a noise floor to some utterances.
        if self.noise:
            noise_level = torch.where(
                sample_uniform(1, 1) < self.noise, 1 - 4 * sample_uniform(1, 1), -math.inf
            )
            outputs = outputs.logaddexp(
                mean + noise_level + _NOISE_LOG_ENERGY_STD * torch.randn_like(outputs)
            )

        # 3. Add an offset, and three smooth curves over frequency.
        cosine_basis = torch.cos(
            create_indices(4)[:, None] * math.pi * create_indices(bin_count) / (bin_count - 1)
        )
        deviations = inputs.new_tensor([self.gain, self.tilt, self.tilt / 2, self.tilt / 3])
        outputs = outputs + (torch.randn_like(sample_uniform(1, 4)) * deviations) @ cosine_basis

        # 4. Apply the frequency and time masks.
        band_mask = sample_span_mask(
            self.band_masks, self.band_width * bin_count, bin_count, bin_count
        )
        count = round(self.time_masks * frame_count / 100)
        time_mask = sample_span_mask(count, self.time_width, frame_count, frame_count)
        return torch.where(band_mask[:, None] | time_mask[:, :, None], mean, outputs), lengths


def _interpolate_axis(positions: Tensor, inputs: Tensor, dim: int) -> Tensor:
    """Read `inputs` along `dim` at (B, N) fractional positions, interpolating linearly."""
    positions = positions.unsqueeze(3 - dim)
    shape = list(inputs.shape)
    shape[dim] = positions.shape[dim]
    low, high = (
        inputs.gather(dim, indices.long().expand(shape))
        for indices in (positions, positions.ceil())
    )
    return low + (high - low) * positions.frac()
