"""Validation of task ids, and generated ids, which encode their issue time and sort by it."""

import os
import re
import time

from core.errors import InvalidRequestError

COMPLETION_PREFIX = "chatcmpl-"
RUN_PREFIX = "run-"
EVALUATION_PREFIX = "evaluation-"
EVENT_PREFIX = "event-"
VERSION_PREFIX = "version-"
MAX_REFERENCE_LENGTH = 512

_TASK_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_COMPLETION_ID = re.compile(COMPLETION_PREFIX + r"([0-9a-f]{14})[0-9a-f]{18}")
_RESPONSE_ID = re.compile(
    r"resp_([0-9a-f]{31}[0-9a-fx])-(?:-([\w-]*)|((?:[0-9a-f]{2})+))", re.ASCII
)
_URL_SAFE_ID = re.compile(r"[\w-]*", re.ASCII)


def validate_task_id(task_id: object) -> str:
    if not isinstance(task_id, str) or not _TASK_ID.fullmatch(task_id):
        raise InvalidRequestError(
            "Bad task id. Use 1 to 64 of the characters A-Z a-z 0-9 . _ - "
            "and start with a letter or digit.",
            param="task_id",
        )
    return task_id


def get_min_id_at(prefix: str, timestamp: float) -> str:
    """Return a lower bound for all ids issued at or after the Unix time `timestamp`."""
    return f"{prefix}{int(timestamp * 1e6):014x}"


def generate_id(prefix: str) -> str:
    return get_min_id_at(prefix, time.time()) + os.urandom(9).hex()


def mark_unlogged(completion_id: str) -> str:
    """Mark an id as never logged, so that feedback on it is not told to retry."""
    return completion_id[:-1] + "x"


def build_response_id(completion_id: str, backend_id: str) -> str:
    """Return a Responses API id that embeds `backend_id`, hex-encoded if it is not URL-safe."""
    suffix = f"-{backend_id}" if _URL_SAFE_ID.fullmatch(backend_id) else backend_id.encode().hex()
    return f"resp_{completion_id.removeprefix(COMPLETION_PREFIX)}-{suffix}"


def restore_backend_id(text: str) -> str:
    """Replace each id from `build_response_id` in `text` with the backend id that it embeds."""
    return _RESPONSE_ID.sub(
        lambda match: match[2] or bytes.fromhex(match[3] or "").decode(errors="replace"), text
    )


def to_stored_id(public_id: str) -> str:
    """Return the primary key of the completion with a chat completion or Responses API id."""
    return (
        COMPLETION_PREFIX + match[1] if (match := _RESPONSE_ID.fullmatch(public_id)) else public_id
    )


def get_issue_time(completion_id: str) -> float | None:
    """Return the Unix time encoded in `completion_id`, or None if it is not a logged id."""
    match = _COMPLETION_ID.fullmatch(to_stored_id(completion_id))
    return int(match[1], 16) / 1e6 if match else None
