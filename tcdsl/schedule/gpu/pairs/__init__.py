"""Blocks of pairs on a GPU, as in attention: the threads of a block hold its tables and totals in registers."""
