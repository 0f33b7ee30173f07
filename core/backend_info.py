"""Differences between model servers: context windows, token counts, load and errors."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgspec

from core.offload import run_parser
from core.protocol.chat_request import ChatRequest
from core.protocol.json_codec import DECODE_ERRORS, encode_json
from core.text.normalization import compute_digest
from core.tokens import estimate_token_ceiling

# fetch(url, body) sends a GET if body is None, else a POST. It returns the response body if the
# status is 200, else None.
Fetch = Callable[[str, bytes | None], Awaitable[bytes | None]]

# vLLM's default limit for `top_logprobs`.
MAX_TOP_LOGPROBS = 20
# The tokens that a chat template may add to the request's text, such as a default system prompt.
_CHAT_TEMPLATE_OVERHEAD_TOKENS = 256
# The tokens reserved for the output when the request sets no `max_tokens`.
_DEFAULT_OUTPUT_TOKENS = 256
# The `owned_by` of a model from Ollama's own registry, or of one that was created locally.
_OLLAMA_OWNER = "library"
_PROMPT_FIELDS = (
    *("model", "messages", "tools", "chat_template", "chat_template_kwargs"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
)
# Decoding into a struct skips all other fields, without allocating them.
_PromptFields = msgspec.defstruct(
    "_PromptFields", [(name, msgspec.Raw, msgspec.UNSET) for name in _PROMPT_FIELDS]
)
_PROMPT_ERROR_PATTERN = re.compile(
    rb"context[ _](length|size|window)|max_(completion_|output_)?tokens|too long|longer than"
    rb"|model length|template|jinja|\broles?\b|system message",
    re.IGNORECASE,
)
_GAUGE_PATTERN = rb"^(?:vllm:num_requests_%b|llamacpp:requests_%b)(?:\{.*\})? (\d+)"
_RUNNING_GAUGE = re.compile(_GAUGE_PATTERN % (b"running", b"processing"), re.MULTILINE)
_WAITING_GAUGE = re.compile(_GAUGE_PATTERN % (b"waiting", b"deferred"), re.MULTILINE)


class BackendLoad(NamedTuple):
    """A backend's request counts, including the optimizer's requests."""

    running: int = 0
    waiting: int = 0


class _LlamaCppMetadata(msgspec.Struct):
    n_ctx: int | None = None


class _ModelEntry(msgspec.Struct):
    id: str
    max_model_len: int | None = None
    parent: str | None = None
    meta: _LlamaCppMetadata | None = None
    owned_by: Any = None
    # Other servers' names for the context window. An unexpected type must not fail the decoding.
    context_length: Any = None
    context_window: Any = None
    max_context_length: Any = None

    def get_generic_window(self) -> int | None:
        values = self.context_length, self.context_window, self.max_context_length
        return next((value for value in values if type(value) is int and value > 0), None)


class _ModelList(msgspec.Struct):
    data: list[_ModelEntry]


class _OllamaModel(msgspec.Struct):
    name: str
    context_length: int | None = None


class _OllamaModelList(msgspec.Struct):
    models: list[_OllamaModel]


class _TokenCountResponse(msgspec.Struct):
    count: int | None = None
    input_tokens: int | None = None


@dataclass(frozen=True)
class BackendInfo:
    """The properties that a backend reports at /v1/models."""

    url: str
    context_windows: dict[str, int | None]
    is_llama_cpp: bool = False
    is_vllm_or_llama_cpp: bool = False
    """Whether non-OpenAI request fields and routes are safe. Other servers may reject them."""
    token_count_cache: dict[str, int] | None = None
    """By digest of the body. It is unbounded, so a run has one and a relay does not."""

    def lists_model(self, model: str) -> bool:
        return model in self.context_windows or f"{model}:latest" in self.context_windows

    def get_context_window(self, model: str) -> int | None:
        if self.is_llama_cpp and len(self.context_windows) == 1:
            # llama.cpp with a single model accepts any model name.
            return next(iter(self.context_windows.values()))
        # Ollama lists a model with its tag, which a request may omit.
        return self.context_windows.get(model) or self.context_windows.get(f"{model}:latest")

    async def fits_context_window(self, request: ChatRequest, body: bytes, fetch: Fetch) -> bool:
        """Return whether `body`, `request` with a block injected, leaves space for `max_tokens`.

        vLLM silently reduces the output limit, and Ollama truncates the prompt, so waiting for an
        error response is not enough. If the backend cannot count tokens, a high estimate is used.
        """
        context_window = self.get_context_window(request.model)
        truncation_limit = request.get_field("truncate_prompt_tokens", int)
        if context_window is None:
            return not truncation_limit
        output_tokens = request.max_tokens or _DEFAULT_OUTPUT_TOKENS
        if output_tokens >= context_window and not self.is_vllm_or_llama_cpp:
            # Ollama accepts a `max_tokens` that no output can reach, which then means no limit.
            output_tokens = _DEFAULT_OUTPUT_TOKENS
        max_prompt_tokens = context_window - output_tokens
        if truncation_limit and truncation_limit > 0:
            max_prompt_tokens = min(max_prompt_tokens, truncation_limit)
        # A token is at least one byte, so most requests fit without a call to the tokenizer.
        if len(body) + _CHAT_TEMPLATE_OVERHEAD_TOKENS <= max_prompt_tokens:
            return True
        chat_body = await run_parser(len(body), request.convert_to_chat_body, body)
        if self.is_vllm_or_llama_cpp and (token_count := await self.count_tokens(chat_body, fetch)):
            return token_count <= max_prompt_tokens
        estimate = await run_parser(len(chat_body), estimate_token_ceiling, chat_body)
        return estimate + _CHAT_TEMPLATE_OVERHEAD_TOKENS <= max_prompt_tokens

    async def fetch_load(self, fetch: Fetch) -> BackendLoad:
        """Return the request counts from /metrics, or zeros if the backend does not report them."""
        url = f"{self.url.removesuffix('/v1')}/metrics"
        metrics = (await fetch(url, None) if self.is_vllm_or_llama_cpp else None) or b""
        return BackendLoad(
            running=sum(map(int, _RUNNING_GAUGE.findall(metrics))),
            waiting=sum(map(int, _WAITING_GAUGE.findall(metrics))),
        )

    async def count_tokens(self, body: bytes, fetch: Fetch) -> int | None:
        """Return the prompt tokens of the chat request `body`, or None if counting fails."""
        if (cache := self.token_count_cache) is None:
            return await self._fetch_token_count(body, fetch)
        digest = compute_digest(body)
        if digest not in cache and (count := await self._fetch_token_count(body, fetch)):
            cache[digest] = count
        return cache.get(digest)

    async def _fetch_token_count(self, body: bytes, fetch: Fetch) -> int | None:
        if self.is_llama_cpp:
            response_body = await fetch(f"{self.url}/chat/completions/input_tokens", body)
        else:
            prompt = await run_parser(len(body), _encode_prompt_fields, body)
            response_body = await fetch(f"{self.url.removesuffix('/v1')}/tokenize", prompt)
        try:
            response = msgspec.json.decode(response_body or b"", type=_TokenCountResponse)
        except DECODE_ERRORS:
            return None
        return response.count or response.input_tokens


def _encode_prompt_fields(body: bytes) -> bytes:
    return encode_json(msgspec.json.decode(body, type=_PromptFields))


async def fetch_backend_info(url: str, fetch: Fetch) -> BackendInfo | None:
    """Return the backend's properties, or None if it does not list its models."""
    try:
        response_body = await fetch(f"{url}/models", None)
        models = msgspec.json.decode(response_body or b"", type=_ModelList).data
    except DECODE_ERRORS:
        return None
    reported_windows = {
        model.id: model.meta.n_ctx if model.meta else model.max_model_len for model in models
    }
    # A model that reports no context window, such as a LoRA adapter, inherits its parent's.
    context_windows = {
        model.id: reported_windows[model.id] or reported_windows.get(model.parent or "")
        for model in models
    }
    is_llama_cpp = any(model.meta for model in models)
    if any(context_windows.values()):
        return BackendInfo(url, context_windows, is_llama_cpp, is_vllm_or_llama_cpp=True)
    is_ollama = any(model.owned_by == _OLLAMA_OWNER for model in models)
    loaded_windows = await _fetch_ollama_windows(url, fetch) if is_ollama else {}
    context_windows = {
        model.id: loaded_windows.get(model.id) or model.get_generic_window() for model in models
    }
    return BackendInfo(url, context_windows, is_llama_cpp)


async def _fetch_ollama_windows(url: str, fetch: Fetch) -> dict[str, int | None]:
    """Return the context window of each loaded model. Ollama reports none for the others."""
    response_body = await fetch(f"{url.removesuffix('/v1')}/api/ps", None)
    try:
        models = msgspec.json.decode(response_body or b"", type=_OllamaModelList).models
    except DECODE_ERRORS:
        return {}
    return {model.name: model.context_length for model in models}


def is_request_rejection(status: int, body: bytes) -> bool:
    """Return whether the server refused to start on a request, which a block may have caused.

    llama.cpp reports a chat template's errors with status 500.
    """
    return status in (400, 413, 422) or (status == 500 and bool(_PROMPT_ERROR_PATTERN.search(body)))
