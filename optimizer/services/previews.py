"""Shows the messages that a version produces, and its effect on one input."""

import asyncio
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from core.errors import BadGatewayError
from core.prompt.block import EMPTY_BLOCK, PromptBlock
from core.prompt.components.base import RenderOptions
from core.prompt.components.predictor import Predictor
from core.prompt.fragment import PromptFragment
from core.prompt.request_builder import build_request
from core.prompt.request_template import RequestTemplate
from core.prompt.served_version import ServedVersion
from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import ChatResponse
from core.protocol.json_codec import DECODE_ERRORS
from optimizer.dataset import traffic_profile
from optimizer.dataset.case_builder import CaseBuilder
from optimizer.services.context import ServiceContext
from optimizer.services.schemas.versions import TryRequest, TryResponse, VersionMessagesResponse
from store import tasks, versions

INPUT_PLACEHOLDER = "{input}"
_DYNAMIC_WARNING = (
    "This version also adds text that depends on each input, such as a prediction or the "
    "nearest examples, which only the proxy can do. "
    "These messages alone will not reproduce its score."
)
_REVOCATION_WARNING = "This version is withdrawn: it quotes text that may not be served."
# Below the 60 seconds after which nginx and most load balancers end a request.
_MAX_COMPARISON_SECONDS = 55
_MAX_ERROR_BODY_BYTES = 2000


@dataclass(frozen=True)
class BackendCall:
    request: ChatRequest
    output: str = ""
    is_truncated: bool = False
    error: str | None = None
    error_body: str = ""
    """The start of the backend's response, which may quote the request."""


@dataclass(frozen=True)
class OutputComparison:
    version: int | None
    skip_reason: str | None
    without_block: BackendCall
    with_block: BackendCall | None
    """None if there is no version, or if the relay would omit its block."""


class _PreparedRequests(NamedTuple):
    model: str
    bodies: list[bytes]
    """The request without the block and, unless the relay would omit it, with the block."""
    version: int | None
    skip_reason: str | None


def get_version_messages(
    context: ServiceContext, task_id: str, number: int
) -> VersionMessagesResponse:
    """Return the messages that the backend would receive, with a placeholder for a hint."""
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        version = versions.get_version(session, task_id, number)
        template = version.template or traffic_profile.infer_traffic_profile(session, task).template
    block, fragments = version.block, version.block.static_fragments
    if predictor := block.get_component(Predictor):
        fragments.append(PromptFragment(hint=predictor.placeholder_hint))
    body = block.inject_fragments(_build_placeholder_request(template), fragments)
    response = VersionMessagesResponse(
        version=number, messages=msgspec.json.decode(body)["messages"]
    )
    warnings = [_DYNAMIC_WARNING] if block.dynamic_components else []
    if version.is_revoked:
        warnings.append(_REVOCATION_WARNING)
    if warnings:
        response.warnings = warnings
    return response


async def try_input(context: ServiceContext, task_id: str, request: TryRequest) -> TryResponse:
    """Send the input to the backend as the application would, without and with a version."""
    prepared = await _prepare_requests(context, task_id, request)
    timeout_seconds = context.settings.optimizer.call_timeout_seconds
    outputs = []
    for body in prepared.bodies:
        call = await _call_backend(context, task_id, prepared.model, body, timeout_seconds)
        if call.error:
            raise BadGatewayError(call.error)
        outputs.append(call.output)
    response = TryResponse(
        version=prepared.version,
        output_without_block=outputs[0],
        output_with_block=outputs[-1] if prepared.version else None,
    )
    if prepared.skip_reason:
        response.skip_reason = prepared.skip_reason
    return response


async def compare_outputs(
    context: ServiceContext, task_id: str, request: TryRequest
) -> OutputComparison:
    """Do as `try_input` does, but return each call's messages, and its failure as a value."""
    prepared = await _prepare_requests(context, task_id, request)
    timeout_seconds = min(context.settings.optimizer.call_timeout_seconds, _MAX_COMPARISON_SECONDS)
    baseline, *others = await asyncio.gather(
        *(
            _call_backend(context, task_id, prepared.model, body, timeout_seconds)
            for body in prepared.bodies
        )
    )
    return OutputComparison(
        prepared.version, prepared.skip_reason, baseline, others[0] if others else None
    )


async def _prepare_requests(
    context: ServiceContext, task_id: str, request: TryRequest
) -> _PreparedRequests:
    backend_models = await context.relay.list_models()
    chat_request, number, block = await asyncio.to_thread(
        _load_request_and_block, context, task_id, request, next(iter(backend_models), "")
    )
    model, bodies = chat_request.model, [chat_request.encode()]
    if number is None or not block:
        return _PreparedRequests(model, bodies, None, None)
    # Like a run's candidate, the block is tried even for another model or request template.
    backend = await context.relay.select_backend(model, task_id)
    built = await build_request(ServedVersion(block), chat_request, backend, RenderOptions())
    bodies += [built.body] if built.body else []
    return _PreparedRequests(model, bodies, number, built.skip_reason and built.skip_reason.value)


def _build_placeholder_request(template: RequestTemplate | None) -> ChatRequest:
    """Return a request that matches `template`, with placeholders for its variable parts."""
    if template is None:
        return ChatRequest.from_messages([{"role": "user", "content": INPUT_PLACEHOLDER}])
    system_text = traffic_profile.format_system_pattern(template)
    if template.system_pattern == ("", system_text[1:-1], ""):
        # The pattern comes from the task's `instruction`, which was the whole system prompt when
        # the block was validated.
        system_text = template.system_pattern[1]
    messages = [{"role": "system", "content": system_text}] if system_text else []
    messages.append({"role": "user", "content": INPUT_PLACEHOLDER.join(template.user_pattern)})
    request = ChatRequest.from_messages(messages)
    has_tools = template.fields.get("tools", "null") != "null"
    return request.with_fields(tools=[{}]) if has_tools else request


def _load_request_and_block(
    context: ServiceContext, task_id: str, request: TryRequest, default_model: str
) -> tuple[ChatRequest, int | None, PromptBlock]:
    """Return the application's request for the input, and the version's number and block."""
    with context.database.read() as session:
        task = tasks.get_task(session, task_id)
        profile = traffic_profile.infer_traffic_profile(session, task)
        number = request.version or task.active_version
        version = versions.get_unrevoked_version(session, task_id, number) if number else None
    if profile.template is None:
        # Too few requests for a template still show the application's system prompt.
        candidates = (row for row in profile.scanned_requests if not row.has_tool_results)
        profile = replace(profile, reference_request=next(candidates, None))
    case_builder = CaseBuilder(task, profile, profile.model or default_model)
    chat_request = case_builder.build_request_for_input(request.input)
    return chat_request, number, version.block if version else EMPTY_BLOCK


async def _call_backend(
    context: ServiceContext, task_id: str, model: str, body: bytes, timeout_seconds: float
) -> BackendCall:
    call = BackendCall(ChatRequest.parse(body))
    try:
        async with asyncio.timeout(timeout_seconds):
            status, response_body = await context.relay.send_chat_request(model, task_id, body)
    except TimeoutError:
        return replace(call, error=f"The backend sent no response within {timeout_seconds:g} s.")
    response = ChatResponse()
    try:
        response.add_chunk(response_body)
    except DECODE_ERRORS:
        response.has_error = True
    if not response.is_complete:
        return replace(
            call,
            error=f"The backend answered {status}, with no completion.",
            error_body=response_body[:_MAX_ERROR_BODY_BYTES].decode(errors="replace"),
        )
    return replace(call, output=response.text, is_truncated=response.is_truncated)
