"""The implementation of `lfmmi-eval`."""
