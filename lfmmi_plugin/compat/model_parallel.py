"""Restoring a module's extra state under Lightning's `ModelParallelStrategy`.

From a one-file checkpoint, that strategy loads parameters and buffers one at a time. It never calls
`set_extra_state`, and it removes the state dict from the checkpoint before any hook runs. A buffer
cannot hold the loss's entry, because the strategy would refuse every checkpoint that lacks it. So
this module wraps the strategy's loading function.
"""

import sys
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any

from torch import nn

# One per Lightning package. Neither is imported here, since the loss runs without Lightning.
_STRATEGY_MODULES = (
    "lightning_fabric.strategies.model_parallel",
    "lightning.fabric.strategies.model_parallel",
)
_FUNCTION_NAME = "_load_raw_module_state"


def enable_extra_state_loading(module_class: type[nn.Module]) -> None:
    """Make the strategy call `load_state_dict` on each instance of `module_class`. Idempotent."""
    for module in map(sys.modules.get, _STRATEGY_MODULES):
        load = getattr(module, _FUNCTION_NAME, None)
        if load is not None and load.__dict__.get("module_class") is not module_class:
            setattr(module, _FUNCTION_NAME, _wrap_loader(load, module_class))


def _wrap_loader(load: Callable[..., None], module_class: type[nn.Module]) -> Callable[..., None]:
    @wraps(load)
    def load_state(
        state_dict: Mapping[str, Any], module: nn.Module, *args: Any, **kwargs: Any
    ) -> None:
        load(state_dict, module, *args, **kwargs)
        for name, submodule in module.named_modules():
            if isinstance(submodule, module_class):
                prefix = f"{name}." if name else ""
                keys = (key for key in state_dict if key.startswith(prefix))
                entries = {key.removeprefix(prefix): state_dict[key] for key in keys}
                submodule.load_state_dict(entries, strict=False)

    vars(load_state)["module_class"] = module_class
    return load_state
