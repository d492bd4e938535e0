import math

import pytest
import torch
from torch import nn

from lfmmi_plugin import measure_look_ahead
from lfmmi_plugin.recipes.cli.schema import ModelOptions
from lfmmi_plugin.recipes.networks.tdnn import Tdnn


class Network(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.dropout, self.call = layer, nn.Dropout(), call

    def forward(self, x):
        return self.dropout(self.call(self.layer, x))


def build_convolution(*sizes, **options):
    return Network(nn.Conv1d(4, 4, *sizes, **options), lambda layer, x: layer(x.mT).mT)


def build_attention(is_allowed):
    def apply_layer(layer, x):
        t = torch.arange(x.shape[1])
        return layer(x, x, x, attn_mask=~is_allowed(t[:, None], t))

    return Network(nn.MultiheadAttention(4, 1, batch_first=True), lambda *a: apply_layer(*a)[0])


def build_lstm(**options):
    return Network(nn.LSTM(4, 4, batch_first=True, **options), lambda layer, x: layer(x)[0])


def build_fft_convolution(look_ahead, dtype=torch.float32):
    """Build an FFT convolution, in which every input affects the rounding of every output."""
    kernel = torch.fft.rfft(1 + torch.rand(7, 4), 512, dim=0)

    def apply_layer(x):
        full = torch.fft.irfft(torch.fft.rfft(x, 512, dim=1) * kernel, dim=1)
        return full[:, look_ahead : look_ahead + x.shape[1]].tanh().to(dtype)

    return apply_layer


@pytest.mark.parametrize(
    ("build_network", "frames"),
    [
        (lambda: build_convolution(1), 0),
        (lambda: build_convolution(7, padding=3), 3),
        (lambda: build_convolution(7), 6),
        (lambda: build_convolution(4, 4), 0),
        (lambda: build_convolution(9, 4, padding=1), 4),
        (lambda: build_convolution(55, 4), 51),
        (lambda: build_convolution(161), 160),
        (lambda: build_attention(lambda query, key: key // 100 <= query // 100), 99),
        (
            lambda: Network(nn.GRU(4, 4, batch_first=True), lambda f, x: f(x.flip(1))[0].flip(1)),
            math.inf,
        ),
        (lambda: Network(build_lstm(bidirectional=True), lambda f, x: f(x[:, :300])), math.inf),
        (lambda: build_fft_convolution(0), 0),
        (lambda: build_fft_convolution(3), 3),
        (lambda: build_fft_convolution(3, torch.bfloat16), 3),
        (lambda: lambda x: x + 1e-6 * x.roll(-1, 1).sin(), 0),
        (lambda: lambda x: x + 1e-4 * x.roll(-1, 1).sin(), 1),
        (lambda: lambda x: x - 1e-4 * x.abs().mean(dim=1, keepdim=True), math.inf),
        (build_lstm, 0),
        (lambda: build_lstm(bidirectional=True), math.inf),
        (lambda: build_attention(lambda query, key: key <= query), 0),
        (lambda: build_attention(lambda query, key: key // 16 <= query // 16), 15),
        (lambda: build_attention(lambda query, key: key >= 0 * query), math.inf),
        (lambda: lambda x: x - x.mean(dim=1, keepdim=True), math.inf),
    ],
)
def test_look_ahead_of_known_architectures(build_network, frames):
    assert (
        measure_look_ahead(build_network(), torch.randn(2, 400, 4), input_shift=0.5) == frames / 2
    )


@pytest.mark.parametrize(
    ("causal", "look_ahead", "frames"), [(True, [0, 0], 0), (True, [1, 2], 9), (False, [1, 0], 7)]
)
def test_look_ahead_of_recipe_tdnn(causal, look_ahead, frames):
    options = {"channels": 4, "width": 16, "subsampling": 3, "dilations": [1, 2], "dropout": 0.5}
    net = Tdnn(8, 5, ModelOptions(look_ahead=look_ahead, causal=causal, **options))
    assert measure_look_ahead(net, torch.randn(1, 90, 8), torch.tensor([90])) == frames
    assert all(module.training for module in net.modules())


def test_look_ahead_of_raw_audio_network():
    layer = nn.Conv1d(1, 4, 400, 320)
    assert measure_look_ahead(lambda x: layer(x[:, None]).mT, torch.randn(1, 16000)) == 80


def test_nondeterministic_network_is_rejected():
    network = build_convolution(1)
    with pytest.raises(ValueError, match=r"eval\(\)"):
        measure_look_ahead(lambda x: network(x), torch.randn(1, 50, 4))


def test_time_major_scores_are_rejected():
    with pytest.raises(ValueError, match=r"\(50, 2, 4\) for a batch of 2.*transposes"):
        measure_look_ahead(lambda x: x.transpose(0, 1), torch.randn(2, 50, 4))
