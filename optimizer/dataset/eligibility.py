"""Applies the relay's eligibility rules to stored requests."""

from core.prompt.block import EMPTY_BLOCK
from core.prompt.request_template import RequestTemplate
from core.prompt.served_version import ServedVersion
from core.prompt.skip_reason import SkipReason
from core.protocol.chat_request import ChatRequest

_DESCRIPTIONS = {
    SkipReason.STORED_HISTORY: "asks the backend to store the conversation",
    SkipReason.MEDIA_OR_TOOL_RESULTS: "has media, or tools that are not functions",
    SkipReason.PROMPT_ECHO: "asks the backend to return the prompt",
    SkipReason.TEMPLATE_MISMATCH: "has another instruction or format than today's",
}


def get_skip_reason(request: ChatRequest, template: RequestTemplate) -> SkipReason | None:
    """Return why the relay would not give `request` a version that is validated for `template`.

    The model is not compared, because a run replays every request with the task's model.
    """
    return ServedVersion(EMPTY_BLOCK, template=template).get_skip_reason(request)


def describe_skip_reason(reason: SkipReason) -> str:
    """Return the `exclusion_reason` of an example whose request has the skip reason `reason`."""
    description = _DESCRIPTIONS.get(reason, "is not eligible")
    return f"Its request {description}, so it would get no block ({reason})."


def describe_unusable_feedback(request: ChatRequest, *, lacks_label: bool) -> str | None:
    """Return why no run can learn from feedback on `request`, or None if one can.

    With `lacks_label`, the feedback approves an output that was cut off, empty or one of several.
    """
    if skip_reason := ServedVersion(EMPTY_BLOCK).get_skip_reason(request):
        return describe_skip_reason(skip_reason)
    if lacks_label:
        return "A score of 1 is a label only for one complete output. Send the right `output`."
    return None
