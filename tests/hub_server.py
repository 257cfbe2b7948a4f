"""A stand-in for the Hugging Face Hub on loopback, which checks every byte that it is sent."""

import base64
import hashlib
import json
import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import yaml

from tests.loopback import serving

WRITER, READER, USER = "hf_dummywriter0000000000", "hf_dummyreader0000000000", "baker"
LICENSES = ["apache-2.0", "mit"]
LARGE = (".safetensors", ".gguf")


@dataclass
class Repo:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)
    commits: list[str] = field(default_factory=list)

    @property
    def head(self):
        return hashlib.sha1(repr(self.commits).encode()).hexdigest()


class Refusal(Exception):
    def __init__(self, status, message, code="", **content):
        self.status, self.code, self.content = status, code, {"error": message, **content}


class Hub(ThreadingHTTPServer):
    """`WRITER` may write under `USER`; `READER` may only read."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.blobs = {}
        self.requests = []
        self.commit_status = 200
        self.outages = {}  # the start of a request -> how many more times it gets an error page

    def host(self, name, folder):
        """Offer the files of `folder` as a public model."""
        self.repos[name] = Repo(False, {path.name: path.read_bytes() for path in folder.iterdir()})

    def environment(self, token=WRITER):
        """It takes large files by Git LFS, and has no Xet storage."""
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": token, "HF_HUB_DISABLE_XET": "1"}


def running_hub():
    return serving(Hub())


@contextmanager
def hub_in_use(monkeypatch):
    """This process's client talks to it as `WRITER`, and does not wait between tries."""
    with running_hub() as hub:
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setattr("fournee.training.network.retries.WAITS", (0, 0))
        monkeypatch.setenv("HF_TOKEN", WRITER)
        yield hub


class Handler(BaseHTTPRequestHandler):
    ROUTES = {
        r"GET /api/whoami-v2": "whoami",
        r"POST /api/repos/create": "create",
        r"POST /api/validate-yaml": "validate",
        r"GET /api/models/([^/]+/[^/]+)": "info",
        r"GET /api/models/([^/]+/[^/]+)/revision/\w+": "info",
        r"GET /api/models/([^/]+/[^/]+)/refs": "refs",
        r"GET /api/models/([^/]+/[^/]+)/tree/\w+(/.*)?": "tree",
        r"(?:GET|HEAD) /([^/]+/[^/]+)/resolve/\w+/(.+)": "download",
        r"GET /api/models/([^/]+/[^/]+)/auth-check/write": "may_write",
        r"POST /api/models/([^/]+/[^/]+)/preupload/main": "preupload",
        r"POST /([^/]+/[^/]+)\.git/info/lfs/objects/batch": "batch",
        r"PUT /blobs/(\w+)": "store",
        r"POST /blobs/verify": "verify",
        r"POST /api/models/([^/]+/[^/]+)/commit/main": "commit",
    }

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = f"{self.command} {self.path.partition('?')[0]}"
        self.server.requests.append(request)
        self.extra_headers = {}
        for start, left in self.server.outages.items():
            if left and request.startswith(start):
                self.server.outages[start] -= 1
                return self.send_error(503)
        try:
            return self.reply(200, self.route(request))
        except Refusal as refusal:
            return self.reply(refusal.status, refusal.content, refusal.code)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def route(self, request):
        for pattern, name in self.ROUTES.items():
            if match := re.fullmatch(pattern, request):
                return getattr(self, name)(*match.groups())
        raise Refusal(404, f"the stand-in has no {request}")

    def reply(self, status, content, code=""):
        is_file = isinstance(content, bytes)
        body = content if is_file else json.dumps({} if content is None else content).encode()
        self.send_response(status)
        for header in self.extra_headers.items():
            self.send_header(*header)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass

    def token(self):
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in (WRITER, READER):
            raise Refusal(401, "Invalid credentials in Authorization header")
        return token

    def require_writer(self, name):
        if self.token() != WRITER or not name.startswith(f"{USER}/"):
            raise Refusal(403, f"You don't have the rights to write to {name}")

    def repo(self, name):
        if name not in self.server.repos:
            raise Refusal(404, "Repository not found", "RepoNotFound")
        return self.server.repos[name]

    def whoami(self):
        role = "write" if self.token() == WRITER else "read"
        return {"name": USER, "type": "user", "orgs": [], "auth": {"accessToken": {"role": role}}}

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        self.require_writer(name)
        if name in self.server.repos:
            raise Refusal(
                409, "You already created this model repo", url=f"{self.server.url}/{name}"
            )
        self.server.repos[name] = Repo(private=asked.get("visibility") == "private")
        return {"url": f"{self.server.url}/{name}"}

    def validate(self):
        front = re.match(r"---\n(.*?)\n---\n", json.loads(self.body)["content"], re.DOTALL)
        if not front or not isinstance(yaml.safe_load(front[1]), dict):
            raise Refusal(400, "The card has no metadata")
        if yaml.safe_load(front[1]).get("license", "mit") not in LICENSES:
            message = f'"license" must be one of {LICENSES}'
            raise Refusal(400, message, errors=[{"message": message}])
        return {"errors": [], "warnings": []}

    def info(self, name):
        repo = self.repo(name)
        siblings = [{"rfilename": path} for path in repo.files]
        return {"id": name, "private": repo.private, "sha": repo.head, "siblings": siblings}

    def refs(self, name):
        return {"branches": [{"name": "main", "targetCommit": self.repo(name).head}]}

    def tree(self, name, folder):
        if folder:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        return [
            {"type": "file", "path": path, "size": len(file), "oid": hashlib.sha1(file).hexdigest()}
            for path, file in self.repo(name).files.items()
        ]

    def download(self, name, path):
        repo = self.repo(name)
        self.extra_headers["X-Repo-Commit"] = repo.head
        if path not in repo.files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        self.extra_headers["ETag"] = f'"{hashlib.sha1(repo.files[path]).hexdigest()}"'
        return repo.files[path]

    def may_write(self, name):
        self.repo(name)
        self.require_writer(name)

    def preupload(self, name):
        self.may_write(name)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith(LARGE) else "regular" for path in paths}
        return {
            "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]
        }

    def batch(self, name):
        self.may_write(name)
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            if blob["oid"] not in self.server.blobs:
                blob["actions"] = {
                    "upload": {"href": f"{self.server.url}/blobs/{blob['oid']}"},
                    "verify": {"href": f"{self.server.url}/blobs/verify"},
                }
        return {"transfer": "basic", "objects": objects}

    def store(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400, "The bytes do not have the announced checksum")
        self.server.blobs[oid] = self.body

    def verify(self):
        self.blob(json.loads(self.body))

    def blob(self, announced):
        blob = self.server.blobs.get(announced["oid"])
        if blob is None or len(blob) != announced["size"]:
            raise Refusal(400, "No blob of that checksum and size was uploaded")
        return blob

    def commit(self, name):
        self.may_write(name)
        if self.server.commit_status != 200:
            raise Refusal(self.server.commit_status, "The commit was refused")
        repo = self.repo(name)
        header, *changes = map(json.loads, self.body.splitlines())
        files = dict(repo.files)
        for change in changes:
            kind, file = change["key"], change["value"]
            if kind == "deletedFile":
                del files[file["path"]]
            elif kind == "lfsFile":
                files[file["path"]] = self.blob(file)
            else:
                files[file["path"]] = base64.b64decode(file["content"])
        repo.files = files
        repo.commits.append(header["value"]["summary"])
        return {"commitUrl": f"{self.server.url}/{name}/commit/{repo.head}", "commitOid": repo.head}
