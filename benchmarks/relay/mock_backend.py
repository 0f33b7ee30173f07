"""A mock backend with negligible CPU cost: nginx with its echo module and fixed responses."""

import json
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from benchmarks.relay.processes import LOAD_CORE, run_server
from shotcaller.local_backend.launcher import find_free_port

MODEL = "mock"
STREAM_CHUNK_COUNT = 200
_COMMON_FIELDS = {"id": "chatcmpl-" + "5" * 32, "created": 1, "model": MODEL}
_USAGE = {"prompt_tokens": 400, "completion_tokens": 2, "total_tokens": 402}
_NGINX_CONFIG = """
include /etc/nginx/modules-enabled/*echo*.conf;
daemon off; master_process off; pid {directory}/nginx.pid; error_log stderr;
events {{ worker_connections 8192; }}
http {{
  access_log off; keepalive_requests 100000000; client_max_body_size 0;
  client_body_temp_path {directory}; default_type application/json;
  server {{
    listen 127.0.0.1:{port} backlog=4096;
    location = /health {{ return 200; }}
    location = /v1/models {{ return 200 '{models}'; }}
    location = /v1/chat/completions {{
      if (-f {directory}/stream) {{ rewrite ^ /stream last; }}
      if (-f {directory}/slow) {{ rewrite ^ /slow last; }}
      return 200 '{completion}';
    }}
    location = /stream {{ default_type text/event-stream; {stream} }}
    location = /slow {{ default_type text/event-stream; {slow} }}
  }}
}}
"""


@dataclass(frozen=True)
class MockBackend:
    port: int
    directory: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def set_response_mode(self, mode):
        """Select `json`, `stream`, or `slow` (a stream that lasts 10 seconds), with a flag file."""
        for flag_name in ("stream", "slow"):
            (self.directory / flag_name).unlink(missing_ok=True)
        (self.directory / mode).touch()


def _build_stream_directives(delay_directives):
    def encode_chunk(delta, finish_reason):
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return json.dumps(_COMMON_FIELDS | {"object": "chat.completion.chunk", "choices": [choice]})

    content_chunks = (
        encode_chunk({"content": f" word{index}"}, None) for index in range(STREAM_CHUNK_COUNT - 1)
    )
    events = [*content_chunks, encode_chunk({}, "stop"), "[DONE]"]
    directives = (f"echo 'data: {event}\\n'; {delay_directives}" for event in events)
    return "echo_read_request_body; " + "\n".join(directives)


@contextmanager
def run_mock_backend(directory):
    backend = MockBackend(find_free_port(), directory)
    message = {"role": "assistant", "content": "billing"}
    choices = [{"index": 0, "message": message, "finish_reason": "stop"}]
    config = _NGINX_CONFIG.format(
        directory=directory,
        port=backend.port,
        models=json.dumps({"data": [{"id": MODEL, "max_model_len": 131072}]}),
        completion=json.dumps(
            _COMMON_FIELDS | {"object": "chat.completion", "choices": choices, "usage": _USAGE}
        ),
        stream=_build_stream_directives(""),
        slow=_build_stream_directives(f"echo_flush; echo_sleep {10 / STREAM_CHUNK_COUNT};"),
    )
    (directory / "nginx.conf").write_text(config)
    with run_server(["nginx", "-c", directory / "nginx.conf"], LOAD_CORE, f"{backend.url}/models"):
        yield backend
