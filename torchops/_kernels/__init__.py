"""Kernels that are compiled at run time, and their cache on disk."""
