"""Send oversized and amplifying requests to a relay that has a 1 GB memory limit (Linux only).

Each case gets a new server. Small tagged requests run concurrently, and their worst latency is
reported. The exit status is 1 if a case fails a limit.
"""

import argparse
import http.client
import json
import multiprocessing
import re
import resource
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from benchmarks.process_stats import get_memory_megabytes
from tests.support.fake_backend import make_chunk_event, make_completion
from tests.support.server import CHAT_PATH, Server, Task, make_messages
from tests.support.workbooks import build_sparse_workbook, build_workbook

MIB = 1 << 20
MAX_MEMORY_BYTES = 10**9
MAX_LATENCY_MS = 250
TAGGED_CHAT_PATH = f"/tasks/load{CHAT_PATH}"
RESPONSES_PATH = "/tasks/load/v1/responses"
UPLOAD_PATH = "/v1/tasks/load/examples"
DRAIN_CASE_NAME = "stream open at the end of the drain"
SMALL_BODY = json.dumps({"model": "small", "messages": make_messages("hello")}).encode()


@dataclass(frozen=True)
class Case:
    path: str
    build_body: Callable[[], bytes]
    expected_status: int
    max_seconds: float = float("inf")
    request_count: int = 1
    headers: dict = field(default_factory=dict)


def repeat_in_array(item, count, template=b"%b"):
    return template % (b"[" + (item + b",") * (count - 1) + item + b"]")


def build_chat_body(content, **fields):
    return json.dumps({"model": "small", "messages": make_messages(content), **fields}).encode()


def build_image_body(**fields):
    return build_chat_body([{"type": "image_url", "image_url": {"url": "a" * 63 * MIB}}], **fields)


def make_keys(count, value=None):
    return dict.fromkeys(map(str, range(count)), value)


MESSAGE = b'{"role":"user","content":"a"}'
CASES = {
    "feedback: 60 MiB of {}": Case(
        "/v1/feedback", lambda: repeat_in_array(b"{}", 20 * MIB), 413, 1
    ),
    "chat: 2 million messages": Case(
        TAGGED_CHAT_PATH, lambda: repeat_in_array(MESSAGE, 2_000_000, b'{"messages":%b}'), 413
    ),
    "chat: 8 x 63 MiB of text": Case(
        TAGGED_CHAT_PATH, lambda: build_chat_body("a " * (63 * MIB // 2)), 200, request_count=8
    ),
    "chat: 8 x 63 MiB of media": Case(TAGGED_CHAT_PATH, build_image_body, 200, request_count=8),
    "chat: 8 x 63 MiB of media, tagged in metadata": Case(
        CHAT_PATH, lambda: build_image_body(metadata={"task_id": "load"}), 200, request_count=8
    ),
    "upload: 100,000 rows with a cell in column XFD": Case(
        UPLOAD_PATH, lambda: build_sparse_workbook(100_000), 200
    ),
    "101 headers": Case(
        TAGGED_CHAT_PATH, lambda: SMALL_BODY, 431, headers={f"x-{n}": "1" for n in range(101)}
    ),
    "chat: 8 x 7 MiB of text": Case(
        TAGGED_CHAT_PATH, lambda: build_chat_body("a " * (7 * MIB // 2)), 200, request_count=8
    ),
    "chat: 199,000 top-level keys": Case(
        TAGGED_CHAT_PATH, lambda: build_chat_body("a", **make_keys(199_000)), 413
    ),
    "chat: 49,000 top-level keys": Case(
        TAGGED_CHAT_PATH, lambda: build_chat_body("a", **make_keys(49_000)), 200
    ),
    "chat: 4 objects of 49,000 keys, with NaN": Case(
        TAGGED_CHAT_PATH,
        lambda: build_chat_body("a", **make_keys(4, make_keys(49_000, float("nan")))),
        200,
    ),
    "responses: 99,000 content parts": Case(
        RESPONSES_PATH,
        lambda: repeat_in_array(
            b'{"type":"input_text"}',
            99_000,
            b'{"model":"small","input":[{"role":"user","content":%b}]}',
        ),
        200,
    ),
    "responses: 99,000 tools": Case(
        RESPONSES_PATH,
        lambda: repeat_in_array(
            b'{"type":"function"}', 99_000, b'{"model":"small","input":"a","tools":%b}'
        ),
        200,
    ),
    "version: 49,000 unknown keys": Case(
        "/v1/tasks/load/versions", lambda: json.dumps(dict.fromkeys(range(49_000))).encode(), 400
    ),
    "upload: 200,000 CSV rows in 60 MB": Case(
        UPLOAD_PATH,
        lambda: (
            b"input,output\n" + b"".join(b"%b%d,b\n" % (b"word " * 58, n) for n in range(200_000))
        ),
        200,
    ),
    "upload: a CSV row of 60 million cells": Case(
        UPLOAD_PATH, lambda: b"input,output\na,b" + b"," * 60_000_000, 413
    ),
    "upload: a workbook row of 100 million cells": Case(
        UPLOAD_PATH, lambda: build_workbook(["<row>", *["<c/>" * 10**6] * 100, "</row>"]), 413
    ),
}


class _BackendHandler(BaseHTTPRequestHandler):
    """Responds without parsing the body, which would delay the concurrent small requests."""

    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        self._send_json({"data": [{"id": "small", "max_model_len": 4096}]})

    def do_POST(self):
        remaining_bytes = int(self.headers["content-length"])
        while chunk := self.rfile.read(min(remaining_bytes, MIB)):
            remaining_bytes -= len(chunk)
        if "x-endless-stream" not in self.headers:
            self._send_json(make_completion({"role": "assistant", "content": "ok"}) | {"count": 1})
            return
        self.close_connection = True
        with suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
            while self.wfile.write(make_chunk_event({"content": "a"})):
                time.sleep(0.5)

    def _send_json(self, value):
        body = json.dumps(value).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body))


@contextmanager
def run_backend():
    with ThreadingHTTPServer(("127.0.0.1", 0), _BackendHandler) as backend:
        process = multiprocessing.get_context("fork").Process(target=backend.serve_forever)
        process.start()
        try:
            yield f"http://127.0.0.1:{backend.server_port}/v1"
        finally:
            process.kill()


@contextmanager
def run_limited_server(backend_url):
    with (
        tempfile.TemporaryDirectory() as directory,
        Server(Path(directory), "--backend", backend_url, "--no-worker") as server,
    ):
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (MAX_MEMORY_BYTES,) * 2)
        Task(server, "load").create_version()
        yield server


def send_request(server, path, body, headers):
    """Return the status, or 0 if the connection fails or an error lacks OpenAI's format."""
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=300)) as connection:
        try:
            connection.request("POST", path, body, headers)
            response = connection.getresponse()
            content = response.read()
        except (OSError, http.client.HTTPException):
            return 0
    return response.status if response.status == 200 or content.startswith(b'{"error"') else 0


