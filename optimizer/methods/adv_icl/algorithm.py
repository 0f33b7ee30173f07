"""adv-ICL, by Do et al. The numbers in comments are the lines of their Algorithm 1.

The generator is the task's model with a block. Its prompt is rewritten part by part to minimize
the loss, and the discriminator's prompt to maximize it. The loss on a few samples is noisy, so
the generator takes a rewrite only if it also raises the objective on other cases.
"""

import math
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Literal

from pydantic import Field

from core.demonstration import Demonstration
from core.errors import OutOfBudgetError, RunError
from core.prompt.block import PromptBlock
from core.prompt.components.instruction import Instruction
from optimizer.dataset.cases import EvaluationCase
from optimizer.evaluation.batch import GainEstimate
from optimizer.evaluation.racing import FIRST_RUNG_SIZE, iter_rungs
from optimizer.generation import prompts
from optimizer.generation.example_generator import ExampleGenerator
from optimizer.generation.prompt_rewriter import PromptRewriter
from optimizer.llm.budget import Budget
from optimizer.llm.chat_model import ChatModel
from optimizer.llm.roles import DISCRIMINATOR
from optimizer.methods.adv_icl.discriminator import INSTRUCTION, Discriminator
from optimizer.methods.base import MethodParams, SearchContext
from optimizer.stats.sampling import sample_up_to

_MIN_EXAMPLES, _MAX_CLASS_EXAMPLES, _MAX_OTHER_EXAMPLES = 4, 16, 8
_MAX_GENERATED_OUTPUT_TOKENS = 200
# The discriminator's turn never changes the block, so it gets this much of the remaining budget.
_DISCRIMINATOR_BUDGET_FRACTION = 0.15
_MAX_VALIDATION_CASES = 64
# A rewrite is validated on fewer cases if it would take more of the budget than this.
_VALIDATION_BUDGET_FRACTION = 0.1

LossFunction = Callable[[PromptBlock], Awaitable[float | None]]


class AdvIclParams(MethodParams):
    """The paper's T, m, r and k."""

    iterations: int = Field(3, ge=0, le=1000)
    """The number of adversarial rounds."""
    samples: int = Field(5, ge=1, le=1000)
    """The number of training examples on which each round measures the loss."""
    rewrites: int = Field(5, ge=1, le=100)
    """The number of variations to try for each part of a prompt."""
    examples: int | None = Field(None, ge=1, le=256)
    """The number of demonstrations in each prompt. The default is at least 4: one for each class
    (up to 16), or for each tool or set of JSON keys (up to 8)."""
    optimize: Literal["both", "instruction", "examples"] = "both"
    """The parts of each prompt to rewrite."""


def compute_loss(real: Sequence[float], generated: Sequence[float]) -> float:
    """Return Equation 1, from the discriminator's probabilities that each output is real."""
    return fmean(map(math.log, real)) + fmean(math.log(1 - p) for p in generated)


async def run_adv_icl(context: SearchContext, params: AdvIclParams) -> AsyncGenerator[PromptBlock]:
    example_generator, rewriter = context.create_writers()
    examples = await _select_initial_examples(context, example_generator, params)
    yield (initial_block := PromptBlock.from_demonstrations(examples))
    async for block in improve_with_adv_icl(context, params, initial_block, rewriter):
        # Only the last candidates are raced, and the finalist must beat the initial block.
        yield initial_block
        yield block


