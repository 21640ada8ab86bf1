"""A graph as the solver sees it: batches of like factors, their columns, and their evaluation."""
