"""Two small callbacks of `lfmmi-train`: clip metadata, and the progress bar."""

from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import TQDMProgressBar

from lfmmi_plugin import EarlyExitCallback, RescoringCallback

from ..data.features import find_speech_end
from ..manifests.locations import locate_cuts


class ClipMetadataCallback(Callback):
    """A callback that gives the package's callbacks the metadata that the loss does not have.

    This is the network's look-ahead, and each clip's duration, end of speech and recording.
    """

    def __init__(self) -> None:
        self._speech_ends: dict[str, dict[str, float]] = {}  # by split, then by id

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        data, split = trainer.datamodule, "test" if trainer.testing else "valid"
        for rescoring in (x for x in trainer.callbacks if isinstance(x, RescoringCallback)):
            rescoring.places = locate_cuts(data.cuts[split])
        for callback in (x for x in trainer.callbacks if isinstance(x, EarlyExitCallback)):
            if split not in self._speech_ends:
                frame_shift = pl_module.extractor.frame_shift
                self._speech_ends[split] = {
                    cut_id: find_speech_end(
                        data.stores[split].load_inputs([cut_id])[0], frame_shift
                    )
                    for cut_id in data.texts[split]
                }
            callback.durations = {cut.id: cut.duration for cut in data.cuts[split]}
            callback.speech_ends = self._speech_ends[split]
            if callback.look_ahead is None:
                callback.look_ahead = pl_module.net.estimate_look_ahead(pl_module.extractor)

    on_test_start = on_validation_start


class ProgressBar(TQDMProgressBar):
    """A one-line progress bar with the current and total epochs, the loss and the WER."""

    def on_train_epoch_start(self, trainer: Trainer, *args: Any) -> None:
        super().on_train_epoch_start(trainer, *args)
        self.train_progress_bar.set_description(
            f"Epoch {trainer.current_epoch + 1}/{trainer.max_epochs}"
        )

    def get_metrics(self, *args: Any) -> dict[str, Any]:
        return {
            name: value for name, value in super().get_metrics(*args).items() if name != "v_num"
        }
