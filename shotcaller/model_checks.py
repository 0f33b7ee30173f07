"""Checks a model server with the calls that a run makes."""

import os
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from core.backend_info import MAX_TOP_LOGPROBS
from core.errors import BackendError, OutOfBudgetError
from core.protocol.chat_response import ChatResponse
from optimizer.dataset.output_format import is_json_matching_schema
from optimizer.llm.budget import Budget, Cost, UsageMeter
from optimizer.llm.chat_model import ChatModel, Messages
from optimizer.llm.client import LLMClient

_MIN_CONTEXT_TOKENS = 4096
_MAX_PROBED_MODELS = 5
_TOKEN_LIMIT, _TIME_LIMIT_SECONDS = 100_000, 120
# A run waits much longer for a server that is down or overloaded.
_STALL_TIMEOUT_SECONDS = 15
_PROBE_SCHEMA = {
    "type": "object",
    "properties": {"fine": {"type": "boolean"}},
    "required": ["fine"],
    "additionalProperties": False,
}


class Finding(NamedTuple):
    check: str
    status: Literal["ok", "warning", "problem"]
    message: str
    fix: str = ""

    def to_json(self) -> dict[str, str]:
        """Return it as `doctor --json` prints it."""
        return {"check": self.check, "status": self.status, "found": self.message, "fix": self.fix}


async def check_model_server(
    name: str, client: LLMClient, model_name: str, *, is_backend: bool
) -> list[Finding]:
    """Check the server of the backend or role `name`. `model_name` may be empty."""
    findings = []
    budget = Budget.from_limit(Cost(_TOKEN_LIMIT, _TIME_LIMIT_SECONDS), UsageMeter({}))
    budget = replace(budget, stall_timeout_seconds=_STALL_TIMEOUT_SECONDS)
    try:
        model = await _find_chat_model(client, model_name, budget)
        findings.append(Finding(name, "ok", f"{model.name} answers."))
        if is_backend:
            findings += [finding async for finding in _check_features(model, budget)]
    except (BackendError, OutOfBudgetError) as error:
        variable = f"SHOTCALLER_{name.split()[0].upper()}__API_KEY"
        fix = f"Check that it runs, its URL, and its api_key, such as {variable}."
        return [*findings, Finding(name, "problem", str(error) or "It did not answer.", fix)]
    if refused := sorted(client.adapter.get_profile(model.name).refused):
        message = f"It refuses {', '.join(refused)}. Runs adapt their calls."
        findings.append(Finding(f"{name} parameters", "ok", message))
    return findings


async def _find_chat_model(client: LLMClient, model_name: str, budget: Budget) -> ChatModel:
    """Return the first model that answers a writer's call. An embedding model does not."""
    names = [model_name] if model_name else sorted(client.info.context_windows, key=_may_embed)
    errors = []
    for name in names[:_MAX_PROBED_MODELS]:
        model = ChatModel(client, name)
        try:
            await model.complete_chat(
                _build_messages("Say yes."), 4, budget, temperature=0.7, seed=1
            )
        except BackendError as error:
            errors.append(error)
        else:
            return model
    raise errors[0] if errors else BackendError(f"{client.info.url}/models lists no model.")


def _may_embed(model_name: str) -> bool:
    return "embed" in model_name.lower() or "rerank" in model_name.lower()


def _build_messages(text: str) -> Messages:
    return [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": text}]


async def _check_features(model: ChatModel, budget: Budget) -> AsyncIterator[Finding]:
    async def send_probe(text: str, max_tokens: int = 1, **fields: Any) -> ChatResponse | None:
        return await model.complete_chat(
            _build_messages(text), max_tokens, budget, temperature=0, **fields
        )

    def build_finding(check: str, is_ok: object, success: str, failure: str, fix: str) -> Finding:
        return Finding(check, "ok", success) if is_ok else Finding(check, "warning", failure, fix)

    context_tokens = model.client.info.get_context_window(model.name)
    message = f"{context_tokens:,} tokens." if context_tokens else "The backend does not say."
    fix = f"Give vLLM --max-model-len {_MIN_CONTEXT_TOKENS} or more, so that blocks have room."
    is_large_enough = (context_tokens or 0) >= _MIN_CONTEXT_TOKENS
    yield build_finding("context size", is_large_enough, message, message, fix)

    # It fills more than one cache page, which has up to 1,024 tokens. The two calls differ at the
    # end, so that the response cache does not answer the second.
    line_count = 200 if is_large_enough else 100
    long_prompt = f"{os.urandom(4).hex()} " + "This line fills the cache. " * line_count
    await send_probe(f"{long_prompt}Say yes.")
    response = await send_probe(f"{long_prompt}Say no.")
    cached_tokens = response and response.usage and response.usage.cached_tokens
    fix = "Give vLLM --enable-prefix-caching and --enable-prompt-tokens-details."
    failure = "A repeated prompt reports no cached tokens."
    yield build_finding("prefix cache", cached_tokens, "It works.", failure, fix)

    response = await send_probe("Say yes.", logprobs=True, top_logprobs=MAX_TOP_LOGPROBS)
    fix = (
        "adv-icl needs them, and they help auto and piast. "
        f"Give vLLM --max-logprobs {MAX_TOP_LOGPROBS} or more."
    )
    yield build_finding(
        "logprobs", response and response.logprobs, "They are given.", "None are given.", fix
    )

    response_format = {
        "type": "json_schema",
        "json_schema": {"name": "check", "schema": _PROBE_SCHEMA},
    }
    response = await send_probe("Are you well?", 200, response_format=response_format)
    fix = "Written JSON examples need it. Use a backend with response_format, or name a [writer]."
    is_valid = response and is_json_matching_schema(response.text, _PROBE_SCHEMA)
    yield build_finding(
        "structured output", is_valid, "A schema is obeyed.", "A schema is not obeyed.", fix
    )
