"""The demonstrations that `auto` builds blocks from: shareable real ones, and generated ones."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from statistics import median

from core.demonstration import Demonstration
from core.errors import OutOfBudgetError
from core.prompt.block import PromptBlock
from core.retrieval.corpus import RetrievalCorpus
from core.tokens import BYTES_PER_TOKEN
from optimizer.dataset.search_dataset import SearchDataset
from optimizer.dataset.task_spec import OutputCategory, TaskSpec
from optimizer.evaluation.block_constraints import BlockConstraints
from optimizer.evaluation.corpus_builder import CorpusBuilder
from optimizer.evaluation.run_progress import RunProgress
from optimizer.generation.example_generator import ExampleGenerator
from optimizer.llm.budget import Budget
from optimizer.stats.sampling import copy_shuffled

DEFAULT_RETRIEVAL_COUNT = 4
DEFAULT_OUTPUT_WEIGHT = 2.0
_MIN_BLOCK_EXAMPLES, _DEFAULT_BLOCK_EXAMPLES, _MAX_BLOCK_EXAMPLES = 2, 16, 32
_CACHED_BLOCK_BYTES, _UNCACHED_BLOCK_BYTES = 3000, 1000
# Where demonstrations are long, the size target grows to hold this many.
_LONG_EXAMPLE_COUNT = 4
_EXCERPT_CHARACTERS = 600
_MIN_CORPUS_SIZE = 8
_GENERATION_BUDGET_FRACTION = 0.5
_MAX_CORPUS_ROW_FRACTION, _ROW_SIZE_DECAY = 0.2, 0.8


@dataclass
class ExampleSource:
    spec: TaskSpec
    constraints: BlockConstraints
    generator: ExampleGenerator
    corpus_builder: CorpusBuilder
    random: Random
    real: Sequence[Demonstration] = ()
    generated: list[Demonstration] = field(default_factory=list)
    corpus: RetrievalCorpus | None = None

    async def load_real_examples(self, dataset: SearchDataset) -> None:
        self.real = dataset.get_fixed_example_candidates()
        shareable = dataset.to_demonstrations(dataset.shareable_cases)
        self.corpus = await self.build_corpus(shareable)

    async def ensure_examples(self, count: int, progress: RunProgress, budget: Budget) -> None:
        """Generate examples until there are `count`, unless enough real ones are shareable."""
        if self.has_enough_real_examples or (missing_count := count - len(self.generated)) <= 0:
            return
        progress.step = f"Writing {missing_count} examples"
        with suppress(OutOfBudgetError):
            self.generated += await self.generator.generate_balanced(
                missing_count,
                budget.allocate(_GENERATION_BUDGET_FRACTION),
                [*self.real, *self.generated],
            )

    @property
    def initial_example_count(self) -> int:
        class_count = len(self.spec.public_classes)
        return min(max(class_count, _DEFAULT_BLOCK_EXAMPLES), _MAX_BLOCK_EXAMPLES)

    @property
    def has_enough_real_examples(self) -> bool:
        """Whether enough real examples are short enough to fill a block without the writer."""
        return len(self._filter_short(self.real)) >= self.initial_example_count / 2

    @property
    def preferred(self) -> Sequence[Demonstration]:
        return self.real if self.has_enough_real_examples else self.generated

    def get_target_bytes(self, demonstrations: Sequence[Demonstration]) -> float:
        """Return the size of an initial block of `demonstrations`. The search can enlarge it."""
        is_cached = self.constraints.has_shared_prefix
        default_bytes = _CACHED_BLOCK_BYTES if is_cached else _UNCACHED_BLOCK_BYTES
        sizes = [row.byte_count for row in demonstrations if row.source != "writer"]
        typical_bytes = median(sizes or [0])
        max_bytes = self.constraints.max_block_tokens * BYTES_PER_TOKEN
        if _MIN_BLOCK_EXAMPLES * typical_bytes > max_bytes:
            return default_bytes
        return max(default_bytes, min(_LONG_EXAMPLE_COUNT * typical_bytes, max_bytes))

    async def get_unused_examples(
        self, categories: Sequence[OutputCategory], used: Collection[Demonstration], budget: Budget
    ) -> list[Demonstration]:
        """Return one for each category: a real one that is not in `used`, or a generated one."""
        unused = (
            [row for row in self.real if row not in used] if self.has_enough_real_examples else []
        )
        self.random.shuffle(unused)
        matches: list[Demonstration | None] = []
        for category in categories:
            matches.append(match := next((r for r in unused if category.contains(r.output)), None))
            unused = [row for row in unused if row is not match]
        missing = [category for category, row in zip(categories, matches, strict=True) if not row]
        generated = await self.generator.generate_for_categories(missing, budget)
        self.generated += generated
        fallbacks = iter(generated)
        return [row for match in matches if (row := match or next(fallbacks, None))]

    async def sample_block(self, demonstrations: Sequence[Demonstration]) -> PromptBlock:
        """Return a random block of `demonstrations`, balanced by category."""
        count = self.initial_example_count
        is_mostly_long = (
            len(self._filter_short(demonstrations)) < min(count, len(demonstrations)) / 2
        )
        if is_mostly_long and self.spec.public_classes:
            demonstrations = list(map(_truncate_input, demonstrations))
        shuffled = copy_shuffled(self.random, self._filter_short(demonstrations))
        shortest = sorted(demonstrations, key=lambda row: row.byte_count)[:1]
        rows = self.spec.select_balanced(shuffled or shortest, count)
        target_bytes = self.get_target_bytes(demonstrations)
        while (
            len(rows) > _MIN_BLOCK_EXAMPLES and sum(row.byte_count for row in rows) > target_bytes
        ):
            rows.pop()
        return PromptBlock.from_demonstrations(
            await self.constraints.trim_to_fit(rows, self.random)
        )

    async def build_corpus(self, demonstrations: Sequence[Demonstration]) -> RetrievalCorpus | None:
        rows = await self._filter_retrievable(demonstrations, DEFAULT_RETRIEVAL_COUNT)
        return await self.corpus_builder.build_corpus(rows) if rows else None

    async def get_corpus_for_count(self, count: int) -> RetrievalCorpus | None:
        """Return `corpus` without the rows that are too long to retrieve `count` of."""
        if self.corpus is None:
            return None
        rows = set(await self._filter_retrievable(self.corpus.demonstrations, count))
        if len(rows) == len(self.corpus.demonstrations):
            return self.corpus
        indices = [index for index, row in enumerate(self.corpus.demonstrations) if row in rows]
        return self.corpus.select_rows(indices) if indices else None

    def _filter_short(self, demonstrations: Sequence[Demonstration]) -> list[Demonstration]:
        max_bytes = self.get_target_bytes(demonstrations) / _MIN_BLOCK_EXAMPLES
        return [row for row in demonstrations if row.byte_count <= max_bytes]

    async def _filter_retrievable(
        self, demonstrations: Sequence[Demonstration], count: int
    ) -> list[Demonstration]:
        """Drop the longest until any `count` of the rest fit in a block."""
        max_bytes = self.constraints.max_block_tokens * BYTES_PER_TOKEN * _MAX_CORPUS_ROW_FRACTION
        while (
            len(rows := [r for r in demonstrations if r.byte_count <= max_bytes])
            >= _MIN_CORPUS_SIZE
        ):
            longest = sorted(rows, key=lambda row: row.byte_count)[-count:]
            if await self.constraints.fits(PromptBlock.from_demonstrations(longest)):
                return rows
            max_bytes = longest[-1].byte_count * _ROW_SIZE_DECAY
        return []


def _truncate_input(demonstration: Demonstration) -> Demonstration:
    """Keep both ends of the input, where a template's question or a text's topic usually is."""
    text, half = demonstration.input, _EXCERPT_CHARACTERS // 2
    if demonstration.source != "example" or len(text) <= _EXCERPT_CHARACTERS:
        return demonstration
    excerpt = f"{text[:half]} … {text[-half:]}"
    return Demonstration(excerpt, demonstration.output, "rewritten", demonstration.example_id)
