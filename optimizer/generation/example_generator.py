"""PIAST's proposer and improver: generates demonstrations, one in each call, balanced by label."""

from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle
from random import Random
from typing import Any

import msgspec

from core.demonstration import Demonstration
from core.errors import OutOfBudgetError, RunError
from core.protocol.json_codec import parse_json_container
from core.protocol.tool_calls import ToolCall, format_tool_calls
from core.text.normalization import compute_fingerprint
from optimizer.dataset.output_format import Schema
from optimizer.dataset.task_spec import OutputCategory, TaskSpec
from optimizer.generation import prompts
from optimizer.generation.output_parsing import normalize_tokens, parse_input
from optimizer.generation.passage_examples import generate_passage_example
from optimizer.generation.writer import Writer
from optimizer.llm.budget import Budget
from optimizer.stats.sampling import copy_shuffled

_TEMPERATURE = 0.7
_MAX_ATTEMPTS = 4
_MAX_CLASS_INPUT_TOKENS = 200
_MAX_TEXT_TOKENS = 400
_MAX_PRESENT_EXAMPLES = 3


@dataclass(frozen=True)
class _PlanItem:
    """The specification of one example to generate."""

    category: OutputCategory
    topic: str | None = None
    """The topic of the first attempt. Later attempts, and None, get a random one."""
    length: prompts.Length | None = None
    present: Sequence[Demonstration] = ()
    """The demonstrations that the writer reads. With `category`, they have at most one source."""

    @property
    def example_id(self) -> int | None:
        """The shareable example on which the generated one depends."""
        source_ids = (self.category.example_id, *(row.example_id for row in self.present))
        return next((source_id for source_id in source_ids if source_id is not None), None)


