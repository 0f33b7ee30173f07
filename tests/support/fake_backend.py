"""A rule-based OpenAI-compatible backend. It tests mechanics, not output quality."""

import inspect
import json
import re
import socket
import threading
import time
from dataclasses import dataclass

import uvicorn
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from tests.support.ports import allocate_port

TEAMS = ("billing", "shipping", "returns")
INSTRUCTION = "Route the ticket to billing, shipping or returns."


@dataclass
class RecordedRequest:
    path: str
    headers: dict
    raw_body: bytes

    @property
    def body(self):
        return json.loads(self.raw_body.decode("utf-8-sig", errors="replace"))

    @property
    def is_from_optimizer(self):
        return "x-vllm-priority" in self.headers


def is_generator_request(body):
    return "Write the input." in str(body["messages"][-1]["content"])


def get_demonstrations(body):
    turns = [m["content"] for m in body["messages"] if m["role"] != "system"]
    return list(zip(turns[:-1:2], turns[1::2], strict=True))


def answer_from_examples(body):
    """Return a synthetic input for a generator request, and a team for any other request.

    The team is correct only if the request contains a demonstration of that team.
    """
    last_content = str(body["messages"][-1]["content"])
    if is_generator_request(body):
        label = re.search(r"^Answer: (?:a message that gives: )?(.*)$", last_content, re.MULTILINE)
        return f"made-up note {body['seed']} on {label[1] if label else 'anything'}"
    demonstrated_outputs = [m["content"] for m in body["messages"] if m["role"] == "assistant"]
    return next(
        (team for team in TEAMS if team in demonstrated_outputs and f"on {team}" in last_content),
        "no idea",
    )


def count_tokens(body):
    return sum(len(str(m.get("content")).split()) for m in body["messages"])


def make_completion(message, prompt_tokens=5, finish_reason="stop"):
    return {
        "id": "chatcmpl-5",
        "object": "chat.completion",
        "created": 1,
        "model": "small",
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 2, "total_tokens": 7},
    }


def make_chunk_event(delta, finish_reason=None, index=0):
    choice = {"index": index, "delta": delta, "finish_reason": finish_reason}
    chunk = {"id": "chatcmpl-5", "object": "chat.completion.chunk", "choices": [choice]}
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode()


def convert_to_chat(body):
    """Return a Responses API request body with the equivalent chat `messages` added."""
    request_input = body["input"]
    system = [{"role": "system", "content": body["instructions"]}] if "instructions" in body else []
    items = (
        [{"role": "user", "content": request_input}]
        if isinstance(request_input, str)
        else request_input
    )
    return body | {"messages": system + [item for item in items if "role" in item]}


def make_responses_body(body, text, status="completed"):
    part = {"type": "output_text", "text": text, "annotations": []}
    message = {"type": "message", "id": "msg_1", "role": "assistant", "content": [part]}
    return {
        "id": "resp_own5",
        "object": "response",
        "created_at": 1,
        "model": "small",
        "status": status,
        **{name: body.get(name) for name in ("instructions", "previous_response_id")},
        "output": [] if text is None else [message],
        "usage": {"input_tokens": 5, "output_tokens": 2, "total_tokens": 7},
    }


def generate_responses_events(body, text):
    completed, indexes = make_responses_body(body, text), {"output_index": 0, "content_index": 0}
    (item,) = completed["output"]
    events = [
        ("created", {"response": make_responses_body(body, None, "in_progress")}),
        ("output_item.added", {"output_index": 0, "item": item | {"content": []}}),
        ("content_part.added", indexes | {"part": item["content"][0] | {"text": ""}}),
        *(
            ("output_text.delta", indexes | {"delta": c, "item_id": "msg_1", "logprobs": []})
            for c in text
        ),
        ("completed", {"response": completed}),
    ]
    for number, (name, fields) in enumerate(events):
        data = {"type": f"response.{name}", "sequence_number": number} | fields
        yield f"event: {data['type']}\ndata: {json.dumps(data)}\n\n".encode()


DONE_EVENT = b"data: [DONE]\n\n"


def make_stream_response(chunks):
    return StreamingResponse(chunks, media_type="text/event-stream")


def make_error_response(status, message):
    return JSONResponse({"error": {"message": message, "code": status}}, status)


class FakeBackend:
    """An HTTP server that records each request in `requests`.

    Set `respond` to a function that maps a request body to an output text or a `Response`.
    """

    def __init__(self, port=None):
        self.reset()
        self.context_length = 4096
        self.port = port or allocate_port()
        self._socket = socket.create_server(("127.0.0.1", self.port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{self.port}/v1"
        app = Starlette(
            routes=[Route("/{path:path}", self._handle_request, methods=["GET", "POST", "DELETE"])]
        )
        config = uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([self._socket],))

    def __enter__(self):
        self._thread.start()
        while not self._server.started:
            time.sleep(0.01)
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()

    def reset(self):
        self.respond = answer_from_examples
        self.requests, self.model_names = [], ["small"]
        self.running_count = self.waiting_count = 0

    @property
    def chat_requests(self):
        return [recorded for recorded in self.requests if recorded.path == "/v1/chat/completions"]

    @property
    def responses_requests(self):
        return [recorded for recorded in self.requests if recorded.path == "/v1/responses"]

    @property
    def evaluation_requests(self):
        return [
            recorded
            for recorded in self.chat_requests
            if recorded.is_from_optimizer and not is_generator_request(recorded.body)
        ]

    @property
    def generator_prompts(self):
        return " ".join(
            recorded.raw_body.decode()
            for recorded in self.chat_requests
            if is_generator_request(recorded.body)
        )

    async def _handle_request(self, request):
        recorded = RecordedRequest(request.url.path, dict(request.headers), await request.body())
        self.requests.append(recorded)
        self.last_request = request
        if recorded.path == "/v1/models":
            fields = {"object": "model", "max_model_len": self.context_length}
            models = [{"id": name} | fields for name in self.model_names]
            return JSONResponse({"object": "list", "data": models})
        if recorded.path == "/metrics":
            format_gauge = 'vllm:num_requests_{}{{engine="0"}} {}.0\n'.format
            return Response(
                format_gauge("running", self.running_count)
                + format_gauge("waiting", self.waiting_count)
            )
        if recorded.path == "/tokenize":
            return JSONResponse({"count": count_tokens(recorded.body)})
        if recorded.path not in ("/v1/chat/completions", "/v1/responses"):
            return JSONResponse({"path": recorded.path})
        is_chat = recorded.path == "/v1/chat/completions"
        output = self.respond(recorded.body if is_chat else convert_to_chat(recorded.body))
        output = await output if inspect.isawaitable(output) else output
        if isinstance(output, Response):
            return output
        if not is_chat and recorded.body.get("stream"):
            return make_stream_response(generate_responses_events(recorded.body, output))
        if not is_chat:
            return JSONResponse(make_responses_body(recorded.body, output))
        if recorded.body.get("stream"):
            role_event = make_chunk_event({"role": "assistant"})
            return make_stream_response(
                [
                    role_event,
                    *(make_chunk_event({"content": c}) for c in output),
                    make_chunk_event({}, "stop"),
                    DONE_EVENT,
                ]
            )
        message = {"role": "assistant", "content": output}
        return JSONResponse(make_completion(message, count_tokens(recorded.body)))
