"""Where a job runs."""

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from draftline.configs.section import Section


class ClusterConfig(Section):
    address: str | None = None
    actors: PositiveInt | None = None
    gpus_per_actor: NonNegativeFloat | None = None
    cpus_per_actor: PositiveFloat | None = None
    wait_minutes: NonNegativeFloat = 30
    """How long to wait for room for the first actor, on a cluster that Draftline did not start."""
