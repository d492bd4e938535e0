"""Decoding audio files.

`decoders` converts a file to samples, and `sources` makes lhotse's recordings use those decoders.
"""
