"""Starting the distributed processes, and running set-up work on rank 0 only."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed
from pytorch_lightning import Trainer

from lfmmi_plugin.callbacks.ranks import is_spawn_strategy
from lfmmi_plugin.utils.validation import LFMMIError

# Feature extraction can exceed DDP's default timeout of 30 minutes.
_BROADCAST_TIMEOUT = timedelta(days=7)


def start_ranks(trainer: Trainer) -> None:
    """Launch and connect the processes now, as `fit` would. Only then are their ranks known."""
    if (launcher := trainer.strategy.launcher) is None:
        return
    if is_spawn_strategy(trainer):
        raise LFMMIError(
            f"trainer.strategy ({type(trainer.strategy).__name__}) terminates its processes after "
            "the fit, which would lose the settings that validation selected. Use "
            "+trainer.strategy=ddp."
        )
    launcher.launch(trainer.strategy.setup_environment, trainer=trainer)


def run_on_rank_zero[Result](trainer: Trainer, function: Callable[[], Result]) -> Result:
    """Call `function` on rank 0 while the others wait. All ranks return its result, or raise."""
    if trainer.world_size == 1:
        return function()
    group: Any = torch.distributed.new_group(backend="gloo", timeout=_BROADCAST_TIMEOUT)
    outcome: list[Any] = [None, "it was interrupted."]  # the result and the error message
    try:
        if trainer.is_global_zero:
            outcome = [function(), None]
    except Exception as error:
        outcome[1] = str(error)
        raise
    finally:
        torch.distributed.broadcast_object_list(outcome, 0, group)
        torch.distributed.destroy_process_group(group)
    result, error_message = outcome
    if error_message is not None:
        raise LFMMIError(f"rank 0 failed: {error_message}")
    return result
