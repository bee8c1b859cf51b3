"""Rewrites that reach a reduction's result by other steps, for speed or for accuracy."""
