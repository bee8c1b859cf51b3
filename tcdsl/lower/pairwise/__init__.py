"""Run the nests around a table of pairs, such as attention's scores, a block of that table at a time."""
