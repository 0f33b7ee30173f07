"""Prompts for the generator model.

They are few-shot, because weak models need demonstrations, and use tasks unrelated to the user's.
Rewording any string here changes benchmark results.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from optimizer.llm.chat_model import Messages

OutputType = Literal["class", "details", "text"]
"""The type of output to generate an input for: a class label, structured data or free text."""

Length = Literal["short", "medium", "long"]
LENGTHS: tuple[Length, ...] = ("short", "medium", "long")

_CLASS_INPUT_SYSTEM_PROMPT = (
    "You invent realistic inputs for a task. You are given the task and the answer. "
    "Write one new input that has this answer, and nothing else."
)
_TEXT_INPUT_SYSTEM_PROMPT = (
    "You invent realistic inputs for a task. Write one new input that someone might give the task, "
    "and nothing else. Do not do the task."
)
_PARAPHRASE_SYSTEM_PROMPT = (
    "Say the instruction again in other words, with the same meaning, and nothing else."
)
_VARIATION_SYSTEM_PROMPT = (
    "You are given an example of a task. Write a similar one that shows the task more clearly, "
    "as an Input line and its right Output, and nothing else."
)
# Without a varying topic, a model generates the same example repeatedly.
TOPICS = (
    *("work", "family", "travel", "money", "school", "sport", "food", "history", "nature"),
    *("health", "a city", "friends", "technology", "the weekend", "art", "shopping", "science"),
)
# A JSON output is described as a list of fields. Shown the JSON, a weak model would repeat it.
FIELD_LIST_PREFIX = "a message that gives:"
PLACEHOLDER_MARKER = "[THIS PART]"
_DEFAULT_INSTRUCTION = "Give the right answer for the input."
_MAX_INSTRUCTION_CHARACTERS = 6000
_MAX_PRESENT_INPUT_CHARACTERS = 200
_MAX_SHORT_WORDS, _MAX_MEDIUM_WORDS = 10, 14


class WorkedExample(NamedTuple):
    task: str
    topic: str
    output: str | None
    input: str

    @property
    def length(self) -> Length:
        word_count = len(self.input.split())
        return LENGTHS[(word_count > _MAX_SHORT_WORDS) + (word_count > _MAX_MEDIUM_WORDS)]


_CLASS_EXAMPLES = (
    WorkedExample(
        "Say whether the recipe step is about cutting, heating or mixing. Reply with one word.",
        "breakfast",
        "heating",
        "Let the oats simmer on a low flame for five minutes.",
    ),
    WorkedExample(
        "Which office should take the student's question: Housing, Exams or Library?",
        "illness",
        "Exams",
        "I had the flu last week, so when can I sit the statistics paper again?",
    ),
    WorkedExample(
        "Classify the driver's request as FindParking, CallContact or SetTemperature.",
        "a concert",
        "FindParking",
        "where can i leave the car near the arena tonight",
    ),
    WorkedExample(
        "Is the hotel guest's message a complaint, a thanks or a request? Give only the label.",
        "sleep",
        "complaint",
        "The lift next to our room rattled all night and nobody at the desk picked up.",
    ),
)
_TEXT_EXAMPLES = (
    WorkedExample(
        "Extract the order as a JSON object.",
        "furniture",
        f"{FIELD_LIST_PREFIX} item, quantity",
        "Could you send us three of the steel shelves?",
    ),
    WorkedExample(
        "Translate the German sentence into English.",
        "gardens",
        None,
        "Die Tomaten sind dieses Jahr erst im September reif geworden.",
    ),
    WorkedExample(
        "You run a smart home. Use the tools.",
        "an evening",
        "a call to dim_lights (Lowers the light in a room)",
        "make the kitchen a bit darker please",
    ),
    WorkedExample(
        "Sum up the email in one line.",
        "a club",
        None,
        "Dear all, the hall is being painted, so Thursday's choir practice moves to the library. "
        "We start half an hour later than usual. Please bring your own music stands.",
    ),
)
_STRUCTURED_EXAMPLES = (
    *_TEXT_EXAMPLES[1::2],
    _TEXT_EXAMPLES[0],
    WorkedExample(
        "You log faults for a landlord. Reply with JSON that has room, fault and is_urgent.",
        "winter",
        f"{FIELD_LIST_PREFIX} room, fault, is_urgent",
        "The radiator in the small bedroom stays cold, but it can wait until next week.",
    ),
)
_EXAMPLES_BY_OUTPUT_TYPE: dict[OutputType, Sequence[WorkedExample]] = {
    "class": _CLASS_EXAMPLES,
    "details": _STRUCTURED_EXAMPLES,
    "text": _TEXT_EXAMPLES,
}
WORKED_EXAMPLES = _CLASS_EXAMPLES + _TEXT_EXAMPLES + _STRUCTURED_EXAMPLES
_PARAPHRASE_EXAMPLES = (
    (
        "List the ingredients that the recipe uses. Put each on its own line.",
        "Go through the recipe and name every ingredient in it, one to a line.",
    ),
    (
        "Is the guest's message urgent? Answer yes or no.",
        "Reply with yes if the guest's message needs quick action, and with no if it does not.",
    ),
)
_VARIATION_EXAMPLES = (
    (
        ("Put the sentence in the past tense.", "She walks home.", "She walked home."),
        ("He cycles to work and buys bread.", "He cycled to work and bought bread."),
    ),
    (
        ("Extract the order as JSON.", "two mugs", '{"item": "mug", "quantity": 2}'),
        ("I would like five plates, please.", '{"item": "plate", "quantity": 5}'),
    ),
)


def build_input_prompt(
    instruction: str,
    topic: str,
    output: str | None,
    output_type: OutputType,
    length: Length | None = None,
    present_inputs: Sequence[str] = (),
) -> Messages:
    """Build a prompt for an input whose correct output is `output`, or for any input if None.

    The new input is to differ from `present_inputs`, which the block already has.
    """

    def format_request(
        task: str, topic: str, output: str | None, input_length: Length | None
    ) -> str:
        length_line = f"Length: {input_length}\n" if length else ""
        output_line = f"Answer: {output}\n" if output is not None else ""
        return f"Task: {task}\nTopic: {topic}\n{length_line}{output_line}Write the input."

    is_class = output_type == "class"
    system_prompt = _CLASS_INPUT_SYSTEM_PROMPT if is_class else _TEXT_INPUT_SYSTEM_PROMPT
    demonstrations = [
        (format_request(example.task, example.topic, example.output, example.length), example.input)
        for example in _EXAMPLES_BY_OUTPUT_TYPE[output_type]
    ]
    task = _prepare_instruction(instruction)
    if present_inputs:
        lines = (" ".join(text[:_MAX_PRESENT_INPUT_CHARACTERS].split()) for text in present_inputs)
        task += "\nAlready used, so write a different one:" + "".join(f"\n- {row}" for row in lines)
    request = format_request(task, topic, output, length)
    return build_few_shot_messages(system_prompt, demonstrations, request)


def build_placeholder_instruction(instruction: str, template_text: str) -> str:
    """Extend `instruction` to ask only for the text at `PLACEHOLDER_MARKER` in `template_text`."""
    return (
        f"{instruction}\n"
        f"Write only the text that belongs at {PLACEHOLDER_MARKER} in this form:\n{template_text}"
    )


def build_output_prompt(
    instruction: str, input_: str, tool_description: str | None = None
) -> Messages:
    """Build a prompt for the output for `input_`, or for the arguments of tool `arguments_of`."""
    suffix = (
        f"\n\nReply with the arguments of {tool_description}, as JSON." if tool_description else ""
    )
    return build_few_shot_messages(_prepare_instruction(instruction) + suffix, [], input_)


def build_paraphrase_prompt(instruction: str) -> Messages:
    def format_request(text: str) -> str:
        return f"Instruction: {text}\nSay it in other words."

    demonstrations = [
        (format_request(original), paraphrase) for original, paraphrase in _PARAPHRASE_EXAMPLES
    ]
    request = format_request(_prepare_instruction(instruction))
    return build_few_shot_messages(_PARAPHRASE_SYSTEM_PROMPT, demonstrations, request)


def build_variation_prompt(instruction: str, input_: str, output: str) -> Messages:
    """Build a prompt for a new example that is similar to the pair `input_`, `output`."""

    def format_example(input_: str, output: str) -> str:
        return f"Input: {input_}\nOutput: {output}"

    def format_request(task: str, input_: str, output: str) -> str:
        return f"Task: {task}\n{format_example(input_, output)}\nWrite a similar example."

    demonstrations = [
        (format_request(*original), format_example(*variation))
        for original, variation in _VARIATION_EXAMPLES
    ]
    request = format_request(_prepare_instruction(instruction), input_, output)
    return build_few_shot_messages(_VARIATION_SYSTEM_PROMPT, demonstrations, request)


def build_few_shot_messages(
    system_prompt: str, demonstrations: Sequence[tuple[str, str]], request: str
) -> Messages:
    messages = [{"role": "system", "content": system_prompt}]
    for user_text, assistant_text in demonstrations:
        messages.append({"role": "user", "content": user_text})
        messages.append({"role": "assistant", "content": assistant_text})
    return [*messages, {"role": "user", "content": request}]


def _prepare_instruction(instruction: str) -> str:
    return instruction.strip()[:_MAX_INSTRUCTION_CHARACTERS] or _DEFAULT_INSTRUCTION
