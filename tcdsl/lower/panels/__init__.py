"""Temporaries that dwarf the arguments are computed a panel at a time, where they are read."""
