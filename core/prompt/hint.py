"""The line after the user's words that shows a prediction, and its form in demonstrations."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from core.protocol.tool_calls import describe_tool_calls, parse_tool_calls


@dataclass(frozen=True)
class HintFormat:
    """Served versions were tested with these texts, so they must not change."""

    is_tool_call: bool = False
    shortlist_size: int = 1
    distractors: tuple[str, ...] = ()
    """The classes that fill the shortlists of demonstrations."""

    def format_outputs(self, outputs: Sequence[str]) -> str:
        """Return the hint for `outputs`, which are the likeliest first."""
        if self.shortlist_size > 1:
            return f"(Likely answers: {' | '.join(outputs[: self.shortlist_size])})"
        if not self.is_tool_call:
            return f"(Suggested answer: {outputs[0]})"
        calls = describe_tool_calls(parse_tool_calls(outputs[0]))
        return f"(Suggested tool call: {calls})" if calls else "(Now reply to the user.)"

    def format_for_demonstration(self, input_text: str, output: str) -> str:
        """Return a hint that has `output`. In a shortlist its position varies, as in a real one."""
        random = Random(input_text)
        others = [name for name in self.distractors if name != output]
        outputs = random.sample(others, min(self.shortlist_size - 1, len(others)))
        outputs.insert(random.choice([0, *range(len(outputs) + 1)]), output)
        return self.format_outputs(outputs)


@dataclass(frozen=True)
class Hint:
    format: HintFormat
    outputs: tuple[str, ...]

    @property
    def text(self) -> str:
        return self.format.format_outputs(self.outputs)
