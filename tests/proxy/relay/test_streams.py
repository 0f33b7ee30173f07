import asyncio
import json
import threading

import openai
import pytest

from tests.support.fake_backend import DONE_EVENT, make_chunk_event, make_stream_response


def join_content(chunks):
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices)


@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n"])
def test_multibyte_character_split_across_chunks_is_preserved(backend, task, line_ending):
    stream_bytes = (
        b": ping\n\n"
        + make_chunk_event({"content": "thé 🍵"})
        + make_chunk_event({}, "stop")
        + DONE_EVENT
    )

    async def generate_single_bytes():
        for byte in stream_bytes.replace(b"\n", line_ending):
            yield bytes([byte])
            await asyncio.sleep(0.001)

    backend.respond = lambda body: make_stream_response(generate_single_bytes())
    assert join_content(task.send_chat(stream=True).parse()) == "thé 🍵"
    assert task.wait_for_completions()[0]["output"] == "thé 🍵"


def test_chunk_is_relayed_before_next_is_generated(backend, task):
    first_was_read = threading.Event()

    def generate_chunks():
        yield make_chunk_event({"content": "a"})
        yield (
            make_chunk_event({"content": "b" if first_was_read.wait(30) else "held back"}, "stop")
            + DONE_EVENT
        )

    backend.respond = lambda body: make_stream_response(generate_chunks())
    chunks = task.send_chat(stream=True).parse()
    next(chunks)
    first_was_read.set()
    assert join_content(chunks) == "b"


@pytest.mark.parametrize("failure_mode", ["closed", "reset", "truncated-line", "error-event"])
def test_interrupted_stream_raises_error_and_creates_no_example(backend, task, failure_mode):
    async def generate_chunks():
        yield make_chunk_event({"content": "Refund app"})
        if failure_mode == "reset":
            raise ConnectionError
        if failure_mode == "truncated-line":
            yield b'data: {"choi'
        if failure_mode == "error-event":
            yield b'data: {"error": {"message": "out of memory"}}\n\n' + DONE_EVENT

    backend.respond = lambda body: make_stream_response(generate_chunks())
    with pytest.raises(openai.APIError, match=r"broke off|out of memory"):
        join_content(task.send_chat(stream=True).parse())
    (row,) = task.wait_for_completions()
    assert row["status"] == "incomplete"
    task.send_feedback(completion_id=row["id"], score=1).raise_for_status()
    assert task.list_items("examples") == []


def test_interleaved_choices_are_logged_separately(backend, task):
    deltas = [("ap", 0), ("pl", 1), ("ple", 0), ("um", 1)]
    events = [make_chunk_event({"content": text}, index=index) for text, index in deltas]
    backend.respond = lambda body: make_stream_response(
        [*events, make_chunk_event({}, "stop"), make_chunk_event({}, "stop", 1), DONE_EVENT]
    )
    list(task.send_chat(stream=True, n=2).parse())
    assert task.wait_for_completions()[0]["outputs"] == ["apple", "plum"]


def test_interleaved_tool_calls_are_logged_separately(backend, task):
    deltas = [(0, "stock", '{"bin"'), (1, "price", '{"sku"'), (0, None, ":4}"), (1, None, ":9}")]
    events = [
        make_chunk_event(
            {"tool_calls": [{"index": index, "function": {"name": name, "arguments": text}}]}
        )
        for index, name, text in deltas
    ]
    backend.respond = lambda body: make_stream_response(
        [*events, make_chunk_event({}, "tool_calls"), DONE_EVENT]
    )
    list(task.send_chat(stream=True).parse())
    assert json.loads(task.wait_for_completions()[0]["output"]) == [
        {"name": "stock", "arguments": '{"bin":4}'},
        {"name": "price", "arguments": '{"sku":9}'},
    ]
