"""A fitted predictor as it is stored. Loading it imports NumPy, but this module does not."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Self

import msgspec
from msgspec import structs

from core.text.normalization import compute_fingerprint
from core.text.patterns import Pattern

if TYPE_CHECKING:
    from core.prediction.loaded_model import LoadedModel

# With 5,000 inputs, one in 3,000 others matches by chance. A longer hash would identify its input.
_HASH_CHARACTERS = 6


class PredictorFit(
    msgspec.Struct, frozen=True, eq=False, dict=True, weakref=True, forbid_unknown_fields=True
):
    """Fits are large, so they are compared and hashed by identity."""

    weights: bytes = msgspec.field(name="weights")
    """An `OutputModel` as MessagePack. Its only texts are `names`."""
    names: tuple[str, ...] = msgspec.field(name="names")
    """The classes, keys, enum values and tool names that it can predict."""
    embedding_model: str = msgspec.field(name="embedding_model")
    """Empty if it uses word features only."""
    user_pattern: Pattern = msgspec.field(name="user_pattern")
    """The text that all inputs share, which the model ignores."""
    example_ids: frozenset[int] = msgspec.field(name="example_ids")
    """The examples that it was fitted on, private ones too."""
    name_example_ids: frozenset[int] = msgspec.field(name="name_example_ids")
    """The shareable examples without which one of `names` would be private."""

    foreign_inputs: str = msgspec.field(name="foreign_inputs", default="")
    """For an imported fit, a short hash of each input that it was fitted on, sorted and joined by
    spaces. It must not be scored on those."""

    @cached_property
    def _foreign_hashes(self) -> frozenset[str]:
        return frozenset(self.foreign_inputs.split())

    @property
    def label_count(self) -> int:
        return len(self.example_ids) + len(self._foreign_hashes)

    def has_foreign_input(self, text: str) -> bool:
        hashes = self._foreign_hashes
        return bool(hashes) and compute_fingerprint(text)[:_HASH_CHARACTERS] in hashes

    def detach(self, fingerprints: Mapping[int, str]) -> Self:
        """Return the fit for another server. `fingerprints` has those of its examples, by id."""
        hashes = {fingerprint[:_HASH_CHARACTERS] for fingerprint in fingerprints.values()}
        return structs.replace(
            self,
            example_ids=frozenset(),
            name_example_ids=frozenset(),
            foreign_inputs=" ".join(sorted(hashes | self._foreign_hashes)),
        )

    def __hash__(self) -> int:
        return id(self)

    def load_model(self) -> "LoadedModel":
        from core.prediction.loaded_model import LoadedModel

        return LoadedModel(self.weights, self.embedding_model, self.user_pattern)
