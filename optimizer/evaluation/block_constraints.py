"""The conditions that a block must meet to be a candidate."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from random import Random

from core.demonstration import Demonstration
from core.prompt.block import PromptBlock
from optimizer.evaluation.block_size import BlockSizer
from optimizer.stats.sampling import copy_shuffled


class Violation(Enum):
    TOO_LARGE = auto()
    ROLLED_BACK = auto()


@dataclass(frozen=True)
class BlockConstraints:
    _sizer: BlockSizer
    _rolled_back_blocks: Sequence[PromptBlock]

    @property
    def max_block_tokens(self) -> int:
        return self._sizer.max_block_tokens

    @property
    def has_shared_prefix(self) -> bool:
        """Whether the backend can cache a static block across requests."""
        return self._sizer.has_shared_prefix

    async def fits(self, block: PromptBlock) -> bool:
        return await self._sizer.fits(block)

    async def find_violation(self, block: PromptBlock) -> Violation | None:
        if any(map(block.is_near_duplicate, self._rolled_back_blocks)):
            return Violation.ROLLED_BACK
        return None if await self.fits(block) else Violation.TOO_LARGE

    async def filter_valid(self, blocks: Sequence[PromptBlock]) -> list[PromptBlock]:
        return [block for block in blocks if await self.find_violation(block) is None]

    async def trim_to_fit(
        self, demonstrations: Sequence[Demonstration], random: Random
    ) -> tuple[Demonstration, ...]:
        """Return the longest prefix that fits, shuffled. A round-robin order stays balanced."""
        kept = list(demonstrations)
        while len(kept) > 1 and not await self.fits(PromptBlock.from_demonstrations(kept)):
            kept.pop()
        return tuple(copy_shuffled(random, kept))
