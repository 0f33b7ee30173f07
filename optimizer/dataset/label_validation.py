"""Decides whether a label is still valid after the task's instruction or schema has changed."""

from collections.abc import Sequence
from functools import cache, cached_property
from statistics import fmean

from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import strip_thinking
from core.protocol.json_codec import parse_json_container
from core.protocol.tool_calls import parse_tool_calls
from core.text.clipping import clip_middle
from core.text.tokenization import pad_tokens
from optimizer.dataset.output_format import OutputFormat
from optimizer.dataset.task_type import MAX_CLASS_NAME_CHARACTERS
from optimizer.dataset.traffic_profile import MIN_REQUESTS, TrafficProfile
from optimizer.scorers.base import strip_code_fence
from store.tables import Example

_MAX_CLASS_COUNT = 1000
_MIN_NAMING_FRACTION = 0.8
_MAX_SYSTEM_END_CHARACTERS = 50_000


class LabelValidator:
    def __init__(
        self, traffic: TrafficProfile, examples: Sequence[Example], is_classification: bool
    ) -> None:
        """`examples` must be sorted newest first."""
        self._output_format = OutputFormat.from_template(traffic.require_template())
        self._instruction = pad_tokens(traffic.instruction)
        current_requests = traffic.filter_matching(traffic.scanned_requests[:MIN_REQUESTS])
        self._current_prompts = _tokenize_prompts(current_requests) or [self._instruction]
        self._version_prompts = [
            pad_tokens(" ".join([*template.system_pattern, *template.user_pattern]))
            for template in traffic.version_templates
        ]
        oldest = [example for example in examples if example.completion_id][-MIN_REQUESTS:]
        is_varied = len(oldest) == MIN_REQUESTS and len({row.output for row in oldest}) > 1
        self._oldest_bodies = [row.request for row in oldest if is_varied]
        labels = list(dict.fromkeys(example.output for example in examples))[:_MAX_CLASS_COUNT]
        self._prompt_names_classes = is_classification and any(map(self._is_named, labels))

    def get_exclusion_reason(self, label: str) -> str | None:
        label = strip_thinking(label)
        if not self._output_format.is_valid(strip_code_fence(label)):
            return "It does not fit the task's present schema or tools."
        if self._prompt_names_classes and not self._is_named(label) and self._was_named(label):
            return "The instruction no longer names this label."
        return None

    def is_transferable(self, label: str) -> bool:
        """Return whether the current template asks for `label`, so that an old example applies."""
        output_format = self._output_format
        if (
            output_format.schema is not None
            or output_format.choices
            or (output_format.tools and parse_tool_calls(label))
        ):
            return True
        container = parse_json_container(strip_code_fence(label))
        names = list(container) if isinstance(container, dict) else [label]
        return all(_get_naming_fraction(name, [self._instruction]) for name in names)

    @cached_property
    def _oldest_prompts(self) -> list[str]:
        return _tokenize_prompts(list(map(ChatRequest.parse, self._oldest_bodies)))

    def _is_named(self, label: str) -> bool:
        return _get_naming_fraction(label, self._current_prompts) >= _MIN_NAMING_FRACTION

    def _was_named(self, label: str) -> bool:
        return (
            _get_naming_fraction(label, self._version_prompts) > 0
            or _get_naming_fraction(label, self._oldest_prompts) == 1
        )


def _get_naming_fraction(label: str, prompts: Sequence[str]) -> float:
    """Return the fraction of `prompts`, each from `pad_tokens`, that contain `label`."""
    if len(label) > MAX_CLASS_NAME_CHARACTERS or not prompts:
        return 0
    label_tokens = pad_tokens(label)
    return fmean(label_tokens in prompt for prompt in prompts)


def _tokenize_prompts(requests: Sequence[ChatRequest]) -> list[str]:
    """Return each system prompt with the ends of its input, where a template would name classes."""
    tokenize = cache(pad_tokens)
    return [
        tokenize(clip_middle(request.system_text, end_length=_MAX_SYSTEM_END_CHARACTERS))
        + tokenize(clip_middle(request.input))
        for request in requests
    ]
