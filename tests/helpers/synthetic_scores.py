"""Synthetic high-confidence network scores, and small compilers for them."""

import torch

from lfmmi_plugin import GraphCompiler, Lexicon

TEXTS = ["we walk", "we walked home", "the cat sat", "go home", "i am here", "among the cats"]
LETTERS = [" ", *"abcdefghijklmnopqrstuvwxyz", "<blk>"]


def build_letter_compiler(texts=TEXTS, **options):
    """Build a compiler with the units `LETTERS`, in which the blank is last."""
    lexicon = Lexicon.from_characters(texts, units=LETTERS)
    return GraphCompiler.from_texts(texts, lexicon=lexicon, **options)


def build_subword_compiler(names, texts, **options):
    """Build a compiler for the subword pieces `names`, in which "▁" starts a word."""
    import tokenizers

    model = tokenizers.models.Unigram([("<blk>", 0.0), *((name, -1.0) for name in names)])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    lexicon = Lexicon.from_tokenizer(tokenizer, blank=0)
    return GraphCompiler.from_texts(texts, lexicon=lexicon, **options)


def create_frame_scores(compiler, units, peak_logit=20.0):
    """Return (1, T, V) scores with one of `units` per frame, and their lengths. "_" is a blank."""
    names = {"_": compiler.lexicon.units[compiler.lexicon.blank], " ": "<space>"}
    path = [compiler.outputs.index(names.get(unit, unit)) for unit in units]
    return (peak_logit * torch.eye(compiler.num_outputs)[path]).log_softmax(dim=1)[None], [
        len(path)
    ]


def create_spike_scores(compiler, units, peak_logit=20.0):
    """Call `create_frame_scores` with a blank after each of `units`, and three trailing blanks."""
    return create_frame_scores(
        compiler, [*(x for unit in units for x in (unit, "_")), *"___"], peak_logit
    )
