"""A stand-in for the Hub on loopback: the calls that `huggingface_hub` makes to create, upload and download."""

import base64
import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from fnmatch import fnmatch
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

import yaml

USER, WRITER, READER = "owner", "hf_standInWriter", "hf_standInReader"
DROP = "drop"  # as a fault: do what was asked, and hang up without an answer
_REPO = r"([^/]+/[^/]+)"


class Reply(NamedTuple):
    """As a fault: this answer. A body that is text is sent as a page, as a proxy does."""

    status: int
    body: dict | str
    headers: dict = {}


QUOTA = Reply(403, {"error": "Private repository storage limit reached"})
BAD_GATEWAY = Reply(502, "<html><h1>502 Bad Gateway</h1></html>")


class Refusal(Exception):
    """Its arguments are a status and an error code."""


def digest(content):
    return hashlib.sha1(content).hexdigest()


def is_large(path):
    return path.endswith((".safetensors", ".png"))


@dataclass
class Repo:
    private: bool = False
    branches: dict = field(default_factory=lambda: {"main": {}})
    pulls: list = field(default_factory=list)  # their titles. The first is the branch refs/pr/1.
    commits: int = 0

    def at(self, revision):
        """The commit id and the files."""
        for name, files in self.branches.items():
            if revision in (name, sha := digest(repr(sorted((n, digest(c)) for n, c in files.items())).encode())):
                return sha, files
        raise Refusal(404, "RevisionNotFound")


