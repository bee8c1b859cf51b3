"""The passes on loops: what is kept from turn to turn, where, and which indices move outside."""
