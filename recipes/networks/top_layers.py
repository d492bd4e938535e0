"""Running only the top layers of a Hugging Face model, on the output of the lower layers.

transformers has no API for that, and its architectures differ. So the encoder's `forward` runs with
a shortened layer list. It still computes the masks and position terms that those layers need, and a
hook passes the cached input to the lowest. `split_model` checks the result against the full model.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lfmmi_plugin.utils.validation import LFMMIError

from .base import create_length_mask
from .hub import get_head


@dataclass(frozen=True)
class CtcModelModules:
    """The modules of a CTC model.

    Attributes:
        encoder: the module that holds `layers`.
        layers: the layers, lowest first: the `ModuleList` with the most linear weights.
        head: the output layer.
    """

    encoder: nn.Module
    layers: nn.ModuleList
    head: nn.Module

    @classmethod
    def from_model(cls, model: nn.Module) -> CtcModelModules:
        module_lists = [
            (parent, child)
            for parent in model.modules()
            for child in parent.children()
            if isinstance(child, nn.ModuleList)
        ]
        encoder, layers = max(module_lists, key=lambda pair: _count_linear_weights(pair[1]))
        return cls(encoder, layers, get_head(model))

    def get_top_modules(self, layer_count: int) -> list[nn.Module]:
        """Return the top `layer_count` layers, followed by the head."""
        if layer_count > len(self.layers):
            raise LFMMIError(
                f"model.trained_layers={layer_count}, but the model has {len(self.layers)} "
                f"layers. Set it to at most {len(self.layers)}, or to null to train all layers."
            )
        return [*self.layers[len(self.layers) - layer_count :], self.head]


class _StopForward(Exception):
    """An exception that aborts a forward pass, and carries the input of the hooked module."""


@dataclass(frozen=True)
class ModelSplit:
    """A model split in two below its top `top_layer_count` layers.

    Attributes:
        runs_first_layer: whether the first layer also runs, on zeros. In WavLM it computes the
            position terms.
    """

    modules: CtcModelModules
    top_layer_count: int
    runs_first_layer: bool

    def run_bottom_layers(self, run_model: Callable[[], object]) -> Tensor:
        """Call `run_model`, and return the (B, T, feature_dim) input of the top layers."""

        def stop_forward(_: nn.Module, args: tuple[Any, ...]) -> None:
            raise _StopForward(args[0])

        with self.modules.get_top_modules(self.top_layer_count)[0].register_forward_pre_hook(
            stop_forward
        ):
            try:
                run_model()
            except _StopForward as interruption:
                return interruption.args[0]
        raise LFMMIError(
            "the model's forward pass did not call its top layers. Set model.cache=false."
        )

    def run_top_layers(self, hidden: Tensor, lengths: Tensor) -> Tensor:
        """Compute the (B, T, V) logits for `hidden`, a padded batch of bottom-layer outputs."""
        encoder = self.modules.encoder
        (*layers, head) = self.modules.get_top_modules(self.top_layer_count)
        if layers:
            active_layers = nn.ModuleList([*self.modules.layers[: self.runs_first_layer], *layers])
            # The position convolution's output would be discarded, and costs nearly a layer.
            skipped_modules = {"pos_conv_embed": nn.Identity()}
            with (
                _replace_children(encoder, layers=active_layers, **skipped_modules),
                layers[0].register_forward_pre_hook(lambda _, args: (hidden, *args[1:])),
            ):
                mask = create_length_mask(lengths, hidden.shape[1])
                output = encoder(torch.zeros_like(hidden), attention_mask=mask)[0]
            return head(output)
        return head(hidden)


def split_model(
    modules: CtcModelModules, top_layer_count: int, compute_logits: Callable[[], Tensor]
) -> ModelSplit | None:
    """Return a split that reproduces `compute_logits()`, the logits of one clip, or None.

    Freeze the bottom layers first. If they share a weight with the top layers, as in Granite
    Speech, their output changes in training, so there is no split.
    """
    expected = compute_logits().detach()
    for runs_first_layer in False, True:
        candidate = ModelSplit(modules, top_layer_count, runs_first_layer)
        with suppress(Exception):  # An encoder of another design can fail in any way.
            hidden = candidate.run_bottom_layers(compute_logits)
            if hidden.requires_grad:
                return None
            frame_count = hidden.shape[1]
            actual = candidate.run_top_layers(
                hidden.repeat(2, 1, 1), torch.tensor([frame_count, frame_count // 2])
            )[:1]
            if frame_count == expected.shape[1] and torch.allclose(actual, expected, 1e-4, 1e-4):
                return candidate
    return None


@contextmanager
def _replace_children(module: nn.Module, **children: nn.Module) -> Iterator[None]:
    """Temporarily replace the submodules of `module` that `children` names, where they exist."""
    originals = {name: child for name, child in module.named_children() if name in children}
    try:
        for name in originals:
            setattr(module, name, children[name])
        yield
    finally:
        for name, child in originals.items():
            setattr(module, name, child)


def _count_linear_weights(module: nn.Module) -> int:
    return sum(
        submodule.weight.numel()
        for submodule in module.modules()
        if isinstance(submodule, nn.Linear)
    )
