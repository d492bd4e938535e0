"""Resuming under Lightning's `ModelParallelStrategy`, with one process on the CPU."""

import os
from importlib import import_module
from unittest.mock import patch

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from toy_model import ToyModel, create_loader, generate_corpus

from lfmmi_plugin import GraphCompiler, LFMMIError, LFMMILoss, checkpoint

WARMUP_BATCHES = 10


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def fit_model(request, tmp_path):
    """A function that trains up to `max_steps`, one batch per epoch, and returns the trainer."""
    package = import_module(request.param)

    class ShardedModel(package.LightningModule):
        def __init__(self, compiler):
            super().__init__()
            self.net, self.with_ids = torch.nn.Linear(5, 5), True
            self.loss = LFMMILoss(compiler, ctc_warmup=WARMUP_BATCHES)

        def configure_model(self):
            fully_shard(self.net, mesh=self.device_mesh["data_parallel"])

        training_step, configure_optimizers = ToyModel.training_step, ToyModel.configure_optimizers

    def fit_model(compiler, max_steps, is_sharded=False, ckpt_path=None):
        trainer = package.Trainer(
            strategy=package.strategies.ModelParallelStrategy(
                save_distributed_checkpoint=is_sharded
            ),
            accelerator="cpu",
            max_steps=max_steps,
            barebones=True,
            default_root_dir=tmp_path,
        )
        trainer.fit(ShardedModel(compiler), create_loader(generate_corpus(4)), ckpt_path=ckpt_path)
        return trainer

    with patch.dict(os.environ):  # Lightning's launcher sets LOCAL_RANK, WORLD_SIZE and others.
        yield fit_model
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("is_sharded", [False, True], ids=["one file", "sharded"])
def test_resume_restores_warmup_batch_count(fit_model, compiler, tmp_path, is_sharded):
    fit_model(compiler, 3, is_sharded).save_checkpoint(path := tmp_path / "model.ckpt")
    assert fit_model(compiler, 5, is_sharded, path).lightning_module.loss._warmup_batch_count == 5


def test_checkpoint_with_different_units_is_rejected(fit_model, compiler, tmp_path):
    fit_model(compiler, 1).save_checkpoint(path := tmp_path / "model.ckpt")
    with pytest.raises(LFMMIError, match="other units"):
        fit_model(GraphCompiler.from_texts(["go on", "no"]), 2, ckpt_path=path)


@pytest.mark.parametrize(
    ("entries", "expected_batches"),
    [({}, 2), ({f"loss.{checkpoint.LEGACY_BATCHES_KEY}": torch.tensor(3)}, 5)],
    ids=["no entry", "format 2"],
)
def test_checkpoint_without_extra_state_loads(
    fit_model, compiler, tmp_path, entries, expected_batches
):
    fit_model(compiler, 3).save_checkpoint(path := tmp_path / "model.ckpt")
    content = torch.load(path)
    del content["state_dict"][f"loss.{checkpoint.EXTRA_STATE_KEY}"]
    content["state_dict"] |= entries
    torch.save(content, path)
    trainer = fit_model(compiler, 5, ckpt_path=path)
    assert trainer.lightning_module.loss._warmup_batch_count == expected_batches
