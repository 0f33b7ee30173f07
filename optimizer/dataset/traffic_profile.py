"""Inference of a task's model, request template and instruction from its logged traffic."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from statistics import median

from sqlmodel import Session

from core.errors import RunError
from core.prompt.request_template import TEMPLATE_FIELDS, RequestTemplate, format_field
from core.protocol.chat_request import ChatRequest
from core.protocol.stored_request import parse_stored_request
from core.text.patterns import ANY_TEXT, Pattern
from optimizer.dataset.conversations import PrefixIndex, compute_duplicate_key
from optimizer.dataset.eligibility import get_skip_reason
from optimizer.dataset.passage_lists import merge_passage_lists, strip_passage_margins
from optimizer.dataset.pattern_inference import (
    COMMON_FRACTION,
    find_common_items,
    infer_common_pattern,
)
from optimizer.dataset.request_context import (
    ContextSlot,
    filter_by_commonest_ending,
    find_system_context,
    find_varying_context,
)
from optimizer.dataset.row_sampling import RowId, sample_within_bytes, take_within_bytes
from optimizer.dataset.user_template import ELLIPSIS, UserMessageTemplate, clean_user_pattern
from store import completions, examples, versions
from store.tables import Task

MIN_REQUESTS = 20
MIN_USERS = 3
TEMPLATE_REQUIREMENT = (
    f"{MIN_REQUESTS} different tagged requests that share an instruction (from {MIN_USERS} end "
    "users, where requests name them). Or set the task's instruction."
)
_TARGET_SAMPLE_SIZE = 100
_MAX_SCANNED_REQUESTS = 1000
_MAX_NEWEST_BYTES, _MAX_OLDER_BYTES = 4_000_000, 8_000_000
# Read whatever their size, so that a task with very long requests still reaches `MIN_REQUESTS`.
_MIN_NEWEST_ROWS = 25


@dataclass(frozen=True)
class TrafficProfile:
    model: str | None
    template: RequestTemplate | None
    """None until there are enough requests to infer it from."""
    instruction: str = ""
    user_template: UserMessageTemplate = field(default_factory=UserMessageTemplate)
    prefix_turn_count: int = 0
    """How many user messages start nearly all conversations, such as few-shot examples."""
    reference_request: ChatRequest | None = None
    """A real, eligible request that supplies the leading messages and parameters of uploads."""
    scanned_requests: Sequence[ChatRequest] = ()
    """Recent requests, newest first. If they are long, all but the newest are a sample."""
    sampled_requests: Sequence[ChatRequest] = ()
    """One request from each conversation in a sample of recent conversations."""
    version_templates: Sequence[RequestTemplate] = ()
    """The request templates of the task's validated versions."""
    template_sample: Sequence[ChatRequest] = ()
    """The requests that the template was inferred from."""

    @property
    def borrowed_byte_count(self) -> int:
        """Return the approximate size of the messages that precede an uploaded input."""
        if (reference := self.reference_request) is None:
            return len(self.instruction)
        leading_count = count_leading_messages(reference, self.prefix_turn_count)
        return sum(map(len, reference.get_raw_messages()[:leading_count]))

    @cached_property
    def varying_context(self) -> str | None:
        """Where each request has text of its own, such as passages, or None if it has none."""
        return find_varying_context(
            self.require_template(), self.filter_matching(self.scanned_requests)
        )

    @cached_property
    def context_slot(self) -> ContextSlot | None:
        if (template := self.user_template).has_context:
            return ContextSlot(
                template.pattern,
                template.slots[0] if template.context_slot is None else template.context_slot,
                is_in_system_prompt=False,
                has_trailing_question=template.has_trailing_question,
            )
        return find_system_context(
            self.require_template(), self.filter_matching(self.template_sample)
        )

    def filter_matching(self, requests: Sequence[ChatRequest]) -> list[ChatRequest]:
        return list(filter(self.require_template().matches_request, requests))

    def require_template(self) -> RequestTemplate:
        if self.template is None:
            raise RunError(f"The task needs {TEMPLATE_REQUIREMENT}")
        return self.template


@dataclass(frozen=True)
class _ConversationSample:
    requests: Sequence[ChatRequest]
    """One request per conversation, newest first."""
    users: Sequence[str]
    """The end-user id of each request or, if it has none, a key of its conversation."""
    prefixes: PrefixIndex
    population: Sequence[ChatRequest]
    """The requests that the sample was drawn from, newest first."""

    @property
    def is_sufficient(self) -> bool:
        return len(self.requests) >= MIN_REQUESTS and len(set(self.users)) >= MIN_USERS


def count_leading_messages(request: ChatRequest, prefix_turn_count: int) -> int:
    """Return the number of messages in the system prompt and the conversation prefix."""
    if not prefix_turn_count:
        return request.system_message_count
    indexes = [index for index, message in enumerate(request.messages) if message.role == "user"]
    return indexes[prefix_turn_count]


