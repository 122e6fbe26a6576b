"""A model hub on loopback, with a second server for large files as the real one has."""

import hashlib
import http.server
import json
import threading
import urllib.parse
from pathlib import PurePosixPath
from typing import NamedTuple


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(Seen(self.command, self.path, dict(self.headers)))
        self.server.answer(self)

    do_HEAD = do_GET

    def reply(self, status, headers=(), body=b"", cut_at=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut_at])

    def log_message(self, *arguments):
        pass


class Server(http.server.ThreadingHTTPServer):
    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.answer = answer
        self.seen = []
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class MockHub:
    """Serves the repository owner/model, which was once named old/name."""

    def __init__(self, files):
        self.files = files
        self.commit = "c0" * 20
        self.token = None
        # Statuses to answer with first, some with headers, and byte counts after which downloads break off.
        self.failures = []
        self.cuts = []
        self.ranges = True
        self.header_changes = {}
        # As some mirrors answer: 404 without a cause or a commit.
        self.bare_404 = False
        # What is sent in place of a file, under the file's own hash.
        self.damaged = {}
        self.hub = Server(self.answer)
        self.store = Server(lambda request: self.send(request, request.path[1:], {}))

    def close(self):
        self.hub.close()
        self.store.close()

    def variables(self, cache):
        return {"HF_ENDPOINT": self.hub.url, "HF_HUB_CACHE": str(cache), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}

    def answer(self, request):
        path = urllib.parse.urlsplit(request.path).path
        repository, _, rest = path[1:].partition("/resolve/")
        revision, _, name = rest.partition("/")
        if self.failures:
            failure = self.failures.pop(0)
            request.reply(*failure if isinstance(failure, tuple) else [failure])
        elif path.startswith("/api/models/owner/model/tree/"):
            self.list(request, path.rpartition("/")[2])
        elif repository == "old/name":
            request.reply(307, {"Location": f"/owner/model/resolve/{rest}"})
        elif repository != "owner/model":
            request.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            request.reply(401, {"X-Error-Code": "GatedRepo"})
        elif urllib.parse.unquote(revision) not in ["main", "refs/pr/1", self.commit]:
            request.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif name not in self.files:
            cause = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.commit}
            request.reply(404, {} if self.bare_404 else cause)
        else:
            self.describe(request, name)

    def list(self, request, folder):
        names = [name for name in self.files if name.startswith(folder + "/")]
        entries = [{"type": "file", "path": name, "size": len(self.files[name]), "oid": ""} for name in names]
        if entries:
            request.reply(200, body=json.dumps(entries).encode())
        else:
            request.reply(404, {} if self.bare_404 else {"X-Error-Code": "EntryNotFound"})

    def describe(self, request, name):
        content = self.files[name]
        headers = {"X-Repo-Commit": self.commit}
        if name.endswith(".safetensors"):
            linked = {
                "Location": f"http://localhost:{self.store.server_port}/{name}",
                "X-Linked-Etag": f'"{hashlib.sha256(content).hexdigest()}"',
                "X-Linked-Size": len(content),
            }
            request.reply(302, headers | linked | self.header_changes)
        else:
            in_git = hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()
            self.send(request, name, headers | {"ETag": f'"{in_git}"'} | self.header_changes)

    def send(self, request, name, headers):
        content = self.damaged.get(name, self.files[name])
        cut_at = self.cuts.pop(0) if self.cuts and request.server is self.store else None
        if self.ranges and request.headers["Range"]:
            start = int(request.headers["Range"].removeprefix("bytes=").rstrip("-"))
            span = {"Content-Range": f"bytes {start}-{len(content) - 1}/{len(content)}"}
            request.reply(206, headers | span, content[start:], cut_at)
        else:
            request.reply(200, headers, content, cut_at)


class MockDataset(MockHub):
    """Serves a data set, and lists its files a few at a time."""

    PAGE = 4

    def __init__(self, files, name="owner/rows"):
        super().__init__(files)
        self.name = name
        # The files of earlier commits.
        self.history = {}
        # "recursive" as the hub, or as some mirrors: "flat" for one folder at a time, or "none".
        self.tree = "recursive"

    def publish(self, files, commit):
        self.history[self.commit] = self.files
        self.files, self.commit = files, commit

    def downloads(self):
        """The names of the files that were fetched, once for each time."""
        paths = [seen.path for seen in self.hub.seen if seen.method == "GET" and "/resolve/" in seen.path]
        return sorted(urllib.parse.unquote(path.split("/", 6)[6]) for path in paths)

    def answer(self, request):
        url = urllib.parse.urlsplit(request.path)
        parts = [urllib.parse.unquote(part) for part in url.path.removeprefix("/api").split("/")]
        action, revision, name = parts[4], parts[5], "/".join(parts[6:])
        commit = self.commit if revision in ["main", "refs/convert/parquet"] else revision
        files = (self.history | {self.commit: self.files}).get(commit)
        if self.failures:
            request.reply(self.failures.pop(0))
        elif "/".join(parts[1:4]) != f"datasets/{self.name}":
            request.reply(401, {"X-Error-Code": "RepoNotFound"})
        elif self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            request.reply(401, {"X-Error-Code": "GatedRepo"})
        elif files is None:
            request.reply(404, {"X-Error-Code": "RevisionNotFound"})
        elif action == "revision":
            info = {"sha": commit, "siblings": [{"rfilename": path} for path in files]}
            request.reply(200, body=json.dumps(info).encode())
        elif action == "tree" and self.tree != "none":
            self.list_page(request, files, name, int(urllib.parse.parse_qs(url.query).get("cursor", [0])[0]))
        elif action == "resolve" and name in files:
            etag = hashlib.sha256(files[name]).hexdigest()
            request.reply(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, files[name])
        else:
            request.reply(
                404, {} if self.bare_404 else {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit}
            )

    def list_page(self, request, files, folder, start):
        folders = {str(parent) for path in files for parent in PurePosixPath(path).parents[:-1]}
        entries = [
            {"type": "file" if path in files else "directory", "path": path}
            for path in sorted(folders | set(files))
            if self.tree == "recursive" or path.rpartition("/")[0] == folder
        ]
        end = start + self.PAGE
        # Mirrors pass on the hub's own link, so its host is not the one to ask.
        link = {"Link": f'<{self.store.url}/next?recursive=true&cursor={end}>; rel="next"'}
        request.reply(200, link if end < len(entries) else {}, json.dumps(entries[start:end]).encode())
