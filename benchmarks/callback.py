"""The fraction of AN4 training time that `PrefixCurveCallback` takes, at its defaults.

The noise between two full runs exceeds that fraction, so one run is instrumented: the timers cover
every Lightning hook of the callback, and its forward hook on the loss. Every epoch is validated.
"""

import sys
import tempfile
import time
from collections import Counter
from functools import wraps

from common import describe_machine, get_data_directory
from hydra import compose, initialize_config_module
from pytorch_lightning import Trainer

from lfmmi_plugin import PrefixCurveCallback
from lfmmi_plugin.callbacks.forward_hook import LossForwardHook
from lfmmi_plugin.callbacks.reporter import FigureQueue
from lfmmi_plugin.recipes.training.run import run_training

seconds: Counter[str] = Counter()


def wrap_with_timer(function, category):
    @wraps(function)
    def call_and_time(*args, **kwargs):
        start = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[category] += time.perf_counter() - start
            seconds[f"calls of {category}"] += 1

    return call_and_time


def main() -> None:
    epochs = int(sys.argv[1]) if sys.argv[1:] else 30
    for hook in [
        *(name for name in dir(PrefixCurveCallback) if name.startswith("on_")),
        "state_dict",
    ]:
        setattr(
            PrefixCurveCallback,
            hook,
            wrap_with_timer(getattr(PrefixCurveCallback, hook), "callback"),
        )
    register_hook = LossForwardHook.register_hook
    timed_fit, during_fit = wrap_with_timer(Trainer.fit, "fit"), Counter()
    LossForwardHook.register_hook = lambda loss_hook, handler: register_hook(
        loss_hook,
        wrap_with_timer(handler, "callback")
        if loss_hook._owner_name == "PrefixCurveCallback"
        else handler,
    )
    submit_figures = FigureQueue.submit_figures
    FigureQueue.submit_figures = lambda queue, reporter, draw: submit_figures(
        queue,
        reporter,
        wrap_with_timer(draw, "drawing") if "PrefixCurve" in draw.__qualname__ else draw,
    )
    Trainer.fit = lambda *args, **kwargs: (timed_fit(*args, **kwargs), during_fit.update(seconds))

    with (
        tempfile.TemporaryDirectory() as output_directory,
        initialize_config_module("lfmmi_plugin.configs", version_base="1.3"),
    ):
        options = [
            "recipe=an4",
            f"data.root={get_data_directory() / 'an4'}",
            f"out={output_directory}",
            "data.test=null",
        ]
        options += [f"trainer.max_epochs={epochs}", "trainer.check_val_every_n_epoch=1"]
        run_training(compose("train", [*options, "trainer.enable_progress_bar=false"]))

    callback_seconds, drawing_seconds = during_fit["callback"], during_fit["drawing"]
    baseline_seconds, draw_count = (
        during_fit["fit"] - callback_seconds,
        during_fit["calls of drawing"],
    )
    print(describe_machine())
    print(f"An epoch without the callback: {baseline_seconds / epochs:.2f} s")
    print(f"Added by the callback over {epochs} epochs: {callback_seconds / baseline_seconds:.1%}")
    other_seconds = callback_seconds - drawing_seconds
    print(f"Of that, without figures and lists: {other_seconds / baseline_seconds:.1%}")
    print(f"Figures or lists, made {draw_count} times: {drawing_seconds:.2f} s in all")


if __name__ == "__main__":
    main()