def infer_traffic_profile(session: Session, task: Task) -> TrafficProfile:
    sizes = completions.get_accepted_sizes(session, task.id, _MAX_SCANNED_REQUESTS)
    newest_ids, older_ids = _select_scanned_ids({key: size for key, size in sizes.items() if size})
    recent_requests = [
        parse_stored_request(row.request, row.uses_stored_history)
        for row in completions.list_by_stored_ids(session, newest_ids + older_ids)
        if row.request
    ]
    version_templates = [
        template for _, template in versions.get_validated_scopes(session, task.id).values()
    ]
    current_requests = (
        _filter_since_template_change(recent_requests, version_templates[0])
        if version_templates
        else recent_requests
    )
    live_sample = _sample_conversations(current_requests)
    newest_sample = _sample_conversations(current_requests[: len(newest_ids)])
    profile = _infer_from_best_source(session, task, live_sample, newest_sample)
    return replace(
        profile,
        scanned_requests=recent_requests,
        sampled_requests=live_sample.requests,
        version_templates=version_templates,
    )


def _select_scanned_ids(byte_counts: Mapping[RowId, int]) -> tuple[list[RowId], list[RowId]]:
    """Return the newest rows, which show a change of template, and a sample of the others.

    `byte_counts` must be ordered newest first.
    """
    newest_ids = take_within_bytes(
        islice(byte_counts, _TARGET_SAMPLE_SIZE), byte_counts, _MAX_NEWEST_BYTES, _MIN_NEWEST_ROWS
    )
    older_counts = dict(islice(byte_counts.items(), len(newest_ids), None))
    return newest_ids, sample_within_bytes(older_counts, _MAX_OLDER_BYTES)


def _filter_since_template_change(
    requests: Sequence[ChatRequest], known_template: RequestTemplate
) -> Sequence[ChatRequest]:
    """Keep the requests that agree with the newest ones on whether `known_template` matches.

    Mixing requests from before and after a prompt change would give a template with a placeholder
    where they differ. Return all `requests` if the newest disagree or too few would remain.
    """
    matches = [known_template.matches_request(request) for request in requests]
    for expected_match in (True, False):
        if matches[:MIN_REQUESTS].count(expected_match) >= COMMON_FRACTION * MIN_REQUESTS:
            filtered = [
                request
                for request, is_match in zip(requests, matches, strict=True)
                if is_match == expected_match
            ]
            return filtered if _sample_conversations(filtered).is_sufficient else requests
    return requests


def _infer_from_best_source(
    session: Session,
    task: Task,
    live_sample: _ConversationSample,
    newest_sample: _ConversationSample,
) -> TrafficProfile:
    """Infer the profile from live traffic, else `task.instruction`, else the stored examples."""
    newest_requests = newest_sample.requests[:MIN_REQUESTS]
    models = (request.model for request in newest_requests if request.model != task.teacher)
    top_models = Counter(models).most_common(1)
    model = task.model or (top_models[0][0] if top_models else None)
    if live_sample.is_sufficient:
        profile = _infer_from_live_traffic(task, model, live_sample, newest_sample)
        return profile or TrafficProfile(model, None)
    if task.instruction and len(live_sample.requests) >= MIN_REQUESTS:
        # Text shared by fewer than MIN_USERS users may be private. It may be used to match
        # requests, but must not be quoted in a prompt.
        profile = _infer_from_sample(task, model, live_sample)
        return replace(profile, user_template=UserMessageTemplate())
    example_sample = _sample_conversations(_load_example_requests(session, task))
    if task.instruction:
        fields = (
            _find_common_fields(example_sample)
            if example_sample.is_sufficient
            else dict.fromkeys(TEMPLATE_FIELDS, "null")
        )
        template = RequestTemplate(("", task.instruction.strip(), ""), ANY_TEXT, fields)
        reference_request = _find_reference_request(template, live_sample.population)
        return TrafficProfile(
            model,
            template,
            task.instruction,
            reference_request=reference_request,
            template_sample=example_sample.requests,
        )
    if example_sample.is_sufficient:
        profile = _infer_from_sample(task, model, example_sample)
        if profile.instruction:
            return profile
    return TrafficProfile(model, None)


def _load_example_requests(session: Session, task: Task) -> list[ChatRequest]:
    sizes = examples.list_newest_sizes(session, task.id, _MAX_SCANNED_REQUESTS)
    newest_ids, older_ids = _select_scanned_ids({row.id: row.byte_count for row in sizes})
    return [
        parse_stored_request(row.request, row.uses_stored_history)
        for row in examples.list_by_ids(session, newest_ids + older_ids)
    ]


