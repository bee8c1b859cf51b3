"""Derivatives of defs with loops, whose tensors change in place and so cannot have a version for each write."""
