"""Every settings file that we ship loads, those inside the cluster manifests too."""

import json
import re
from importlib import import_module, resources
from pathlib import Path

import jsonschema
import pytest
import yaml

from draftline import JobConfig

ROOT = Path(__file__).parent.parent


def manifest(name):
    return {document["kind"]: document for document in yaml.safe_load_all((ROOT / "infra" / name).read_text())}


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_example_loads(path):
    assert JobConfig.from_yaml(path).model.name


def test_the_examples_that_the_docs_name_exist():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "infra").glob("*.yaml")]
    named = {name for page in pages for name in re.findall(r"\b(?:configs|infra)/\w+\.yaml", page.read_text())}
    assert named >= {"configs/s3.yaml", "infra/rayjob.yaml"}
    assert [name for name in named if not (ROOT / name).is_file()] == []


def test_the_rayjob_runs_the_settings_that_it_mounts():
    documents = manifest("rayjob.yaml")
    [(name, text)] = documents["ConfigMap"]["data"].items()
    config, spec = JobConfig.parse(yaml.safe_load(text)), documents["RayJob"]["spec"]
    head = spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]
    assert head["volumes"][0]["configMap"]["name"] == documents["ConfigMap"]["metadata"]["name"]
    assert spec["entrypoint"] == f"draftline run {head['containers'][0]['volumeMounts'][0]['mountPath']}/{name}"
    assert config.cluster.actors == spec["rayClusterSpec"]["workerGroupSpecs"][0]["maxReplicas"]


def test_the_rayservice_names_the_builder_and_settings_that_load():
    from ray.serve.schema import ServeDeploySchema

    spec = manifest("rayservice.yaml")["RayService"]["spec"]
    [application] = ServeDeploySchema.model_validate(yaml.safe_load(spec["serveConfigV2"])).applications
    module, builder = application.import_path.split(":")
    assert callable(getattr(import_module(module), builder))
    most = spec["rayClusterConfig"]["workerGroupSpecs"][0]["maxReplicas"]
    assert JobConfig.parse(application.args).serve.autoscaling.max_replicas == most


def test_the_manifests_name_the_ray_of_the_image():
    [pinned] = re.findall(r"^ray==(.+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    assert manifest("rayjob.yaml")["RayJob"]["spec"]["rayClusterSpec"]["rayVersion"] == pinned
    assert manifest("rayservice.yaml")["RayService"]["spec"]["rayClusterConfig"]["rayVersion"] == pinned


def test_the_launcher_file_fits_rays_schema():
    schema = json.loads(resources.files("ray").joinpath("autoscaler/ray-schema.json").read_text())
    jsonschema.validate(yaml.safe_load((ROOT / "infra/cluster.yaml").read_text()), schema)
