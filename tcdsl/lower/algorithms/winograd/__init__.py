"""Winograd's algorithms for windows of three taps, under `precision="fast"`. `rewrite.py` has the pass."""
