"""Text that is appended to the application's system message."""

from collections.abc import Mapping
from functools import cached_property
from typing import Self

import msgspec

from core.prompt.components.base import StaticComponent
from core.prompt.erased_data import ErasedData
from core.prompt.fragment import PromptFragment


class Instruction(StaticComponent, frozen=True):
    type_name = "instruction"
    sort_order = 10

    text: str = msgspec.field(name="text")
    example_ids: frozenset[int] = msgspec.field(name="example_ids", default=frozenset())
    """The examples that the author of `text` read."""

    @cached_property
    def fragment(self) -> PromptFragment:
        return PromptFragment(self.text, instruction_example_ids=self.example_ids)

    def describe(self) -> list[str]:
        return [f"Instruction: {self.text}"]

    def detach(self, fingerprints: Mapping[int, str]) -> Self:
        return msgspec.structs.replace(self, example_ids=frozenset())

    def erase(self, erased: ErasedData) -> Self | None:
        return None if erased.is_quoted_in(self.text) else super().erase(erased)
