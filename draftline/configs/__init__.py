"""Validated settings."""

from draftline.configs.cluster import ClusterConfig
from draftline.configs.decoding import DecodingConfig
from draftline.configs.engine import EngineConfig, EngineSettings, SpeculationConfig
from draftline.configs.input import InputConfig
from draftline.configs.job import OutputConfig, Sections, Settings
from draftline.configs.model import ModelConfig
from draftline.configs.serve import ServeConfig

__all__ = [
    "ClusterConfig",
    "DecodingConfig",
    "EngineConfig",
    "EngineSettings",
    "InputConfig",
    "ModelConfig",
    "OutputConfig",
    "Sections",
    "ServeConfig",
    "Settings",
    "SpeculationConfig",
]
