"""Assigns requests to conversations. A conversation's key decides its half of the split.

The key is the fingerprint of the end user's first message: the first user message after the
conversation prefix, which is the application's own turns, such as few-shot examples. What is known
about prefixes and templates changes over time, so an example's key is stored once, and a request
inherits the stored key of any example of its conversation or episode.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import accumulate

from core.protocol.chat_request import ChatRequest
from core.text.clipping import MAX_END_CHARACTERS, clip_middle
from core.text.normalization import compute_digest, compute_fingerprint
from core.text.tokenization import split_words
from optimizer.dataset.user_template import UserMessageTemplate

# A history that this many different user messages follow is not one end user's conversation.
_MIN_PREFIX_CONTINUATIONS = 10
_MIN_SHARED_WORD_FRACTION = 0.5
_COMPARED_END_CHARACTERS = 500
_MAX_COMPARED_PREFIXES = 20


def compute_duplicate_key(text: str) -> str:
    """Return a hash that is equal for duplicates of `text`. A long text is not normalized."""
    is_long = len(text) > 2 * MAX_END_CHARACTERS
    return compute_digest(text.encode()) if is_long else compute_fingerprint(text)


class PrefixIndex:
    """All conversation prefixes of a task. Each edit of the application's turns adds one."""

    def __init__(self, requests: Sequence[ChatRequest] = ()) -> None:
        self._prefix_paths: set[int] = set()
        self._complete_paths: set[int] = set()
        self._prefix_lengths: set[int] = set()
        self._words_by_responses: defaultdict[tuple[str, ...], list[set[str]]] = defaultdict(list)
        known_paths, continuation_counts = set[int](), Counter[int]()
        for request in requests:
            paths = _hash_paths(request.user_texts)
            self._complete_paths.update(paths[-1:])
            for length, path in enumerate(paths[1:], start=1):
                if path not in known_paths:
                    known_paths.add(path)
                    continuation_counts[paths[length - 1]] += 1
                    if continuation_counts[paths[length - 1]] == _MIN_PREFIX_CONTINUATIONS:
                        self.add_prefix(request, length)

    def add_prefix(self, request: ChatRequest, length: int) -> None:
        """Record that the first `length` user messages of `request` are the application's."""
        user_texts = request.user_texts[:length]
        if (path := _hash_paths(user_texts)[-1]) not in self._prefix_paths:
            self._prefix_paths.add(path)
            self._prefix_lengths.add(length)
            word_sets = self._words_by_responses[_get_responses(request, length)]
            word_sets.append(_extract_words(user_texts))

    def get_prefix_length(self, request: ChatRequest) -> int:
        """Return how many leading user messages of `request` are the application's."""
        history = request.user_texts[:-1]
        lengths = sorted((n for n in self._prefix_lengths if n <= len(history)), reverse=True)
        paths = _hash_paths(history) if lengths else []
        for length in lengths:
            if paths[length - 1] in self._prefix_paths:
                return length
        for length in lengths:
            was_input = paths[length - 1] in self._complete_paths
            if not was_input and self._is_edited_prefix(request, length):
                return length
        return 0

    def get_first_user_text(self, request: ChatRequest) -> str:
        return (request.user_texts or [""])[self.get_prefix_length(request)]

    def _is_edited_prefix(self, request: ChatRequest, length: int) -> bool:
        """Return whether the first `length` turns have a prefix's responses and half its words.

        This recognizes an edit that has fewer than `_MIN_PREFIX_CONTINUATIONS` conversations.
        """
        if not (word_sets := self._words_by_responses.get(_get_responses(request, length))):
            return False
        words = _extract_words(request.user_texts[:length])
        return any(
            len(words & other) >= _MIN_SHARED_WORD_FRACTION * max(len(words), len(other), 1)
            for other in word_sets[:_MAX_COMPARED_PREFIXES]
        )


class ConversationIndex:
    """Returns the conversation key of any request. It holds hashes of the texts."""

    def __init__(
        self,
        user_template: UserMessageTemplate,
        requests: Sequence[ChatRequest] = (),
        stored_keys: Sequence[tuple[ChatRequest, str]] = (),
        episode_keys: Iterable[tuple[str, str]] = (),
    ) -> None:
        """Learn the prefixes of `requests`, and `stored_keys`, which must be oldest first."""
        self.prefixes = PrefixIndex(requests)
        self._user_template = user_template
        self._keys_by_path: dict[int, str] = {}
        self._keys_by_first_text: dict[str, str] = {}
        self._keys_by_episode = dict(episode_keys)
        for request, key in stored_keys:
            # The traffic that showed a prefix may have expired since the key was computed.
            if length := _find_keyed_message(request, key):
                self.prefixes.add_prefix(request, length)
        for request, key in stored_keys:
            self._add_key(request, key)

    def get_key(self, request: ChatRequest, episode_id: str | None = None) -> str:
        """Return the key of the conversation of `request`. An episode keeps its first key."""
        if episode_id and episode_id in self._keys_by_episode:
            return self._keys_by_episode[episode_id]
        key = (
            self._keys_by_path.get(self._hash_start(request))
            or self._keys_by_first_text.get(self.hash_first_text(request))
            or compute_fingerprint(self.prefixes.get_first_user_text(request))
        )
        return self._keys_by_episode.setdefault(episode_id, key) if episode_id else key

    def assign_key(self, request: ChatRequest, episode_id: str | None = None) -> str:
        """Return the key of a new example, which the rest of its conversation will inherit."""
        key = self.get_key(request, episode_id)
        self._add_key(request, key)
        return key

    def hash_first_text(self, request: ChatRequest) -> str:
        """Return a hash of the end user's first message, without its template and timestamps."""
        text = self.prefixes.get_first_user_text(request)
        return compute_duplicate_key(self._user_template.extract_undated_text(text))

    def _add_key(self, request: ChatRequest, key: str) -> None:
        self._keys_by_path.setdefault(self._hash_start(request), key)
        self._keys_by_first_text.setdefault(self.hash_first_text(request), key)

    def _hash_start(self, request: ChatRequest) -> int:
        return hash(tuple(request.user_texts[: self.prefixes.get_prefix_length(request) + 1]))


def _hash_paths(user_texts: Iterable[str]) -> list[int]:
    """Return a hash of the first text, one of the first two texts, and so on."""
    return list(accumulate(user_texts, lambda path, text: hash((path, text)), initial=0))[1:]


def _find_keyed_message(request: ChatRequest, key: str) -> int:
    """Return the index of the first user message whose fingerprint is `key`, or else 0."""
    user_texts = request.user_texts
    fingerprints = map(compute_fingerprint, user_texts if user_texts[1:] else ())
    return next((index for index, other in enumerate(fingerprints) if other == key), 0)


def _get_responses(request: ChatRequest, turn_count: int) -> tuple[str, ...]:
    responses = [message.text for message in request.messages if message.role == "assistant"]
    return tuple(responses[:turn_count])


def _extract_words(texts: Iterable[str]) -> set[str]:
    clipped_texts = (clip_middle(text, end_length=_COMPARED_END_CHARACTERS) for text in texts)
    return {word for text in clipped_texts for word in split_words(text)}
