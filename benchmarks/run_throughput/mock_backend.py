"""A mock backend that costs little CPU time. Its argument is a port. The model selects its speed.

`instant` answers at once, and `fixed` after 50 ms. `batching` imitates a GPU: a step gives one
token to each of up to 64 running requests, and takes longer the more there are. The others wait in
the order of their priority. A running request is never preempted.
"""

import asyncio
import heapq
import itertools
import json
import sys
import time
import zlib

import msgspec
import uvicorn

from tests.support.fake_backend import (
    TEAMS,
    answer_from_examples,
    is_generator_request,
    make_completion,
)

MODELS = ("instant", "fixed", "batching")
FIXED_SECONDS = 0.05
BATCH_SIZE, STEP_COUNT = 64, 10
STEP_SECONDS, SECONDS_PER_SEQUENCE = 0.02, 0.0003
BATCHING_CAPACITY = BATCH_SIZE / STEP_COUNT / (STEP_SECONDS + BATCH_SIZE * SECONDS_PER_SEQUENCE)
"""Requests per second."""


class MockBackend:
    def __init__(self):
        self._waiting, self._running, self._arrival_numbers = [], [], itertools.count()
        self._stepper = None
        self._call_count, self._call_seconds, self._first_call_at, self._last_call_at = 0, 0, 0, 0

    async def handle_request(self, scope, receive, send):
        body = b""
        while (message := await receive()).get("more_body"):
            body += message["body"]
        content = await self._build_response(scope, body + message.get("body", b""))
        headers = [(b"content-length", b"%d" % len(content))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": content})

    async def _build_response(self, scope, body):
        match scope["path"]:
            case "/v1/models":
                return json.dumps(
                    {"data": [{"id": name, "max_model_len": 32768} for name in MODELS]}
                ).encode()
            case "/metrics":
                counts = len(self._running), len(self._waiting)
                return b"vllm:num_requests_running %d\nvllm:num_requests_waiting %d\n" % counts
            case "/tokenize":
                return b'{"count": %d}' % (len(body) // 6)
            case "/usage":
                usage = (
                    self._call_count,
                    self._call_seconds,
                    self._last_call_at - self._first_call_at,
                )
                self._call_count = self._call_seconds = self._first_call_at = 0
                return json.dumps(usage).encode()
        return await self._complete_chat(
            body, int(dict(scope["headers"]).get(b"x-vllm-priority", 0))
        )

    async def _complete_chat(self, body, priority):
        request, started_at = msgspec.json.decode(body), time.monotonic()
        if request["model"] == "fixed":
            await asyncio.sleep(FIXED_SECONDS)
        elif request["model"] == "batching":
            future = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiting, (priority, next(self._arrival_numbers), future))
            if not self._stepper or self._stepper.done():
                self._stepper = asyncio.create_task(self._run_steps())
            await future
        if priority:
            self._first_call_at, self._last_call_at = (
                self._first_call_at or started_at,
                time.monotonic(),
            )
            self._call_count += 1
            self._call_seconds += self._last_call_at - started_at
        # The noise makes candidates score differently, so that a search does not end early.
        is_noise = zlib.crc32(body) % 3 == 0 and not is_generator_request(request)
        output = TEAMS[0] if is_noise else answer_from_examples(request)
        return msgspec.json.encode(make_completion({"content": output}, len(body) // 6))

    async def _run_steps(self):
        while self._waiting or self._running:
            while self._waiting and len(self._running) < BATCH_SIZE:
                self._running.append((STEP_COUNT, heapq.heappop(self._waiting)[-1]))
            await asyncio.sleep(STEP_SECONDS + SECONDS_PER_SEQUENCE * len(self._running))
            for step_count, future in self._running:
                if step_count == 1:
                    future.set_result(None)
            self._running = [(count - 1, future) for count, future in self._running if count > 1]


if __name__ == "__main__":
    uvicorn.run(
        MockBackend().handle_request,
        interface="asgi3",
        port=int(sys.argv[1]),
        lifespan="off",
        log_level="error",
    )
