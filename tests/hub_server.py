"""A loopback mock of the Hugging Face Hub endpoints that upload and download a model."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

COMMIT = "1" * 40


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.private = {}
        self.files = {}
        self.blobs = {}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def read_body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_PUT(self):
        self.server.blobs[self.path[1:]] = self.read_body()
        self.send_reply({})

    def do_POST(self):
        hub = self.server
        body = self.read_body()
        path = urlsplit(self.path).path
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            status = 409 if repo in hub.private else 200
            hub.private.setdefault(repo, request.get("private") or request.get("visibility") == "private")
            return self.send_reply({"url": f"{hub.address}/{repo}"}, status)
        if path.endswith("/preupload/main"):
            names = [file["path"] for file in json.loads(body)["files"]]
            modes = {name: "lfs" if name.endswith(".safetensors") else "regular" for name in names}
            return self.send_reply(
                {"files": [{"path": n, "uploadMode": m, "shouldIgnore": False} for n, m in modes.items()]}
            )
        if path.endswith("/objects/batch"):
            objects = json.loads(body)["objects"]
            return self.send_reply(
                {"objects": [o | {"actions": {"upload": {"href": f"{hub.address}/{o['oid']}"}}} for o in objects]}
            )
        if match := re.fullmatch(r"/api/models/(.+)/commit/main", path):
            for value in (json.loads(line)["value"] for line in body.splitlines()[1:]):
                content = hub.blobs[value["oid"]] if "oid" in value else base64.b64decode(value["content"])
                hub.files.setdefault(match[1], {})[value["path"]] = content
            return self.send_reply({"commitUrl": f"{hub.address}/{match[1]}/commit/{COMMIT}", "commitOid": COMMIT})
        return self.send_reply({})

    def do_GET(self):
        hub = self.server
        path = urlsplit(self.path).path
        if (match := re.fullmatch(r"/api/models/([^/]+/[^/]+)", path)) and match[1] in hub.private:
            return self.send_reply({"id": match[1], "private": hub.private[match[1]], "sha": COMMIT})
        match = re.fullmatch(r"/(.+)/resolve/[^/]+/(.+)", path)
        if not match or match[2] not in hub.files.get(match[1], {}):
            return self.send_reply({}, 404, X_Error_Code="RepoNotFound")
        content = hub.files[match[1]][match[2]]
        return self.send_reply(content, ETag=hashlib.sha256(content).hexdigest(), X_Repo_Commit=COMMIT)

    do_HEAD = do_GET
