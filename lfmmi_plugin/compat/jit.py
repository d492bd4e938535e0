"""The Numba settings that every compiled function shares.

There is no `fastmath`, which breaks arithmetic on -inf, and no `parallel`, which resets torch's
thread count and kills forked DataLoader workers. Functions release the GIL and run on ordinary
threads instead (see `utils/threads.py`). Indexing is unchecked, so callers validate first.
"""

import gc
import logging
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import event, types
from numba.core.caching import FunctionCache
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher
from numba.core.types.misc import unliteral

Function = TypeVar("Function", bound=Callable[..., Any])

# Widens an index in compiled code, so that a helper is compiled for one type and not for several.
int64 = cast(Callable[[Any], int], np.int64)

INLINE_OPTIONS = {
    "error_model": "numpy",
    "_nrt": False,
    "forceinline": True,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}


# From a failing disk, a truncated file, and an older release's index, whose argument types may have
# been renamed or moved since. Numba unpickles an index before it checks that it is fresh.
_CACHE_ERRORS = OSError, EOFError, pickle.UnpicklingError, AttributeError, ImportError


class _BestEffortCache(FunctionCache):
    """Numba's disk cache. After a read or write error, the function is compiled instead."""

    def load_overload(self, *arguments: Any) -> Any:
        with suppress(*_CACHE_ERRORS):
            return super().load_overload(*arguments)
        return None

    def save_overload(self, *arguments: Any) -> None:
        try:
            super().save_overload(*arguments)
        except _CACHE_ERRORS:
            # Numba writes the index first, so it may now point to an older release's code.
            with suppress(OSError):
                Path(self._cache_file._index_path).unlink()


class _InterruptibleDispatcher(CPUDispatcher):
    """A compiled function that re-raises a signal handler's exception, as on Ctrl-C.

    Numba runs Python code to return each new array. A signal that arrived during the call is
    handled there, and its exception becomes the cause of one or more `SystemError`s.
    """

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return CPUDispatcher.__call__(self, *arguments, **keywords)
        except SystemError as error:
            cause: BaseException = error
            while isinstance(cause, SystemError) and cause.__cause__ is not None:
                cause = cause.__cause__
            if isinstance(cause, SystemError):
                raise
        raise cause


def compile_function(function: Function, *, allocates: bool = True) -> Function:
    """Compile `function` on its first call, and keep the machine code on disk if possible."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", _nrt=allocates)
    if isinstance(dispatcher, CPUDispatcher):  # NUMBA_DISABLE_JIT leaves a plain function.
        with suppress(RuntimeError, OSError):  # No cache directory is writable.
            dispatcher._cache = _BestEffortCache(function)
        if allocates:
            dispatcher.__class__ = _InterruptibleDispatcher
    return cast(Function, dispatcher)


def compile_kernel(function: Function) -> Function:
    """Like `compile_function`, for a function that allocates nothing.

    It is compiled without reference counting, whose atomic updates would make threads that share
    a graph wait for each other.
    """
    return compile_function(function, allocates=False)


class _HelperDispatcher(CPUDispatcher):
    """A function that only compiled code calls.

    Numba would compile it again for each constant argument, and for each width of integer.
    """

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        argument_types = map(unliteral, arguments)
        widened = tuple(
            types.int64 if argument_type == types.int32 else argument_type
            for argument_type in argument_types
        )
        return super().get_call_template(widened, keywords)


class _HelperCompiler(Compiler):
    """Leaves a helper's LLVM IR unoptimised, for the kernels that link it in and optimise it.

    Numba would also optimise it alone and generate machine code that is never called. Skipping that
    saves about a quarter of the first compilation of the loss and the decoders.
    """

    def __init__(self, typing: Any, target: Any, _: Any, *arguments: Any) -> None:
        library = target.codegen().create_library("helper")

        def skip_optimization() -> None:
            library._shared_module = library._final_module.clone()
            for module, linkage in (
                (library._shared_module, "linkonce_odr"),
                (library._final_module, "available_externally"),
            ):
                for function in module.functions:
                    if not function.is_declaration and function.linkage.name != "internal":
                        function.linkage = linkage

        library._optimize_final_module = skip_optimization
        super().__init__(typing, target, library, *arguments)


def _compile_helper(function: Function, **options: bool) -> Function:
    dispatcher = numba.njit(function, pipeline_class=_HelperCompiler, **(INLINE_OPTIONS | options))
    if isinstance(dispatcher, CPUDispatcher):
        dispatcher.__class__ = _HelperDispatcher
    return cast(Function, dispatcher)


def compile_inline_helper(function: Function) -> Function:
    """Compile `function` for inlining into compiled callers. It must not allocate."""
    return _compile_helper(function)


def compile_subroutine(function: Function) -> Function:
    """Compile a large helper `function`, of which all callers share one copy to compile faster."""
    return _compile_helper(function, forceinline=False)


def compile_allocating_helper(function: Function) -> Function:
    """Like `compile_subroutine`, for a function that may allocate arrays."""
    return _compile_helper(function, forceinline=False, _nrt=True)


class _CompilationListener(event.Listener):
    """Logs once that compilation is under way, and disables garbage collection during it.

    Numba compiles on one thread at a time, and one function's helpers within its own compilation.
    """

    def __init__(self) -> None:
        self._has_logged = False
        self._outermost_dispatcher: Any = None  # the package function that is being compiled
        self._was_gc_enabled = False

    def on_start(self, start_event: event.Event) -> None:
        dispatcher = start_event.data["dispatcher"]
        is_package_function = str(dispatcher.py_func.__module__).startswith("lfmmi_plugin.")
        if is_package_function and self._outermost_dispatcher is None:
            self._outermost_dispatcher, self._was_gc_enabled = dispatcher, gc.isenabled()
            gc.disable()
            if not self._has_logged and os.environ.get("LOCAL_RANK", "0") == "0":
                self._has_logged = True
                logging.getLogger("lfmmi_plugin").warning(
                    "lfmmi-plugin is compiling its CPU kernels. This takes several seconds for "
                    "each feature on first use. Later runs load them from Numba's disk cache."
                )

    def on_end(self, end_event: event.Event) -> None:
        if end_event.data["dispatcher"] is self._outermost_dispatcher:
            self._outermost_dispatcher = None
            if self._was_gc_enabled:
                gc.enable()


event.register("numba:compile", _CompilationListener())


@compile_inline_helper
def compute_hash_slot(first: int, second: int, size: int) -> int:
    """Return the slot of (`first`, `second`) in a hash table whose `size` is a power of two."""
    return ((first * 0x2545F491 + second) * 0x5851F42D4C957F2D >> 32) & (size - 1)
