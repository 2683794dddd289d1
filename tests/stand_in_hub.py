"""A minimal Hugging Face Hub server on loopback, against which the real clients read and write."""

import base64
import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from xet_store import parse_shard_files, parse_xorb_chunks

TOKEN, USER = "hf_standin", "researcher"
# A pseudo status: close the connection without a response.
DROP_CONNECTION = 0
RATE_LIMIT_RESET_SECONDS = 137
_KNOWN_LICENSES = {"mit", "apache-2.0", "cc0-1.0", "cc-by-4.0", "cc-by-sa-4.0", "cc-by-nc-4.0"}
_REPO = r"([^/]+/[^/]+)"


@dataclass
class Repo:
    private: bool
    # Commit id -> {path: content}, oldest first.
    commits: dict = field(default_factory=dict)
    is_dataset: bool = True
    # The metadata of a gated repo is readable, and its files are not.
    gated: bool = False

    @property
    def head(self):
        return next(reversed(self.commits))

    def get_files(self, revision="main"):
        return self.commits[self.head if revision == "main" else revision]

    def commit(self, files):
        self.commits[hashlib.sha1(f"{id(self)}{time.time_ns()}".encode()).hexdigest()] = files
        return self.head


class HttpError(Exception):
    def __init__(self, status, code="", message="refused"):
        self.status, self.code, self.message = status, code, message


