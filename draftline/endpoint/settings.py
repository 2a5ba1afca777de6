"""Reading a settings file for an endpoint."""

from typing import Any

from draftline.configs import Settings
from draftline.errors import RefusedError


def endpoint_settings(values: dict[str, Any]) -> Settings:
    """A settings file's sections, as an endpoint takes them. Raises `RefusedError`."""
    if values.get("steps"):
        message = "an endpoint serves one model and cannot run steps; use `draftline run`, or a file without steps"
        raise RefusedError(message, "steps")
    settings = Settings.parse({key: value for key, value in values.items() if key != "steps"})
    if settings.model.api:
        message = "an endpoint runs its model itself, but model.api names another server; call that one directly"
        raise RefusedError(message, "model.api")
    return settings
