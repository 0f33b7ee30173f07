"""A block's results by class and by field. Each name is erased with the example that it is from."""

from collections.abc import Set

from pydantic import BaseModel, ConfigDict


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class GroupResult(_Record):
    """The results on the examples that have one class, or one field."""

    name: str
    """The class, the tool, or the field's dotted path."""
    example_id: int
    """An example whose label has the name. The group is removed if it is erased or corrected."""
    count: int
    """The number of scored examples that have it."""
    baseline_score: float | None
    """The fraction of them for which the baseline's output has it right."""
    score: float
    """The fraction of them for which the block's output has it right."""


class Confusion(_Record):
    """Outputs of the block that have another class than their label."""

    expected: str
    """The label's class."""
    actual: str | None
    """The output's class. It is null if that is no label's class."""
    count: int
    """The number of such outputs."""


class StepResult(_Record):
    """The results on one type of an agent's steps."""

    name: str
    """The position in the episode, and whether the label is a call or a reply."""
    count: int
    """The number of scored steps."""
    baseline_score: float | None
    """The baseline's mean score."""
    score: float
    """The block's mean score."""


class Breakdown(_Record):
    """Where a block is right and wrong."""

    classes: list[GroupResult]
    """The classes, the commonest first."""
    confusions: list[Confusion]
    """The commonest confusions."""
    fields: list[GroupResult]
    """The fields of JSON labels or of tool calls, the commonest first."""
    steps: list[StepResult] = []
    """If any request has a tool result, the types of steps."""

    def without_examples(self, example_ids: Set[int]) -> "Breakdown":
        classes = [group for group in self.classes if group.example_id not in example_ids]
        names = {None, *(group.name for group in classes)}
        return Breakdown(
            classes=classes,
            confusions=[row for row in self.confusions if {row.expected, row.actual} <= names],
            fields=[group for group in self.fields if group.example_id not in example_ids],
            steps=self.steps,
        )
