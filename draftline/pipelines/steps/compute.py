"""`kind: compute`: add columns to rows, or drop some, with no model."""

from draftline.configs.step import StepConfig
from draftline.pipelines.steps.base import Step


class Compute(Step[StepConfig]):
    """Its `columns` and `keep` are all that it does, and every step has those."""
