"""Sums of products of narrow integers, made ready for dot instructions."""
