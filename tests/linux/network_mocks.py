"""Servers on loopback for the Linux tests: network_mocks.py FOLDER

Prints their ports on one line: HTTP, HTTPS, echo, forbidden, proxy. Leaves the test CA in FOLDER/ca.pem, and notes in
FOLDER/seen what reaches the last two. Ends when its input does.
"""

import http.server
import json
import os
import pathlib
import socketserver
import ssl
import subprocess
import sys
import tarfile
import threading
import zipfile

os.chdir(sys.argv[1])
subprocess.run(
    """
    set -e
    umask 022
    key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
    openssl req -x509 $key -subj /CN=ca -keyout ca.key -out ca.pem
    openssl req -x509 $key -subj /CN=web -keyout web.key -out web.pem -CA ca.pem -CAkey ca.key \\
      -addext subjectAltName=DNS:web.mock.test -addext basicConstraints=CA:FALSE
    mkdir www && cd www && echo hello >hello && : >../seen
    mkdir -p ../package/DEBIAN && cp hello ../package
    printf 'Package: greeting\\nVersion: 1\\nArchitecture: all\\nMaintainer: test\\nDescription: test\\n' >Packages
    cp Packages ../package/DEBIAN/control && dpkg-deb --build ../package greeting.deb
    printf 'Filename: ./greeting.deb\\nSize: %s\\nSHA256: %.64s\\n' $(wc -c <greeting.deb) \\
      "$(sha256sum greeting.deb)" >>Packages
    git init -q -b main repo && cp hello repo && cd repo && git add hello
    git -c user.name=test -c user.email=test@mock.test commit -qm hello && git update-server-info
    """,
    shell=True,
    check=True,
    stdout=subprocess.DEVNULL,
    stderr=subprocess.DEVNULL,
)


def note(text):
    with open("seen", "a") as seen:
        print(text, file=seen)


def put(path, text):
    pathlib.Path(path).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(path).write_text(text)


def publish_greeting(origin):
    """The package `greeting`, in an index for pip at /simple and in a registry for npm at /npm."""
    wheel = "greeting-1.0-py3-none-any.whl"
    put("www/simple/greeting/index.html", f'<!DOCTYPE html><a href="{wheel}">{wheel}</a>')
    with zipfile.ZipFile(f"www/simple/greeting/{wheel}", "w") as archive:
        archive.writestr("greeting.py", "text = 'hello from pip'")
        archive.writestr("greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n")
        archive.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr("greeting-1.0.dist-info/RECORD", "")

    manifest = {"name": "greeting", "version": "1.0.0"}
    put("npm/package.json", json.dumps(manifest))
    put("npm/index.js", "module.exports = 'hello from npm'")
    with tarfile.open("www/greeting.tgz", "w:gz") as archive:
        archive.add("npm", "package")
    versions = {"1.0.0": manifest | {"dist": {"tarball": f"{origin}/greeting.tgz"}}}
    put("www/npm/greeting", json.dumps({"name": "greeting", "dist-tags": {"latest": "1.0.0"}, "versions": versions}))


class Web(http.server.SimpleHTTPRequestHandler):
    def __init__(self, *arguments):
        super().__init__(*arguments, directory="www")

    def log_message(self, *arguments):
        pass


class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(65536):
            self.request.sendall(data)


class Forbidden(socketserver.BaseRequestHandler):
    def handle(self):
        note("forbidden")


class Proxy(Web):
    """Connects nowhere: it serves the tunnel's request itself."""

    def do_CONNECT(self):
        note(f"CONNECT {self.path} {self.headers['Proxy-Authorization']}")
        self.close_connection = self.path.startswith("refused.")
        self.wfile.write(b"HTTP/1.1 403 No\r\n\r\n" if self.close_connection else b"HTTP/1.1 200 OK\r\n\r\n")


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], OSError):  # The tests cut connections on purpose.
            super().handle_error(request, address)


servers = [Server(("127.0.0.1", 0), handler) for handler in (Web, Web, Echo, Forbidden, Proxy)]
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("web.pem", "web.key")
servers[1].socket = tls.wrap_socket(servers[1].socket, server_side=True, do_handshake_on_connect=False)
publish_greeting(f"https://web.mock.test:{servers[1].server_address[1]}")
for server in servers:
    threading.Thread(target=server.serve_forever, daemon=True).start()
print(*(server.server_address[1] for server in servers), flush=True)
sys.stdout.close()
os.close(1)
sys.stdin.read()
