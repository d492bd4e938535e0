"""Lexicons, language models and their file formats, independent of graphs and acoustic frames.

words.py             Unicode normalisation, word splitting and the sentence markers

lexicon.py           `Lexicon`, the mapping from words to tokens. Its components:
  lexicon_entries.py   validation of entries, which `formats/lexicon_file.py` reads from a file
  units.py             the unit table, which indexes the network's outputs
  normalization.py     transcripts in the form that the units write, with characters.py
  spelling/            character and word-piece spellings of unlisted words

ngram.py             `NgramLM`, a thin wrapper around:
  trie.py              the trie arrays, and the back-off look-up that all compiled code uses
  counting.py          n-gram counting
  estimation.py        Kneser-Ney estimation and pruning
  formats/arpa*.py     the ARPA reader and writer
grammar.py           a list of sentences as an `NgramLM`

vocabulary.py        the search vocabulary of a lexicon and an LM
open_vocabulary.py   LM scores of OOV words
neural.py            Hugging Face LMs, for n-best rescoring
kenlm_binary.py      KenLM models, for n-best rescoring
"""
