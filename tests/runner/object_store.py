"""Enough of Cloud Storage's JSON API, on loopback, for its three clients. It cannot append or rename."""

import base64
import hashlib
import http.server
import itertools
import json
import re
import urllib.parse

import google_crc32c


class ObjectStore(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.objects, self.uploads, self.unsupported = {}, {}, []
        self.generations = itertools.count(1)

    def environment(self):
        """Points every client here, with no credentials to look up."""
        return {
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCE_METADATA_ROOT": self.url.removeprefix("http://"),
            "GCE_METADATA_HOST": self.url.removeprefix("http://"),
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GOOGLE_APPLICATION_CREDENTIALS": "/no/such/file",
            "FSSPEC_GCS_TOKEN": "anon",
            "GOOGLE_CLOUD_PROJECT": "test",
            "no_proxy": "127.0.0.1",
        }

    def describe(self, name):
        generation, content = self.objects[name]
        return {
            "kind": "storage#object",
            "bucket": "bucket",
            "name": name,
            "size": str(len(content)),
            "generation": str(generation),
            "updated": "2020-01-01T00:00:00.000Z",
            "timeCreated": "2020-01-01T00:00:00.000Z",
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            "crc32c": base64.b64encode(google_crc32c.value(content).to_bytes(4)).decode(),
        }


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def handle_any(self):
        url = urllib.parse.urlsplit(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = re.fullmatch(
            r"(?:/upload|/download)?/storage/v1/b/bucket/?(o|storageLayout)?/?(.*)", url.path
        )
        if route is None:
            return self.reply(404)
        name = urllib.parse.unquote(route[2])
        if route[1] != "o":
            return self.reply(
                200, {"kind": "storage#bucket", "name": "bucket", "locationType": "region"}
            )
        if url.path.startswith("/upload"):
            return self.upload(body)
        if self.command not in ("GET", "DELETE"):
            self.server.unsupported.append(self.path)
            return self.reply(400)
        return self.read_or_delete(name) if name else self.list_objects()

    do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = handle_any

    def conflicts(self, name):
        generation = str(self.server.objects.get(name, (0,))[0])
        return self.query.get("ifGenerationMatch", generation) != generation

    def read_or_delete(self, name):
        if (stored := self.server.objects.get(name)) is None:
            return self.reply(404)
        if self.conflicts(name):
            return self.reply(412)
        if self.command == "DELETE":
            del self.server.objects[name]
            return self.reply(204, b"")
        if self.query.get("alt") != "media":
            return self.reply(200, self.server.describe(name))
        generation, content = stored
        headers = {"x-goog-generation": generation}
        if not (span := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", ""))):
            return self.reply(200, content, headers)
        start = int(span[1]) if span[1] else max(0, len(content) - int(span[2]))
        part = content[start : int(span[2]) + 1 if span[1] and span[2] else None]
        return self.reply(
            206,
            part,
            headers | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(content)}"},
        )

    def list_objects(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for name in sorted(self.server.objects):
            if name.startswith(prefix) and self.query.get(
                "startOffset", ""
            ) <= name < self.query.get("endOffset", "\uffff"):
                head, slash, _ = name[len(prefix) :].partition("/")
                if slash and "delimiter" in self.query:
                    folders.add(f"{prefix}{head}/")
                else:
                    items.append(self.server.describe(name))
        self.reply(200, {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)})

    def upload(self, body):
        kind, name, uploads = (
            self.query.get("uploadType"),
            self.query.get("name"),
            self.server.uploads,
        )
        if "upload_id" in self.query:
            name, received = uploads[self.query["upload_id"]]
            received.extend(body)
            if self.headers.get("Content-Range", "").endswith("/*"):
                return self.reply(308, b"", {"Range": f"bytes=0-{len(received) - 1}"})
            body = bytes(received)
        elif kind == "resumable":
            uploads[number := str(next(self.server.generations))] = (
                name or json.loads(body)["name"],
                bytearray(),
            )
            return self.reply(
                200,
                b"",
                {"Location": f"{self.server.url}/upload/storage/v1/b/bucket/o?upload_id={number}"},
            )
        elif kind == "multipart":
            boundary = re.search(r'boundary="?([^"]+)', self.headers["Content-Type"])[1]
            parts = re.split(rb"\r?\n?--" + re.escape(boundary.encode()), body)[1:3]
            metadata, body = (re.split(rb"\r?\n\r?\n", part, maxsplit=1)[1] for part in parts)
            name = json.loads(metadata)["name"]
        if self.conflicts(name):
            return self.reply(412)
        self.server.objects[name] = next(self.server.generations), body
        return self.reply(200, self.server.describe(name))

    def reply(self, status, content=None, headers=None):
        if not isinstance(content, bytes):
            content = json.dumps(content or {"error": {"code": status, "message": "no"}}).encode()
        self.send_response(status)
        for key, value in {
            "Content-Length": len(content),
            "Content-Type": "application/json",
            **(headers or {}),
        }.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(content)
