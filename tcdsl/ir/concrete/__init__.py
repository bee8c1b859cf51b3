"""The tensor IR of one kernel: types are fixed, and sizes are numbers or run-time sizes."""
