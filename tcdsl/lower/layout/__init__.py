"""Lays arrays out in memory."""
