"""A library agent that selects one of four tools."""

import json

INPUT_TEMPLATES = {
    "find_book": ("Do you have {}?", "I am looking for {}.", "Which shelf has {}?"),
    "renew_loan": ("Can I keep {} longer?", "Please extend {}.", "I need more time with {}."),
    "reserve_book": ("Hold {} for me.", "Put me in the queue for {}.", "Set {} aside, please."),
    "report_lost": ("I left {} on the bus.", "I cannot find my copy of {}.", "{} was stolen."),
}
TOOL_DESCRIPTIONS = {
    "find_book": "Says where a book is.",
    "renew_loan": "Extends a loan.",
    "reserve_book": "Reserves a book.",
    "report_lost": "Records a lost book.",
}
TITLES = (
    *("Emma", "Dracula", "Middlemarch", "Moby Dick", "Ulysses", "Jane Eyre", "Walden", "Hamlet"),
    *("Ivanhoe", "Kidnapped", "Little Women", "Candide", "Beowulf", "Persuasion", "Heidi"),
    *("Frankenstein", "Bleak House", "Macbeth", "Treasure Island", "Don Quixote"),
)
PARAMETERS_SCHEMA = {
    "type": "object",
    "properties": {"title": {"type": "string"}},
    "required": ["title"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": description, "parameters": PARAMETERS_SCHEMA},
    }
    for name, description in TOOL_DESCRIPTIONS.items()
]


def sample_request(random, is_test):
    tool, title = (
        random.choice(list(INPUT_TEMPLATES)),
        random.choice(TITLES[14:] if is_test else TITLES[:14]),
    )
    messages = [
        {"role": "system", "content": "You work at a library's desk. Use the tools."},
        {"role": "user", "content": random.choice(INPUT_TEMPLATES[tool]).format(title)},
    ]
    request = {"messages": messages, "tools": TOOLS, "max_tokens": 48}
    return request, {"name": tool, "arguments": {"title": title}}


def is_correct(message, expected_call):
    actual_calls = [
        {"name": call.function.name, "arguments": json.loads(call.function.arguments)}
        for call in message.tool_calls or ()
    ]
    return actual_calls == [expected_call]
