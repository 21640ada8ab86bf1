"""The errors that a user's graph or file can cause."""


class GraphError(ValueError):
    """A graph, or something given to one, is not valid."""


class FileFormatError(GraphError):
    """A file cannot be read. The message starts with its name and, if it has one, the line."""


class UnderconstrainedError(GraphError):
    """The factors do not determine the variables that `variables` names."""

    def __init__(self, message: str, variables: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.variables = variables


def listed(names: list[str], most: int = 8) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
