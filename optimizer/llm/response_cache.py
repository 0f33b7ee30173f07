"""The responses that a task's runs have received, so that few requests are sent twice."""

_MAX_RESPONSE_BYTES = 32_000


class ResponseCache:
    def __init__(self, stored_responses: dict[str, bytes]) -> None:
        self._stored_responses = stored_responses
        self._new_responses: dict[str, bytes] = {}
        self._unsaved: dict[str, bytes] = {}
        self.was_stale = False
        self.has_stale_rows = False
        """The task's stored rows must be deleted before the next insert. The caller resets it."""

    def get(self, key: str) -> bytes | None:
        return self._new_responses.get(key) or self._stored_responses.get(key)

    def is_from_earlier_run(self, key: str) -> bool:
        return key in self._stored_responses

    def put(self, key: str, response: bytes) -> None:
        if len(response) <= _MAX_RESPONSE_BYTES:
            self._new_responses[key] = self._unsaved[key] = response

    def drop_stale(self) -> None:
        """Forget the responses of earlier runs, and have those of this run saved again."""
        self._stored_responses, self._unsaved = {}, dict(self._new_responses)
        self.was_stale = self.has_stale_rows = True

    def pop_unsaved(self) -> dict[str, bytes]:
        """Return the responses that were added since the previous call."""
        unsaved, self._unsaved = self._unsaved, {}
        return unsaved