class Hub(ThreadingHTTPServer):
    """`faults` maps the name of a call to what its next requests get: statuses, `Reply`s or `DROP`.

    Xet storage takes chunks and does not put them together, so such a file holds only its hash.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.faults, self.calls = {}, {}, {}, []
        self.loses = set()  # files that a commit drops without a word
        self.serves_xet = False  # whether weights are downloaded through Xet
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def files(self, repo_id, branch="main"):
        return self.repos[repo_id].branches[branch]

    def host(self, repo_id, folder):
        self.repos[repo_id] = Repo(branches={"main": {file.name: file.read_bytes() for file in folder.iterdir()}})


class Handler(BaseHTTPRequestHandler):
    ROUTES = {
        "create": "/api/repos/create",
        "validate": "/api/validate-yaml",
        "authorise": f"/api/models/{_REPO}/auth-check/write",
        "branch": f"/api/models/{_REPO}/branch/([^/]+)",
        "preupload": f"/api/models/{_REPO}/preupload/([^/]+)",
        "commit": f"/api/models/{_REPO}/commit/([^/]+)",
        "xet_token": f"/api/models/{_REPO}/xet-(read|write)-token/[^/]+",
        "xet_chunks": "/xet/v1/xorbs/.+",
        "xet_index": "/xet/v2/shards",
        "xet_download": "/xet/v./reconstructions/.+",
        "tree": f"/api/models/{_REPO}/tree/([^/]+)(?:/(.+))?",
        "discussions": f"/api/models/{_REPO}/discussions",
        "info": f"/api/models/{_REPO}(?:/revision/([^/]+))?",
        "batch": rf"/{_REPO}\.git/info/lfs/objects/batch",
        "store": "/storage/([0-9a-f]+)",
        "resolve": f"/{_REPO}/resolve/([^/]+)/(.+)",
    }

    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        self.extra, path = {}, urlsplit(self.path).path
        try:
            found = [(name, match) for name, route in self.ROUTES.items() if (match := re.fullmatch(route, path))]
            if not found:
                raise Refusal(404, "NoSuchCall")
            name, match = found[0]
            self.server.calls.append(name)
            fault = (self.server.faults.get(name) or [None]).pop(0)
            if isinstance(fault, int):
                raise Refusal(fault, "Fault")
            reply = fault
            if not isinstance(fault, Reply):
                reply = getattr(self, name)(*(part and unquote(part) for part in match.groups()))
            if fault == DROP:
                return
        except Refusal as refusal:
            status, code = refusal.args
            reply = Reply(status, {"error": code}, {"X-Error-Code": code})
        status, content, headers = reply if isinstance(reply, Reply) else Reply(200, reply)
        if isinstance(content, str):
            content, headers = content.encode(), headers | {"Content-Type": "text/html"}
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for header in (self.extra | headers | {"Content-Length": str(len(content))}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def log_message(self, *arguments):
        """Silent: the tests read standard error."""

    def readable(self, repo_id):
        repo = self.server.repos.get(repo_id)
        if repo is None or (repo.private and self.token not in (WRITER, READER)):
            raise Refusal(401, "RepoNotFound")
        return repo

    def authorise(self, repo_id):
        if self.token != WRITER or not repo_id.startswith(f"{USER}/"):
            raise Refusal(403 if self.token in (WRITER, READER) else 401, "NotAllowed")
        return {}

    def create(self):
        request = json.loads(self.body)
        self.authorise(repo_id := f"{request['organization'] or USER}/{request['name']}")
        self.server.repos.setdefault(repo_id, Repo(request.get("visibility") == "private"))
        return {"url": f"{self.server.url}/{repo_id}"}

    def validate(self):
        metadata = yaml.load(json.loads(self.body)["content"].split("---")[1], yaml.BaseLoader)  # all is text
        languages = metadata.get("language", [])
        for language in [languages] if isinstance(languages, str) else languages:
            if not re.fullmatch("[a-z]{2,3}", language):
                return Reply(400, {"errors": [{"message": f'"language" with value "{language}" is not valid.'}]})
        return {}

    def xet_token(self, repo_id, access):
        (self.authorise if access == "write" else self.readable)(repo_id)
        url, end = f"{self.server.url}/xet", int(time.time()) + 3600
        self.extra |= {"X-Xet-Cas-Url": url, "X-Xet-Access-Token": "for-xet", "X-Xet-Token-Expiration": str(end)}
        return {"casUrl": url, "accessToken": "for-xet", "exp": end}

    def xet_chunks(self):
        return {"was_inserted": True}

    def xet_index(self):
        return {"type": "result", "result": 1}

    def branch(self, repo_id, name):
        self.authorise(repo_id)
        branches = self.readable(repo_id).branches
        if name in branches:
            raise Refusal(409, "Exists")
        branches[name] = dict(branches["main"])
        return {}

    def preupload(self, repo_id, revision):
        self.authorise(repo_id)
        files = self.readable(repo_id).at(revision)[1]
        rules = files.get(".gitignore", b"").decode().split()
        return {
            "files": [
                {
                    "path": (path := file["path"]),
                    "uploadMode": "lfs" if is_large(path) else "regular",
                    "shouldIgnore": any(fnmatch(path, rule) for rule in rules),
                    "oid": self.oid(path, files[path]) if path in files else None,
                }
                for file in json.loads(self.body)["files"]
            ]
        }

    def oid(self, path, content):
        if not is_large(path):
            return digest(b"blob %d\0%b" % (len(content), content))
        return content.decode() if re.fullmatch(b"[0-9a-f]{64}", content) else hashlib.sha256(content).hexdigest()

    def batch(self, repo_id):
        self.authorise(repo_id)
        objects = json.loads(self.body)["objects"]
        for entry in objects:
            if entry["oid"] not in self.server.blobs:
                entry["actions"] = {"upload": {"href": f"{self.server.url}/storage/{entry['oid']}"}}
        return {"objects": objects}

    def store(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400, "Corrupt")
        self.server.blobs[oid] = self.body
        return {}

    def commit(self, repo_id, revision):
        self.authorise(repo_id)
        repo = self.readable(repo_id)
        files, (header, *lines) = repo.at(revision)[1], map(json.loads, self.body.splitlines())
        repo.commits += 1
        if "create_pr=1" in self.path:
            repo.pulls.append(header["value"]["summary"])
            files = repo.branches[revision := f"refs/pr/{len(repo.pulls)}"] = dict(files)
        for line in lines:
            kind, value = line["key"], line["value"]
            if value["path"] in self.server.loses:
                continue
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                through_xet = "xet_index" in self.server.calls
                files[value["path"]] = value["oid"].encode() if through_xet else self.server.blobs[value["oid"]]
            elif kind == "deletedFile" and files.pop(value["path"], None) is None:
                raise Refusal(404, "EntryNotFound")
        sha = repo.at(revision)[0]
        url = f"{self.server.url}/{repo_id}"
        pull = f"{url}/discussions/{len(repo.pulls)}"
        return {"commitUrl": f"{url}/commit/{sha}", "commitOid": sha, "pullRequestUrl": pull}

    def discussions(self, repo_id):
        shared = {"status": "open", "isPullRequest": True, "createdAt": "2025-01-01T00:00:00.000Z"}
        shared |= {"repo": {"name": repo_id, "type": "model"}}
        pulls = [shared | {"num": n, "title": title} for n, title in enumerate(self.readable(repo_id).pulls, 1)]
        return {"count": len(pulls), "start": 0, "discussions": pulls}

    def tree(self, repo_id, revision, folder):
        files = self.readable(repo_id).at(revision)[1]
        names = [name for name in files if not folder or name.startswith(f"{folder}/")]
        if folder and not names:
            raise Refusal(404, "EntryNotFound")
        entries = [{"type": "file", "path": n, "size": len(files[n]), "oid": self.oid(n, files[n])} for n in names]
        return [e | {"lfs": e | {"pointerSize": 130}} if is_large(e["path"]) else e for e in entries]

    def info(self, repo_id, revision):
        repo = self.readable(repo_id)
        return {"id": repo_id, "sha": repo.at(revision or "main")[0], "private": repo.private}

    def resolve(self, repo_id, revision, path):
        self.extra["X-Repo-Commit"], files = self.readable(repo_id).at(revision)
        if path not in files:
            raise Refusal(404, "EntryNotFound")
        self.extra["ETag"] = f'"{digest(files[path])}"'
        if self.server.serves_xet and path.endswith(".safetensors"):
            self.extra["X-Xet-Hash"] = hashlib.sha256(files[path]).hexdigest()
            self.extra["X-Xet-Refresh-Route"] = f"{self.server.url}/api/models/{repo_id}/xet-read-token/{revision}"
        return files[path]
