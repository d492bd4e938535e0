"""The score arguments and the launch options that all kernels share."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = not isinstance(tl.sum, triton.JITFunction)
MAX_GRID_HEIGHT = 65_535  # the maximum program count on each grid axis except the first


class DeviceScores(NamedTuple):
    """The first arguments of every kernel that reads scores."""

    scores: Tensor  # (B, T, V), with a stride of 1 along V
    row_stride: int
    frame_stride: int
    scale_bits: int  # the bits of the float64 `scale / ln(2)`; Triton rounds floats to float32
    lengths: Tensor  # (B,) int64, at most T
    frame_shifts: Tensor  # (2, B, T) float64: see `frame_kernels.scan_scores`
    batch_size: int
    frame_count: int
    unit_count: int


def define_kernel(*dynamic_arguments: str) -> Any:
    """Return a `triton.jit` that does not recompile for new shapes or `dynamic_arguments`.

    Triton would otherwise compile again for integers that are 1 or a multiple of 16.
    """
    shape_arguments = (
        "row_stride",
        "frame_stride",
        "scale_bits",
        "batch_size",
        "frame_count",
        "unit_count",
    )
    return triton.jit(
        do_not_specialize=[*shape_arguments, *dynamic_arguments],
        do_not_specialize_on_alignment=["scores", "lengths", "sums", "seeds"],
    )


def launch_kernel(
    kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object
) -> None:
    """Queue `kernel` on the current stream. Triton's default for fusing multiply-adds varies."""
    kernel[grid](*arguments, enable_fp_fusion=True, **options)


def prepare_launch(kernel: Any, *arguments: object, **options: object) -> Any:
    """Compile `kernel` for the types of `arguments`. Index the result by a 3-D grid to launch it.

    This skips Triton's cache look-up, for kernels that are launched in every frame.
    """
    if INTERPRETED:
        return kernel
    return kernel.warmup(*arguments, grid=(1,), enable_fp_fusion=True, **options)
