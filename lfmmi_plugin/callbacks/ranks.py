"""Collective operations that gather and merge the records of a trainer's processes."""

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed
from pytorch_lightning import Trainer

Value = TypeVar("Value")

# The gloo process group that corresponds to each default process group.
_host_groups: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def all_gather_values(trainer: Trainer, value: Value) -> list[Value]:
    """Return the `value` of every rank. This is a collective call, which all ranks must make."""
    values = [value] * trainer.world_size
    if trainer.world_size > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def gather_to_rank_zero(trainer: Trainer, value: Value) -> list[Value]:
    """Return the `value` of every rank on rank 0, and [] elsewhere. All ranks must call this.

    Use it for large values. Gloo sends them between hosts, whereas NCCL would copy them to the GPU.
    """
    if trainer.world_size == 1:
        return [value]
    world = torch.distributed.group.WORLD
    if world not in _host_groups:
        _host_groups[world] = torch.distributed.new_group(backend="gloo")
    values = [value] * trainer.world_size if trainer.is_global_zero else None
    with torch.inference_mode(False):  # Gloo's threads cannot write to inference tensors.
        torch.distributed.gather_object(value, values, dst=0, group=_host_groups[world])
    return values or []


def is_spawn_strategy(trainer: Trainer) -> bool:
    """Return whether each call to `trainer` runs in new processes, on copies of the callbacks."""
    return hasattr(trainer.strategy.launcher, "get_extra_results")


def merge_records(
    records_by_rank: list[list[tuple[str, Value]]], warn: Callable[[str], None]
) -> list[tuple[str, Value]]:
    """Merge the ranks' records into one per id.

    With several ranks, a repeated id is the sampler's padding, and is dropped. With one rank, it
    belongs to a different utterance, and is numbered.
    """
    merged: dict[str, Value] = {}
    for records in records_by_rank:
        id_counts: Counter[str] = Counter()
        for utterance_id, record in records:
            id_counts[utterance_id] += 1
            if id_counts[utterance_id] > 1 and len(records_by_rank) == 1:
                warn(
                    "ids repeat within a loader. Repeats are numbered, as in 'a#2'. Pass unique "
                    "ids= to the loss."
                )
                utterance_id = f"{utterance_id}#{id_counts[utterance_id]}"
            merged.setdefault(utterance_id, record)
    return list(merged.items())
