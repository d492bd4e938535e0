"""Conversions between NumPy arrays and the Fsas of k2, an optional dependency."""
