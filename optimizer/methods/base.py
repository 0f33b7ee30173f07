"""The interface of a search method."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Set
from dataclasses import dataclass
from random import Random
from typing import Any

from pydantic import BaseModel, ConfigDict

from core.prompt.block import PromptBlock
from optimizer.dataset.search_dataset import SearchDataset
from optimizer.dataset.task_spec import TaskSpec
from optimizer.evaluation.block_constraints import BlockConstraints
from optimizer.evaluation.block_fitter import BlockFitter
from optimizer.evaluation.case_renderer import CaseRenderer
from optimizer.evaluation.cost_model import CostModel
from optimizer.evaluation.evaluator import Evaluator
from optimizer.evaluation.objective import SearchObjective
from optimizer.evaluation.predictor_scores import PredictorScorer
from optimizer.evaluation.run_progress import RunProgress
from optimizer.generation.example_generator import ExampleGenerator
from optimizer.generation.prompt_rewriter import PromptRewriter
from optimizer.generation.writer import Writer
from optimizer.llm.budget import Budget
from optimizer.llm.roles import ModelRoles


class NoCandidateError(Exception):
    """A method has no block to propose. The run is rejected, with the message as its reason."""


class MethodParams(BaseModel):
    """A method's `params`. The field names are public, and stored with each run."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)


@dataclass(frozen=True, kw_only=True)
class SearchContext:
    """The arguments of a method. It passes on to its helpers only those that each needs."""

    dataset: SearchDataset
    spec: TaskSpec
    active_block: PromptBlock
    """Empty unless the active version matches the task's current model and request template."""
    constraints: BlockConstraints
    renderer: CaseRenderer
    evaluator: Evaluator
    objective: SearchObjective
    cost_model: CostModel
    fitter: BlockFitter
    predictor_scorer: PredictorScorer
    models: ModelRoles
    real_input_fingerprints: Set[str]
    budget: Budget
    random: Random
    progress: RunProgress

    def create_writers(self) -> tuple[ExampleGenerator, PromptRewriter]:
        """Return a generator, and a rewriter that may be given shareable demonstrations."""
        writer = Writer(self.models, self.spec, self.dataset.shareable_cases)
        generator = ExampleGenerator(writer, self.spec, self.real_input_fingerprints, self.random)
        return generator, PromptRewriter(writer, self.spec, generator.is_real_input, self.random)


@dataclass(frozen=True)
class Method:
    search: Callable[[SearchContext, Any], AsyncGenerator[PromptBlock]]
    """Yields candidates, its best last. `OutOfBudgetError` can stop it at any model call."""
    params_type: type[MethodParams] = MethodParams
    check_requirements: Callable[[SearchContext], Awaitable[None]] | None = None
    """Raises `RunError` or `NoCandidateError` before the baseline is scored, if it cannot work."""
    finalist_count: int = 8
    """How many of its last candidates are raced to select the finalist."""
