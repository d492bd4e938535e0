"""The built-in network, `model=tdnn`."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from lfmmi_plugin.utils.validation import LFMMIError

from ..cli.schema import ModelOptions
from .base import FbankModel, create_length_mask


class Tdnn(FbankModel):
    """Two convolutions over time and frequency, then residual layers with a kernel of three frames.

    In `eval()` an output depends on a bounded window of the input, and on no other utterance, so
    the network can run on a stream. The residual layers look `sum(look_ahead)` output frames
    ahead. Unless they are `causal`, the convolutions add one output frame and one input frame.

    Args:
        num_inputs: the number of features per frame.
        num_outputs: the number of units.

    Options:
        channels: the number of channels of the two convolutions.
        width: the number of channels of the residual layers.
        subsampling: input frames per output frame.
        dilations: for each residual layer, the distance between its three frames.
        look_ahead: for each residual layer, its right context in output frames.
        dropout: the probability that a residual layer's channel is dropped for a full utterance.
        causal: whether the two convolutions use only left context.
    """

    def __init__(self, num_inputs: int, num_outputs: int, options: ModelOptions) -> None:
        super().__init__(num_inputs)
        if len(options.dilations) != len(options.look_ahead):
            raise LFMMIError(
                "model.dilations and model.look_ahead must each have one value per layer, "
                f"but have {len(options.dilations)} and {len(options.look_ahead)} values."
            )
        channels, width, subsampling = options.channels, options.width, options.subsampling
        self.subsampling, self.context_frames = subsampling, 2 * sum(options.dilations) + 8
        # Each convolution needs two frames of padding: both on the left, or one on either side.
        self._causal_padding, centred_padding = (
            (0, 0, 2 * options.causal, 0),
            int(not options.causal),
        )
        self.first = _build_conv_block(
            nn.Conv2d(
                1,
                channels,
                (subsampling + 2, 5),
                (subsampling, 2),
                (centred_padding, 2),
                bias=False,
            )
        )
        self.second = _build_conv_block(
            nn.Conv2d(channels, channels, 3, (1, 2), (centred_padding, 1), bias=False)
        )
        # Each convolution has halved the frequency axis, rounding up.
        self.projection = _build_conv_block(
            nn.Conv1d(channels * -(-num_inputs // 4), width, 1, bias=False)
        )
        self.layers = nn.ModuleList(
            nn.Sequential(
                nn.ConstantPad1d((2 * dilation - look_ahead, look_ahead), 0.0),
                _build_conv_block(nn.Conv1d(width, width, 3, dilation=dilation, bias=False)),
                nn.Dropout1d(options.dropout),
            )
            for dilation, look_ahead in zip(options.dilations, options.look_ahead, strict=True)
        )
        self.last = nn.Conv1d(width, num_outputs, 1)
        for block in self.first, self.second:  # With few channels, this layout is faster.
            block.to(memory_format=torch.channels_last)

    def forward(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Map (B, frames, num_inputs) `inputs` to (B, T, V) log probabilities and their lengths."""
        # Padding is set to 0 before each layer that mixes frames, so that it changes no result.
        x = self.normalise_features(inputs, lengths)
        x = pad(x, (0, 0, 0, -x.shape[1] % self.subsampling))
        lengths = (lengths + self.subsampling - 1) // self.subsampling
        length_mask = create_length_mask(lengths, x.shape[1] // self.subsampling)[:, None].to(
            x.dtype
        )
        x = self.first(pad(x[:, None], self._causal_padding)) * length_mask[..., None]
        x = self.second(pad(x, self._causal_padding))
        x = self.projection(x.permute(0, 2, 3, 1).flatten(2).mT)
        for layer in self.layers:
            x = x + layer(x * length_mask)
        return self.last(x).mT.float().log_softmax(dim=2), lengths

    @property
    def output_bias(self) -> Tensor:
        return self.last.get_parameter("bias")


def _build_conv_block(convolution: nn.Conv1d | nn.Conv2d) -> nn.Module:
    norm = nn.BatchNorm1d if isinstance(convolution, nn.Conv1d) else nn.BatchNorm2d
    return nn.Sequential(convolution, norm(convolution.out_channels), nn.ReLU(inplace=True))
