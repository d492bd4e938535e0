"""Losses that release f38dc17 pickled, as Lightning does with hyperparameters."""

import copy
from pathlib import Path

import pytest
import torch

from lfmmi_plugin import LFMMILoss


def test_unpickled_losses_reproduce_stored_values():
    """One loss is in its warm-up and has a callback's hook. The other has an imported graph."""
    stored = torch.load(Path(__file__).parents[1] / "stored/pickled_loss.pt", weights_only=False)
    module, arguments = stored["module"], (stored["scores"], [12], ["go on"])
    assert type(module["compiled"]) is LFMMILoss
    assert module["compiled"].frame_shift == 0.02

    numerators = [module["compiled"].compiler.numerator("go on")]
    results = (
        copy.deepcopy(module["compiled"])(*arguments),
        module["imported"](*arguments, numerators=numerators),
    )
    assert [result.loss.item() for result in results] == pytest.approx(stored["losses"], rel=1e-6)
    module.load_state_dict({})
