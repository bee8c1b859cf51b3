"""A measured search over a kernel's schedules, and the records that keep its result."""
