"""A stand-in for the Hugging Face hub on loopback, with as much of its protocol as an upload by Git LFS needs."""

import base64
import hashlib
import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DROP = "drop"


@dataclass
class Repository:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0


class Hub(ThreadingHTTPServer):
    """`faults` maps a word of a path to what its next requests get: a status, or `DROP` for a cut connection."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories, self.blobs, self.faults, self.received = {}, {}, {}, []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = next((faults.pop(0) for word, faults in hub.faults.items() if word in path and faults), None)
        if fault == DROP:
            return
        status, answer = (
            (fault, {"error": "a planted fault"}) if fault else self._answer(hub, path.split("/")[1:], body)
        )
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_PUT = do_GET

    def _answer(self, hub, path, body):
        match path:
            case ["blob", oid]:
                hub.blobs[oid] = body
                hub.received.append(oid)
                return 200, {}
            case _ if self.headers.get("Authorization") != "Bearer hf_test":
                return 401, {"error": "Invalid credentials"}
            case ["api", "validate-yaml"]:
                return 200, {}
            case ["api", "repos", "create"]:
                given = json.loads(body)
                name = f"{given['organization']}/{given['name']}"
                status = 409 if name in hub.repositories else 200
                hub.repositories.setdefault(
                    name, Repository(given.get("private") or given.get("visibility") == "private")
                )
                return status, {"url": f"{hub.url}/datasets/{name}"}
            case ["datasets", _, _, "info", "lfs", "objects", "batch"]:
                wanted = json.loads(body)["objects"]
                for each in wanted:
                    if each["oid"] not in hub.blobs:
                        each["actions"] = {"upload": {"href": f"{hub.url}/blob/{each['oid']}"}}
                return 200, {"objects": wanted}
            case ["api", "datasets", owner, name, *action]:
                return 200, _act(hub, f"{owner}/{name}", action[0] if action else "info", body)
        return 404, {"error": f"no route for {path}"}


def _act(hub, name, action, body):
    repository = hub.repositories[name]
    if action == "tree":
        return [
            {"type": "file", "path": path, "size": len(data), "oid": "0"} for path, data in repository.files.items()
        ]
    if action == "preupload":
        return {"files": [_upload_mode(repository, each["path"]) for each in json.loads(body)["files"]]}
    if action == "commit":
        repository.commits += 1
        for line in map(json.loads, body.splitlines()[1:]):
            kind, value = line["key"], line["value"]
            if kind == "deletedFile":
                del repository.files[value["path"]]
            else:
                data = hub.blobs[value["oid"]] if kind == "lfsFile" else base64.b64decode(value["content"])
                repository.files[value["path"]] = data
        return {"commitUrl": f"{hub.url}/datasets/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
    return {"id": name, "private": repository.private, "sha": "0" * 40}


def _upload_mode(repository, path):
    is_large, data = path.endswith(".parquet"), repository.files.get(path)
    mode = {"path": path, "uploadMode": "lfs" if is_large else "regular", "shouldIgnore": False}
    if data is None:
        return mode
    digest = hashlib.sha256(data) if is_large else hashlib.sha1(b"blob %d\0%b" % (len(data), data))
    return mode | {"oid": digest.hexdigest()}
