"""Restores a request from the chat-form body that a completion or an example stores."""

from core.protocol.chat_request import ChatRequest


class _StoredHistoryRequest(ChatRequest):
    __slots__ = ()

    @property
    def uses_stored_history(self) -> bool:
        return True


def parse_stored_request(body: bytes, uses_stored_history: bool) -> ChatRequest:
    """Return a request that is eligible for the same versions as the one that the relay got."""
    return (_StoredHistoryRequest if uses_stored_history else ChatRequest).parse(body)
