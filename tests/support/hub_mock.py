"""The parts of the Hub and Endpoints APIs that deploying uses, as their client expects them."""

import base64
import hashlib
import json
import re

TOKEN = "hf_" + "t" * 34
NOW = "2026-08-01T12:00:00.000Z"


class HubMock:
    """`starts` are the states that an endpoint goes through after a change, one for each look at it."""

    def __init__(self):
        self.url = ""
        self.seen = []
        self.repos = {}  # name -> {"private", "commits": [(id, {path: bytes}), …]}
        self.endpoints = {}
        self.starts = ["initializing", "running"]
        self.refusals = {}  # (method, end of a path) -> (status, message)
        self._coming = []
        repo, endpoint = r"/api/models/([^/]+/[^/]+)", r"/v2/endpoint/([^/]+/[^/]+)"
        self._routes = [
            ("GET", "/api/whoami-v2", lambda _: {"type": "user", "name": "robin"}),
            ("POST", "/api/validate-yaml", lambda _: {}),
            ("POST", "/api/repos/create", self._create_repo),
            ("GET", f"{repo}(?:/revision/main)?", self._repo_info),
            ("GET", rf"{repo}/tree/(\w+)", self._tree),
            ("GET", f"{repo}/commits/main", self._commits),
            ("POST", f"{repo}/preupload/main", self._preupload),
            ("POST", f"{repo}/commit/main", self._commit),
            ("GET", "/v2/compute/[^/]+", self._hardware),
            ("POST", "/v2/endpoint/([^/]+)", self._create),
            ("GET", endpoint, self._look),
            ("PUT", endpoint, self._update),
            ("POST", f"{endpoint}/pause", lambda _, name: self._enter(name, "paused")),
            ("POST", f"{endpoint}/resume", lambda _, name: self._enter(name, "pending", self.starts)),
            ("DELETE", endpoint, lambda _, name: self.endpoints.pop(name)),
            ("POST", "/bot", lambda _: [{"generated_text": "Hello from the endpoint."}]),
        ]

    def __call__(self, seen):
        self.seen.append(seen)
        if seen.headers["Authorization"] != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials in Authorization header"}
        for (method, ending), (status, message) in self.refusals.items():
            if seen.method == method and seen.path.endswith(ending):
                return status, {"error": message}
        for method, pattern, answer in self._routes:
            if method == seen.method and (match := re.fullmatch(pattern, seen.path)):
                try:
                    result = answer(seen, *match.groups())
                except KeyError:
                    kind = {"X-Error-Code": "RepoNotFound"} if seen.path.startswith("/api") else {}
                    return 404, {"error": "Not found"}, kind
                return result if isinstance(result, tuple) else (200, result)
        return 404, {"error": "No such route"}

    def changes(self):
        """The requests that could have changed anything, bar a repeated `create_repo`."""
        reads = ("/validate-yaml", "/preupload/main", "/bot", "/repos/create")
        return [(s.method, s.path) for s in self.seen if s.method != "GET" and not s.path.endswith(reads)]

    def add_repo(self, name, private=True, files=None):
        self.repos[name] = {
            "private": private,
            "commits": [("0" * 40, {".gitattributes": b""} | (files or {}))],
        }

    def head(self, name):
        return self.repos[name]["commits"][-1]

    def _create_repo(self, seen):
        name = "{organization}/{name}".format(**seen.json)
        known = name in self.repos
        if not known:
            self.add_repo(name, bool(seen.json.get("private")) or seen.json.get("visibility") == "private")
        return 409 if known else 200, {"url": f"{self.url}/{name}"}

    def _repo_info(self, _, name):
        commit, files = self.head(name)
        siblings = [{"rfilename": path} for path in files]
        return {"id": name, "sha": commit, "private": self.repos[name]["private"], "siblings": siblings}

    def _tree(self, _, name, revision):
        files = self.head(name)[1] if revision == "main" else dict(self.repos[name]["commits"])[revision]
        return [
            {"type": "file", "path": p, "size": len(data), "oid": _oid(data)} for p, data in files.items()
        ]

    def _commits(self, _, name):
        entry = {"authors": [], "date": NOW, "title": "A commit", "message": ""}
        return [entry | {"id": commit} for commit, _ in reversed(self.repos[name]["commits"])]

    def _preupload(self, seen, name):
        held = {path: _oid(data) for path, data in self.head(name)[1].items()}
        mode = {"uploadMode": "regular", "shouldIgnore": False}
        return {"files": [mode | {"path": f["path"], "oid": held.get(f["path"])} for f in seen.json["files"]]}

    def _commit(self, seen, name):
        parent, files = self.head(name)[0], dict(self.head(name)[1])
        for line in map(json.loads, seen.body.splitlines()):
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = _oid(parent.encode() + seen.body)
        self.repos[name]["commits"].append((commit, files))
        return {"commitOid": commit, "commitUrl": f"{self.url}/{name}/commit/{commit}"}

    def _hardware(self, _):
        shared = {"accelerator": "gpu", "instanceSize": "x1", "architecture": "", "numAccelerators": 1}
        shared |= {
            "geoRegions": [],
            "reserved": False,
            "quota": {"maxAccelerators": 4, "usedAccelerators": 0},
        }
        offers = [
            ("nvidia-k80", 12, 0.1, True),
            ("nvidia-t4", 16, 0.55, False),
            ("nvidia-l4", 24, 0.8, False),
        ]
        keys = ("instanceType", "gpuMemoryGb", "pricePerHour", "deprecated")
        return {"computes": [shared | dict(zip(keys, offer, strict=True)) for offer in offers]}

    def _create(self, seen, namespace):
        name = f"{namespace}/{seen.json['name']}"
        if name in self.endpoints:
            return 409, {"error": "The endpoint already exists"}
        status = {"createdAt": NOW, "updatedAt": NOW}
        self.endpoints[name] = seen.json | {"healthRoute": "/health", "status": status}
        return self._enter(name, "pending", self.starts)

    def _update(self, seen, name):
        _merge(self.endpoints[name], seen.json)
        if self.endpoints[name]["status"]["state"] == "paused":
            return self.endpoints[name]
        return self._enter(name, "updating", self.starts)

    def _look(self, _, name):
        return self._enter(name, self._coming[0], self._coming[1:]) if self._coming else self.endpoints[name]

    def _enter(self, name, state, coming=()):
        self._coming = list(coming)
        error = f"Exit code 3\nValueError: no model for {TOKEN}" if "ailed" in state else None
        url = None if state == "pending" else f"{self.url}/bot"
        self.endpoints[name]["status"] |= {"state": state, "url": url, "errorMessage": error}
        return self.endpoints[name]


def _oid(data):
    """Git's name for a file's content."""
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def _merge(into, changes):
    for key, value in changes.items():
        if isinstance(value, dict) and key in into and key != "image":
            _merge(into[key], value)
        else:
            into[key] = value
