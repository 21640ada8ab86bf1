"""The logical layer: named dimensions, and the grids of physical nodes that they stand for."""
