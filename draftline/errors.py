"""Errors whose message is written for the user: it names the cause and the remedy."""


class DraftlineError(Exception):
    """A failure while work was running."""


class RefusedError(DraftlineError, ValueError):
    """The settings, the model or the input were refused before any generation."""


class RowError(DraftlineError):
    """One row cannot be served. It becomes an error row, and its neighbours go on."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"
