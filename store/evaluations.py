"""What an evaluation and a teacher's report store. The names are also the API's."""

from collections.abc import Set
from typing import Literal

from pydantic import BaseModel, ConfigDict

from store.breakdowns import Breakdown


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class CallStats(_Record):
    """The mean cost of one call."""

    prompt_tokens: float
    """The prompt's tokens, cached or not."""
    cached_tokens: float
    """Those that the backend had cached."""
    completion_tokens: float
    """The generated tokens."""
    latency_p50_seconds: float
    """The median duration, beside the other calls that were in flight."""
    latency_p95_seconds: float
    """The 95th percentile of the duration."""


class Difference(_Record):
    """A paired comparison with another result, on the conversations that both scored."""

    version: int | None
    """The other result's version."""
    model: str
    """The other result's model."""
    gain: float
    """This result's score minus the other's."""
    gain_interval: tuple[float, float]
    """The 95% confidence interval of the gain."""


class EvaluationResult(_Record):
    """One version's results on one model."""

    version: int | None
    """The version's number, or null for no block."""
    model: str
    """The model."""
    score: float
    """The mean score, from 0 to 1. Each conversation counts once."""
    score_interval: tuple[float, float]
    """The 95% confidence interval of the score."""
    count: int
    """The number of examples that were scored."""
    skipped: int
    """The number that the version quotes or was fitted on, or that had no score."""
    without_block: int
    """The number that had no room for the block, or were rejected with it."""
    fully_correct: float
    """The fraction of outputs that have the full score."""
    difference: Difference | None
    """The comparison with no block on the same model, or else with an earlier result."""
    calls: CallStats | None
    """The tokens and the latency."""
    breakdown: Breakdown
    """The results by class and by field."""


class Evaluation(_Record):
    versions: list[int | None]
    models: list[str]
    """Empty for the task's model."""
    versions_by_model: dict[str, list[int | None]] = {}
    """Replaces `versions` for a model that has an active version of its own."""
    source: Literal["labels", "file", "requests"]
    scorer: str | None = None
    results: list[EvaluationResult] = []

    @property
    def all_versions(self) -> set[int | None]:
        return set(self.versions).union(*self.versions_by_model.values())

    def without_examples(self, example_ids: Set[int]) -> "Evaluation":
        results = [
            result.model_copy(update={"breakdown": result.breakdown.without_examples(example_ids)})
            for result in self.results
        ]
        return self.model_copy(update={"results": results})


class ModelReport(_Record):
    """One model's results in a teacher's report, on held-out examples."""

    model: str
    """The model."""
    agreement: float | None
    """Its mean score against the teacher's labels. It is null for the teacher."""
    accuracy: float | None
    """Its mean score against people's labels, if there are any."""
    calls: CallStats | None
    """Its tokens and latency. It is null if the run did not call it."""


class TeacherReport(_Record):
    """How well the task's model can replace its teacher."""

    teacher: ModelReport
    """The teacher."""
    without_block: ModelReport
    """The task's model without a block."""
    with_block: ModelReport
    """The task's model with the block that the run proposed, or else with the served one."""
    teacher_labels: int
    """The number of held-out examples with the teacher's label."""
    people_labels: int
    """The number of held-out examples with a person's label."""
