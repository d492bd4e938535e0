"""Features that need k2 raise an ImportError immediately if it is missing."""

import pytest
import torch
from conftest import get_k2_skip_reason

from lfmmi_plugin import Graph, Lattice, LFMMILoss, k2_lattices, prefix_scores

CALLS = {
    "loss": lambda c: LFMMILoss(c, backend="k2"),
    "prefix_scores": lambda c: prefix_scores(torch.ones(1, 1, 5), [1], c.denominator, backend="k2"),
    "k2_lattices": lambda c: k2_lattices(torch.ones(1, 1, 5), [1], c.denominator),
    "Graph.to_k2": lambda c: c.denominator.to_k2(),
    "Graph.from_k2": lambda _: Graph.from_k2(None),
    "Lattice.to_k2": lambda _: Lattice.from_arcs([(0, 1, "a", 0.0, 0.0)]).to_k2(),
    "Lattice.from_k2": lambda _: Lattice.from_k2(None),
}


@pytest.mark.skipif(not get_k2_skip_reason(), reason="k2 is installed")
@pytest.mark.parametrize("name", CALLS)
def test_import_error_names_the_k2_download_page(compiler, name):
    with pytest.raises(ImportError, match=r"(?s)k2 cannot be imported: .*k2-fsa\.github\.io"):
        CALLS[name](compiler)