async def improve_with_adv_icl(
    context: SearchContext,
    params: AdvIclParams,
    block: PromptBlock,
    rewriter: PromptRewriter | None = None,
) -> AsyncGenerator[PromptBlock]:
    """Yield rewrites of the instruction and fixed demonstrations of `block`, the best last.

    `rewriter` is the one that was created with the demonstrations' generator, if they have one.
    Raise `RunError` if the discriminator gives no logprobs.
    """
    if not params.iterations or not (examples := block.demonstrations):
        return
    rewriter = rewriter or context.create_writers()[1]
    model, cases = _select_discriminator(context)
    demonstrations, real_flags = await _build_discriminator_examples(context, examples)
    rewriter.confirm_texts([INSTRUCTION])
    quoted_ids = {row.example_id for row in examples}
    cases = [case for case in cases if case.example_id not in quoted_ids] or cases
    discriminator = Discriminator(model, context.spec.instruction, real_flags)
    modifier = _Modifier(rewriter, params, context.spec.instruction)
    u, v = block, PromptBlock.from_demonstrations(demonstrations).with_instruction(INSTRUCTION)
    for iteration in range(params.iterations):  # 1
        step = f"adv-ICL, iteration {iteration + 1} of {params.iterations}"
        samples = sample_up_to(context.random, cases, params.samples)  # 2

        context.progress.step = f"{step}: the discriminator"
        limited = replace(context, budget=context.budget.allocate(_DISCRIMINATOR_BUDGET_FRACTION))
        measure_loss: LossFunction = partial(_measure_loss, limited, discriminator, samples, u)
        with suppress(OutOfBudgetError):
            for part in modifier.list_parts(v):  # 3-12
                variants = await modifier.rewrite_part(v, part, limited.budget, is_served=False)
                v = await _optimize_loss(max, v, variants, measure_loss)

        context.progress.step = f"{step}: the generator"
        measure_loss = partial(
            _measure_loss, context, discriminator, samples, discriminator_prompt=v
        )
        for part in modifier.list_parts(u):  # 13-14
            variants = await modifier.rewrite_part(u, part, context.budget, is_served=True)
            variants = await context.constraints.filter_valid(variants)
            # A weak discriminator can miss the best variant, whose score is known at no more cost.
            proposals = (
                await _optimize_loss(min, u, variants, measure_loss),
                await _find_highest_scoring(context, u, variants, samples),
            )
            for proposal in dict.fromkeys(proposals):
                if proposal != u and await _is_improvement(context, proposal, u, samples):
                    yield (u := proposal)
                    break


async def check_logprobs(context: SearchContext) -> None:
    if not context.dataset.training:
        raise RunError("adv-icl compares outputs with labels, and the training half has none.")
    model, _ = _select_discriminator(context)
    await Discriminator(model, context.spec.instruction, ()).check_logprobs(context.budget)


async def _measure_loss(
    context: SearchContext,
    discriminator: Discriminator,
    samples: Sequence[EvaluationCase],
    generator_prompt: PromptBlock,
    discriminator_prompt: PromptBlock,
) -> float | None:
    """Return the loss, or None if the generator has no output for any of `samples`."""
    outputs = (await context.evaluator.evaluate(generator_prompt, samples, context.budget)).outputs
    real = [Demonstration(case.user_text, case.label) for case in outputs]
    generated = [Demonstration(case.user_text, output) for case, output in outputs.items()]
    probabilities = await discriminator.predict(
        discriminator_prompt, real + generated, context.budget
    )
    return compute_loss(probabilities[: len(real)], probabilities[len(real) :]) if real else None


async def _optimize_loss(
    select: Callable[[Iterable[float]], float],
    prompt: PromptBlock,
    variants: Sequence[PromptBlock],
    measure_loss: LossFunction,
) -> PromptBlock:
    """Return the prompt whose loss `select` (`min` or `max`) chooses. Ties go to `prompt`."""
    if not variants:
        return prompt
    prompts_by_loss: dict[float, PromptBlock] = {}
    for candidate in (prompt, *variants):
        if (loss := await measure_loss(candidate)) is not None:
            prompts_by_loss.setdefault(loss, candidate)
    return prompts_by_loss[select(prompts_by_loss)] if prompts_by_loss else prompt


async def _find_highest_scoring(
    context: SearchContext,
    block: PromptBlock,
    variants: Sequence[PromptBlock],
    samples: Sequence[EvaluationCase],
) -> PromptBlock:
    """Return the variant with the highest gain on `samples`, or `block` if none has a gain."""
    gains = {block: 0.0}
    for variant in variants:
        gains[variant] = (await _estimate_gain(context, variant, block, samples)).mean
    return max(gains, key=gains.__getitem__)


async def _is_improvement(
    context: SearchContext,
    proposal: PromptBlock,
    block: PromptBlock,
    samples: Sequence[EvaluationCase],
) -> bool:
    """Return whether `proposal` leads by a standard error on cases that did not select it."""
    cases = context.dataset.comparison_cases
    cases = ([case for case in cases if case not in samples] or cases)[:_MAX_VALIDATION_CASES]
    max_cost = context.budget.remaining * _VALIDATION_BUDGET_FRACTION
    gain = GainEstimate(0, 0)
    for index, rung in enumerate(iter_rungs(cases, FIRST_RUNG_SIZE)):
        # The first rung is too small to accept a proposal, so the second is never skipped.
        if index > 1 and not context.cost_model.estimate_cost(1, len(rung), block).is_within(
            max_cost
        ):
            break
        if (gain := await _estimate_gain(context, proposal, block, rung)).mean <= 0:
            return False
    return gain.mean > gain.standard_error


