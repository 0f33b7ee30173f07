"""Generates demonstrations for a task that answers from retrieved passages.

Without a passage of its own, a demonstration would teach the model to refuse or to invent.
"""

from random import Random

from core.text.normalization import normalize_text
from core.text.tokenization import count_words
from optimizer.dataset.task_spec import TaskSpec
from optimizer.generation import passage_prompts
from optimizer.generation.output_parsing import parse_input
from optimizer.generation.prompts import build_output_prompt
from optimizer.generation.writer import Writer
from optimizer.llm.budget import Budget
from optimizer.llm.chat_model import Messages

_TEMPERATURE = 0.7
_MAX_PASSAGE_TOKENS, _MAX_QUESTION_TOKENS, _MAX_ANSWER_TOKENS = 120, 60, 400
_WORKED_TEXT = " ".join(row.passage for row in passage_prompts.WORKED_EXAMPLES)


async def generate_passage_example(
    writer: Writer, spec: TaskSpec, topic: str, random: Random, budget: Budget
) -> tuple[str, str] | None:
    """Return an input that has a passage, and its output. Return None if a part is unusable."""

    async def generate_text(messages: Messages, max_tokens: int, temperature: float) -> str:
        # No prompt has more of the task than its instruction.
        seed = random.getrandbits(31)
        return await writer.generate_text(
            messages, messages, max_tokens, budget, temperature=temperature, seed=seed
        )

    prompt = passage_prompts.build_passage_prompt(topic)
    response = await generate_text(prompt, _MAX_PASSAGE_TOKENS, _TEMPERATURE)
    if (passage := parse_input(response, _WORKED_TEXT)) is None:
        return None
    prompt = passage_prompts.build_question_prompt(passage)
    response = await generate_text(prompt, _MAX_QUESTION_TOKENS, _TEMPERATURE)
    if (question := parse_input(response, _WORKED_TEXT)) is None:
        return None
    if spec.max_span_words:
        prompt = passage_prompts.build_span_prompt(passage, question)
        answer = (await generate_text(prompt, _MAX_QUESTION_TOKENS, 0)).rstrip(".")
        is_span = normalize_text(answer) in normalize_text(passage)
        if not is_span or not 0 < count_words(answer) <= spec.max_span_words:
            return None
    else:
        prompt = build_output_prompt(spec.instruction, f"{passage}\n\n{question}")
        answer = await generate_text(prompt, _MAX_ANSWER_TOKENS, 0)
    return spec.user_template.wrap_with_context(question, passage), answer
