"""The reasons why a tagged request gets no block."""

from enum import StrEnum


class SkipReason(StrEnum):
    """The values are stored with completions and sent in the `x-shotcaller-reason` header."""

    NO_ACTIVE_VERSION = "no-active-version"
    BYPASSED = "bypassed"
    UNKNOWN_VERSION = "unknown-version"
    HOLDOUT = "holdout"
    MODEL_MISMATCH = "other-model"
    TEMPLATE_MISMATCH = "other-frame"
    MEDIA_OR_TOOL_RESULTS = "media-or-tool-results"
    STORED_HISTORY = "stored-history"
    PROMPT_ECHO = "asks-for-prompt"
    CONTEXT_WINDOW_EXCEEDED = "no-room"
    RETRIEVAL_UNAVAILABLE = "nearest-unavailable"
    PREDICTOR_UNAVAILABLE = "predictor-unavailable"
    NO_PREDICTION = "no-prediction"
    REJECTED_BY_BACKEND = "refused-by-backend"
    TOO_MANY_TASKS = "too-many-tasks"
    MALFORMED_REQUEST = "unreadable-request"
    INTERNAL_ERROR = "internal-error"


MISMATCH_REASONS = (SkipReason.MODEL_MISMATCH, SkipReason.TEMPLATE_MISMATCH)
