"""Unpickling an `LFMMILoss` or a `Graph` of release f38dc17, whose classes have moved since.

Lightning's `save_hyperparameters` pickles such arguments into checkpoints. A pickle names each
class by its module, so those modules must import. Here they are empty but for the moved classes.
"""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType

# By the old module and the old name. `LFMMILoss.__setstate__` replaces the loss's helper objects,
# so a `SimpleNamespace` can take their state.
_DISCARDED = "types:SimpleNamespace"
_MOVED_CLASSES = {
    "lfmmi_plugin.callbacks.tap": {"_Hook": "lfmmi_plugin.callbacks.forward_hook:_ResultHook"},
    "lfmmi_plugin.forward": {},
    "lfmmi_plugin.forward.readouts": {"Habit": _DISCARDED},
    "lfmmi_plugin.graphs.junctions": {"Arcs": "lfmmi_plugin.graphs.arcs:Arcs"},
    "lfmmi_plugin.inputs.overflow": {"Overflows": _DISCARDED},
    "lfmmi_plugin.loss": {"LFMMILoss": "lfmmi_plugin.loss.module:LFMMILoss"},
}


def create_class_resolver(module_name: str) -> Callable[[str], type]:
    """Return the `__getattr__` through which pickle finds the classes that `module_name` had."""

    def resolve_class(name: str) -> type:
        if name not in _MOVED_CLASSES[module_name]:
            raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
        return resolve_name(_MOVED_CLASSES[module_name][name])

    return resolve_class


class _RemovedModuleImporter:
    """The last finder on `sys.meta_path`, so it is asked only for modules that have no file."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in _MOVED_CLASSES:
            return None
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = create_class_resolver(module.__name__)


sys.meta_path.append(_RemovedModuleImporter())
