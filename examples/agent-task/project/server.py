"""Says whether the number in a request's path is prime."""

import ctypes
import socketserver

library = ctypes.CDLL("./libprimes.so")


class Handler(socketserver.StreamRequestHandler):
    def handle(self) -> None:
        path = self.rfile.readline().split()[1]
        while self.rfile.readline().strip():
            pass
        verdict = b"prime" if library.is_prime(ctypes.c_long(int(path[1:]))) else b"composite"
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + verdict + b"\n")


socketserver.TCPServer(("127.0.0.1", 8080), Handler).serve_forever()
