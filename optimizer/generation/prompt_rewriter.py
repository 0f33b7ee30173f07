"""adv-ICL's prompt modifier: generates variations of an instruction or of a demonstration."""

from collections.abc import Callable, Iterable
from random import Random

from core.demonstration import Demonstration
from core.text.patterns import matches_pattern
from core.tokens import estimate_output_limit
from optimizer.dataset.task_spec import TaskSpec
from optimizer.generation import prompts
from optimizer.generation.output_parsing import normalize_tokens, parse_example, parse_instruction
from optimizer.generation.writer import Writer
from optimizer.llm.budget import Budget
from optimizer.llm.chat_model import Messages

# Higher than the generator's, since the prompts of all variations are identical.
_TEMPERATURE = 0.9
_OUTPUT_MARGIN_TOKENS = 48
_MAX_OUTPUT_TOKENS = 1500


class PromptRewriter:
    def __init__(
        self, writer: Writer, spec: TaskSpec, is_real_input: Callable[[str], bool], random: Random
    ) -> None:
        self._writer, self._spec, self._random = writer, spec, random
        self._is_real_input = is_real_input

    @property
    def writer(self) -> Writer:
        return self._writer

    def confirm_texts(self, texts: Iterable[str]) -> None:
        """Let a writer on another endpoint rewrite `texts`, which contain nothing from traffic."""
        self._writer.confirm_texts(texts)

    async def rewrite_instruction(self, text: str, count: int, budget: Budget) -> list[str]:
        """Return up to `count` distinct paraphrases of `text`."""
        messages, is_confirmed = (
            prompts.build_paraphrase_prompt(text),
            self._writer.is_confirmed(text),
        )
        outputs = await self._sample_outputs(messages, is_confirmed, count, budget)
        paraphrases = {normalize_tokens(new): new for new in map(parse_instruction, outputs) if new}
        if is_confirmed:
            self.confirm_texts(paraphrases.values())
        return [new for key, new in paraphrases.items() if key != normalize_tokens(text)]

    async def rewrite_demonstration(
        self, original: Demonstration, count: int, budget: Budget, *, is_served: bool
    ) -> list[Demonstration]:
        """Return up to `count` variations of `original`.

        Unless `is_served`, they are not validated: some of a discriminator's are meant to be wrong.
        """
        spec, user_template = self._spec, self._spec.user_template
        original_text = user_template.extract_input(original.input)
        messages = prompts.build_variation_prompt(spec.instruction, original_text, original.output)
        is_confirmed = self._writer.is_confirmed(original_text, original.output)
        outputs = await self._sample_outputs(messages, is_confirmed, count, budget)
        category = spec.find_category(original.output)
        # An input with several slots is rewritten whole, so it must repeat the template's text.
        forbidden_text = spec.instruction if len(user_template.slots) == 1 else ""
        variations = []
        for text, output in filter(None, (parse_example(raw, forbidden_text) for raw in outputs)):
            if category and category.label is not None:
                if spec.find_category(output) not in (category, None):
                    continue
                output = original.output
            if is_confirmed:
                self.confirm_texts([text, output])
            input_text = user_template.wrap_input(text)
            is_new_text = normalize_tokens(text) != normalize_tokens(original_text)
            if not is_served:
                variations.append(Demonstration(text, output))
            elif (
                spec.output_format.is_valid(output)
                and normalize_tokens(output) != normalize_tokens(text)
                and matches_pattern(user_template.pattern, input_text)
                and (category is None or spec.find_category(output))
                and not (is_new_text and self._is_real_input(text))
            ):
                variations.append(
                    Demonstration(input_text, output, "rewritten", original.example_id)
                )
        return [
            row
            for row in dict.fromkeys(variations)
            if (row.input, row.output) != (original.input, original.output)
        ]

    async def _sample_outputs(
        self, messages: Messages, is_confirmed: bool, count: int, budget: Budget
    ) -> list[str]:
        expected_tokens = estimate_output_limit(messages[-1]["content"]) + _OUTPUT_MARGIN_TOKENS
        max_tokens = min(expected_tokens, _MAX_OUTPUT_TOKENS)

        async def sample_output(seed: int) -> str:
            return await self._writer.generate_text(
                messages,
                messages if is_confirmed else None,
                max_tokens,
                budget,
                temperature=_TEMPERATURE,
                seed=seed,
            )

        seeds = [self._random.getrandbits(31) for _ in range(count)]
        return await self._writer.client.map_concurrently(sample_output, seeds)
