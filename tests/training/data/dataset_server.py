"""A stand-in for the Hub on loopback that serves one data set to the real clients."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from tests.loopback import serving

REPO = "baker/orders"


class DatasetHub(ThreadingHTTPServer):
    def __init__(self, commits, refs):
        """`commits` gives the files of each commit, and `refs` the commit of each branch."""
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = commits, refs
        self.fetched = set()


def serving_dataset(commits, refs):
    return serving(DatasetHub(commits, refs))


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        url = urlsplit(self.path)
        route = re.fullmatch(
            rf"(?:/api)?/datasets/{REPO}(?:/([\w-]+)/([^/]+)/?(.*))?", unquote(url.path)
        )
        if not route:
            return self.reply(404, headers={"X-Error-Code": "RepoNotFound"})
        action, revision, path = route.groups("")
        commit = self.server.refs.get(revision or "main", revision)
        if commit not in self.server.commits:
            return self.reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        files = self.server.commits[commit]
        if action == "resolve":
            return self.send_file(files, path, commit)
        if action == "tree":
            is_deep = "true" in url.query.lower().partition("recursive=")[2][:4]
            inside = re.escape(f"{path}/" if path else "") + (".+" if is_deep else "[^/]+")
            found = [entry for entry in entries(files) if re.fullmatch(inside, entry["path"])]
        elif action == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
            found = [entry for entry in entries(files) if entry["path"] in asked["paths"]]
        else:
            found = {"id": REPO, "sha": commit, "siblings": [{"rfilename": n} for n in files]}
        return self.reply(200, json.dumps(found).encode())

    do_GET = do_HEAD = do_POST = serve

    def send_file(self, files, path, commit):
        headers = {"X-Repo-Commit": commit}
        if path not in files:
            return self.reply(404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        self.server.fetched.add(path)
        headers["ETag"] = hashlib.sha1(files[path]).hexdigest()
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self.reply(206, files[path][int(span[1]) : int(span[2]) + 1], headers)
        return self.reply(200, files[path], headers)

    def reply(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ((headers or {}) | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def entries(files):
    folders = {name.rpartition("/")[0] for name in files} - {""}
    return [
        *({"type": "directory", "path": name, "oid": "0"} for name in sorted(folders)),
        *({"type": "file", "path": n, "size": len(body), "oid": "0"} for n, body in files.items()),
    ]
