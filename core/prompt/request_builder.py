"""Adds a version to a request. The relay, the evaluator and `/try` all call `build_request`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from core.backend_info import BackendInfo
from core.offload import run_parser
from core.prompt.components.base import ComponentUnavailableError, RenderOptions
from core.prompt.fragment import PromptFragment
from core.prompt.served_version import ServedVersion
from core.prompt.skip_reason import SkipReason
from core.protocol.chat_request import ChatRequest


class BackendConnection(Protocol):
    async def get_backend_info(self) -> BackendInfo: ...

    async def fetch(self, url: str, body: bytes | None, /) -> bytes | None: ...


@dataclass(slots=True)
class BuiltRequest:
    body: bytes | None
    """None if the request must be sent unchanged."""
    skip_reason: SkipReason | None = None
    """Why `body` is None, or why a component is missing or degraded."""
    fragments: Sequence[PromptFragment] = ()
    component_error: ComponentUnavailableError | None = None


async def build_request(
    version: ServedVersion, request: ChatRequest, backend: BackendConnection, options: RenderOptions
) -> BuiltRequest:
    """Check eligibility, render the block into `request`, and check the context window."""
    byte_count = request.byte_count
    if skip_reason := await run_parser(byte_count, version.get_skip_reason, request):
        return BuiltRequest(None, skip_reason)
    fragments, component_error = [], None
    for component in version.block.components:
        try:
            fragments.append(await component.render(request, options))
        except ComponentUnavailableError as error:
            skip_reason, component_error = error.skip_reason, error
            if error.fallback is not None:
                fragments.append(error.fallback)
    if not fragments:
        return BuiltRequest(None, skip_reason, (), component_error)
    for fragment in fragments:
        if fragment.skip_reason:
            return BuiltRequest(None, skip_reason or fragment.skip_reason, (), component_error)
    body = await run_parser(byte_count, version.block.inject_fragments, request, fragments)
    backend_info = await backend.get_backend_info()
    if not await backend_info.fits_context_window(request, body, backend.fetch):
        return BuiltRequest(None, SkipReason.CONTEXT_WINDOW_EXCEEDED, fragments, component_error)
    return BuiltRequest(body, skip_reason, fragments, component_error)
