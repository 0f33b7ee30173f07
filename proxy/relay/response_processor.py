"""Processes a backend response on its way to the client.

An untagged response passes through unchanged. A tagged one gets a Shotcaller id and is logged.
"""

import re
import time

from core import ids
from core.http.connection import Header
from core.prompt.served_version import ExperimentArm
from core.prompt.skip_reason import SkipReason
from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import ChatResponse
from core.protocol.json_codec import (
    DECODE_ERRORS,
    JSON_NULL,
    JsonFields,
    decode_field,
    decode_object,
    encode_json,
    encode_raw,
)
from core.protocol.responses_request import ResponsesRequest, convert_to_chat_completion
from proxy.metrics.request_metrics import UNTAGGED_TASK
from proxy.relay.completion_log import CompletionLog
from proxy.relay.tags import Tags
from store.completions import CompletionRow, compute_input_checksum
from store.user_keys import compute_user_keys

CLIENT_CLOSED_STATUS = 499
# An event's consecutive `data:` lines. `\xbf` is the last byte of a UTF-8 byte order mark.
_DATA_FIELD = re.compile(rb"(?<![^\r\n\xbf])data:(.*(?:\ndata:.*)*)")
_DATA_CONTINUATION = re.compile(rb"[\r\n]+data:")
_BARE_CARRIAGE_RETURN = re.compile(rb"\r(?!\n)")
_MAX_BACKEND_ID_LENGTH = 1000
_CARRIAGE_RETURN = ord("\r")
_DONE_MARKER = b"[DONE]"
_STREAM_END = re.compile(rb'\[DONE\]\s*\Z|"type": ?"response\.(?:completed|incomplete|failed)"')
_TERMINAL_EVENT_TYPES = [
    encode_raw(f"response.{outcome}") for outcome in ("completed", "incomplete", "failed")
]


class ResponseProcessor:
    """Tracks the state of one request, and passes its response through unchanged."""

    can_send_headers_early = True
    """Whether a stream's headers are known before its first event."""

    def __init__(self, task: str = UNTAGGED_TASK, skip_reason: SkipReason | None = None) -> None:
        self.task = task
        self.status = CLIENT_CLOSED_STATUS
        self.version: int | None = None
        self.skip_reason = skip_reason
        """Why a tagged request has no block, or only its fixed part."""
        self.response: ChatResponse | None = None
        self.sent_at = self.first_event_at = 0.0
        self.stream_status: int | None = None
        """A stream's final status for metrics. The client has already received a 200."""
        self.has_sent_headers = False
        self.has_stream_ended = False
        """Whether the stream's terminal event has been passed to the client."""

    def build_headers(self, backend_headers: list[Header]) -> list[Header]:
        """Return the response headers to send to the client."""
        if self.task == UNTAGGED_TASK:
            return backend_headers
        version = b"none" if self.version is None else b"%d" % self.version
        reason_headers = (
            [(b"x-shotcaller-reason", self.skip_reason.encode())] if self.skip_reason else []
        )
        return [*backend_headers, (b"x-shotcaller-version", version), *reason_headers]

    def process_body(self, body: bytes) -> bytes:
        """Return a response body, or one event's payload, as the client should receive it."""
        return body

    def process_events(self, events: bytes, *, may_be_truncated: bool = False) -> bytes:
        """Return server-sent `events` as the client should receive them.

        `may_be_truncated` marks the data after the stream's last event delimiter.
        """
        self.first_event_at = self.first_event_at or time.perf_counter()
        # The substring tests are much cheaper than the regular expression.
        may_be_terminal = b"DONE]" in events or b"response." in events
        self.has_stream_ended |= may_be_terminal and bool(_STREAM_END.search(events))
        return events

    @property
    def is_stream_incomplete(self) -> bool:
        """Whether ending the stream now would make a partial response look complete."""
        return self.task != UNTAGGED_TASK and not self.has_stream_ended

    def finish(self) -> None:
        """Log the completion, if it is to be logged.

        This is called before the last byte is sent and again afterwards, so it is idempotent.
        """


