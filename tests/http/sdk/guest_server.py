"""Runs in the guest: a web server on port 8080, which goes into the background once it listens."""

import base64
import hashlib
import json
import os
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

RAW_RESPONSES = {
    "/garbage": b"no HTTP at all\r\n\r\n",
    "/silence": b"",
    "/switch": b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n",
    "/short": b"HTTP/1.1 200 OK\r\nContent-Length: 10\r\n\r\nhalf",
    "/twice": b"HTTP/1.1 200 OK\r\nContent-Length: 3\r\n\r\noneHTTP/1.1 418 Forged\r\nContent-Length: 0\r\n\r\n",
    "/unframed": b"HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.0 200 OK\r\n\r\nto the end",
}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.close_connection = True
        if self.path in RAW_RESPONSES:
            self.wfile.write(RAW_RESPONSES[self.path])
        elif self.headers["Upgrade"] == "websocket":
            self.echo_frames()
        else:
            self.reply(
                json.dumps({"path": self.path, "fields": {k.lower(): v for k, v in self.headers.items()}}).encode()
            )

    def do_HEAD(self):
        self.do_GET()

    def do_POST(self):
        if self.headers["Content-Length"]:
            return self.reply(self.rfile.read(int(self.headers["Content-Length"])))
        body = b""
        while size := int(self.rfile.readline(), 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return self.reply(body)

    def reply(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def echo_frames(self):
        """Only short ones, of RFC 6455, and up to the one that closes."""
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode())
        self.end_headers()
        while head := self.rfile.read(6):
            size, mask = head[1] & 0x7F, head[2:]
            payload = bytes(byte ^ mask[index % 4] for index, byte in enumerate(self.rfile.read(size)))
            self.wfile.write(bytes([head[0], size]) + payload)
            if head[0] == 0x88:
                break

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 8080), Handler)
if os.fork() == 0:
    server.serve_forever()
