"""Attributes of Lightning's `Trainer` that have no public name."""

from typing import Any


def get_cluster_environment(trainer: Any) -> Any:
    """Return the `ClusterEnvironment` of `trainer`, which a single-device strategy lacks."""
    return trainer._accelerator_connector.cluster_environment
