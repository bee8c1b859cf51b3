"""Rewrites from one Def to another, while sizes are still symbols."""
