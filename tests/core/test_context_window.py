import asyncio
import json

import pytest

from core.backend_info import fetch_backend_info
from core.protocol.chat_request import ChatRequest

URL = "http://backend.invalid"
OLLAMA_MODEL = {"id": "small:latest", "owned_by": "library"}
LOADED_MODELS = {"models": [{"name": "small:latest", "context_length": 4096}]}


def check_request(model_entry, text, other_routes=None, max_tokens=500):
    """Return whether `text` fits, and the backend's info. Unlisted routes return an error."""
    routes = {"/v1/models": {"data": [model_entry]}, **(other_routes or {})}

    async def fetch(url, body):
        response = routes.get(url.removeprefix(URL))
        return response and json.dumps(response).encode()

    messages = [{"role": "user", "content": text}]
    body = json.dumps({"model": "small", "max_tokens": max_tokens, "messages": messages}).encode()
    info = asyncio.run(fetch_backend_info(f"{URL}/v1", fetch))
    return asyncio.run(info.fits_context_window(ChatRequest.parse(body), body, fetch)), info


@pytest.mark.parametrize(
    ("model_entry", "is_vllm"),
    [
        ({"id": "small", "max_model_len": 4096}, True),
        ({"id": "small", "context_length": 4096}, False),
        ({"id": "small", "context_window": 4096}, False),
        ({"id": "small", "max_context_length": 4096}, False),
        (OLLAMA_MODEL, False),
    ],
)
@pytest.mark.parametrize(
    ("text", "should_fit"),
    [("word " * 1400, True), ("word " * 3700, False), ("1234567" * 550, False)],
    ids=["prose", "long-prose", "digits"],
)
def test_context_window_is_checked_without_tokenize(model_entry, is_vllm, text, should_fit):
    does_fit, info = check_request(model_entry, text, {"/api/ps": LOADED_MODELS})
    assert (does_fit, info.is_vllm_or_llama_cpp) == (should_fit, is_vllm)


@pytest.mark.parametrize(
    "model_entry", [{"id": "small"}, {"id": "small", "context_window": {"input": 1}}, OLLAMA_MODEL]
)
def test_unknown_context_window_does_not_prevent_a_block(model_entry):
    assert check_request(model_entry, "word " * 9000)[0]


def test_unreachable_max_tokens_does_not_prevent_a_block_on_ollama():
    assert check_request(OLLAMA_MODEL, "word", {"/api/ps": LOADED_MODELS}, max_tokens=8192)[0]
