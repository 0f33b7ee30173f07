"""A third-party package that adds one component and one method, each by one entry point."""

from core.prompt.block import EMPTY_BLOCK
from core.prompt.components.base import Component
from core.prompt.fragment import PromptFragment
from optimizer.methods.base import Method, MethodParams

ENTRY_POINTS = f"""
[shotcaller.components]
overlap-hint = {__name__}:OverlapHint

[shotcaller.methods]
toy = {__name__}:TOY_METHOD
"""


class OverlapHint(Component, frozen=True):
    """Quotes the example that has the most words in common with the request."""

    type_name = "overlap-hint"

    rows: tuple[tuple[int, str, str], ...]
    """The id, input and label of each example."""

    async def render(self, request, options):
        words = set(request.input.split())
        allowed = [row for row in self.rows if row[0] not in options.excluded_example_ids]
        return build_hint(*max(allowed, key=lambda row: len(words & set(row[1].split()))))

    def describe(self):
        return [f"A hint from {len(self.rows)} examples"]

    @property
    def source_example_ids(self):
        return frozenset(example_id for example_id, _, _ in self.rows)

    @property
    def largest_fragment(self):
        return max((build_hint(*row) for row in self.rows), key=lambda hint: hint.byte_count)


def build_hint(example_id, text, label):
    return PromptFragment(f"Hint: {text} => {label}", (), frozenset({example_id}))


class ToyParams(MethodParams):
    as_instruction: bool = False


async def search(context, params):
    cases = context.dataset.shareable_cases
    if params.as_instruction:
        yield EMPTY_BLOCK.with_instruction("Echo the team.", [cases[0].example_id])
    else:
        rows = tuple((case.example_id, case.user_text, case.label) for case in cases)
        yield EMPTY_BLOCK.with_component(OverlapHint(rows))


TOY_METHOD = Method(search, ToyParams)
