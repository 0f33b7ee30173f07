"""The interface of a scorer."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace

from core.protocol.chat_request import ChatRequest
from optimizer.llm.budget import Budget
from optimizer.scorers.json_format import JsonFormat
from optimizer.scorers.list_format import ListFormat

_CODE_FENCE = re.compile(r"\A\s*```[\w+#-]*[ \r]*\n(.*)```\s*\Z", re.DOTALL)
_FENCE_LINE = re.compile(r"^ {0,3}```[\w+#-]*[ \r]*$", re.MULTILINE)


@dataclass(frozen=True)
class LabelFormat:
    """What a task's labels show about how the application reads an output."""

    allows_code_fence: bool = False
    list_format: ListFormat = field(default_factory=ListFormat)
    verdict_patterns: tuple[str, ...] = ()
    """A regular expression for each verdict that the labels state beside a rationale."""
    has_verdict_sets: bool = False
    """Whether a verdict lists items in any order, as in "Tags: a, b"."""
    has_code_in_prose: bool = False
    """Whether the labels explain a code block, which is all that the application reads."""
    json_format: JsonFormat = field(default_factory=JsonFormat)

    def extract_content(self, text: str) -> str:
        """Return the part of `text` that is scored."""
        if self.has_code_in_prose and (block := find_code_block(text)) is not None:
            return block
        return strip_code_fence(text)


@dataclass(frozen=True)
class ScorerInput:
    input: str
    """The user's text, without the application's template."""
    output: str
    references: tuple[str, ...]
    """The label, followed by any other correct outputs. Empty only if the scorer has a rubric."""
    is_truncated: bool = False
    label_format: LabelFormat = field(default_factory=LabelFormat)
    request: ChatRequest | None = None
    """The whole request, without a block."""


ScoreFunction = Callable[[ScorerInput], float]


@dataclass(frozen=True)
class Scorer:
    name: str
    score_output: Callable[[ScorerInput, Budget], Awaitable[float | None]]
    """Returns a score from 0 to 1, or None if the output cannot be scored."""
    compute_metrics: Callable[[Sequence[ScorerInput]], dict[str, float]] = lambda _: {}
    """Returns the metrics that are not a mean over outputs, by their name in `GateEvidence`."""
    label_format: LabelFormat = field(default_factory=LabelFormat)
    has_rubric: bool = False
    """It also scores an output that has no reference."""
    explain_failure: Callable[[ScorerInput, Budget], Awaitable[str]] | None = None
    """Returns why an output lost points, where comparing it with the label would not show that."""


def strip_code_fence(text: str) -> str:
    return match[1].rstrip() if (match := _CODE_FENCE.match(text)) else text


def find_code_block(text: str) -> str | None:
    """Return the longest fenced block of `text`. Shorter ones usually show its usage or output."""
    blocks = _FENCE_LINE.split(text)[1:-1:2]
    return max(blocks, key=len).strip("\r\n") if blocks else None


def apply_label_format(function: ScoreFunction, label_format: LabelFormat) -> ScoreFunction:
    """Return `function` for a task. An output may have a code fence only if labels have one."""

    def score_output(scorer_input: ScorerInput) -> float:
        output, references = scorer_input.output, scorer_input.references
        bare_references = tuple(map(label_format.extract_content, references))
        if label_format.allows_code_fence or bare_references != references:
            output = label_format.extract_content(output)
        return function(
            replace(
                scorer_input, output=output, references=bare_references, label_format=label_format
            )
        )

    return score_output
