import os
import sys
from functools import cache
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.engines", "tests.tiny_vision")
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # or transformers' threads would spin, and starve other tests

# For the tests' own S3 server, so that no client looks for real credentials.
FAKE_AWS = {
    "AWS_ACCESS_KEY_ID": "fake-key",
    "AWS_SECRET_ACCESS_KEY": "fake-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist a file's tests stay together, and one process runs all the files that use the shared Ray."""
    on_ray = {item.path for item in items if "ray_cluster" in item.fixturenames}
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if item.path in on_ray else item.path.stem))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(architecture, **config)` gives the folder of a random checkpoint, made once."""
    from tests.tiny import make_checkpoint

    @cache
    def folder(architecture="llama", **options):
        return make_checkpoint(tmp_path_factory.mktemp(architecture), architecture, **options)

    return folder


@pytest.fixture(scope="session")
def vision_checkpoint(tmp_path_factory):
    """`vision_checkpoint(family)` gives the folder of a random checkpoint that sees, made once."""
    from tests.tiny_vision import make_vision_checkpoint

    return cache(lambda family="idefics3": make_vision_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def ray_cluster():
    """One private Ray for the whole run. Gives its address, for subprocesses that should join it."""
    import ray

    from draftline.actors.cluster import ray_session

    # Workers import the tests' engines by module name.
    workers = {"env_vars": {"PYTHONPATH": str(Path(__file__).parent.parent), **FAKE_AWS}}
    with ray_session("local", num_cpus=4, num_gpus=0, runtime_env=workers):
        yield ray.get_runtime_context().gcs_address


@pytest.fixture(scope="session", autouse=True)
def _accurate_oracle():
    """PyTorch's first call of each of these can be inexact if several threads make it (pytorch/pytorch#188792)."""
    if not (torch := sys.modules.get("torch")):  # no collected test needs it
        return
    for function in (torch.cos, torch.sin, torch.exp, torch.log, torch.sqrt, torch.tanh):
        function(torch.ones(1))
