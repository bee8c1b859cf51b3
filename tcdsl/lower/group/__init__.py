"""Runs neighbouring nests one block of rows at a time, so that what they share stays in a cache."""
