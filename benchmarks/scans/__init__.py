"""What the suites `recurrences` and `more_recurrences` share: their inputs, and their peers by library."""
