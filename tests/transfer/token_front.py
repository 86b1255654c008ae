"""Stands in front of a registry on loopback, and behaves as the large hosted ones do.

It wants bearer tokens, which expire after a few requests, and redirects downloads to a storage service, which breaks
each off after 1 MiB. While the file `hold` exists, large transfers stall half-way.

The repository `terse` uses more of what the specification allows: its challenge has no scope and shares a header,
uploads are redirected, errors have only a code, the first request has to wait, and answers carry a warning.
The repository `busy` asks for a day's wait. The repository `hidden` answers strangers with 404, and anyone may pull
from `public`.

usage: token_front.py REGISTRY_ADDRESS
"""

import base64
import http.client
import json
import secrets
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

MIB = 1 << 20
USES_PER_TOKEN = 3
tokens: dict[str, tuple[list[str], int]] = {}
slowed = threading.Event()


def hold() -> None:
    while Path("hold").exists():
        Path("held").touch()
        time.sleep(0.01)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self, status: int, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for key, value in {"Content-Length": str(len(body)), **headers}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def forward(self, body: bytes) -> tuple[int, dict[str, str], bytes]:
        registry = http.client.HTTPConnection(sys.argv[1])
        registry.request(self.command, self.path, body, dict(self.headers))
        response = registry.getresponse()
        return response.status, dict(response.headers), response.read()


class Storage(Handler):
    def do_GET(self) -> None:
        if "Authorization" in self.headers:
            self.answer(400, {})
            return
        status, headers, body = self.forward(b"")
        self.answer(status, headers, body[:MIB])
        if len(body) > MIB:
            hold()
            self.close_connection = True


class Front(Handler):
    def give_token(self, form: dict[str, list[str]]) -> None:
        password = "Basic " + base64.b64encode(b"user:secret").decode()
        known = self.headers["Authorization"] == password or form.get("refresh_token") == ["a+b/c="]
        known = known or form["scope"] == ["repository:public:pull"]
        if not known or form["service"] != ["front"]:
            self.answer(401, {})
            return
        token = secrets.token_hex()
        tokens[token] = (" ".join(form["scope"]).split(), USES_PER_TOKEN)
        self.answer(200, {}, json.dumps({"token" if self.command == "GET" else "access_token": token}).encode())

    def serve(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        if length > MIB:
            hold()
        body = self.rfile.read(length)
        url = urlsplit(self.path)
        if url.path == "/token":
            self.give_token(parse_qs(url.query or body.decode()))
            return

        repository = url.path.removeprefix("/v2/").split("/blobs/")[0].split("/manifests/")[0]
        terse = repository == "terse"
        if repository == "busy" or (terse and not slowed.is_set()):
            slowed.set()
            self.answer(429, {"Retry-After": "1" if terse else "86400"}, b'{"errors":[{"code":"TOOMANYREQUESTS"}]}')
            return
        if repository == "hidden" and "Authorization" not in self.headers:
            self.answer(404, {})
            return
        if terse and self.command in ("POST", "PUT") and not self.path.endswith("moved"):
            location = self.path + ("&moved" if url.query else "?moved")
            self.answer(307, {"Location": location, "Warning": '299 - "It has moved."'})
            return
        needed = [f"repository:{repository}:{'pull' if self.command in ('GET', 'HEAD') else 'pull,push'}"]
        needed += [f"repository:{other}:pull" for other in parse_qs(url.query).get("from", [])]
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        scopes, uses = tokens.get(token, ([], 0))
        if uses == 0 or not set(needed) <= set(scopes):
            challenge = f'Bearer realm="http://{self.headers["Host"]}/token",service="front"'
            challenge = f"Negotiate, {challenge}" if terse else f'{challenge},scope="{" ".join(needed)}"'
            self.answer(401, {"WWW-Authenticate": challenge})
            return
        tokens[token] = (scopes, uses - 1)
        if self.command == "GET" and "/blobs/" in url.path:
            self.answer(307, {"Location": f"http://127.0.0.1:{storage.server_port}{self.path}"})
        else:
            self.answer(*self.forward(body))

    do_GET = do_HEAD = do_POST = do_PUT = serve


storage = ThreadingHTTPServer(("127.0.0.1", 0), Storage)
threading.Thread(target=storage.serve_forever, daemon=True).start()
front = ThreadingHTTPServer(("127.0.0.1", 0), Front)
print(f"listening on 127.0.0.1:{front.server_port}", flush=True)
front.serve_forever()
