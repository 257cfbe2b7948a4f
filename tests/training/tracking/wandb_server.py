"""A stand-in for the few requests with which W&B's client opens a run."""

import gzip
import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class WandbServer(ThreadingHTTPServer):
    """Its user has deleted the first run that it is asked for."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.deleted, self.opened, self.streamed = None, set(), b""


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        if self.path.endswith("file_stream"):
            self.server.streamed += body
        asked = json.loads(body) if self.path == "/graphql" else {}
        if "upsertBucket" not in asked.get("query", ""):
            files = {"runID": "1", "uploadHeaders": [], "files": []}
            known = {"viewer": {"id": "1", "entity": "baker"}, "createRunFiles": files}
            return self.reply(200, {"data": known})
        name = asked["variables"].get("name") or asked["variables"]["id"]
        self.server.deleted = self.server.deleted or name
        if name == self.server.deleted:
            refusal = f"run {name} was previously created and deleted; try a new run id"
            return self.reply(409, {"errors": [{"message": refusal}]})
        self.server.opened.add(name)
        project = {"id": "1", "name": "fournee", "entity": {"id": "1", "name": "baker"}}
        run = {"id": name, "name": name, "displayName": name, "project": project}
        return self.reply(200, {"data": {"upsertBucket": {"bucket": run, "inserted": True}}})

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *_):
        pass
