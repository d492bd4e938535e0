"""Shims for torch 1.13. Python imports this at startup if its directory is on `PYTHONPATH`."""

import torch
from pytorch_lightning import LightningModule

# This torch has no allowlist for `weights_only=True`, and cannot report `retain_graph`.
torch.serialization.add_safe_globals = lambda _: None
torch._C._autograd._get_current_graph_task_keep_graph = lambda: True

# The method imports torch's sharded tensors, which fails on Python 3.11. No test uses them.
LightningModule._register_sharded_tensor_state_dict_hooks_if_available = lambda _: None
