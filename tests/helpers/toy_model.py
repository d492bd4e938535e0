"""A LightningModule as a user would write it, on a task that it learns in a few steps."""

import random

import pytorch_lightning as pl
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from lfmmi_plugin import LFMMILoss

UNITS = "-AGNO"


def create_utterance(name, text, acoustic_text=None):
    """Return one-hot features for `acoustic_text` or `text`, with a blank after each letter."""
    letters = (text if acoustic_text is None else acoustic_text).upper().replace(" ", "")
    path = torch.tensor([0] + [unit for letter in letters for unit in (UNITS.index(letter), 0)])
    return {"id": name, "text": text, "inputs": torch.nn.functional.one_hot(path, 5).float()}


def generate_corpus(utterance_count):
    rng = random.Random(utterance_count)
    texts = (
        " ".join(rng.choices(["go", "no", "on"], k=rng.randint(1, 3)))
        for _ in range(utterance_count)
    )
    return [create_utterance(f"utt{i}", text) for i, text in enumerate(texts)]


def collate_batch(items):
    return {
        "inputs": pad_sequence([item["inputs"] for item in items], batch_first=True),
        "lengths": torch.tensor([len(item["inputs"]) for item in items]),
        "texts": [item["text"] for item in items],
        "ids": [item["id"] for item in items],
    }


def create_loader(items, batch_size=4):
    return DataLoader(items, batch_size, collate_fn=collate_batch)


class ToyModel(pl.LightningModule):
    """A linear model whose untrained logit for the correct unit is `initial_logit`."""

    def __init__(self, compiler, initial_logit=0.0, with_ids=True, frame_shift=0.04):
        super().__init__()
        self.net = torch.nn.Linear(5, 5, bias=False)
        self.net.weight.data = initial_logit * torch.eye(5)
        self.loss = LFMMILoss(compiler, frame_shift=frame_shift)
        self.with_ids = with_ids

    def training_step(self, batch, *_):
        ids = batch["ids"] if self.with_ids else None
        return self.loss(self.net(batch["inputs"]), batch["lengths"], batch["texts"], ids=ids).loss

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.training_step(batch)

    test_step = validation_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.3)


def create_trainer(directory, *callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "logger": pl.loggers.TensorBoardLogger(directory, "", "events"),
        "enable_checkpointing": any(isinstance(c, pl.callbacks.ModelCheckpoint) for c in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(callbacks=list(callbacks), **defaults | options)


def load_events(directory):
    return EventAccumulator(str(directory), size_guidance={"images": 0, "tensors": 0}).Reload()


def create_callbacks(**options):
    # Imported lazily, because `make test-gpu` runs without kaldialign.
    from lfmmi_plugin import EarlyExitCallback, PrefixCurveCallback, RescoringCallback

    return (
        PrefixCurveCallback(utterances=["utt1"], **options),
        RescoringCallback(lm_scales=[0.5, 1.0], **options),
        EarlyExitCallback(look_ahead=0.0, error_budget=0.1, confidence=None, **options),
    )
