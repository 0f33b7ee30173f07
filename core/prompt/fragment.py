"""What a component adds to one request, and its encoding as messages or as inline text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from msgspec import Raw

from core.demonstration import Demonstration
from core.prompt.hint import Hint, HintFormat
from core.prompt.skip_reason import SkipReason
from core.protocol.chat_request import ChatRequest, PromptAddition
from core.protocol.json_codec import encode_json, encode_raw
from core.protocol.tool_calls import describe_tool_calls, parse_tool_calls
from core.text.normalization import normalize_text

Layout = Literal["turns", "inline", "leading", "dialogue"]
"""Demonstrations are messages, or text at the end or at the start of the system prompt.

Before a history, `turns` falls back to text, and only `dialogue` adds messages.
"""
TEXT_LAYOUTS: tuple[Layout, ...] = ("inline", "leading")

_INLINE_HEADING = "These examples show the task. They are not part of the conversation."


@dataclass(frozen=True)
class PromptFragment:
    """Caches its encodings, so a component that reuses a fragment encodes it only once."""

    instruction: str = ""
    demonstrations: tuple[Demonstration, ...] = ()
    instruction_example_ids: frozenset[int] = frozenset()
    """The examples that `instruction` was derived from."""
    hint: Hint | None = None
    """It follows the user's words, and every demonstration of the block then shows one."""
    skip_reason: SkipReason | None = None
    """If set, the request gets no block, since the rest of it depends on this component."""
    _hinted: "dict[HintFormat, PromptFragment]" = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _turns: dict[tuple[bool, int, bool], list[Raw]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )
    _inline_texts: dict[bool, list[str]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @cached_property
    def source_example_ids(self) -> frozenset[int]:
        quoted_ids = (demonstration.example_id for demonstration in self.demonstrations)
        return self.instruction_example_ids.union(id_ for id_ in quoted_ids if id_ is not None)

    @cached_property
    def normalized_inputs(self) -> frozenset[str]:
        return frozenset(normalize_text(row.input) for row in self.demonstrations)

    @property
    def byte_count(self) -> int:
        text = self.instruction + (self.hint.text if self.hint else "")
        return len(text.encode()) + sum(row.byte_count for row in self.demonstrations)

    def add_demonstration_hints(self, hint_format: HintFormat) -> "PromptFragment":
        """Return a fragment in which each demonstration has a hint that fits its output."""
        if not self.demonstrations:
            return self
        if (fragment := self._hinted.get(hint_format)) is None:
            rows = tuple(
                Demonstration(
                    f"{row.input}\n\n{hint_format.format_for_demonstration(row.input, row.output)}",
                    row.output,
                )
                for row in self.demonstrations
            )
            fragment = self._hinted[hint_format] = PromptFragment(self.instruction, rows)
        return fragment

    def encode_turns(self, has_tools: bool, first_index: int, closes_calls: bool) -> list[Raw]:
        """Return the demonstrations as chat messages. Tool call ids count from `first_index`."""
        if (turns := self._turns.get((has_tools, first_index, closes_calls))) is None:
            turns = [
                encode_raw(message)
                for index, row in enumerate(self.demonstrations, start=first_index)
                for message in (has_tools and _build_tool_turns(row, index, closes_calls))
                or _build_text_turns(row)
            ]
            if turns and not has_tools:
                # Joined once, so that each request copies a single piece.
                turns = [Raw(encode_json(turns)[1:-1])]
            self._turns[has_tools, first_index, closes_calls] = turns
        return turns

    def format_inline(self, has_tools: bool) -> list[str]:
        """Return each demonstration as a paragraph of the system message."""
        if (texts := self._inline_texts.get(has_tools)) is None:
            texts = [_format_paragraph(row, has_tools) for row in self.demonstrations]
            self._inline_texts[has_tools] = texts
        return texts


def inject_fragments(
    request: ChatRequest,
    fragments: Sequence[PromptFragment],
    layout: Layout,
    adds_system_message: bool,
) -> bytes:
    """Return the body of `request` with `fragments` added."""
    if not fragments:
        return request.encode()
    has_tools, hint_text = request.has_tools, ""
    for fragment in fragments:
        if hint := fragment.hint:
            hint_text = hint.text
            fragments = [other.add_demonstration_hints(hint.format) for other in fragments]
            break
    instructions = [fragment.instruction for fragment in fragments if fragment.instruction]
    # Before a history, a model would take demonstration turns for this user's own messages.
    if layout in TEXT_LAYOUTS or (layout == "turns" and request.has_history):
        paragraphs = [text for fragment in fragments for text in fragment.format_inline(has_tools)]
        examples = "\n\n".join([_INLINE_HEADING, *paragraphs]) if paragraphs else ""
        preamble = examples if layout == "leading" and request.system_message_count else ""
        instruction = "\n\n".join(
            instructions if preamble else filter(None, [*instructions, examples])
        )
        return request.encode_with_prompt(
            PromptAddition(instruction, [], hint_text, adds_system_message, preamble)
        )
    turns: list[Raw] = []
    demonstration_count = 0
    for fragment in fragments:
        turns += fragment.encode_turns(has_tools, demonstration_count, layout == "turns")
        demonstration_count += len(fragment.demonstrations)
    return request.encode_with_prompt(
        PromptAddition("\n\n".join(instructions), turns, hint_text, adds_system_message)
    )


def _format_paragraph(demonstration: Demonstration, has_tools: bool) -> str:
    tool_calls = parse_tool_calls(demonstration.output) if has_tools else []
    if not tool_calls:
        return f"Input: {demonstration.input}\nOutput: {demonstration.output}"
    # If a call were shown as an output, the model would print it instead of making it.
    calls = describe_tool_calls(tool_calls)
    return f"Input: {demonstration.input}\n(Here you call the tool {calls}.)"


def _build_text_turns(demonstration: Demonstration) -> list[dict[str, Any]]:
    return [
        {"role": "user", "content": demonstration.input},
        {"role": "assistant", "content": demonstration.output},
    ]


def _build_tool_turns(
    demonstration: Demonstration, index: int, closes_calls: bool
) -> list[dict[str, Any]]:
    """Return the messages of a tool call, or none if the output is not one.

    Strict chat templates require a result for each call and an assistant turn after the results.
    `closes_calls` adds placeholders, which an agent would imitate after its own results.
    """
    tool_calls = [
        {
            # Mistral accepts only ids of nine letters and digits.
            "id": f"ex{index:04}{call_index:03}",
            "type": "function",
            "function": {"name": call.name, "arguments": encode_json(call.arguments).decode()},
        }
        for call_index, call in enumerate(parse_tool_calls(demonstration.output))
    ]
    if not tool_calls:
        return []
    turns: list[dict[str, Any]] = [
        {"role": "user", "content": demonstration.input},
        {"role": "assistant", "content": None, "tool_calls": tool_calls},
    ]
    if closes_calls:
        turns += [
            {"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in tool_calls
        ]
        turns.append({"role": "assistant", "content": "Done."})
    return turns
