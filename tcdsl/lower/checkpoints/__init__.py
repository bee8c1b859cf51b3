"""A history that is too large to keep is worked out again, piece by piece, from a few saved states."""
