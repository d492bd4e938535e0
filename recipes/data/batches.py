"""Batches from lhotse manifests."""

import random
from collections.abc import Mapping
from typing import Any, NamedTuple, TypedDict

from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler, SimpleCutSampler
from pytorch_lightning import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..cli.schema import DataOptions
from ..manifests import read_utterances
from .features import AudioStore, FeatureStore, pad_features

_BUCKET_COUNT = 8
# In cuts. lhotse's sampler shuffles only within a buffer of this size.
_SHUFFLE_BUFFER_SIZE = 20_000


class InputBatch(TypedDict):
    inputs: Tensor  # (B, frames, features), padded with zeros
    lengths: Tensor  # (B,)
    texts: list[str]
    ids: list[str]


InputStore = FeatureStore | AudioStore


class _BatchRequest(NamedTuple):
    """The data that a worker needs to load one batch. `store` holds only the cuts in `ids`."""

    store: InputStore
    ids: list[str]
    texts: list[str]


class _BatchDataset(Dataset[InputBatch]):
    """A stateless dataset indexed by `_BatchRequest`, so starting a worker pickles no corpus."""

    def __getitem__(self, request: _BatchRequest) -> InputBatch:
        inputs, lengths = pad_features(request.store.load_inputs(request.ids))
        return InputBatch(inputs=inputs, lengths=lengths, texts=request.texts, ids=request.ids)


class CutsDataModule(LightningDataModule):
    """The utterances of some manifests, in batches of similar durations.

    Each epoch's batches are sampled in advance, so loaders have a length and the progress bar a
    total. Pass the Trainer `reload_dataloaders_every_n_epochs=1` for a new order in every epoch,
    and `use_distributed_sampler=False`.

    Args:
        options: the paths of the splits and the batching options; see `configs/train.yaml`.
        seed: the seed for shuffling the training batches.

    Attributes:
        stores: the input store of each split. Set it before creating a data loader.
    """

    def __init__(self, options: DataOptions, seed: int = 0) -> None:
        super().__init__()
        self.options, self.seed = options, seed
        self.cuts = {
            split: read_utterances(path, allow_commands=options.allow_commands)
            for split in ("train", "valid", "test")
            if (path := getattr(options, split))
        }
        self.texts = {
            split: {cut.id: cut.supervisions[0].text for cut in cuts}
            for split, cuts in self.cuts.items()
        }
        self.stores: Mapping[str, InputStore] = {}

    def train_dataloader(self) -> DataLoader[InputBatch]:
        return self._create_dataloader("train")

    def val_dataloader(self) -> DataLoader[InputBatch]:
        return self._create_dataloader("valid")

    def test_dataloader(self) -> DataLoader[InputBatch]:
        return self._create_dataloader("test")

    def sample_batches(
        self, split: str, epoch: int, rank: int = 0, world_size: int = 1
    ) -> list[list[str]]:
        """Return the cut ids in each batch of `split`, for this `epoch` and `rank`."""
        split_cuts, is_training = self.cuts[split], split == "train"
        # Manifests are often sorted by speaker or source.
        if is_training and len(split_cuts) > _SHUFFLE_BUFFER_SIZE:
            split_cuts = random.Random(self.seed + epoch).sample(split_cuts, len(split_cuts))
        cuts = CutSet.from_cuts(split_cuts)
        options = {
            "max_duration": self.options.batch_seconds,
            "shuffle": is_training,
            "seed": self.seed,
            "world_size": world_size,
            "rank": rank,
        }
        if is_training and len(cuts) >= 10 * _BUCKET_COUNT:
            options |= {"num_buckets": _BUCKET_COUNT, "buffer_size": _SHUFFLE_BUFFER_SIZE}
            sampler = DynamicBucketingSampler(cuts, **options)
        else:
            sampler = SimpleCutSampler(cuts.sort_by_duration(), **options)
        sampler.set_epoch(epoch)
        # A cut that is duplicated to balance the ranks gets a new id, but its supervision does not.
        return [[cut.supervisions[0].id for cut in batch] for batch in sampler]

    def _create_dataloader(self, split: str) -> DataLoader[InputBatch]:
        trainer = self.trainer
        assert trainer is not None
        batches = self.sample_batches(
            split, trainer.current_epoch, trainer.global_rank, trainer.world_size
        )
        progress: Any = trainer.fit_loop.epoch_loop.batch_progress
        if split == "train" and trainer.fit_loop.restarting and not progress.is_last_batch:
            # On resuming mid-epoch, Lightning reads the remaining number of batches from the start
            # of the loader. So the processed batches are rotated to the end.
            processed_count = progress.current.processed
            batches = batches[processed_count:] + batches[:processed_count]
        store, texts = self.stores[split], self.texts[split]
        requests = [
            _BatchRequest(store.select_cuts(ids), ids, [texts[cut_id] for cut_id in ids])
            for ids in batches
        ]
        return DataLoader(
            _BatchDataset(), batch_size=None, sampler=requests, num_workers=self.options.num_workers
        )
