"""Calling a kernel without Numba's type dispatch."""

from collections.abc import Callable
from typing import Any

import numba
from numba.extending import is_jitted


class Overload:
    """A kernel's compiled entry point for the argument types of its first call.

    Dispatch inspects every array of a `SearchGraph` and a `SearchBuffers`, which takes as long as
    searching a frame. This class checks no types, so all calls must use those of the first call.
    """

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel
        self._entry_point: Callable[..., int] | None = None if is_jitted(kernel) else kernel

    def __call__(self, *arguments: Any) -> int:
        if self._entry_point is None:
            self._entry_point = self._kernel.compile(tuple(map(numba.typeof, arguments)))
        return self._entry_point(*arguments)

    def __reduce__(self) -> tuple:
        return Overload, (self._kernel,)
