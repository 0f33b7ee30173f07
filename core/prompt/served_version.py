"""A version as the relay serves it: a block, and the requests that are eligible for it."""

from dataclasses import dataclass
from typing import Literal

from core.prompt.block import PromptBlock
from core.prompt.request_template import RequestTemplate
from core.prompt.skip_reason import SkipReason
from core.protocol.chat_request import ChatRequest

ExperimentArm = Literal["trial", "control", "holdout", "active"]
"""`control` and `active` both get the active version, `control` during an A/B test."""


@dataclass(frozen=True)
class ServedVersion:
    block: PromptBlock
    number: int | None = None
    """None for a candidate that is not stored."""
    model: str | None = None
    template: RequestTemplate | None = None
    """`model` and `template` are what the block was validated for. None matches any request."""
    allows_tool_results: bool = True
    """A stored version has it only if it was validated on requests with tool results."""

    def get_skip_reason(self, request: ChatRequest) -> SkipReason | None:
        """Return why `request` is not eligible for the block, or None if it is."""
        if request.uses_stored_history:
            return SkipReason.STORED_HISTORY
        if not request.is_replayable or (not self.allows_tool_results and request.has_tool_results):
            return SkipReason.MEDIA_OR_TOOL_RESULTS
        if request.requests_prompt_echo:
            return SkipReason.PROMPT_ECHO
        if self.model is not None and request.model != self.model:
            return SkipReason.MODEL_MISMATCH
        if self.template is not None and not self.template.matches_request(request):
            return SkipReason.TEMPLATE_MISMATCH
        return None
