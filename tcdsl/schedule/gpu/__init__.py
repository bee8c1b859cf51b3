"""Schedules for a GPU: `kernel.py` takes a flat NestProgram to launches of thread blocks."""
