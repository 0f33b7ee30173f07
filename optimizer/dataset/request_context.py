"""What the application's requests have around the user's input, and an upload would lack."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from core.prompt.request_template import RequestTemplate
from core.protocol.chat_request import ChatRequest, find_last_user_index
from core.text.patterns import Pattern, extract_placeholders
from core.text.tokenization import split_words
from optimizer.dataset.conversations import PrefixIndex
from optimizer.dataset.passage_lists import MIN_PASSAGE_WORDS, compute_mean_word_counts
from optimizer.dataset.pattern_inference import is_date
from optimizer.dataset.user_template import split_trailing_question

IN_SYSTEM_PROMPT, IN_EARLIER_MESSAGES = "in the system prompt", "in earlier messages"
AFTER_INPUT = "after the user's message"
_SAMPLE_COUNT = 100
_MAX_CHARACTERS = 2000
# Text that was retrieved for an input shares rare words with it in at least this many requests.
_MIN_RELATED_FRACTION = 0.5
_MIN_REQUESTS_FOR_TURNS, _MIN_TURN_FRACTION = 20, 0.98


def get_trailing_texts(request: ChatRequest) -> tuple[tuple[str, str], ...]:
    """Return the role and text of each message after the last user message, such as a prefill."""
    index = find_last_user_index(request.messages)
    trailing = (
        () if index is None or request.ends_with_tool_result else request.messages[index + 1 :]
    )
    return tuple((message.role, message.text) for message in trailing)


def filter_by_commonest_ending(requests: Sequence[ChatRequest]) -> list[ChatRequest]:
    """Return the requests that end as most of the newest do."""
    counts = Counter(map(get_trailing_texts, requests[:_SAMPLE_COUNT])).most_common(1)
    return [request for request in requests if get_trailing_texts(request) == counts[0][0]]


def find_varying_context(template: RequestTemplate, requests: Sequence[ChatRequest]) -> str | None:
    """Return where each of `requests` has text of its own, or None if its input is all it has."""
    distinct = list({request.input: request for request in requests[:_SAMPLE_COUNT]}.values())
    if len(distinct) < 2:
        return None
    if 2 * len(filter_by_commonest_ending(distinct)) < len(distinct):
        return AFTER_INPUT
    if _has_passages(template, distinct):
        return IN_SYSTEM_PROMPT
    if len(distinct) >= _MIN_REQUESTS_FOR_TURNS:
        prefixes = PrefixIndex(requests)
        has_turns = [_has_turns_after_prefix(request, prefixes) for request in requests]
        if fmean(has_turns) >= _MIN_TURN_FRACTION:
            return IN_EARLIER_MESSAGES
    return None


@dataclass(frozen=True)
class ContextSlot:
    """The placeholder of a request template that holds retrieved passages."""

    pattern: Pattern
    index: int
    is_in_system_prompt: bool
    has_trailing_question: bool = False

    def extract_context(self, request: ChatRequest) -> str:
        text = request.system_text if self.is_in_system_prompt else request.input
        values = extract_placeholders(self.pattern, text)
        value = values[self.index].strip() if values else ""
        return split_trailing_question(value)[0] if self.has_trailing_question else value


def find_system_context(
    template: RequestTemplate, requests: Sequence[ChatRequest]
) -> ContextSlot | None:
    pattern = template.system_pattern
    counts = compute_mean_word_counts(pattern, [request.system_text for request in requests])
    if max(counts, default=0) < MIN_PASSAGE_WORDS or not _has_passages(template, requests):
        return None
    return ContextSlot(pattern, counts.index(max(counts)), is_in_system_prompt=True)


def _has_turns_after_prefix(request: ChatRequest, prefixes: PrefixIndex) -> bool:
    return len(request.user_texts) - prefixes.get_prefix_length(request) > 1


def _has_passages(template: RequestTemplate, requests: Sequence[ChatRequest]) -> bool:
    contexts = []
    for request in requests:
        values = extract_placeholders(template.system_pattern, request.system_text) or ()
        text = " ".join(value[:_MAX_CHARACTERS] for value in values if not is_date(value))
        contexts.append(split_words(text))
    # A word of nearly every request is the application's, though the template may lack it.
    counts = Counter(word for words in contexts for word in set(words))
    rare_words = [
        {word for word in words if 2 * counts[word] <= len(contexts)} for words in contexts
    ]
    related_fraction = fmean(
        not words.isdisjoint(split_words(request.input[:_MAX_CHARACTERS]))
        for words, request in zip(rare_words, requests, strict=True)
    )
    is_long = fmean(map(len, contexts)) >= MIN_PASSAGE_WORDS and fmean(map(bool, rare_words)) > 0.5
    return is_long or related_fraction >= _MIN_RELATED_FRACTION
