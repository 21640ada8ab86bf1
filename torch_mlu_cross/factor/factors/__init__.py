"""The built-in factors, one module for each family, and the arms and grids that they refer to."""
