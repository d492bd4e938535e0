"""The users of k2's dense intersection: the k2 backend and `k2_lattices`."""
