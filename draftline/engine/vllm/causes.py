"""Why vLLM failed. Its engine runs in other processes, which tell only their own log."""

import json
import logging
import os
import tempfile
from pathlib import Path

from draftline.errors import shortened


class CauseHandler(logging.Handler):
    """Notes each exception that vLLM's processes log. They build it from the logging configuration."""

    def __init__(self, path: str) -> None:
        super().__init__(logging.ERROR)
        self._path = path

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and (error := record.exc_info[1]) and os.path.exists(self._path):
            with open(self._path, "a") as file:
                file.write(json.dumps(f"{type(error).__name__}: {error}") + "\n")


class Causes:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="draftline-vllm-")
        self._noted = Path(self._folder.name, "causes.jsonl")
        self._noted.touch()

    def logging_config_file(self, level: str, stream: str) -> str:
        """A configuration that also keeps vLLM's usual log."""
        config = {
            "version": 1,
            "disable_existing_loggers": False,
            "formatters": {"usual": {"format": "(%(processName)s) %(levelname)s %(asctime)s %(message)s"}},
            "handlers": {
                "usual": {"class": "logging.StreamHandler", "formatter": "usual", "stream": stream},
                "causes": {"()": f"{__name__}.CauseHandler", "path": str(self._noted)},
            },
            "loggers": {"vllm": {"handlers": ["causes", "usual"], "level": level, "propagate": False}},
        }
        path = Path(self._folder.name, "logging.json")
        path.write_text(json.dumps(config))
        return str(path)

    def first(self) -> str | None:
        """The first exception that was noted. The later ones are other processes noticing it."""
        line = self._noted.read_text().partition("\n")[0]
        return shortened(json.loads(line), 800) if line else None

    def close(self) -> None:
        self._folder.cleanup()
