"""Patches that skip two redundant steps, which take over half of Triton's interpreter time."""

from dataclasses import replace

from triton.runtime.interpreter import InterpretedFunction, interpreter_builder


def speed_up_interpreter():
    # The interpreter repeats int32 arithmetic in int64, for assertions that only debug mode reads.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    original_call = InterpretedFunction.__call__

    def call_helper(self, *arguments, **keywords):
        """Call a helper without patching `triton.language` again, as the launch has done so."""
        if self.fn.__module__.startswith("lfmmi_plugin."):
            return self.rewrite()(*arguments, **keywords)
        return original_call(self, *arguments, **keywords)

    InterpretedFunction.__call__ = call_helper
