"""Validated settings."""

from draftline.configs.decoding import DecodingConfig
from draftline.configs.engine import EngineConfig, EngineSettings, ModelConfig, SpeculationConfig
from draftline.configs.job import ClusterConfig, InputConfig, JobConfig, OutputConfig
from draftline.configs.serve import ServeConfig

__all__ = [
    "ClusterConfig",
    "DecodingConfig",
    "EngineConfig",
    "EngineSettings",
    "InputConfig",
    "JobConfig",
    "ModelConfig",
    "OutputConfig",
    "ServeConfig",
    "SpeculationConfig",
]
