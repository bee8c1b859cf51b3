"""Proves subscripts in bounds, and writes checks for those that depend on data."""
