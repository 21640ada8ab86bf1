"""The built-in factors, one module for each family."""
