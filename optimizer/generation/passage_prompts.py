"""Prompts that generate a passage, a question about it, and an answer that is a span of it."""

from typing import NamedTuple

from optimizer.generation.prompts import build_few_shot_messages
from optimizer.llm.chat_model import Messages


class _WorkedExample(NamedTuple):
    topic: str
    passage: str
    question: str
    answer: str


WORKED_EXAMPLES = (
    _WorkedExample(
        "a bridge",
        "The Orla footbridge opened in 1962. It is 140 metres long and is made of oak.",
        "When did the Orla footbridge open?",
        "1962",
    ),
    _WorkedExample(
        "a shop",
        "Parcels from the Lindwell shop leave by night train. Returns go to a depot in Hexley.",
        "Where do returns to the Lindwell shop go?",
        "a depot in Hexley",
    ),
    _WorkedExample(
        "bees",
        "Worker bees seal cracks in the hive with tree resin. Drones do no such work.",
        "What do worker bees seal cracks with?",
        "tree resin",
    ),
)


def build_passage_prompt(topic: str) -> Messages:
    return build_few_shot_messages(
        "Write two short, factual sentences on the topic, and nothing else.",
        [(f"Topic: {row.topic}", row.passage) for row in WORKED_EXAMPLES],
        f"Topic: {topic}",
    )


def build_question_prompt(passage: str) -> Messages:
    return build_few_shot_messages(
        "Write one question that the passage answers in a few words, and nothing else.",
        [(f"Passage: {row.passage}", row.question) for row in WORKED_EXAMPLES],
        f"Passage: {passage}",
    )


def build_span_prompt(passage: str, question: str) -> Messages:
    return build_few_shot_messages(
        "Copy the few words of the passage that answer the question, and nothing else.",
        [(f"{row.passage}\n\n{row.question}", row.answer) for row in WORKED_EXAMPLES],
        f"{passage}\n\n{question}",
    )
