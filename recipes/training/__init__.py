"""The implementation of `lfmmi-train`. The entry point is `run.py`, which calls the rest."""