class StandInHub(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.xorbs, self.blobs, self.request_lock = {}, {}, threading.Lock()
        self.reset()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reset(self):
        self.repos, self.requests, self.xet = {}, [], False
        self.rate_limited = self.storage_full = False
        # Request index -> the HttpError to respond with.
        self.injected_errors = {}
        # Hooks that receive the repo, and may raise HttpError.
        self.before_commit = self.after_commit = lambda repo: None

    def create_repo(self, name, private=True, files=()):
        self.repos[name] = Repo(private)
        self.repos[name].commit({".gitattributes": b"", **dict(files)})
        return self.repos[name]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def dispatch_request(self):
        path = unquote(urlsplit(self.path).path)
        with self.server.request_lock:
            index = len(self.server.requests)
            self.server.requests.append((self.command, path))
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        while self.headers.get("Transfer-Encoding") == "chunked":
            size = int(self.rfile.readline(), 16)
            self.body += self.rfile.read(size + 2)[:size]
            if not size:
                break
        try:
            if injected_error := self.server.injected_errors.pop(index, None):
                raise injected_error
            if self.server.rate_limited:
                raise HttpError(429)
            for pattern, handler in _ROUTES:
                if match := re.fullmatch(pattern, path):
                    return handler(self, *match.groups())
            raise HttpError(404)
        except HttpError as error:
            if error.status == DROP_CONNECTION:
                self.close_connection = True
                return None
            headers = {"X-Error-Code": error.code, "X-Error-Message": error.message}
            return self.send_reply({"error": error.message}, error.status, headers)

    do_GET = do_HEAD = do_POST = do_PUT = dispatch_request

    def send_reply(self, content, status=200, headers=()):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        rate_limit = f'"api";r={0 if status == 429 else 999};t={RATE_LIMIT_RESET_SECONDS}'
        headers = {"Content-Length": len(body), "RateLimit": rate_limit, **dict(headers)}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def is_authenticated(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def get_repo(self, name, write=False):
        repo = self.server.repos.get(name)
        exists = repo is not None and repo.is_dataset == ("/datasets/" in self.path)
        if not exists or (repo.private and not self.is_authenticated()):
            # Without a valid token, a missing repo is indistinguishable from a private one.
            raise HttpError(404 if self.is_authenticated() else 401, "RepoNotFound")
        if repo.gated and "/resolve/" in self.path:
            raise HttpError(403 if self.is_authenticated() else 401, "GatedRepo")
        if write and not self.is_authenticated():
            raise HttpError(401)
        return repo

    def check_storage(self):
        if self.server.storage_full:
            raise HttpError(403, "StorageLimitReached", "Private repository storage limit reached")

    def handle_whoami(self):
        if not self.is_authenticated():
            raise HttpError(401)
        self.send_reply({"name": USER})

    def handle_create(self):
        payload = json.loads(self.body)
        name = f"{payload['organization']}/{payload['name']}"
        if not self.is_authenticated() or payload["organization"] != USER:
            raise HttpError(403 if self.is_authenticated() else 401)
        exists = name in self.server.repos
        if not exists:
            self.server.create_repo(name, _is_private_requested(payload)).is_dataset = (
                payload.get("type") == "dataset"
            )
        prefix = "datasets/" * (payload.get("type") == "dataset")
        self.send_reply({"url": f"{self.server.url}/{prefix}{name}"}, 409 if exists else 200)

    def handle_validate_yaml(self):
        match = re.search(r"^license: (\S+)$", json.loads(self.body)["content"], re.M)
        if match and match[1] not in _KNOWN_LICENSES:
            errors = [{"message": f'"license" must be one of {sorted(_KNOWN_LICENSES)}'}]
            return self.send_reply({"errors": errors}, 400)
        return self.send_reply({})

    def handle_settings(self, name):
        self.get_repo(name, write=True).private = _is_private_requested(json.loads(self.body))
        self.send_reply({})

    def handle_preupload(self, name):
        self.get_repo(name, write=True)
        payload = json.loads(self.body)
        binary_mode = "xet" if self.server.xet and payload.get("supportsXetUploadMode") else "lfs"
        paths = [file["path"] for file in payload["files"]]
        modes = {
            path: "regular" if path.endswith((".md", ".json")) else binary_mode for path in paths
        }
        files = [{"path": path, "uploadMode": modes[path], "shouldIgnore": False} for path in paths]
        self.send_reply({"files": files})

    def handle_lfs_batch(self, name):
        self.get_repo(name, write=True)
        self.check_storage()
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            if blob["oid"] not in self.server.blobs:
                blob["actions"] = {"upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"}}
        self.send_reply({"objects": objects})

    def handle_put_blob(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise HttpError(400)
        self.server.blobs[oid] = self.body
        self.send_reply({})

    def handle_xet_token(self, name):
        self.get_repo(name, write=True)
        self.check_storage()
        url, expiry = self.server.url, int(time.time()) + 3600
        headers = {
            "X-Xet-Cas-Url": url,
            "X-Xet-Access-Token": "t",
            "X-Xet-Token-Expiration": expiry,
        }
        self.send_reply({"casUrl": url, "accessToken": "t", "exp": expiry}, headers=headers)

    def handle_put_xorb(self, name):
        self.server.xorbs[name] = parse_xorb_chunks(self.body)
        self.send_reply({"was_inserted": True})

    def handle_put_shard(self):
        files = parse_shard_files(self.body, self.server.xorbs)
        # Older clients commit by SHA-256 instead of by Xet hash.
        self.server.blobs |= files | {
            hashlib.sha256(content).hexdigest(): content for content in files.values()
        }
        self.send_reply({"result": 1})

    def handle_commit(self, name):
        repo = self.get_repo(name, write=True)
        self.server.before_commit(repo)
        files = dict(repo.get_files())
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "header" and value.get("parentCommit", repo.head) != repo.head:
                raise HttpError(412)
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile" and files.pop(value["path"], None) is None:
                raise HttpError(404, "EntryNotFound")
        sha = repo.commit(files)
        self.server.after_commit(repo)
        url = f"{self.server.url}/datasets/{name}/commit/{sha}"
        self.send_reply({"commitOid": sha, "commitUrl": url})

    def handle_info(self, name, revision):
        repo = self.get_repo(name)
        sha = repo.head if revision in (None, "main") else revision
        siblings = [{"rfilename": path} for path in repo.get_files(sha)]
        self.send_reply({"id": name, "sha": sha, "private": repo.private, "siblings": siblings})

    def handle_tree(self, name, revision, directory):
        prefix, entries = f"{directory}/" if directory else "", {}
        for path, content in self.get_repo(name).get_files(revision).items():
            parts = path.split("/")
            for depth in (
                range(prefix.count("/") + 1, len(parts) + 1) if path.startswith(prefix) else ()
            ):
                kind = "file" if depth == len(parts) else "directory"
                entry = {"type": kind, "size": len(content), "oid": "0" * 40}
                entries["/".join(parts[:depth])] = entry
                if "recursive=true" not in self.path.lower():
                    break
        if not entries:
            raise HttpError(404, "EntryNotFound")
        self.send_reply([{"path": path, **entry} for path, entry in entries.items()])

    def handle_resolve(self, name, revision, path):
        repo = self.get_repo(name)
        if path not in repo.get_files(revision):
            raise HttpError(404, "EntryNotFound")
        content = repo.get_files(revision)[path]
        sha = repo.head if revision == "main" else revision
        etag = hashlib.sha256(f"{sha}/{path}".encode()).hexdigest()
        headers = {"ETag": f'"{etag}"', "X-Repo-Commit": sha, "Accept-Ranges": "bytes"}
        if byte_range := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, end = (
                int(byte_range[1]),
                min(int(byte_range[2] or len(content)), len(content) - 1),
            )
            headers["Content-Range"] = f"bytes {start}-{end}/{len(content)}"
            content = content[start : end + 1]
        self.send_reply(content, 206 if byte_range else 200, headers)


def _is_private_requested(payload):
    return payload.get("visibility") == "private" or bool(payload.get("private"))


_ROUTES = [
    (r"/api/whoami-v2", _Handler.handle_whoami),
    (r"/api/repos/create", _Handler.handle_create),
    (r"/api/validate-yaml", _Handler.handle_validate_yaml),
    (rf"/api/(?:dataset|model)s/{_REPO}/settings", _Handler.handle_settings),
    (rf"/api/(?:dataset|model)s/{_REPO}/preupload/[^/]+", _Handler.handle_preupload),
    (rf"/api/(?:dataset|model)s/{_REPO}/xet-write-token/[^/]+", _Handler.handle_xet_token),
    (rf"/api/(?:dataset|model)s/{_REPO}/commit/[^/]+", _Handler.handle_commit),
    (rf"/api/(?:dataset|model)s/{_REPO}/tree/([^/]+)(?:/(.*))?", _Handler.handle_tree),
    (rf"/api/(?:dataset|model)s/{_REPO}(?:/revision/([^/]+))?", _Handler.handle_info),
    (rf"(?:/datasets)?/{_REPO}\.git/info/lfs/objects/batch", _Handler.handle_lfs_batch),
    (rf"(?:/datasets)?/{_REPO}/resolve/([^/]+)/(.+)", _Handler.handle_resolve),
    (r"/blobs/(\w+)", _Handler.handle_put_blob),
    (r"/v1/xorbs/default/(\w+)", _Handler.handle_put_xorb),
    (r"/v1/shards", _Handler.handle_put_shard),
]
