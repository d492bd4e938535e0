"""The LF-MMI loss.

module.py              `LFMMILoss`: its options, and the weighted sum of its terms
terms.py               one function per term
batch.py               the terms' inputs, and the forward-backward passes on them
transcript_graphs.py   numerators, and the graphs of the CTC term
result.py              `LFMMIResult` and `Curves`
extra_state.py         the loss's entry in a state dict, whose content `../checkpoint.py` defines
"""

from ..compat.old_pickles import create_class_resolver

__getattr__ = create_class_resolver(__name__)
