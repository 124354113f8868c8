"""A map's files: its items, the results that its workers write, and its controllers' log."""
