"""A `Callback` base class for both of Lightning's packages, whose classes are unrelated."""

from typing import TYPE_CHECKING

import pytorch_lightning
from pytorch_lightning.utilities.rank_zero import rank_zero_module

if TYPE_CHECKING:
    from pytorch_lightning import Callback
else:
    _logger = rank_zero_module.log  # Both packages share this logger, and overwrite it on import.
    try:
        import lightning.pytorch
    except ImportError:
        Callback = pytorch_lightning.Callback
    else:

        class Callback(pytorch_lightning.Callback, lightning.pytorch.Callback):
            """A callback that passes the `isinstance` checks of both packages' Trainers."""

    rank_zero_module.log = _logger
