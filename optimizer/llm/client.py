"""The optimizer's client of a model server, with low priority, retries, caching and accounting."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from enum import Enum, auto
from functools import partial
from typing import Self, TypeVar

from core.backend_info import (
    BackendInfo,
    fetch_backend_info,
)
from core.errors import BackendError, CallTimeoutError
from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import ChatResponse, Usage
from core.settings import EndpointSettings, OptimizerSettings
from core.text.normalization import compute_digest
from core.tokens import estimate_tokens
from optimizer.llm.budget import Budget
from optimizer.llm.capacity import INITIAL_CONCURRENCY, CapacityEstimator
from optimizer.llm.parameter_adapter import SYSTEM_ROLE, CallResult, ParameterAdapter
from optimizer.llm.rate_limiter import LimiterHandle
from optimizer.llm.response_cache import ResponseCache
from optimizer.llm.retry_policy import RetryPolicy
from optimizer.llm.staleness_check import StalenessCheck
from optimizer.llm.task_pool import map_with_limit
from optimizer.llm.transport import ChatTransport, RequestRejection

Item = TypeVar("Item")
Result = TypeVar("Result")

BACKEND_NAME = "backend"
_WARM_UP_SECONDS = 1
_DEFAULT_OUTPUT_TOKENS = 256
_MAX_LISTED_MODELS = 10
_REQUIRED_FIELDS = ("model", "messages")
# A replay keeps the application's parameters. A task without traffic gets these two from us.
_ADAPTABLE_REPLAY_FIELDS = ("temperature", "max_tokens")


class CallPurpose(Enum):
    REPLAY = auto()
    """An application's request, with or without a block."""
    QUERY = auto()
    """A prompt of the optimizer at temperature 0, such as a judge's."""
    SAMPLING = auto()
    """Random text that is evaluated later, so a stale response cannot cause a wrong decision."""


