"""A model that the optimizer prompts itself, as writer, discriminator or judge."""

import asyncio
from typing import Any

from core.errors import BackendError
from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import ChatResponse
from optimizer.llm.budget import Budget
from optimizer.llm.client import CallPurpose, LLMClient
from optimizer.llm.transport import RequestRejection

Messages = list[dict[str, str]]

THINKING_TOKENS = 2048
# Any model that does not think first finishes its answer to this within the limit.
_PROBE_MESSAGES = [{"role": "user", "content": "Which is larger, 2 or 7? Give only the digit."}]
_PROBE_TOKENS = 16


class ChatModel:
    """Gives a model that always thinks room to do so."""

    def __init__(self, client: LLMClient, name: str) -> None:
        self.client, self.name = client, name
        self._always_thinks: bool | None = None
        """None until an output is cut off."""
        self._probe_lock = asyncio.Lock()
        self._has_responded = False

    async def complete_chat(
        self,
        messages: Messages,
        max_tokens: int,
        budget: Budget,
        *,
        use_cache: bool = True,
        **fields: Any,
    ) -> ChatResponse | None:
        """Return the response, or None if the server rejects only this prompt."""
        switch: dict[str, Any] = {"chat_template_kwargs": {"enable_thinking": False}}
        switch = switch if self.client.info.is_vllm_or_llama_cpp else {}
        has_room = bool(self._always_thinks)
        response = await self._send_chat(
            messages,
            max_tokens + THINKING_TOKENS * has_room,
            budget,
            use_cache=use_cache,
            **fields,
            **switch,
        )
        if has_room or not response or not response.is_truncated:
            return response
        async with self._probe_lock:
            if response.is_still_thinking:
                self._always_thinks = True
            elif self._always_thinks is None:
                self._always_thinks = await self.detect_thinking(budget, **switch)
        if self._always_thinks:
            return await self.complete_chat(
                messages, max_tokens, budget, use_cache=use_cache, **fields
            )
        return response

    async def generate_text(
        self, messages: Messages, max_tokens: int, budget: Budget, **fields: Any
    ) -> str:
        """Return the output, or an empty string if it was rejected or truncated."""
        response = await self.complete_chat(messages, max_tokens, budget, **fields)
        return response.text if response and not response.is_truncated else ""

    async def detect_thinking(self, budget: Budget, **fields: Any) -> bool:
        """Return whether the model thinks, even if a cut-off output does not show it.

        A chat template may open the thinking section, and a server may hide all of it.
        """
        fields |= {"temperature": 0}
        short = await self._send_chat(_PROBE_MESSAGES, _PROBE_TOKENS, budget, **fields)
        if not short or not short.is_truncated or short.has_thinking:
            return bool(short and short.has_thinking)
        full = await self._send_chat(_PROBE_MESSAGES, THINKING_TOKENS, budget, **fields)
        # Without thinking, the full answer would continue the short one.
        return bool(full and (full.has_thinking or len(full.text) < len(short.text)))

    async def _send_chat(
        self,
        messages: Messages,
        max_tokens: int,
        budget: Budget,
        *,
        use_cache: bool = True,
        **fields: Any,
    ) -> ChatResponse | None:
        request = ChatRequest.from_messages(messages).with_fields(
            model=self.name, max_tokens=max_tokens, **fields
        )
        purpose = CallPurpose.QUERY if fields.get("temperature") == 0 else CallPurpose.SAMPLING
        response = await self.client.complete_chat(
            request, request.encode(), budget, use_cache=use_cache, purpose=purpose
        )
        if not isinstance(response, RequestRejection):
            self._has_responded = True
            return response
        if self._has_responded:
            return None
        raise BackendError(response.message)
