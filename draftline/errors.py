"""Errors whose message is written for the user: it names the cause and the remedy."""

MAX_MESSAGE_CHARACTERS = 400


def shortened(text: object, limit: int = MAX_MESSAGE_CHARACTERS) -> str:
    """Cuts the middle out of a long value that a message quotes. The end stays, since a remedy may be there."""
    text = str(text)
    tail = limit // 4
    return text if len(text) <= limit else f"{text[: limit - tail - 3]}...{text[-tail:]}"


class DraftlineError(Exception):
    """A failure while work was running."""

    field: str | None = None
    """The setting or input field at fault, if there is one. Callers read this, and never search the message."""


class RefusedError(DraftlineError, ValueError):
    """The settings, the model or the input were refused before any generation."""

    def __init__(self, message: str = "", field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class RowError(DraftlineError):
    """One row cannot be served. It becomes an error row, and its neighbours go on."""

    def __init__(self, code: str, message: str, field: str | None = None) -> None:
        self.code = code
        self.message = shortened(message)
        self.field = field
        super().__init__(code, self.message)

    @classmethod
    def invalid(cls, refusal: RefusedError) -> "RowError":
        """A refusal of one row's own settings."""
        return cls("invalid_row", str(refusal), refusal.field)

    @classmethod
    def of(cls, error: Exception) -> "RowError":
        """Whatever the work for one row alone has raised."""
        if isinstance(error, RowError):
            return error
        if isinstance(error, RefusedError):
            return cls.invalid(error)
        return cls("engine_error", f"decoding this row raised {type(error).__name__}: {error}")

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def invalid_row(message: str, field: str | None = None) -> RowError:
    return RowError("invalid_row", message, field)
