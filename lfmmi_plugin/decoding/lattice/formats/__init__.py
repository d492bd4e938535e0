"""Lattice file formats."""