class LLMClient:
    def __init__(
        self,
        name: str,
        server: EndpointSettings,
        settings: OptimizerSettings,
        cache: ResponseCache,
        handle: LimiterHandle | None = None,
    ) -> None:
        """`name` is for error messages. Only the backend needs a `handle` of a rate limiter."""
        self.info = BackendInfo(server.url, {})
        self.uncached_call_count = 0
        self.cache, self._limiter_handle = cache, handle
        self._staleness_checks: defaultdict[Hashable, StalenessCheck] = defaultdict(StalenessCheck)
        # A backend that we start has a new port each time, so its URL cannot be part of the key.
        self._cache_namespace = (name if name == BACKEND_NAME else server.url).encode()
        self._capacity = handle.limiter.capacity if handle else CapacityEstimator(settings)
        self._tokens_per_byte = estimate_tokens(1)
        self._total_prompt_bytes = self._total_prompt_tokens = 0
        self._max_output_tokens = _DEFAULT_OUTPUT_TOKENS
        self._has_responded = False
        self._pending_since: float | None = None
        self._transport = ChatTransport(
            name, server, settings.call_timeout_seconds, is_backend=name == BACKEND_NAME
        )
        self._retry_policy = RetryPolicy(self._transport.description, self._is_down)
        self.adapter = ParameterAdapter(server.url)
        self._replicas: Sequence[LLMClient] = ()

    def with_replicas(self, replicas: Sequence["LLMClient"]) -> "LLMClient":
        """Return a copy that moves to the first reachable one of `replicas` if its server fails.

        It borrows their connections and leaves them unchanged, since they may serve other models.
        """
        client = copy(self)
        client._replicas = replicas
        client._retry_policy = RetryPolicy(self.description, client._is_down)
        return client

    async def __aenter__(self) -> Self:
        info = await fetch_backend_info(self.info.url, self.fetch) or self.info
        self.info = replace(info, token_count_cache={})
        if self.info.is_llama_cpp:
            # Its slots share no prefix cache, and live requests need one of them.
            self._capacity.restrict_calls(1)
        return self

    async def __aexit__(self, *_: object) -> None:
        self._transport.http.close()

    async def get_backend_info(self) -> BackendInfo:
        return self.info

    async def fetch(self, url: str, body: bytes | None) -> bytes | None:
        return await self._transport.http.fetch(url, body)

    @property
    def description(self) -> str:
        return self._transport.description

    def raise_if_unresponsive(self, timeout_seconds: float) -> None:
        """Raise `BackendError` if no call has succeeded for more than `timeout_seconds`."""
        elapsed_seconds = time.monotonic() - (self._pending_since or math.inf)
        if elapsed_seconds > timeout_seconds:
            raise BackendError(
                f"{self._transport.description} did not answer for {elapsed_seconds:.0f} seconds."
            )

    def estimate_prompt_tokens(self, byte_count: int) -> float:
        """Return the expected prompt tokens of a request body, at the mean ratio so far."""
        if not self._total_prompt_bytes:
            return estimate_tokens(byte_count)
        return byte_count * self._total_prompt_tokens / self._total_prompt_bytes

    def estimate_max_tokens(self, request: ChatRequest, byte_count: int) -> int:
        """Return the tokens that must remain for `request` to be sent with a body of this size."""
        output_limit = request.max_tokens or self._max_output_tokens
        choice_count = request.get_field("n", int) or 1
        return math.ceil(byte_count * self._tokens_per_byte) + output_limit * choice_count

    async def map_concurrently(
        self,
        function: Callable[[Item], Awaitable[Result]],
        items: Sequence[Item],
        on_warm: Callable[[], None] = lambda: None,
        *,
        is_warm: bool = False,
    ) -> list[Result]:
        """Call `function` on each item, up to the concurrency limit. The first error stops all.

        Unless `is_warm`, the first item starts alone to fill the prefix cache. `on_warm` is called
        after that.
        """
        limit = self._capacity.call_limit
        # Before the first response, the cost of concurrent calls is unknown.
        can_overlap = self._has_responded and limit > 1
        head_start_seconds = (0 if is_warm else _WARM_UP_SECONDS) if can_overlap else None
        # The rate limiter holds back the surplus, which lets it try a higher limit.
        task_count = limit * (4 if self._limiter_handle and limit > 1 else 1)
        return await map_with_limit(function, items, task_count, head_start_seconds, on_warm)

    async def map_blocks(
        self, evaluate: Callable[[Item], Awaitable[Result]], blocks: Sequence[Item], call_count: int
    ) -> list[Result]:
        """Call `evaluate`, which makes `call_count` calls, on as many blocks at once as fit."""
        return await map_with_limit(evaluate, blocks, self.get_block_limit(call_count))

    def get_block_limit(self, call_count: int) -> int:
        """Return how many blocks of `call_count` calls keep the backend busy, and no more.

        On a slow backend it is 1, so that a budget which ends leaves whole results.
        """
        limit = self._capacity.call_limit
        return math.ceil(3 * limit / max(call_count, 1)) if limit > INITIAL_CONCURRENCY else 1

    async def complete_chat(
        self,
        request: ChatRequest,
        body: bytes,
        budget: Budget,
        *,
        use_cache: bool = True,
        purpose: CallPurpose = CallPurpose.REPLAY,
    ) -> CallResult:
        """Send `body`, which is `request` with or without a block, and retry transient errors."""
        if not use_cache:
            return await self._send_adapted(request, body, purpose, None, budget)
        cache_key = compute_digest(self._cache_namespace + body)
        if purpose is not CallPurpose.SAMPLING and self.cache.is_from_earlier_run(cache_key):
            # New weights may change only the responses with a block, or only those of one model.
            check = self._staleness_checks[purpose, request.model, body != request.encode()]
            async with check.lock:
                if not check.has_passed and self.cache.is_from_earlier_run(cache_key):
                    # A run that is taken over after its time limit needs the cache to reach the
                    # gate again.
                    unlimited = budget.without_time_limit()
                    send = partial(self._send_adapted, request, body, purpose, None, unlimited)
                    return await self._resend_cached(check, cache_key, send)
        if cached := self.cache.get(cache_key):
            return self._transport.parse_response(cached)
        return await self._send_adapted(request, body, purpose, cache_key, budget)

    async def _resend_cached(
        self, check: StalenessCheck, cache_key: str, send: Callable[[], Awaitable[CallResult]]
    ) -> CallResult:
        """Return a new response to a cached request, and drop the cache if `check` then fails."""
        cached = self._transport.parse_response(self.cache.get(cache_key) or b"")

        async def resend() -> Sequence[str]:
            return _get_outputs(await send())

        response = await send()
        await check.add_sample(cached.outputs, _get_outputs(response), resend)
        if check.is_stale:
            self.cache.drop_stale()
        return response

    async def _send_adapted(
        self,
        request: ChatRequest,
        body: bytes,
        purpose: CallPurpose,
        cache_key: str | None,
        budget: Budget,
    ) -> CallResult:
        def send_with_retries(adapted_body: bytes) -> Awaitable[CallResult]:
            send = partial(self._send_metered, request, adapted_body, cache_key, budget)
            return self._retry_policy.call_with_retries(send, budget)

        adaptable = (
            _ADAPTABLE_REPLAY_FIELDS
            if purpose is CallPurpose.REPLAY
            else [*(name for name in request.fields if name not in _REQUIRED_FIELDS), SYSTEM_ROLE]
        )
        return await self.adapter.send_adapted(request, body, adaptable, send_with_retries)

    async def _send_metered(
        self, request: ChatRequest, body: bytes, cache_key: str | None, budget: Budget
    ) -> CallResult:
        output_limit = request.max_tokens or self._max_output_tokens
        choice_count = request.get_field("n", int) or 1
        prompt_tokens = math.ceil(len(body) * self._tokens_per_byte)
        # Many applications set a limit far above the length of their outputs.
        expected_tokens = prompt_tokens + min(output_limit, self._max_output_tokens) * choice_count
        fetch_load = partial(self.info.fetch_load, self.fetch)
        handle = self._limiter_handle
        admission = (
            handle.limiter.acquire(handle, expected_tokens, fetch_load, budget)
            if handle
            else nullcontext()
        )
        async with admission, budget.admit_call(self.estimate_max_tokens(request, len(body))):
            try:
                response = await self._post_completion(body, cache_key)
            except (asyncio.CancelledError, CallTimeoutError):
                budget.meter.record_tokens(Usage(prompt_tokens))
                raise
            except BackendError as error:
                self._raise_if_unlisted(request.model, error)
                raise
            self.uncached_call_count += 1
            if isinstance(response, ChatResponse):
                output_tokens = math.ceil(estimate_tokens(len("".join(response.outputs))))
                usage = response.usage or Usage(prompt_tokens, output_tokens)
                budget.meter.record_tokens(usage)
                self._has_responded = True
                self._total_prompt_bytes += len(body)
                self._total_prompt_tokens += usage.prompt_tokens
                self._tokens_per_byte = max(self._tokens_per_byte, usage.prompt_tokens / len(body))
                self._max_output_tokens = max(self._max_output_tokens, usage.completion_tokens)
            return response

    def _raise_if_unlisted(self, model: str | None, error: BackendError) -> None:
        """Add the valid model names to a permanent `error`, if `model` is not one of them."""
        names = sorted(self.info.context_windows)[:_MAX_LISTED_MODELS]
        if type(error) is BackendError and names and not self.info.lists_model(model or ""):
            suffix = f" {self.description} lists these models: {', '.join(names)}."
            raise BackendError(error.reason, suffix) from None

    async def _is_down(self) -> bool:
        """Return whether a server that was up is down now, and no replica can take over."""
        if not self.info.context_windows:
            return False
        for client in (self, *self._replicas):
            if await fetch_backend_info(client.info.url, client.fetch):
                self._transport, self.info = client._transport, client.info
                self._limiter_handle, self._capacity = client._limiter_handle, client._capacity
                return False
        return True

    async def _post_completion(self, body: bytes, cache_key: str | None) -> CallResult:
        self._pending_since = self._pending_since or time.monotonic()
        sent_at = time.monotonic()
        content = await self._transport.post_completion(body)
        if isinstance(content, RequestRejection):
            return content
        self._pending_since = None
        response = self._transport.parse_response(content)
        response.latency_seconds = time.monotonic() - sent_at
        if cache_key:
            self.cache.put(cache_key, content)
        return response


def _get_outputs(response: CallResult) -> Sequence[str]:
    return response.outputs if isinstance(response, ChatResponse) else ()
