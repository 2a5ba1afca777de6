"""The `draftline` command on the trivial engine: `python -m tests.pipelines.driver CONTROL_FOLDER run ...`."""

import sys
from functools import partial
from pathlib import Path

from draftline import cli
from draftline.pipelines.driver import ray_executor
from tests.pipelines.engines import Trivial

if __name__ == "__main__":
    ray_executor.RayExecutor = partial(ray_executor.RayExecutor, loader=Trivial(Path(sys.argv.pop(1))))
    cli.main()
