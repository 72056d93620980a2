"""A model hub on loopback that sends large files on to a second server, as the real one does."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote, urlsplit

PAGE = 4  # entries in one page of a listing


def is_large(name):
    return name.endswith((".gguf", ".safetensors"))


def git_hash(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def blob_hash(name, content):
    return hashlib.sha256(content).hexdigest() if is_large(name) else git_hash(content)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, status, body=b"", headers=None, cut=None):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def do_GET(self):
        hub = self.server.hub
        url = urlsplit(self.path)
        path = unquote(url.path)
        at_hub = self.server is hub.servers[0]
        hub.tokens_seen["hub" if at_hub else "store"].add(self.headers["Authorization"])
        if not at_hub:
            self.send_file(path[1:])
        elif hub.refusals:
            status, headers = hub.refusals.pop(0)
            self.reply(status, headers=headers)
        elif self.headers["Authorization"] == "Bearer expired":
            self.reply(401)
        elif hub.status or hub.repository not in path:
            self.reply(hub.status or 404)
        elif "/tree/" in path:
            self.send_listing(path, int(parse_qs(url.query).get("cursor", ["0"])[0]))
        elif path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in hub.files]
            self.reply(200, json.dumps({"id": hub.repository, "sha": hub.commit, "siblings": siblings}).encode())
        elif is_large(name := re.sub(".*/resolve/[^/]+/", "", path)):
            linked = {"X-Linked-Etag": blob_hash(name, hub.files[name]), "X-Linked-Size": len(hub.files[name])}
            self.reply(302, headers={"Location": f"{hub.urls[1]}/{quote(name)}", "X-Repo-Commit": hub.commit} | linked)
        else:
            self.send_file(name)

    do_HEAD = do_GET

    def send_listing(self, path, start):
        hub = self.server.hub
        entries = [{"type": "directory", "path": "empty", "oid": "0" * 40, "size": 0}]
        for name, content in hub.files.items():
            entries.append({"type": "file", "path": name, "oid": git_hash(content), "size": len(content)})
            if is_large(name):
                oid = hub.listed_hash or blob_hash(name, content)
                entries[-1]["lfs"] = {"oid": oid, "size": hub.listed_size or len(content), "pointerSize": 134}
        more = start + PAGE < len(entries)
        link = {"Link": f'<{hub.urls[0]}{path}?cursor={start + PAGE}>; rel="next"'} if more else {}
        self.reply(200, json.dumps(entries[start : start + PAGE]).encode(), link)

    def send_file(self, name):
        hub = self.server.hub
        hub.ranges_seen.append(self.headers["Range"])
        start = int(self.headers["Range"][6:].partition("-")[0]) if self.headers["Range"] and hub.ranges else 0
        headers = {"ETag": f'"{blob_hash(name, hub.files[name])}"', "X-Repo-Commit": hub.commit}
        if self.command == "GET":
            hub.downloads.append((name, start))
            hub.before_download()
        body = hub.damage(hub.files[name])[start:]
        self.reply(206 if start else 200, body, headers, hub.cuts.pop(0) if hub.cuts else None)


class MockHub:
    repository = "owner/model"

    def __init__(self):
        self.files = {}
        self.commit = "a" * 40
        # Faults.
        self.status = None  # of every answer
        self.refusals = []  # the status and headers of the next answers
        self.listed_hash = None
        self.listed_size = None
        self.ranges = True
        self.cuts = []  # after how many bytes each of the next downloads breaks off
        self.damage = lambda content: content
        self.before_download = lambda: None
        # What happened.
        self.downloads = []  # (name, first byte)
        self.ranges_seen = []
        self.tokens_seen = {"hub": set(), "store": set()}

        self.servers = [ThreadingHTTPServer(("127.0.0.1", 0), Handler) for _ in range(2)]
        self.urls = [f"http://127.0.0.1:{server.server_port}" for server in self.servers]
        for server in self.servers:
            server.hub = self
            threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        for server in self.servers:
            server.shutdown()
            server.server_close()
