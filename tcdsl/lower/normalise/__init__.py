"""Turns statements into nests."""
