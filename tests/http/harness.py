"""A private daemon with the HTTP API, and a plain client for it."""

import http.client
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from waiting import HANG_LIMIT, eventually

PROGRAMS = Path(os.environ["FORKD_BUILD"]) / "bin"


def envelope(message: Any, flags: int = 0) -> bytes:
    text = json.dumps(message).encode()
    return struct.pack(">BI", flags, len(text)) + text


def read_to_end(connection: socket.socket) -> bytes:
    return b"".join(iter(lambda: connection.recv(1 << 16), b""))


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def messages(self) -> list[Any]:
        """Those of a Connect stream, the last of which is its outcome."""
        found, rest, flags = [], self.body, 0
        while rest:
            assert flags == 0
            flags, length = struct.unpack_from(">BI", rest)
            found.append(json.loads(rest[5 : 5 + length]))
            rest = rest[5 + length :]
        assert flags == 2
        return found


@dataclass
class Client:
    port: int
    headers: dict[str, str]

    def request(self, method: str, path: str, body: Any = None, headers: dict[str, str] | None = None) -> Response:
        fields = {**self.headers, **(headers or {})}
        if isinstance(body, dict):
            body = json.dumps(body).encode()
            fields.setdefault("Content-Type", "application/json")
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=HANG_LIMIT)
        try:
            connection.request(method, path, body, fields)
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())
        finally:
            connection.close()

    def expect(self, status: int, method: str, path: str, body: Any = None) -> Any:
        response = self.request(method, path, body)
        assert response.status == status, response.body
        return response.json if response.body else None

    def create(self, template: str = "probe", **members: Any) -> dict[str, Any]:
        return self.expect(201, "POST", "/v2/sandboxes", {"templateID": template, **members})

    def to(self, sandbox: dict[str, Any], port: int = 49983) -> "Client":
        """With the same credential."""
        return Client(
            self.port, {**self.headers, "E2b-Sandbox-Id": sandbox["sandboxID"], "E2b-Sandbox-Port": str(port)}
        )

    def stream(self, path: str, body: bytes) -> Response:
        return self.request("POST", path, body, {"Content-Type": "application/connect+json"})

    def start(self, *words: str) -> Response:
        return self.stream("/process.Process/Start", envelope({"process": {"cmd": words[0], "args": words[1:]}}))

    def head(self, method: str, path: str, *lines: str) -> bytes:
        fields = [f"{name}: {value}" for name, value in {"Host": "test", **self.headers}.items()]
        return "\r\n".join([f"{method} {path} HTTP/1.1", *fields, *lines, "", ""]).encode()

    def dial(self, sent: bytes = b"") -> socket.socket:
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=HANG_LIMIT)
        connection.sendall(sent)
        return connection


class Daemon:
    def __init__(self, host: str) -> None:
        self.host = host
        self.folder = Path(tempfile.mkdtemp(prefix="forkd.", dir=os.environ.get("TMPDIR", "/var/tmp")))
        self.process: subprocess.Popen[bytes] | None = None
        self.port = 0

    def start(self, config: str = "") -> None:
        """Stops the daemon first, if it runs, which pauses its sandboxes."""
        self.stop()
        # What else runs on the host must not cause refusals.
        (self.folder / "config").write_text("limits.memory_pressure = 100\n" + config)
        flags = [
            "--host",
            self.host,
            "--http",
            "0",
            "--shells",
            "0",
            "--threads",
            "3",
            "--config",
            self.folder / "config",
        ]
        flags += ["--state-dir", self.folder / "state", "--socket", self.folder / "socket"]
        with (self.folder / "log").open("wb") as log:
            self.process = process = subprocess.Popen([PROGRAMS / "forkd", *flags], stdout=log, stderr=log)
        eventually(lambda: process.poll() is not None or self.run_forkctl("status").returncode == 0)
        assert process.poll() is None, self.log
        found = re.search(r"API is on 127\.0\.0\.1, port (\d+)", self.log)
        assert found, self.log
        self.port = int(found[1])

    def stop(self) -> None:
        if self.process:
            self.process.send_signal(signal.SIGTERM)
            status, self.process = self.process.wait(HANG_LIMIT), None
            assert status == 0, self.log

    def close(self) -> None:
        try:
            if self.process and self.process.poll() is None:
                self.remove_sandboxes()
        finally:
            self.stop()
            shutil.rmtree(self.folder)

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text()

    def run_forkctl(self, *words: str) -> subprocess.CompletedProcess[str]:
        environment = {**os.environ, "FORKD_SOCKET": str(self.folder / "socket")}
        return subprocess.run([PROGRAMS / "forkctl", *words], env=environment, capture_output=True, text=True)

    def forkctl(self, *words: str) -> str:
        result = self.run_forkctl(*words)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def audit(self, sandbox_id: str, kind: str) -> list[Any]:
        text = self.forkctl("audit", "--json", "--sandbox", sandbox_id, "--kind", kind)
        return [json.loads(line) for line in text.splitlines()]

    def remove_sandboxes(self) -> None:
        if ids := [sandbox["id"] for sandbox in json.loads(self.forkctl("ls", "--json"))]:
            self.forkctl("rm", *ids)

    def client(self, headers: dict[str, str] | None = None) -> Client:
        return Client(self.port, headers or {})

    def tenant(self, name: str) -> Client:
        return self.client({"X-API-Key": self.forkctl("key", "create", name)})

    def holder(self, sandbox: dict[str, Any], port: int = 49983) -> Client:
        """Has only the sandbox's access token, as the SDKs do."""
        return self.client({"X-Access-Token": sandbox["envdAccessToken"]}).to(sandbox, port)
