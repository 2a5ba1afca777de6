"""Check the KubeRay manifests in this folder against KubeRay's custom resource definitions.

    python infra/validate.py FOLDER

FOLDER holds ray.io_rayjobs.yaml and ray.io_rayservices.yaml, plain or gzipped, from KubeRay's
ray-operator/config/crd/bases.
"""

import argparse
import gzip
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from jsonschema import Draft4Validator

MANIFESTS = {"RayJob": "rayjob.yaml", "RayService": "rayservice.yaml"}


def read_definition(folder: Path, kind: str) -> dict[str, Any]:
    plain = folder / f"ray.io_{kind.lower()}s.yaml"
    zipped = plain.with_suffix(".yaml.gz")
    if not (plain.is_file() or zipped.is_file()):
        sys.exit(f"{folder} holds neither {plain.name} nor {zipped.name}")
    text = plain.read_bytes() if plain.is_file() else gzip.decompress(zipped.read_bytes())
    return yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))


def close(schema: dict[str, Any]) -> dict[str, Any]:
    """Forbid unknown fields, as `kubectl apply` does. A definition leaves that unsaid."""
    closed = dict(schema)
    if "properties" in schema:
        closed["properties"] = {name: close(child) for name, child in schema["properties"].items()}
        closed.setdefault("additionalProperties", schema.get("x-kubernetes-preserve-unknown-fields", False))
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            closed[key] = close(schema[key])
    return closed


def problems(resource: dict[str, Any], definition: dict[str, Any]) -> Iterator[str]:
    group = definition["spec"]["group"]
    schemas = {f"{group}/{version['name']}": version["schema"] for version in definition["spec"]["versions"]}
    if resource["apiVersion"] not in schemas:
        yield f"apiVersion must be one of {', '.join(schemas)}"
        return
    for error in Draft4Validator(close(schemas[resource["apiVersion"]]["openAPIV3Schema"])).iter_errors(resource):
        yield f"{error.json_path}: {error.message}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    failed = False
    for kind, name in MANIFESTS.items():
        documents = yaml.safe_load_all(Path(__file__).with_name(name).read_bytes())
        [resource] = [document for document in documents if document["kind"] == kind]
        found = list(problems(resource, read_definition(folder, kind)))
        print("\n".join(f"{name}: {line}" for line in found or [f"a valid {kind}"]))
        failed |= bool(found)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
