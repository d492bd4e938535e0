"""The loss's entry in a state dict: bytes and a batch count, encoded to survive averaging.

Checkpoint tools treat every entry as weights. They sum it over checkpoints, scale it and cast it to
half precision, all of which would corrupt raw bytes. So the entry is a float32 vector

    [1, batch_count, a level for each nibble ...]

whose 16 levels are powers of two, with either sign. Averaging equal entries multiplies all levels
by one factor, and rounds them equally, because they differ only in sign and exponent. The leading 1
is multiplied by the same factor, so dividing by it restores the levels.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compat.torch_internals import DISABLED_TORCH_FUNCTION

_SIGNATURE = b"lfmmi"  # distinguishes the entry from other modules' extra state
# The levels run from 2**-4 to 8, so thousands of entries can be summed in float16.
_MIN_EXPONENT = -4
_LEVELS = (
    np.outer([1, -1], 2.0 ** np.arange(_MIN_EXPONENT, _MIN_EXPONENT + 8)).ravel().astype(np.float32)
)
_BYTE_TO_LEVELS = _LEVELS[np.stack(np.divmod(np.arange(256), 16), axis=1)]  # (256, 2)
_CONTENT_OFFSET = 2 + 2 * len(_SIGNATURE)  # the index of the content's first level


class _VariableSizeTensor(Tensor):
    """A tensor that `torch.distributed.checkpoint` serialises as bytes, like a Python object.

    That library loads a plain tensor only into one of the same size, but the entry's size depends
    on the LM. Arithmetic on this class returns plain tensors, and so does pickling.
    """

    __torch_function__ = DISABLED_TORCH_FUNCTION

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex
        from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

        return [WriteItem(MetadataIndex(name), WriteItemType.BYTE_IO)]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:
        """Return an empty tensor of this class, which `copy.deepcopy` and `async_save` require."""
        return super().new_empty(*args, **kwargs).as_subclass(_VariableSizeTensor)


def encode_entry(content: bytes, batch_count: int) -> Tensor:
    """Encode `content` and `batch_count` as a new entry, which the caller may modify."""
    levels = _BYTE_TO_LEVELS.take(np.frombuffer(_SIGNATURE + content, np.uint8), axis=0)
    values = np.concatenate([np.array([1, batch_count], np.float32), levels.ravel()])
    return torch.from_numpy(values).as_subclass(_VariableSizeTensor)


def is_entry(value: object) -> bool:
    """Return whether `value` is a result of `encode_entry`, or an average of such results."""
    if (
        not isinstance(value, Tensor)
        or value.ndim != 1
        or len(value) < _CONTENT_OFFSET
        or len(value) % 2
    ):
        return False
    return _decode_levels(_normalize_entry(value[:_CONTENT_OFFSET])[2:]) == _SIGNATURE


def decode_entry(entry: Tensor) -> tuple[bytes, float]:
    """Return the content and the batch count of `entry`. An averaged entry has the mean count."""
    values = _normalize_entry(entry)
    return _decode_levels(values[_CONTENT_OFFSET:]), float(values[1])


def _normalize_entry(entry: Tensor) -> np.ndarray:
    values = entry.detach().cpu().float()
    return (values / values[0]).numpy()


def _decode_levels(levels: np.ndarray) -> bytes:
    """Decode each pair of `levels` into one byte."""
    # Rounding may have left a level just under its power of two. Multiplied by sqrt(2), it lies
    # midway between two powers, so `frexp` returns the correct exponent.
    exponents = np.frexp(levels * np.float32(2**0.5))[1] - 1
    nibbles = (exponents - _MIN_EXPONENT + 8 * (levels < 0)).astype(np.uint8)
    return (nibbles[::2] << 4 | nibbles[1::2]).tobytes()
