"""The forward hook through which a callback receives the results of a module's `LFMMILoss`."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

from ..loss.module import LFMMILoss
from ..loss.result import LFMMIResult
from ..utils.validation import LFMMIError

# The component that `torch.compile` inserts into the qualified names of submodules.
_COMPILED_MODULE_ATTRIBUTE = "_orig_mod"


class _ResultHook:
    """A forward hook that passes the result to `callback`. A copied or pickled hook is a no-op."""

    def __init__(self, callback: Callable[[LFMMIResult], None] | None = None) -> None:
        self._callback = callback

    def __call__(self, loss: LFMMILoss, args: Any, result: LFMMIResult) -> None:
        if self._callback is not None:
            self._callback(result)

    def __reduce__(self) -> tuple[Any, ...]:
        return _ResultHook, ()


class LossForwardHook:
    """A removable forward hook on one loss. A copy of this object has no hook registered.

    Args:
        name: the name of the `LFMMILoss` in the module. Required only if there are several.
        owner: the class name of the callback, for error messages.
    """

    def __init__(self, name: str | None, owner: str) -> None:
        self._loss_name, self._owner_name = name, owner
        self._loss: LFMMILoss | None = None
        self._handle: RemovableHandle | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return LossForwardHook, (self._loss_name, self._owner_name)

    def find_loss(self, module: nn.Module) -> LFMMILoss:
        """Find the loss in `module`. Call this every epoch, since a module may replace its loss."""
        losses = {
            ".".join(
                part for part in name.split(".") if part != _COMPILED_MODULE_ATTRIBUTE
            ): submodule
            for name, submodule in module.named_modules()
            if isinstance(submodule, LFMMILoss)
        }
        name = (
            next(iter(losses)) if self._loss_name is None and len(losses) == 1 else self._loss_name
        )
        if name not in losses:
            remedy = (
                f"Choose one of {list(losses)} with loss=..."
                if losses
                else "Make it an attribute, as in self.loss = LFMMILoss(compiler)."
            )
            raise LFMMIError(
                f"{self._owner_name} requires one LFMMILoss in the module, but found "
                f"{len(losses)} with loss={self._loss_name!r}. {remedy}"
            )
        self._loss = losses[name]
        return self._loss

    def register_hook(self, callback: Callable[[LFMMIResult], None]) -> None:
        """Call `callback` with each result of the loss that `find_loss` last returned."""
        assert self._loss is not None
        self.remove_hook()
        self._handle = self._loss.register_forward_hook(_ResultHook(callback))

    def remove_hook(self) -> None:
        if self._handle is not None:
            self._handle.remove()
            self._handle = None
