"""A local HTTP server that stands in for a webhook's or a span exporter's destination."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.fake_backend import RecordedRequest


class HttpReceiver:
    """Records each POST in `requests`, and responds with the status that `get_status` returns."""

    def __init__(self):
        self.requests, self.get_status = [], lambda request: 200
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                headers = {name.lower(): value for name, value in self.headers.items()}
                request = RecordedRequest(self.path, headers, body)
                status = receiver.get_status(request)
                receiver.requests.append(request)
                self.send_response(status)
                self.send_header("content-length", "0")
                self.end_headers()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.1,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()
