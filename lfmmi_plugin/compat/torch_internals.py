"""Uses of torch's private API."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import torch

# As the `__torch_function__` of a tensor subclass, it makes operations return plain tensors.
DISABLED_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl

Function = TypeVar("Function", bound=Callable[..., Any])


def disable_compile(function: Function) -> Function:
    """Like `torch.compiler.disable`, but without importing Dynamo, which takes seconds."""
    disabled: list[Function] = []

    @wraps(function)
    def call_function(*args: Any, **kwargs: Any) -> Any:
        if not disabled and "torch._dynamo" in sys.modules:  # Until then, nothing is compiled.
            dynamo = sys.modules["torch._dynamo"]
            disabled.append(dynamo.disable(function))
            # Otherwise this wrapper itself is compiled again for each new transcript.
            dynamo.decorators.skip(call_function)
        return (disabled[0] if disabled else function)(*args, **kwargs)

    return cast(Function, call_function)


def is_graph_retained() -> bool:
    """Return whether the running backward pass has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


class UpgradableModule(torch.nn.Module):
    """A module that edits a state dict before loading it.

    torch's public pre-hook refers weakly to one instance, so it fails in a shallow copy.
    """

    def _upgrade_state_dict(self, state_dict: dict[str, Any], prefix: str) -> None:
        """Convert this module's entries in `state_dict`, under `prefix`, to the current format."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._upgrade_state_dict(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args)
