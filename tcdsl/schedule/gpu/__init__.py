"""Schedules for a GPU: `kernel.py` takes a flat Program to launches of thread blocks."""
