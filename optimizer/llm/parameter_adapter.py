"""Learns which parameters an endpoint refuses, and drops or renames them.

Error messages differ between servers, and may not name the parameter. So a message only decides
what is tried first, and a refusal is learned only if the request then succeeds.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass, field

from core.protocol.chat_request import SYSTEM_ROLES, ChatRequest, prepend_message_text
from core.protocol.chat_response import ChatResponse
from optimizer.llm.transport import RequestRejection

SYSTEM_ROLE = "system"
"""Stands for the system message, which some chat templates refuse."""
_RENAMES = {"max_tokens": "max_completion_tokens"}
_WIDELY_SUPPORTED = ("temperature", "top_p", "seed", "stop", "response_format", SYSTEM_ROLE)
# An operator who enables one of these must not have to wait for its refusal to be forgotten.
_FEATURE_PARAMETERS = {"logprobs", "top_logprobs", "response_format"}
# After this time an endpoint is asked again, since it may have been upgraded.
_MEMORY_SECONDS = 3600

CallResult = ChatResponse | RequestRejection
Send = Callable[[bytes], Awaitable[CallResult]]


@dataclass
class EndpointProfile:
    """What one run knows about one model on one server."""

    accepted: set[str] = field(default_factory=set)
    refused: set[str] = field(default_factory=set)
    refused_values: set[tuple[str, bytes]] = field(default_factory=set)
    """Of the parameters that it accepts with other values."""


_refusal_times: defaultdict[tuple[str, str], dict[str, float]] = defaultdict(dict)
"""By URL and model, and then by parameter. Later runs of this process start from it."""


class ParameterAdapter:
    def __init__(self, url: str) -> None:
        self._url, self._lock = url, asyncio.Lock()
        self._profiles: dict[str, EndpointProfile] = {}

    def get_profile(self, model: str) -> EndpointProfile:
        if model not in self._profiles:
            cutoff = time.monotonic() - _MEMORY_SECONDS
            times = _refusal_times[self._url, model].items()
            self._profiles[model] = EndpointProfile(
                refused={name for name, at in times if at > cutoff}
            )
        return self._profiles[model]

    async def send_adapted(
        self, request: ChatRequest, body: bytes, adaptable: Collection[str], send: Send
    ) -> CallResult:
        """Send `body`, without those of the `adaptable` parameters that the endpoint refuses."""
        profile = self.get_profile(request.model)
        values = _get_values(request, adaptable)
        refused = _find_refused(profile, values)
        result = await send(_adapt_body(body, refused))
        if isinstance(result, ChatResponse):
            profile.accepted |= values.keys() - refused
        elif result.status in (400, 422, 500):
            async with self._lock:
                if (known := _find_refused(profile, values)) != refused:
                    # A concurrent call has learned more.
                    result = await send(_adapt_body(body, known))
                if isinstance(result, RequestRejection):
                    result = await _learn_refusals(profile, values, body, result, send)
                    learned = (profile.refused & values.keys()) - known - _FEATURE_PARAMETERS
                    _refusal_times[self._url, request.model] |= dict.fromkeys(
                        learned, time.monotonic()
                    )
        return result


async def _learn_refusals(
    profile: EndpointProfile,
    values: dict[str, bytes],
    body: bytes,
    rejection: RequestRejection,
    send: Send,
) -> CallResult:
    """Adapt one more parameter at a time until `body` is accepted. Else return `rejection`."""
    known = _find_refused(profile, values)
    adapted: list[str] = []
    result: CallResult = rejection
    while isinstance(result, RequestRejection):
        untried = [name for name in values if name not in known and name not in adapted]
        if (suspect := _select_suspect(profile, untried, result)) is None:
            return rejection
        adapted.append(suspect)
        result = await send(_adapt_body(body, [*known, *adapted]))
    # The last one was necessary. Each earlier one is restored if the endpoint accepts it.
    for name in adapted[:-1]:
        others = [other for other in adapted if other != name]
        if isinstance(restored := await send(_adapt_body(body, [*known, *others])), ChatResponse):
            adapted, result = others, restored
    profile.refused_values |= {(name, values[name]) for name in profile.accepted & {*adapted}}
    profile.refused |= {*adapted} - profile.accepted
    profile.accepted |= values.keys() - {*known, *adapted}
    return result


def _select_suspect(
    profile: EndpointProfile, names: Sequence[str], rejection: RequestRejection
) -> str | None:
    message = str(rejection.message).lower()
    # A context-length error names `max_tokens` too, and neither of these has a value to refuse.
    settled = profile.accepted & {*_RENAMES, SYSTEM_ROLE}
    named = [name for name in names if name in message and name not in settled]
    unknown = [name for name in names if name not in profile.accepted]
    # A rename comes last, since a server that ignores the new name has no output limit.
    unknown.sort(key=lambda name: (name in _RENAMES, name in _WIDELY_SUPPORTED))
    return next(iter(named or unknown), None)


def _get_values(request: ChatRequest, names: Collection[str]) -> dict[str, bytes]:
    values = {name: bytes(request.fields[name]) for name in names if name in request.fields}
    if SYSTEM_ROLE in names and request.system_message_count:
        values[SYSTEM_ROLE] = b""
    return values


def _find_refused(profile: EndpointProfile, values: dict[str, bytes]) -> set[str]:
    return {
        name
        for name, value in values.items()
        if name in profile.refused or (name, value) in profile.refused_values
    }


def _adapt_body(body: bytes, names: Collection[str]) -> bytes:
    if not names:
        return body
    request = ChatRequest.parse(body)
    renamed = {_RENAMES[name]: request.fields[name] for name in names if name in _RENAMES}
    if SYSTEM_ROLE in names:
        pairs = zip(request.messages, request.get_raw_messages(), strict=True)
        first, *rest = (raw for message, raw in pairs if message.role not in SYSTEM_ROLES)
        request = request.with_messages([prepend_message_text(first, request.system_text), *rest])
    return request.without_fields(*names).with_fields(**renamed).encode()