class TaggedResponseProcessor(ResponseProcessor):
    """Replaces the id of a tagged chat completion, and accumulates the response for the log."""

    response: ChatResponse

    def __init__(
        self,
        tags: Tags,
        request: ChatRequest,
        completion_log: CompletionLog | None,
        chat_body: bytes | None = None,
    ) -> None:
        """`chat_body` is `request` as JSON, so that logging need not copy it on the event loop."""
        super().__init__(tags.task)
        self.tags = tags
        self.request = request
        self._chat_body = chat_body
        self.response = ChatResponse()
        self._completion_log = completion_log
        self.arm: ExperimentArm | None = None
        self.assignment_key: str | None = None
        completion_id = ids.generate_id(ids.COMPLETION_PREFIX)
        self._completion_id = self.public_id = (
            completion_id if completion_log else ids.mark_unlogged(completion_id)
        )
        self._encoded_id = encode_raw(self._completion_id)
        self._has_decode_error = False

    def build_headers(self, backend_headers: list[Header]) -> list[Header]:
        other_headers = [header for header in backend_headers if header[0] != b"x-request-id"]
        return super().build_headers([*other_headers, (b"x-request-id", self.public_id.encode())])

    def process_body(self, body: bytes) -> bytes:
        try:
            fields, _ = decode_object(body)
            body = encode_json(fields) if self._rewrite_ids(fields) else body
            self._accumulate_response(fields, body)
        except DECODE_ERRORS:
            # The client may still be able to parse it, but the logged response is incomplete.
            self._has_decode_error = True
        if self.has_stream_ended:
            # The client treats this event as the last one, and may send feedback immediately.
            self.finish()
        return body

    def process_events(self, events: bytes, *, may_be_truncated: bool = False) -> bytes:
        had_decode_error = self._has_decode_error
        self.first_event_at = self.first_event_at or time.perf_counter()
        if b"\r" in events:
            events = _BARE_CARRIAGE_RETURN.sub(b"\n", events)
        events = _DATA_FIELD.sub(self._process_data_field, events)
        if may_be_truncated and self._has_decode_error and not had_decode_error:
            # The stream ended in the middle of an event.
            raise ConnectionAbortedError
        return events

    def _process_data_field(self, match: re.Match[bytes]) -> bytes:
        """Return the replacement for one match of `_DATA_FIELD`."""
        data = match[1].strip()
        if data == _DONE_MARKER:
            self.has_stream_ended = True
            self.finish()
        elif data:
            payload = _DATA_CONTINUATION.sub(b" ", data) if b"\n" in data else data
            if (processed := self.process_body(payload)) is not payload:
                ends_with_cr = match[1][-1] == _CARRIAGE_RETURN
                return b"data: %b\r" % processed if ends_with_cr else b"data: " + processed
        return match[0]

    def _rewrite_ids(self, fields: JsonFields) -> bool:
        """Replace the backend's id in `fields`, and return whether `fields` was modified."""
        if is_completion := "choices" in fields or "id" in fields:
            fields["id"] = self._encoded_id
        return is_completion

    def _accumulate_response(self, fields: JsonFields, data: bytes) -> None:
        self.response.add_chunk(data)

    @property
    def is_stream_incomplete(self) -> bool:
        return not (self.has_stream_ended or self.response.has_error or self._has_all_choices)

    @property
    def _has_all_choices(self) -> bool:
        """Whether all the `n` choices that the request asked for have finished."""
        return self.response.is_complete and self.response.choice_count >= (
            self.request.get_field("n", int) or 1
        )

    def finish(self) -> None:
        completion_log = self._completion_log
        if completion_log is None:
            return
        self._completion_log = None
        response, request = self.response, self.request
        if self.status not in (200, CLIENT_CLOSED_STATUS):
            status = "failed"
        else:
            is_broken_stream = self.first_event_at and self.is_stream_incomplete
            is_complete = response.is_complete and not is_broken_stream
            status = "completed" if is_complete and not self._has_decode_error else "incomplete"
        completion_log.add(
            CompletionRow(
                id=self._completion_id,
                response_id=None if self.public_id == self._completion_id else self.public_id,
                task_id=self.task,
                created_at=time.time(),
                reference_id=self.tags.reference_id,
                episode_id=self.tags.episode_id,
                status=status,
                version=self.version,
                skip_reason=self.skip_reason,
                arm=self.arm,
                assignment_key=self.assignment_key,
                **compute_user_keys(request),
                input_checksum=compute_input_checksum(request.input),
                request=(self._chat_body or request.encode()) if request.is_replayable else None,
                uses_stored_history=request.uses_stored_history,
                outputs=response.outputs,
                is_truncated=response.is_truncated,
            )
        )


class ResponsesApiProcessor(TaggedResponseProcessor):
    """Processes a tagged response of the Responses API.

    The public id embeds the backend's id, which a later `previous_response_id` needs.
    """

    can_send_headers_early = False

    def __init__(
        self,
        tags: Tags,
        request: ResponsesRequest,
        completion_log: CompletionLog | None,
        original_fields: JsonFields,
    ) -> None:
        super().__init__(tags, request, completion_log)
        self._original_fields = original_fields

    def _rewrite_ids(self, fields: JsonFields) -> bool:
        is_event = "response" in fields
        if not is_event and "output" not in fields:
            return False
        response = decode_object(bytes(fields["response"]))[0] if is_event else fields
        if self.public_id == self._completion_id:
            backend_id = decode_field(response, "id", str) or ""
            self.public_id = ids.build_response_id(
                self._completion_id, backend_id[:_MAX_BACKEND_ID_LENGTH]
            )
        response["id"] = encode_raw(self.public_id)
        # The backend echoes these request fields. Restore the values that the client sent.
        for name in response.keys() & ("instructions", "previous_response_id"):
            response[name] = self._original_fields.get(name, JSON_NULL)
        if is_event:
            fields["response"] = encode_raw(response)
        return True

    def _accumulate_response(self, fields: JsonFields, data: bytes) -> None:
        if "type" not in fields and "output" in fields:
            self.response.add_chunk(convert_to_chat_completion(data))
        elif fields.get("type") in _TERMINAL_EVENT_TYPES:
            self.has_stream_ended = True
            self.response.add_chunk(
                convert_to_chat_completion(bytes(fields.get("response", JSON_NULL)))
            )
        elif fields.get("type") == encode_raw("error") or "error" in fields:
            self.response.has_error = True