def _sample_conversations(requests: Sequence[ChatRequest]) -> _ConversationSample:
    prefixes = PrefixIndex(requests)
    requests_by_first_text: dict[str, ChatRequest] = {}
    for request in requests:
        requests_by_first_text.setdefault(prefixes.get_first_user_text(request), request)
    # Sample at even intervals, so that one sender's burst is not mistaken for template text.
    stride = max(len(requests_by_first_text) // _TARGET_SAMPLE_SIZE, 1)
    requests_by_key = {
        compute_duplicate_key(text): request
        for text, request in list(requests_by_first_text.items())[::stride]
    }
    users = [request.end_user or key for key, request in requests_by_key.items()]
    return _ConversationSample(list(requests_by_key.values()), users, prefixes, requests)


def _infer_from_live_traffic(
    task: Task,
    model: str | None,
    live_sample: _ConversationSample,
    newest_sample: _ConversationSample,
) -> TrafficProfile | None:
    """Infer the profile, or return None if there is no common system prompt and no instruction."""
    profile = _infer_from_sample(task, model, live_sample)
    coverage = _compute_system_prompt_coverage(profile, live_sample)
    # After a change of system prompt, old and new requests share little. Retry with the newest.
    if coverage < 0.5 and newest_sample.is_sufficient:
        newest_profile = _infer_from_sample(task, model, newest_sample)
        if _compute_system_prompt_coverage(newest_profile, newest_sample) >= COMMON_FRACTION:
            return newest_profile
    return profile if coverage or profile.instruction else None


def _infer_from_sample(
    task: Task, model: str | None, sample: _ConversationSample
) -> TrafficProfile:
    system_texts = [request.system_text for request in sample.requests]
    inputs = [request.input for request in sample.requests]
    template = RequestTemplate(
        _infer_system_pattern(system_texts, sample.users),
        _infer_user_pattern(inputs, sample.users),
        _find_common_fields(sample),
    )
    user_template = UserMessageTemplate.from_pattern(template.user_pattern, inputs)
    instruction_parts = [format_system_pattern(template), user_template.text]
    instruction = task.instruction or "\n".join(filter(None, instruction_parts))
    prefixed = _filter_prefixed_requests(sample)
    reference_request = _find_reference_request(template, prefixed or sample.population)
    prefix_turn_count = (
        sample.prefixes.get_prefix_length(reference_request or prefixed[0]) if prefixed else 0
    )
    return TrafficProfile(
        model,
        template,
        instruction,
        user_template,
        prefix_turn_count,
        reference_request,
        template_sample=sample.requests,
    )


def _infer_system_pattern(texts: Sequence[str], users: Sequence[str]) -> Pattern:
    pattern = merge_passage_lists(infer_common_pattern(texts, users), texts, has_input=False)
    return strip_passage_margins(pattern, texts)


def _infer_user_pattern(inputs: Sequence[str], users: Sequence[str]) -> Pattern:
    """Numbered texts without a question beside them, such as a sentence pair, are no passages."""
    pattern = infer_common_pattern(inputs, users, clean_user_pattern)
    merged = merge_passage_lists(pattern, inputs, has_input=True)
    template = UserMessageTemplate.from_pattern(merged, inputs)
    if template.has_trailing_question:
        # A blank line in the pattern would match the first one within the passages.
        return merged[0], *filter(str.strip, merged[1:-1]), merged[-1]
    return merged if template.has_context else pattern


def format_system_pattern(template: RequestTemplate) -> str:
    return (
        ELLIPSIS.join(template.system_pattern) if "".join(template.system_pattern).strip() else ""
    )


def _find_common_fields(sample: _ConversationSample) -> dict[str, str]:
    fields_per_request = [
        [(name, format_field(request, name)) for name in TEMPLATE_FIELDS]
        for request in sample.requests
    ]
    return dict(sorted(find_common_items(fields_per_request, sample.users)))


def _compute_system_prompt_coverage(profile: TrafficProfile, sample: _ConversationSample) -> float:
    """Return the fraction of a median-length system prompt that is literal text in the template."""
    median_length = median(len(request.system_text) for request in sample.requests)
    if not median_length:
        return 1
    return len("".join(profile.require_template().system_pattern).strip()) / median_length


def _find_reference_request(
    template: RequestTemplate, requests: Sequence[ChatRequest]
) -> ChatRequest | None:
    eligible = [
        request
        for request in requests[:_TARGET_SAMPLE_SIZE]
        if "model" in request.fields
        and not get_skip_reason(request, template)
        and not request.has_tool_results
    ]
    if not eligible and (older := requests[_TARGET_SAMPLE_SIZE:]):
        return _find_reference_request(template, older)
    return next(iter(filter_by_commonest_ending(eligible)), None)


def _filter_prefixed_requests(sample: _ConversationSample) -> list[ChatRequest]:
    """Return the requests that have a prefix, or none unless nearly all new conversations do."""
    newest_lengths = list(map(sample.prefixes.get_prefix_length, sample.requests[:MIN_REQUESTS]))
    if sum(map(bool, newest_lengths)) < COMMON_FRACTION * len(newest_lengths):
        return []
    return list(filter(sample.prefixes.get_prefix_length, sample.population))
