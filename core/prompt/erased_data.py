"""Describes to a block's components what they may no longer hold."""

from collections.abc import Iterable, Set
from dataclasses import dataclass

from core.demonstration import Demonstration
from core.text.normalization import normalize_text

# A shorter input can occur in an unrelated text by chance.
_MIN_QUOTE_CHARACTERS = 12


@dataclass(frozen=True)
class ErasedData:
    example_ids: Set[int] = frozenset()
    """The examples that were erased, unshared or corrected."""
    normalized_inputs: Set[str] = frozenset()
    """The erased inputs. They identify copies that an operator typed, which have no source id."""
    generated_outputs: Set[str] = frozenset()
    """Outputs of generated demonstrations that have a class or key which only erased labels had."""
    names: Set[str] = frozenset()
    """Those of a component's `stored_names` that only erased labels had."""
    deleted_example_ids: Set[int] = frozenset()
    """The examples that were erased, which nothing may stay fitted on."""

    def includes_any_example(self, example_ids: Iterable[int]) -> bool:
        return not self.example_ids.isdisjoint(example_ids)

    def includes_demonstration(self, demonstration: Demonstration) -> bool:
        if demonstration.example_id is not None:
            return demonstration.example_id in self.example_ids
        return (
            demonstration.output in self.generated_outputs
            or normalize_text(demonstration.input) in self.normalized_inputs
        )

    def is_quoted_in(self, text: str) -> bool:
        normalized = normalize_text(text)
        return any(
            len(erased) >= _MIN_QUOTE_CHARACTERS and erased in normalized
            for erased in self.normalized_inputs
        )
