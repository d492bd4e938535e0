"""Audio loading, features and batches, and helpers for the `prepare` functions."""
