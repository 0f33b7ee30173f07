"""The cases that a search may see. It has no access to the held-out half."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Self

from core.demonstration import Demonstration
from optimizer.dataset.cases import EvaluationCase, filter_labelled
from optimizer.dataset.demonstrations import build_demonstrations
from optimizer.dataset.output_format import OutputFormat

_MAX_COMPARISON_CASES = 200
_MAX_GROUPED_STEPS = 8


@dataclass(frozen=True)
class SearchDataset:
    training: Sequence[EvaluationCase]
    """The labelled cases, in random order except that an episode's steps are grouped.

    Only these give demonstrations, or fit a predictor.
    """
    scorable_cases: Sequence[EvaluationCase]
    """`training` and, if the task has a rubric, the logged requests of the training half."""
    comparison_cases: Sequence[EvaluationCase]
    """The sample on which blocks are compared."""
    has_only_feedback_scores: bool
    """The feedback is scores without labels, so `comparison_cases` includes negative cases."""
    output_format: OutputFormat

    @classmethod
    def from_cases(
        cls,
        training: Sequence[EvaluationCase],
        negative_cases: Sequence[EvaluationCase],
        output_format: OutputFormat,
        random: Random,
    ) -> Self:
        if _has_tool_results(training):
            training = _group_steps(training)
        cases = training[:_MAX_COMPARISON_CASES]
        if negative_cases:
            cases = [*cases, *negative_cases]
            cases = random.sample(cases, min(len(cases), _MAX_COMPARISON_CASES))
        return cls(filter_labelled(training), training, cases, bool(negative_cases), output_format)

    @property
    def has_unlabelled_cases(self) -> bool:
        return len(self.scorable_cases) > len(self.training)

    @property
    def has_tool_results(self) -> bool:
        """Whether the task is an agent's, with steps after its first."""
        return _has_tool_results(self.scorable_cases)

    @property
    def shareable_cases(self) -> list[EvaluationCase]:
        return [case for case in self.training if case.is_shareable]

    def to_demonstrations(self, cases: Sequence[EvaluationCase]) -> list[Demonstration]:
        """Only those of shareable cases may be part of a candidate."""
        return build_demonstrations(cases, self.output_format)

    def get_fixed_example_candidates(self) -> list[Demonstration]:
        """Return shareable demonstrations from the cases that are scored last.

        A block is not scored on the cases that it quotes, so these cost the least evidence.
        """
        count = min(len(self.training) // 2, _MAX_COMPARISON_CASES)
        return self.to_demonstrations(self.shareable_cases[::-1][:count])


def _has_tool_results(cases: Sequence[EvaluationCase]) -> bool:
    return any(case.request.has_tool_results for case in cases)


def _group_steps(cases: Sequence[EvaluationCase]) -> list[EvaluationCase]:
    """Return `cases` with an episode's steps adjacent, up to `_MAX_GROUPED_STEPS` at a time.

    They share their history in the backend's prefix cache. The gate compares means over whole
    episodes, which vary much less than single steps, so a search must estimate its power from such.
    """
    step_counts, sort_keys = Counter[str](), {}
    episode_indexes: dict[str, int] = {}
    for case in cases:
        key = case.conversation_key
        episode_index = episode_indexes.setdefault(key, len(episode_indexes))
        sort_keys[case] = step_counts[key] // _MAX_GROUPED_STEPS, episode_index
        step_counts[key] += 1
    return sorted(cases, key=sort_keys.__getitem__)
