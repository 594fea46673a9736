"""A real HTTP server on loopback whose answers a test writes itself."""

import contextlib
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        with self.server.lock:
            self.server.requests.append((self.path, self.headers))
            self.number = self.server.counts[self.path] = self.server.counts.get(self.path, 0) + 1
        self.server.answer(self)

    do_CONNECT = do_HEAD = do_GET

    def reply(self, status=200, body=b"", length=None, **headers):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body) if length is None else length))
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def echo(self):
        self.reply(body=self.path.encode())

    def drop(self):
        self.close_connection = True

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    """`answer` gets each request. `request.number` counts the requests for that path, from 1."""

    request_queue_size = 512
    daemon_threads = False

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Request)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.port = self.server_address[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        self.answer = Request.echo
        self.lock = threading.Lock()
        self.requests, self.counts, self.open = [], {}, set()
        self.connections = self.most_open = 0
        self.closing = threading.Event()
        self._thread = threading.Thread(target=self.serve_forever, args=(0.01,))

    def urls(self, count):
        return [f"{self.url}/{number}" for number in range(count)]

    def process_request(self, request, address):
        self.connections += 1
        self.open.add(request)
        self.most_open = max(self.most_open, len(self.open))
        super().process_request(request, address)

    def shutdown_request(self, request):
        self.open.discard(request)
        super().shutdown_request(request)

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, address)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.shutdown()
        self._thread.join()
        for connection in list(self.open):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        self.server_close()