async def _estimate_gain(
    context: SearchContext,
    block: PromptBlock,
    incumbent: PromptBlock,
    cases: Sequence[EvaluationCase],
) -> GainEstimate:
    baseline = await context.objective.evaluate(incumbent, cases, context.budget)
    scores = await context.objective.evaluate(block, cases, context.budget)
    gains = [scores[case] - baseline[case] for case in scores if case in baseline]
    return GainEstimate.from_gains(gains)


@dataclass(frozen=True)
class _Modifier:
    """Rewrites one part of a prompt: the demonstration at an index, or the instruction for None."""

    rewriter: PromptRewriter
    params: AdvIclParams
    task_instruction: str

    def list_parts(self, prompt: PromptBlock) -> list[int | None]:
        parts: list[int | None] = [] if self.params.optimize == "examples" else [None]
        if self.params.optimize != "instruction":
            # The last has the most effect and the least uncached text, and the budget may end.
            parts += reversed(range(len(prompt.demonstrations)))
        return parts

    async def rewrite_part(
        self, prompt: PromptBlock, part: int | None, budget: Budget, *, is_served: bool
    ) -> list[PromptBlock]:
        count, rows = self.params.rewrites, prompt.demonstrations
        if part is None:
            # The generator starts with no addition to the application's own instruction.
            instruction = prompt.get_component(Instruction) or Instruction(self.task_instruction)
            texts = await self.rewriter.rewrite_instruction(instruction.text, count, budget)
            return [prompt.with_instruction(text, instruction.example_ids) for text in texts]
        rewrites = await self.rewriter.rewrite_demonstration(
            rows[part], count, budget, is_served=is_served
        )
        return [
            prompt.with_demonstrations((*rows[:part], row, *rows[part + 1 :])) for row in rewrites
        ]


async def _select_initial_examples(
    context: SearchContext, generator: ExampleGenerator, params: AdvIclParams
) -> tuple[Demonstration, ...]:
    spec = context.spec
    max_count = _MAX_CLASS_EXAMPLES if spec.public_classes else _MAX_OTHER_EXAMPLES
    count = params.examples or min(max(len(spec.categories), _MIN_EXAMPLES), max_count)
    examples = spec.select_balanced(context.dataset.get_fixed_example_candidates(), count)
    if (missing_count := count - len(examples)) > 0:
        context.progress.step = f"Writing {missing_count} examples"
        examples += await generator.generate_balanced(missing_count, context.budget, examples)
    return await context.constraints.trim_to_fit(examples, context.random)


def _select_discriminator(context: SearchContext) -> tuple[ChatModel, Sequence[EvaluationCase]]:
    """Return the discriminator's model, and the cases that it may read."""
    models, training = context.models, context.dataset.training
    # Its demonstrations and the generator's outputs can derive from any part of the spec.
    if not models.can_read(DISCRIMINATOR, context.spec):
        return models.target, training
    if cases := [case for case in training if models.can_read(DISCRIMINATOR, case)]:
        return models.get_model(DISCRIMINATOR, task=context.spec, reading=cases), cases
    context.progress.add_note(
        "No example may go to the discriminator's endpoint, so the task's model stood in."
    )
    return models.target, training


async def _build_discriminator_examples(
    context: SearchContext, examples: Sequence[Demonstration]
) -> tuple[list[Demonstration], list[bool]]:
    """Return `examples`, half of them with the model's zero-shot output, and which are real."""
    rows = [examples[index % len(examples)] for index in range(max(len(examples), 2))]
    real_flags = [index % 2 == 0 for index in range(len(rows))]
    context.random.shuffle(real_flags)
    model, spec = context.models.target, context.spec

    async def build_example(index: int) -> Demonstration:
        row, output = rows[index], rows[index].output
        if not real_flags[index]:
            messages = prompts.build_output_prompt(spec.instruction, row.input)
            response = await model.complete_chat(
                messages, _MAX_GENERATED_OUTPUT_TOKENS, context.budget, temperature=0
            )
            output = response.text if response else ""
        return Demonstration(spec.user_template.extract_input(row.input), output)

    return await model.client.map_concurrently(build_example, range(len(rows))), real_flags