class ExampleGenerator:
    def __init__(
        self, writer: Writer, spec: TaskSpec, real_input_fingerprints: Set[str], random: Random
    ) -> None:
        self._writer, self._spec, self._random = writer, spec, random
        self._real_input_fingerprints = real_input_fingerprints
        self._generated_inputs: set[str] = set()

    async def generate_balanced(
        self, count: int, budget: Budget, existing: Sequence[Demonstration] = ()
    ) -> list[Demonstration]:
        """Return up to `count` new demonstrations, of the categories that `existing` has least."""
        categories = self._spec.select_rarest_categories([row.output for row in existing], count)
        demonstrations = await self.generate_for_categories(categories, budget)
        if not existing:
            self._raise_if_none_generated()
        return demonstrations

    async def generate_for_categories(
        self, categories: Sequence[OutputCategory], budget: Budget
    ) -> list[Demonstration]:
        """Return at most one for each category. If `budget` ends, return those that are done."""
        return await self._generate_planned(list(map(_PlanItem, categories)), budget)

    async def propose_examples(self, count: int, budget: Budget) -> list[Demonstration]:
        """Return up to `count` demonstrations, balanced by category, topic and length."""
        plan = self._plan_diversity(self._spec.select_rarest_categories([], count))
        demonstrations = await self._generate_planned(plan, budget)
        self._raise_if_none_generated()
        return demonstrations

    async def generate_replacements(
        self, categories: Sequence[OutputCategory], budget: Budget, present: Sequence[Demonstration]
    ) -> list[Demonstration]:
        """Return at most one for each category, which differs from the demonstrations `present`."""
        extract_input = self._spec.user_template.extract_input
        self._generated_inputs.update(normalize_tokens(extract_input(row.input)) for row in present)
        plan = [
            replace(item, present=self._select_readable(item.category, present))
            for item in self._plan_diversity(categories)
        ]
        return await self._generate_planned(plan, budget)

    def is_real_input(self, user_text: str) -> bool:
        """Return whether an example has this input. It would inflate the score at the gate."""
        texts = user_text, self._spec.user_template.wrap_input(user_text)
        return any(compute_fingerprint(text) in self._real_input_fingerprints for text in texts)

    def _raise_if_none_generated(self) -> None:
        if not self._generated_inputs:
            raise RunError(
                "The writer gave no usable example. Name a stronger model under [writer], "
                "or set a clearer instruction on the task."
            )

    def _plan_diversity(self, categories: Sequence[OutputCategory]) -> list[_PlanItem]:
        """Give each example another topic, and the examples of each category rotating lengths."""
        topics = cycle(copy_shuffled(self._random, prompts.TOPICS))
        lengths = {
            category: cycle(copy_shuffled(self._random, prompts.LENGTHS))
            for category in dict.fromkeys(categories)
        }
        return [
            _PlanItem(category, next(topics), next(lengths[category])) for category in categories
        ]

    def _select_readable(
        self, category: OutputCategory, present: Sequence[Demonstration]
    ) -> list[Demonstration]:
        """Return demonstrations of `category` whose erasure would reach what derives from them.

        A demonstration records one `example_id`. An operator's text has none, yet can be erased.
        """
        rows = [
            row
            for row in copy_shuffled(self._random, present)
            if category.contains(row.output)
            and (row.source == "writer" or row.example_id is not None)
        ]
        source_id = _PlanItem(category, present=rows).example_id
        return [row for row in rows if row.example_id in (None, source_id)][:_MAX_PRESENT_EXAMPLES]

    async def _generate_planned(
        self, plan: Sequence[_PlanItem], budget: Budget
    ) -> list[Demonstration]:
        seeds = [self._random.getrandbits(32) for _ in plan]
        results: list[Demonstration | None] = [None] * len(plan)

        async def generate_at(index: int) -> None:
            random = Random(seeds[index])
            results[index] = await self._generate_demonstration(plan[index], random, budget)

        try:
            await self._writer.client.map_concurrently(generate_at, range(len(plan)))
        except OutOfBudgetError:
            if not any(results):
                raise
        return [demonstration for demonstration in results if demonstration]

    async def _generate_demonstration(
        self, planned: _PlanItem, random: Random, budget: Budget
    ) -> Demonstration | None:
        category = planned.category
        for attempt, topic in enumerate(random.sample(prompts.TOPICS, _MAX_ATTEMPTS)):
            # A weak model often copies a present input, so a retry shows it none.
            item = replace(planned, topic=None, present=()) if attempt else planned
            output = category.label
            if self._spec.has_context:
                pair = await generate_passage_example(
                    self._writer, self._spec, topic, random, budget
                )
                input_text, output = pair or (None, None)
            else:
                input_text = await self._generate_input(item, item.topic or topic, random, budget)
            if input_text is None:
                continue
            user_text = self._spec.user_template.extract_input(input_text)
            key = normalize_tokens(user_text)
            if key in self._generated_inputs or self.is_real_input(user_text):
                continue
            output = output or await self._generate_output(category, input_text, budget)
            is_valid = self._spec.output_format.is_valid(output) and category.contains(output)
            # A concurrent call may have generated the same input while this one waited.
            if is_valid and normalize_tokens(output) != key and key not in self._generated_inputs:
                self._generated_inputs.add(key)
                # As a rewrite, it is revoked together with the example that it depends on.
                return Demonstration(
                    input_text,
                    output,
                    "writer" if item.example_id is None else "rewritten",
                    item.example_id,
                )
        return None

    async def _generate_input(
        self, item: _PlanItem, topic: str, random: Random, budget: Budget
    ) -> str | None:
        category = item.category
        user_template, output_type = self._spec.user_template, _get_output_type(category)
        label = category.tool.name if category.tool else category.label
        slot_texts: list[str] = []
        is_confirmed = (
            self._spec.has_confirmed_names(category) and not self._spec.needs_unconfirmed_template
        )
        present_inputs = [user_template.extract_input(row.input) for row in item.present]
        confirmed_inputs = list(filter(self._writer.is_confirmed, present_inputs))
        for _ in user_template.slots:
            instruction = self._spec.instruction
            if len(user_template.slots) > 1:
                form = user_template.fill_slots([*slot_texts, prompts.PLACEHOLDER_MARKER])
                instruction = prompts.build_placeholder_instruction(instruction, form)
            build_prompt = partial(
                prompts.build_input_prompt,
                instruction,
                topic,
                output_type=output_type,
                length=item.length,
            )
            # A tool's name can be confirmed, but its description cannot.
            confirmed_description = _describe_category(category, has_tool_description=False)
            generated = await self._writer.generate_text(
                build_prompt(_describe_category(category), present_inputs=present_inputs),
                build_prompt(confirmed_description, present_inputs=confirmed_inputs)
                if is_confirmed
                else None,
                _MAX_CLASS_INPUT_TOKENS if output_type == "class" else _MAX_TEXT_TOKENS,
                budget,
                temperature=_TEMPERATURE,
                seed=random.getrandbits(31),
            )
            if (slot_text := parse_input(generated, instruction, label)) is None:
                return None
            slot_texts.append(slot_text)
        input_text = user_template.fill_slots(slot_texts)
        if is_confirmed:
            self._writer.confirm_texts([slot_texts[0] if len(slot_texts) == 1 else input_text])
        return input_text

    async def _generate_output(
        self, category: OutputCategory, input_text: str, budget: Budget
    ) -> str:
        tool = category.tool
        schema = (tool.parameters or {"type": "object"}) if tool else category.schema
        messages = prompts.build_output_prompt(
            self._spec.instruction, input_text, _describe_category(category) if tool else None
        )
        spec, confirmed_messages = self._spec, None
        user_text = spec.user_template.extract_input(input_text)
        if spec.has_confirmed_format(category) and self._writer.is_confirmed(user_text):
            confirmed_input = input_text if spec.is_template_confirmed else user_text
            confirmed_messages = prompts.build_output_prompt(spec.instruction, confirmed_input)
        output = await self._writer.generate_text(
            messages,
            confirmed_messages,
            _MAX_TEXT_TOKENS,
            budget,
            temperature=0,
            **_build_format_fields(schema),
        )
        if schema is not None and (container := parse_json_container(output)) is not None:
            if tool and isinstance(container, dict):
                return format_tool_calls([ToolCall(tool.name, container)])
            # On one line, since a model copies a demonstration's whitespace, which costs tokens.
            output = msgspec.json.format(output, indent=0)
        if confirmed_messages:
            self._writer.confirm_texts([output])
        return output


def _get_output_type(category: OutputCategory) -> prompts.OutputType:
    return (
        "class" if category.label is not None else "details" if category.top_level_keys else "text"
    )


def _describe_category(
    category: OutputCategory, *, has_tool_description: bool = True
) -> str | None:
    """Return the expected output in the words of the writer's prompt."""
    if tool := category.tool:
        suffix = f" ({tool.description})" if tool.description and has_tool_description else ""
        return f"a call to {tool.name}{suffix}"
    if keys := category.top_level_keys:
        return f"{prompts.FIELD_LIST_PREFIX} {', '.join(keys)}"
    return category.label


def _build_format_fields(schema: Schema | None) -> dict[str, Any]:
    if schema is None:
        return {}
    json_schema = {"name": "answer", "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": json_schema}}
