"""Schedules for a GPU: `kernel.py` takes a FlatProgram to launches of thread blocks."""
