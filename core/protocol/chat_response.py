"""Parsing of a chat completion, from a complete body or from the chunks of a stream."""

import re
from collections import defaultdict
from functools import lru_cache

import msgspec

from core.protocol.chat_request import ContentPart, extract_text
from core.protocol.json_codec import DECODE_ERRORS, JSON_NULL, encode_json

_INCOMPLETE_FINISH_REASONS = {None, "abort", "error"}
# Any other reason, such as `length`, `repetition` or `content_filter`, has cut the output off.
_NATURAL_FINISH_REASON = re.compile("stop|eos|end|complete|tool|function", re.IGNORECASE)
# The last alternatives are the channels of gpt-oss, with and without its special tokens.
_THINKING_PATTERN = re.compile(
    r"\A.*(?:</think>|\[/THINK\]|<\|channel\|>final<\|message\|>|assistantfinal)"
    r"|\A\s*(?:<think>|\[THINK\]|<\|channel\|>|analysis(?=[A-Z])).*",
    re.DOTALL,
)


class TopLogprob(msgspec.Struct):
    token: str
    logprob: float


class TokenLogprobs(msgspec.Struct):
    token: str
    top_logprobs: list[TopLogprob] = []


class _Logprobs(msgspec.Struct):
    content: list[TokenLogprobs] | None = None


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCall(msgspec.Struct):
    index: int | None = None
    function: _Function | None = None


class _Message(msgspec.Struct):
    content: str | list[ContentPart] | None = None
    tool_calls: list[_ToolCall] | None = None
    reasoning: object = None
    reasoning_content: object = None


class _Choice(msgspec.Struct):
    index: int = 0
    message: _Message | None = None
    delta: _Message | None = None
    finish_reason: str | None = None
    logprobs: msgspec.Raw = JSON_NULL


class _PromptTokensDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _CompletionTokensDetails(msgspec.Struct):
    reasoning_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _PromptTokensDetails | None = None
    completion_tokens_details: _CompletionTokensDetails | None = None

    @property
    def reasoning_tokens(self) -> int:
        details = self.completion_tokens_details
        return (details and details.reasoning_tokens) or 0

    @property
    def cached_tokens(self) -> int:
        return (self.prompt_tokens_details and self.prompt_tokens_details.cached_tokens) or 0


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: object = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


class _ChoiceAccumulator:
    """The content and tool calls received so far for one choice, excluding reasoning fields."""

    def __init__(self) -> None:
        self.content_fragments: list[str] = []
        # Maps a tool call's index to the fragments of its name and of its arguments.
        self.tool_calls: dict[int, tuple[list[str], list[str]]] = {}
        self.finish_reason: str | None = None

    def add_message(self, message: _Message) -> None:
        if message.content:
            self.content_fragments.append(extract_text(message.content))
        for list_index, call in enumerate(message.tool_calls or ()):
            if call.function:
                index = list_index if call.index is None else call.index
                name_fragments, argument_fragments = self.tool_calls.setdefault(index, ([], []))
                name_fragments.append(call.function.name or "")
                argument_fragments.append(call.function.arguments or "")

    def build_output(self) -> str:
        """Return the tool calls as JSON if there are any, and otherwise the content."""
        if not self.tool_calls:
            return "".join(self.content_fragments)
        calls = [
            {"name": "".join(name_fragments), "arguments": "".join(argument_fragments)}
            for _, (name_fragments, argument_fragments) in sorted(self.tool_calls.items())
        ]
        return encode_json(calls).decode()


class ChatResponse:
    """A chat completion, accumulated with `add_chunk`."""

    def __init__(self) -> None:
        self._outputs: defaultdict[int, _ChoiceAccumulator] = defaultdict(_ChoiceAccumulator)
        self.usage: Usage | None = None
        self.has_error = False
        self.latency_seconds: float | None = None
        """Set by the optimizer's client, unless the response is from its cache."""
        self._has_reasoning = False
        self._logprobs = JSON_NULL

    def add_chunk(self, data: bytes) -> None:
        """Add a complete body or a stream chunk. Raise one of `DECODE_ERRORS` if it is neither."""
        chunk = _decode_chunk(data)
        self.usage = chunk.usage or self.usage
        self.has_error |= chunk.error is not None
        for choice in chunk.choices or ():
            output = self._outputs[choice.index]
            if message := choice.message or choice.delta:
                output.add_message(message)
                self._has_reasoning |= bool(message.reasoning or message.reasoning_content)
            self._logprobs = choice.logprobs
            default_reason = "stop" if choice.message else None
            output.finish_reason = choice.finish_reason or default_reason or output.finish_reason

    @property
    def outputs(self) -> list[str]:
        return [self._outputs[index].build_output() for index in sorted(self._outputs)]

    @property
    def choice_count(self) -> int:
        return len(self._outputs)

    @property
    def text(self) -> str:
        """Return the output of the first choice, with inline thinking removed."""
        return strip_thinking(self.outputs[0])

    @property
    def has_tool_calls(self) -> bool:
        return any(output.tool_calls for output in self._outputs.values())

    @property
    def has_thinking(self) -> bool:
        has_hidden_thinking = self._has_reasoning or (self.usage and self.usage.reasoning_tokens)
        return bool(has_hidden_thinking or _THINKING_PATTERN.match(self.outputs[0]))

    @property
    def is_still_thinking(self) -> bool:
        """Return whether the output was cut off with no text, apart from any thinking."""
        return self.is_truncated and not self.text

    @property
    def logprobs(self) -> list[TokenLogprobs]:
        """Return the per-token logprobs of a non-streamed response, or [] if it has none."""
        try:
            return msgspec.json.decode(self._logprobs, type=_Logprobs).content or []
        except DECODE_ERRORS:
            return []

    @property
    def is_complete(self) -> bool:
        for output in self._outputs.values():
            if output.finish_reason in _INCOMPLETE_FINISH_REASONS:
                return False
        return bool(self._outputs) and not self.has_error

    @property
    def is_truncated(self) -> bool:
        return True in [_is_cut_off(output.finish_reason) for output in self._outputs.values()]


@lru_cache(32)
def _is_cut_off(finish_reason: str | None) -> bool:
    is_finished = finish_reason not in _INCOMPLETE_FINISH_REASONS
    return is_finished and not _NATURAL_FINISH_REASON.search(finish_reason or "stop")


def parse_message_output(message: bytes) -> str:
    """Convert an assistant message to the stored output format.

    Raise one of `DECODE_ERRORS` if `message` is not a JSON message.
    """
    output = _ChoiceAccumulator()
    output.add_message(msgspec.json.decode(message, type=_Message))
    return output.build_output()


def strip_thinking(output: str) -> str:
    """Remove the thinking section that a backend without a reasoning parser leaves in `output`."""
    return _THINKING_PATTERN.sub("", output).strip()
