"""The LightningModule that `lfmmi-train` trains."""

import math
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from lfmmi_plugin import LFMMILoss
from lfmmi_plugin.language.words import format_first_items
from lfmmi_plugin.utils.validation import LFMMIError

from ..cli.schema import get_model_type
from ..data.audio import WaveformExtractor
from ..data.augment import FeatureAugmenter
from ..data.batches import InputBatch
from ..data.features import FbankExtractor
from ..networks import hub
from ..networks.base import AcousticModel
from ..networks.pretrained import HuggingFaceModel
from ..trained import SETTINGS_KEY, SETTINGS_VERSION

_NEW_HEAD_LR_SCALE = 40  # A new output layer has further to move than pretrained layers.


class Recogniser(LightningModule):
    """A network and its loss, trained with AdamW under a warm-up and a cosine decay.

    Args:
        extractor: computes the network's input.
        net: computes scores and their lengths.
        loss: the loss, whose results the callbacks receive.
        augment: applied to training batches of log-mel features.
        settings: built-in values under "model", "optimizer", "decoding", "early_exit", "run", and
            either "features" or "pretrained". Checkpoints store them, so that the network can be
            rebuilt.
    """

    def __init__(
        self,
        extractor: FbankExtractor | WaveformExtractor,
        net: AcousticModel,
        loss: LFMMILoss,
        augment: FeatureAugmenter | None,
        settings: dict[str, Any],
    ) -> None:
        super().__init__()
        self.extractor, self.net, self.loss = extractor, net, loss
        self.augment, self.settings = augment, settings

    def training_step(self, batch: InputBatch, _: int) -> Tensor:
        inputs, lengths = batch["inputs"], batch["lengths"]
        if self.augment is not None:
            inputs, lengths = self.augment(inputs, lengths, self.net.get_buffer("mean"))
        loss = self.loss(*self.net(inputs, lengths), batch["texts"], ids=batch["ids"]).loss
        self.log("train/loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: InputBatch, _: int) -> None:
        self.loss(*self.net(batch["inputs"], batch["lengths"]), batch["texts"], ids=batch["ids"])

    test_step = validation_step

    def configure_optimizers(self) -> torch.optim.Optimizer:
        options = self.settings["optimizer"]
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        groups: list[dict[str, Any]] = [{"params": weights}]
        if isinstance(self.net, HuggingFaceModel) and self.settings["model"]["new_head"]:
            head_weights = list(hub.get_head(self.net.model).parameters())
            groups = [
                {"params": [weight for weight in weights if weight not in set(head_weights)]},
                {"params": head_weights, "lr_scale": _NEW_HEAD_LR_SCALE},
            ]
        return torch.optim.AdamW(groups, options["lr"], weight_decay=options["weight_decay"])

    def on_train_batch_start(self, batch: InputBatch, batch_idx: int) -> None:
        options, progress = self.settings["optimizer"], self._compute_progress(batch_idx)
        if progress < options["warmup"]:
            factor = progress / options["warmup"]
        else:
            decay_progress = (progress - options["warmup"]) / (1 - options["warmup"])
            factor = math.cos(math.pi / 2 * decay_progress) ** 2
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = options["lr"] * factor * group.get("lr_scale", 1)

    def _compute_progress(self, batch_idx: int) -> float:
        """Return the completed fraction of training, by the nearer of the epoch and step limits."""
        trainer = self.trainer
        epochs = trainer.current_epoch + (batch_idx + 0.5) / trainer.num_training_batches
        limits = (epochs, trainer.max_epochs or -1), (trainer.global_step + 0.5, trainer.max_steps)
        if all(limit < 0 for _, limit in limits):
            raise LFMMIError(
                "the learning-rate schedule requires trainer.max_epochs or "
                f"+trainer.max_steps, but they are {trainer.max_epochs} and "
                f"{trainer.max_steps}."
            )
        return max(completed / limit for completed, limit in limits if limit > 0)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if (stored := checkpoint.get(SETTINGS_KEY)) is None:
            return
        if (model_type := get_model_type(stored["model"])) != get_model_type(
            self.settings["model"]
        ):
            raise LFMMIError(f"the checkpoint requires model={model_type}. Set it to resume.")
        required_keys = {
            (group, key) for group in ("features", "model") for key in stored.get(group, {})
        }
        if model_type == "custom" and (
            added_keys := sorted(self.settings["model"].keys() - stored["model"])
        ):
            raise LFMMIError(
                f"the checkpoint was trained without model.{added_keys[0]}. Remove it."
            )
        if model_type == "huggingface":  # Its directory may have moved, so digests are compared.
            required_keys = {("model", "trained_layers")}
            if stored["pretrained"]["digest"] != self.settings["pretrained"]["digest"]:
                raise LFMMIError(
                    f"the checkpoint was fine-tuned from {stored['model']['name']!r}, whose "
                    "weights differ from those of model.name. Set model.name to that model."
                )
            self._check_new_head(stored)
        for group, key in sorted(required_keys):
            if key != "dropout" and self.settings[group].get(key) != (value := stored[group][key]):
                raise LFMMIError(
                    f"the checkpoint requires {group}.{key}={value}. Set it to resume."
                )

    def _check_new_head(self, stored: dict[str, Any]) -> None:
        """Raise unless a checkpoint with the `stored` settings has this run's output layer."""
        has_new_head = stored["model"].get("new_head", False)  # Earlier releases had no new heads.
        if has_new_head != self.settings["model"]["new_head"]:
            raise LFMMIError(
                f"the checkpoint requires model.new_head={str(has_new_head).lower()}. Set it to "
                "resume."
            )
        if not has_new_head:
            return
        stored_units, units = (
            set(hub.build_lexicon(settings["pretrained"]).units)
            for settings in (stored, self.settings)
        )
        if changed_units := sorted(stored_units ^ units):
            raise LFMMIError(
                "the characters of data.train differ from the checkpoint's units in "
                f"{format_first_items(changed_units)}. Restore data.train, or start a new run "
                "with the exported model as model.name."
            )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if not all(weights.isfinite().all() for weights in self.net.state_dict().values()):
            raise LFMMIError(
                f"the weights contain NaN or infinity after step {self.global_step}, so they are "
                "not saved. Lower optimizer.lr, and continue with resume=last."
            )
        checkpoint[SETTINGS_KEY] = {"version": SETTINGS_VERSION, **self.settings}
