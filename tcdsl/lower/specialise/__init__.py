"""Fixes a Def to the sizes, strides and types of one call."""
