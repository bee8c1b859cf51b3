"""Schedules for a CPU: register tiles, packed copies, cache blocks and chunks for threads."""
