"""The cluster files agree with each other and with the code. Their schemas are checked in test_example_configs.py."""

import json
import re
from fnmatch import fnmatchcase
from pathlib import Path
from unittest import mock

import yaml
from ray.autoscaler._private.auth_token import AUTH_TOKEN_REMOTE_PATH
from ray.autoscaler._private.command_runner import DockerCommandRunner

from draftline import JobConfig
from draftline.endpoint.proxy import PROXY_ENVIRONMENT

ROOT = Path(__file__).parent.parent


def allows(policy, action, resource):
    statements = json.loads((ROOT / f"infra/iam/{policy}.json").read_text())["Statement"]
    return any(action in each["Action"] and fnmatchcase(resource, each["Resource"]) for each in statements)


def test_the_head_may_give_the_workers_their_profile():
    nodes = yaml.safe_load((ROOT / "infra/cluster.yaml").read_text())["available_node_types"]
    head, worker = (nodes[name]["node_config"]["IamInstanceProfile"]["Name"] for name in ("head", "gpu"))
    assert allows("autoscaler", "iam:PassRole", f"arn:aws:iam::123456789012:role/{worker}")
    assert all(f"`{name}`" in (ROOT / "docs/clusters.md").read_text() for name in (head, worker))


def test_the_bucket_policy_covers_the_example_job():
    config = JobConfig.from_yaml(ROOT / "configs/s3.yaml")
    source, output = (path.replace("s3://", "arn:aws:s3:::") for path in (config.input.paths[0], config.output.path))
    assert allows("bucket", "s3:ListBucket", output.partition("/")[0])
    assert allows("bucket", "s3:GetObject", f"{source}/a.jsonl")
    assert all(allows("bucket", f"s3:{verb}Object", f"{output}/part") for verb in ("Get", "Put", "Delete"))


def test_every_pod_of_the_endpoint_has_the_proxys_hook():
    cluster = yaml.safe_load((ROOT / "infra/rayservice.yaml").read_text())["spec"]["rayClusterConfig"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        [container] = group["template"]["spec"]["containers"]
        assert PROXY_ENVIRONMENT.items() <= {entry["name"]: entry.get("value") for entry in container["env"]}.items()


def test_the_launcher_mounts_the_token_in_the_home_of_the_images_user():
    dockerfile = (ROOT / "infra/Dockerfile").read_text().replace("\\\n", " ")
    environment = " ".join(re.findall(r"^ENV (.*)", dockerfile, re.MULTILINE)).split()
    [user] = re.findall(r"^USER (.*)", dockerfile, re.MULTILINE)

    def answer(command, **options):
        """What a new node says to the launcher."""
        return json.dumps(environment).encode() if ".Config.Env" in command else b"docker"

    node = mock.Mock(cluster_name="draftline", ssh_user="ubuntu", **{"run.side_effect": answer})
    with mock.patch("ray.autoscaler._private.command_runner.SSHCommandRunner", return_value=node):
        launcher = DockerCommandRunner(yaml.safe_load((ROOT / "infra/cluster.yaml").read_text())["docker"])
    launcher.run_init(as_head=True, file_mounts={AUTH_TOKEN_REMOTE_PATH: "token"}, sync_run_yet=True)
    [start] = [call.args[0] for call in node.run.call_args_list if call.args[0].startswith("docker run")]
    assert f":/home/{user}/.ray/auth_token " in start