def get_child_peak_megabytes(server):
    """Return the largest peak RSS among the relay's child processes, which read uploads."""
    peaks = [0]
    with suppress(OSError, TypeError):
        for children in Path(f"/proc/{server.process.pid}/task").glob("*/children"):
            for pid in children.read_text().split():
                # Between vfork and exec, a child reports the memory of its parent.
                if b"subprocess_reader" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    status = Path(f"/proc/{pid}/status").read_text()
                    peaks.append(round(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024 / 1e6))
    return max(peaks)


def measure_case(server, case):
    """Return the case's table cells, and whether it is within all limits."""
    body, latencies_ms, child_megabytes = case.build_body(), [], 0
    small_statuses = {send_request(server, TAGGED_CHAT_PATH, SMALL_BODY, {})}
    has_finished = threading.Event()

    def send_small_requests():
        nonlocal child_megabytes
        while not latencies_ms or not has_finished.wait(0.01):
            sent_at = time.perf_counter()
            small_statuses.add(send_request(server, TAGGED_CHAT_PATH, SMALL_BODY, {}))
            latencies_ms.append((time.perf_counter() - sent_at) * 1000)
            child_megabytes = max(child_megabytes, get_child_peak_megabytes(server))

    with ThreadPoolExecutor(case.request_count + 1) as executor:
        executor.submit(send_small_requests)
        started_at = time.perf_counter()
        futures = [
            executor.submit(send_request, server, case.path, body, case.headers)
            for _ in range(case.request_count)
        ]
        statuses = Counter(future.result() for future in futures)
        seconds = time.perf_counter() - started_at
        # The completion log is written after the response.
        time.sleep(0.5)
        has_finished.set()
    is_alive = server.process.poll() is None
    peak_megabytes = get_memory_megabytes(server.process, "VmHWM") if is_alive else "died"
    is_within_limits = (
        case.expected_status in statuses
        and statuses.keys() <= {case.expected_status, 503}
        and small_statuses == {200}
        and seconds < case.max_seconds
        and max(latencies_ms) < MAX_LATENCY_MS
    )
    status_text = ", ".join(f"{count} x {status}" for status, count in sorted(statuses.items()))
    cells = status_text, f"{seconds:.2f}", peak_megabytes, child_megabytes, round(max(latencies_ms))
    return cells, is_within_limits


def measure_drain(server):
    """Stop the server during a stream. It accepts no other requests while it drains."""
    headers = {"x-endless-stream": "true"}
    with server.api.stream("POST", TAGGED_CHAT_PATH, content=SMALL_BODY, headers=headers) as stream:
        peak_megabytes = get_memory_megabytes(server.process, "VmHWM")
        started_at = time.perf_counter()
        server.process.terminate()
        has_error_event = stream.read().split(b"data: ")[-1].startswith(b'{"error"')
    status_text = "200, error event" if has_error_event else "200, no error event"
    seconds = time.perf_counter() - started_at
    server.process.wait()
    return (status_text, f"{seconds:.2f}", peak_megabytes, 0, "n/a"), has_error_event


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run only the cases that match this pattern")
    pattern = parser.parse_args().only
    print(
        "| Input | Status | Time (s) | Relay peak RSS (MB) | Upload reader peak RSS (MB) "
        f"| Worst concurrent latency (ms, limit {MAX_LATENCY_MS}) | Result |"
    )
    print("| --- " * 7 + "|")
    results = []
    with run_backend() as backend_url:
        for name in filter(re.compile(pattern).search, [*CASES, DRAIN_CASE_NAME]):
            with run_limited_server(backend_url) as server:
                cells, is_within_limits = (
                    measure_case(server, CASES[name]) if name in CASES else measure_drain(server)
                )
            results.append(is_within_limits)
            row = name, *cells, "pass" if is_within_limits else "FAIL"
            print(f"| {' | '.join(map(str, row))} |", flush=True)
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
