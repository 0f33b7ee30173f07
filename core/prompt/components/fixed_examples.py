"""Demonstrations that every request gets."""

from collections.abc import Mapping
from functools import cached_property
from typing import Self

import msgspec
from msgspec import structs

from core.demonstration import Demonstration
from core.prompt.components.base import StaticComponent
from core.prompt.erased_data import ErasedData
from core.prompt.fragment import PromptFragment


class FixedExamples(StaticComponent, frozen=True):
    type_name = "fixed-examples"
    sort_order = 20

    demonstrations: tuple[Demonstration, ...] = msgspec.field(name="demonstrations")

    @cached_property
    def fragment(self) -> PromptFragment:
        return PromptFragment(demonstrations=self.demonstrations)

    def describe(self) -> list[str]:
        return [f"{row.input}  →  {row.output}" for row in self.demonstrations]

    def detach(self, fingerprints: Mapping[int, str]) -> Self:
        return structs.replace(
            self, demonstrations=tuple(row.detach() for row in self.demonstrations)
        )

    def erase(self, erased: ErasedData) -> Self | None:
        kept = tuple(row for row in self.demonstrations if not erased.includes_demonstration(row))
        return structs.replace(self, demonstrations=kept) if kept else None
