"""The demonstrations that retrieval selects from, with their embeddings."""

from collections import defaultdict
from functools import cached_property
from itertools import chain, islice, zip_longest
from random import Random
from typing import TYPE_CHECKING

import msgspec
from msgspec import structs

from core.demonstration import Demonstration
from core.text.patterns import Pattern

if TYPE_CHECKING:
    from core.retrieval.index import RetrievalIndex


class RetrievalCorpus(
    msgspec.Struct, frozen=True, eq=False, dict=True, weakref=True, forbid_unknown_fields=True
):
    """Corpora are large, so they are compared and hashed by identity."""

    demonstrations: tuple[Demonstration, ...] = msgspec.field(name="demonstrations")
    user_pattern: Pattern = msgspec.field(name="user_pattern")
    """The text that all inputs share, which similarity must ignore."""
    has_classes: bool = msgspec.field(name="has_classes")
    embedding_model: str = msgspec.field(name="embedding_model", default="")
    """Empty if similarity uses word features only."""
    embeddings: bytes = msgspec.field(name="embeddings", default=b"")
    """An int8 matrix with one row for each demonstration."""

    def __hash__(self) -> int:
        return id(self)

    def load_model(self) -> "RetrievalIndex":
        from core.retrieval.index import RetrievalIndex

        return RetrievalIndex(self)

    @cached_property
    def indices_by_example_id(self) -> dict[int, int]:
        return {
            demonstration.example_id: index
            for index, demonstration in enumerate(self.demonstrations)
            if demonstration.example_id is not None
        }

    @cached_property
    def without_embeddings(self) -> "RetrievalCorpus":
        if not self.embedding_model:
            return self
        return structs.replace(self, embedding_model="", embeddings=b"")

    def sample_demonstrations(self, count: int) -> tuple[Demonstration, ...]:
        """Return `count` demonstrations: one of each class in turn, the largest classes first.

        The sample is deterministic, so it is equal on all relays and stays in the prefix cache.
        """
        rows_by_class: defaultdict[str, list[Demonstration]] = defaultdict(list)
        for row in Random(0).sample(self.demonstrations, len(self.demonstrations)):
            rows_by_class[row.output if self.has_classes else ""].append(row)
        rounds = zip_longest(*sorted(rows_by_class.values(), key=len, reverse=True))
        return tuple(islice(filter(None, chain.from_iterable(rounds)), count))

    def select_rows(self, indices: list[int]) -> "RetrievalCorpus":
        """Return a corpus of the demonstrations at `indices`."""
        width = len(self.embeddings) // len(self.demonstrations)
        return structs.replace(
            self,
            demonstrations=tuple(self.demonstrations[index] for index in indices),
            embeddings=b"".join(
                self.embeddings[index * width : (index + 1) * width] for index in indices
            ),
        )
