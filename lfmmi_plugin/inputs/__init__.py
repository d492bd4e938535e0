"""Validation and conversion of the inputs of the loss and the decoders: scores and transcripts."""
