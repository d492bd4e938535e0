"""Option validation, `LFMMIError`, the CPU thread pool, and a base class for immutable objects."""
