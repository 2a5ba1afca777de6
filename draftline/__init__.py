"""Generate datasets with language models: every row accounted for, every row reproducible."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from draftline.errors import DraftlineError, RefusedError

if TYPE_CHECKING:
    from draftline.engine.llm import LLM
    from draftline.pipelines.config import JobConfig
    from draftline.pipelines.driver.dataset_api import generate
    from draftline.pipelines.driver.run import run_job

__version__ = "0.3.0"
__all__ = ["LLM", "DraftlineError", "JobConfig", "RefusedError", "generate", "run_job"]

# Imported on first use, so that `--help` is quick and `LLM` needs no Ray.
_LAZY_MODULES = {
    "JobConfig": "draftline.pipelines.config",
    "LLM": "draftline.engine.llm",
    "generate": "draftline.pipelines.driver.dataset_api",
    "run_job": "draftline.pipelines.driver.run",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'draftline' has no attribute {name!r}")
    return getattr(import_module(_LAZY_MODULES[name]), name)
