"""A measured search over a kernel's schedules. `session` starts it, and stores the result as a tuning record."""
