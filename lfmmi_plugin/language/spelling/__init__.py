"""Spelling of arbitrary words in characters or word pieces.

A *speller* wraps a tokenizer in a common interface that encodes text as unit names. `speller.py`
has that interface and the character and SentencePiece spellers, and `subwords.py` adds Hugging
Face's `tokenizers`. `spelling_rule.py` converts unit names to a lexicon's token indices, for each
form of a word that `unicode_forms.py` lists. `tokenizer_options.py` derives the speller and the
unit table from the argument of `Lexicon.from_tokenizer`.
"""
