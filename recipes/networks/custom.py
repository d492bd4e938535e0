"""A user-defined network, `model=custom`."""

import inspect
from typing import Any

import torch
from hydra.utils import instantiate
from torch import Tensor, nn

from lfmmi_plugin.utils.validation import LFMMIError, describe_value

from ..cli.app import flatten_options
from .base import FbankModel

_PROBE_FRAMES = 240  # input frames; a multiple of every common subsampling factor


class CustomModel(FbankModel):
    """A wrapper that normalises the features of `module`, and applies log-softmax to its scores.

    Args:
        module: maps (B, frames, num_inputs) and lengths to (B, T, num_outputs) and lengths.
    """

    offsets: Tensor

    def __init__(self, num_inputs: int, num_outputs: int, module: Any) -> None:
        super().__init__(num_inputs)
        if not isinstance(module, nn.Module):
            raise LFMMIError(
                f"model._target_ must return an nn.Module, not {type(module).__name__}."
            )
        self.module = module
        self.register_buffer("offsets", torch.zeros(num_outputs))
        module.eval()
        added_frames = self._count_output_frames(2 * _PROBE_FRAMES) - self._count_output_frames(
            _PROBE_FRAMES
        )
        module.train()
        if added_frames <= 0 or _PROBE_FRAMES % added_frames:
            raise LFMMIError(
                f"the model maps {_PROBE_FRAMES} more input frames to {added_frames} more output "
                f"frames. Its subsampling factor must be an integer that divides {_PROBE_FRAMES}."
            )
        self.subsampling = _PROBE_FRAMES // added_frames

    @classmethod
    def from_config(cls, num_inputs: int, num_outputs: int, node: Any) -> CustomModel:
        """Instantiate and wrap the class that the user's config `node` names."""
        dimensions = {"num_inputs": num_inputs, "num_outputs": num_outputs}
        build_module = instantiate(node, **dimensions, _convert_="all", _partial_=True)
        try:
            inspect.signature(build_module).bind()
        except (TypeError, ValueError) as error:
            raise LFMMIError(
                "model._target_ must take num_inputs, num_outputs and the other keys of model: "
                f"{error.__cause__ or error}"
            ) from None
        return cls(num_inputs, num_outputs, build_module())

    @property
    def output_bias(self) -> Tensor:
        return self.offsets

    def forward(self, inputs: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        scores, lengths = self.module(self.normalise_features(inputs, lengths), lengths)
        return (scores.float() + self.offsets).log_softmax(dim=2), torch.as_tensor(lengths)

    @torch.no_grad()
    def _count_output_frames(self, input_frames: int) -> int:
        """Return the module's output length for `input_frames`, and validate its return value."""
        output = self.module(
            torch.zeros(2, input_frames, len(self.mean)), torch.full((2,), input_frames)
        )
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise LFMMIError(
                "the model's forward(inputs, lengths) must return (scores, lengths), not "
                f"{describe_value(output)}."
            )
        shape, lengths = tuple(output[0].shape), torch.as_tensor(output[1])
        if len(shape) != 3 or shape[::2] != (2, len(self.offsets)):
            raise LFMMIError(
                f"the model's scores must be (batch, frames, num_outputs), here "
                f"(2, T, {len(self.offsets)}), but they are {shape}."
            )
        if lengths.shape != (2,) or lengths.is_floating_point() or lengths.max() > shape[1]:
            raise LFMMIError(
                f"the model returns {shape[1]} frames of scores, but the lengths "
                f"{lengths.tolist()}. Return each utterance's integer length after subsampling."
            )
        return int(lengths[0])


def merge_model_config(stored: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Return the config node of a checkpoint's network: `stored` updated with `overrides`.

    A checkpoint may supply only literal values. Each class must come from the user, and so must
    each interpolation, since it can read environment variables.
    """
    inherited = {key: value for key, value in stored.items() if key not in overrides}
    if code_keys := [key for key, value in inherited.items() if _is_code(key, value)]:
        name, value = next(
            flatten_options({code_keys[0]: inherited[code_keys[0]]}), (code_keys[0], None)
        )
        raise LFMMIError(
            "this checkpoint has a custom network, and code that a checkpoint names is never run. "
            f"Pass {', '.join(f'model.{key}' for key in code_keys)} again. "
            f"In training, model.{name} was {value!r}."
        )
    return inherited | overrides


def _is_code(key: Any, value: Any) -> bool:
    if key == "_target_":
        return True
    if isinstance(value, dict | list | tuple):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        return any(_is_code(*child) for child in children)
    return isinstance(value, str) and "${" in value
