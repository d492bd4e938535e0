"""Early exit: deciding when to stop decoding, and evaluating the effect on errors and latency."""
