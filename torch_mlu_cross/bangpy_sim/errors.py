"""The simulator's one exception."""


class SimulationError(RuntimeError):
    """The kernel did something that a card or its compiler would refuse, or get wrong."""
