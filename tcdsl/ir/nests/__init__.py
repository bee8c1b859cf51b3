"""The nest IR: each statement as a dense box of indices, with no order of loops chosen."""
