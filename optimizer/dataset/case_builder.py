"""Converts stored examples and completions into requests like the application's own."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from core.prompt.request_template import TEMPLATE_FIELDS, RequestTemplate, format_field
from core.prompt.skip_reason import SkipReason
from core.protocol.chat_request import ChatRequest
from core.protocol.chat_response import strip_thinking
from core.protocol.steps import format_step
from core.protocol.stored_request import parse_stored_request
from core.text.normalization import normalize_text
from core.text.patterns import ANY_TEXT, extract_placeholders, matches_pattern
from core.tokens import estimate_output_limit
from optimizer.dataset.cases import DatasetSplit, EvaluationCase, is_held_out
from optimizer.dataset.conversations import ConversationIndex
from optimizer.dataset.eligibility import describe_skip_reason, get_skip_reason
from optimizer.dataset.label_validation import LabelValidator
from optimizer.dataset.request_context import (
    AFTER_INPUT,
    IN_EARLIER_MESSAGES,
    IN_SYSTEM_PROMPT,
    get_trailing_texts,
)
from optimizer.dataset.row_sampling import MAX_ROW_BYTES, ExampleSample
from optimizer.dataset.traffic_profile import TrafficProfile, count_leading_messages
from optimizer.dataset.user_template import UserMessageTemplate
from store.tables import Completion, Example, Task

# These affect the delivery of a response, not its content.
_DELIVERY_FIELDS = ("stream", "stream_options", "request_id", "priority")
# These identify or quote the end user who sent the reference request.
_END_USER_FIELDS = ("user", "safety_identifier", "metadata", "prediction", "prompt_cache_key")
_OUTPUT_MARGIN_TOKENS = 8
_DEFAULT_OUTPUT_TOKENS = 256
_EMPTY_TEMPLATE = RequestTemplate(("",), ANY_TEXT, {})
_LABELLED_BY_PERSON = "Its label is the teacher's, and a person has labelled the same input."
_EARLIER_TEACHER = "Its label is from a model that is no longer the task's teacher."
MIN_HELD_OUT_EPISODES = 10
"""With fewer, no block is validated on steps that have a tool result in their history."""
_TOO_FEW_EPISODES = (
    f"Its request has a tool result, as those of fewer than {MIN_HELD_OUT_EPISODES} held-out "
    f"conversations do, so it would get no block ({SkipReason.MEDIA_OR_TOOL_RESULTS})."
)
_OVERSIZED = f"Its request and output exceed {MAX_ROW_BYTES:,} bytes."


def _create_empty_index() -> ConversationIndex:
    return ConversationIndex(UserMessageTemplate())


@dataclass(frozen=True)
class CaseBuilder:
    task: Task
    traffic: TrafficProfile
    model: str
    conversations: ConversationIndex = field(default_factory=_create_empty_index)
    new_conversation_keys: Mapping[int, str] = field(default_factory=dict)
    """By example id, for the examples that were read without a key."""
    allows_tool_results: bool = True

    def split_examples(
        self, sample: ExampleSample, validator: LabelValidator, thinking_tokens: int = 0
    ) -> DatasetSplit:
        traffic, template = self.traffic, self.traffic.require_template()
        rows = []
        for example in sample.rows:
            stored = parse_stored_request(example.request, example.uses_stored_history)
            key = example.conversation_key or self.new_conversation_keys[example.id]
            rows.append((example, stored, key))
        # Held-out labels must not influence any request, not even its output limit.
        training_labels = [example.output for example, _, key in rows if not is_held_out(key)]
        reference = traffic.reference_request or self._build_default_request(
            training_labels, thinking_tokens
        )
        reference_is_private = traffic.reference_request and (
            len(template.system_pattern) > 1 or traffic.prefix_turn_count
        )
        training, held_out, drift_only = (list[EvaluationCase]() for _ in range(3))
        excluded_ids: defaultdict[str, list[int]] = defaultdict(list)
        if sample.oversized_ids:
            excluded_ids[_OVERSIZED] += sample.oversized_ids
        reference_digest = None
        overridden_ids = self._find_overridden_ids(rows) if self.task.teacher else set()
        get_exclusion_reason = cache(validator.get_exclusion_reason)
        for example, stored, key in rows:
            uses_reference = example.completion_id is None
            request = self._merge_with_reference(stored, reference) if uses_reference else stored
            skip_reason = get_skip_reason(request, template)
            if skip_reason is SkipReason.TEMPLATE_MISMATCH and validator.is_transferable(
                example.output
            ):
                request, uses_reference = self._migrate_request(stored, reference) or request, True
                skip_reason = get_skip_reason(request, template)
            if reason := (
                get_exclusion_reason(example.output)
                or (example.teacher not in (None, self.task.teacher) and _EARLIER_TEACHER)
                or (example.id in overridden_ids and _LABELLED_BY_PERSON)
                or (not self.allows_tool_results and request.has_tool_results and _TOO_FEW_EPISODES)
                or (uses_reference and self._find_missing_context(stored, request))
                or (skip_reason and describe_skip_reason(skip_reason))
            ):
                excluded_ids[reason].append(example.id)
                continue
            borrows_private_text = bool(uses_reference and reference_is_private)
            if borrows_private_text and reference_digest is None:
                reference_digest = reference.messages_digest
            is_shareable = example.is_shareable(self.task)
            case = self._build_case(
                request,
                stored,
                key,
                references=tuple(map(strip_thinking, [example.output, *example.references])),
                example_id=example.id,
                is_shareable=is_shareable,
                is_exportable=is_shareable and not self._has_inferred_text(request, stored),
                borrows_private_text=borrows_private_text,
                is_upload=example.completion_id is None,
                from_positive_feedback=example.from_positive_feedback,
                is_correction=example.is_correction,
                is_teacher_label=example.teacher is not None,
                was_requested=example.was_requested,
                labelled_at=example.labelled_at,
                comment=example.comment,
            )
            if example.id in sample.drift_only_ids:
                drift_only.append(case)
            else:
                (held_out if is_held_out(key) else training).append(case)
        training = self.drop_duplicates(training, held_out)
        return DatasetSplit(training, held_out, excluded_ids, reference_digest, drift_only)

    def drop_duplicates(
        self, training: Sequence[EvaluationCase], held_out: Sequence[EvaluationCase]
    ) -> list[EvaluationCase]:
        """Return `training` without the conversations that start like one of `held_out`.

        Two cases that got their keys under another template, or in two episodes, may be duplicates.
        """
        hash_first_text = self.conversations.hash_first_text
        held_out_texts = {hash_first_text(case.request) for case in held_out}
        return [case for case in training if hash_first_text(case.request) not in held_out_texts]

    def _find_overridden_ids(self, rows: Sequence[tuple[Example, ChatRequest, str]]) -> set[int]:
        """Return the teacher's examples whose input a person has labelled in another form."""
        extract_input = self.traffic.user_template.extract_input
        inputs = [
            (example, (key, normalize_text(extract_input(format_step(stored)))))
            for example, stored, key in rows
        ]
        people_inputs = {input_ for example, input_ in inputs if not example.teacher}
        return {
            example.id for example, input_ in inputs if example.teacher and input_ in people_inputs
        }

    def check_upload(self, stored: ChatRequest) -> str | None:
        """Return why no run can replay the uploaded request `stored`, whatever its label."""
        reference = self.traffic.reference_request or self._build_default_request([], 0)
        request = self._merge_with_reference(stored, reference)
        skip_reason = get_skip_reason(request, self.traffic.require_template())
        # A run may convert a request of another template.
        if skip_reason and skip_reason is not SkipReason.TEMPLATE_MISMATCH:
            return describe_skip_reason(skip_reason)
        return self._find_missing_context(stored, request)

    def _find_missing_context(self, stored: ChatRequest, request: ChatRequest) -> str | None:
        """Return what `request`, the replay of `stored`, lacks or has from another request."""
        traffic = self.traffic
        location = traffic.varying_context
        has_stored_context = {
            IN_SYSTEM_PROMPT: stored.system_message_count
            and request.system_text == stored.system_text,
            IN_EARLIER_MESSAGES: stored.has_history,
            AFTER_INPUT: get_trailing_texts(stored),
        }
        if not location or has_stored_context[location]:
            is_filled = matches_pattern(traffic.user_template.pattern, request.input)
            if is_filled or len(traffic.user_template.slots) == 1:
                return None
            location = "in the user's message"
        return (
            f"The application's requests each have text of their own {location}, such as retrieved "
            "passages, which this example lacks. Upload `messages` as the application sends them, "
            "or send feedback on its completions."
        )

    def build_request_for_input(self, text: str) -> ChatRequest:
        """Return the request that the application would send for the user's input `text`."""
        if self.traffic.template is None:
            builder = replace(self, traffic=replace(self.traffic, template=_EMPTY_TEMPLATE))
            return builder.build_request_for_input(text)
        reference = self.traffic.reference_request or self._build_default_request(
            [], _DEFAULT_OUTPUT_TOKENS
        )
        request = ChatRequest.from_messages([{"role": "user", "content": text}])
        return self._prepare_for_replay(self._merge_with_reference(request, reference))

    def build_completion_cases(
        self, completions: Sequence[Completion], *, is_negative: bool = False
    ) -> list[EvaluationCase]:
        """Return one case for each distinct logged request that is eligible for a block."""
        template, cases = self.traffic.require_template(), dict[str, EvaluationCase]()
        for completion in completions:
            if not completion.request or not completion.outputs:
                continue
            request = parse_stored_request(completion.request, completion.uses_stored_history)
            is_allowed = self.allows_tool_results or not request.has_tool_results
            if is_allowed and not get_skip_reason(request, template):
                case = self._build_case(
                    request,
                    request,
                    self.conversations.get_key(request, completion.episode_id),
                    references=(strip_thinking(completion.outputs[0]),) if is_negative else (),
                    is_negative=is_negative,
                    completion_id=completion.id,
                    comment=completion.comment,
                )
                cases.setdefault(request.messages_digest, case)
        return list(cases.values())

    def _build_case(
        self, request: ChatRequest, stored: ChatRequest, conversation_key: str, **fields: Any
    ) -> EvaluationCase:
        prefix_length = self._get_prefix_length(request)
        has_turns_after_prefix = (
            request.has_tool_results or len(request.user_texts) - 1 != prefix_length
        )
        context_slot = self.traffic.context_slot
        return EvaluationCase(
            request=self._prepare_for_replay(request),
            user_text=self.traffic.user_template.extract_input(format_step(request)),
            conversation_key=conversation_key,
            end_user=stored.end_user or conversation_key,
            is_self_contained=not request.has_history
            or (prefix_length > 0 and not has_turns_after_prefix),
            # From `stored`, since an upload may have borrowed another request's system prompt.
            context=context_slot.extract_context(stored) if context_slot else "",
            **fields,
        )

    def _get_prefix_length(self, request: ChatRequest) -> int:
        """Return 0 unless the application has a prefix: shared turns may also be a greeting."""
        has_prefix = self.traffic.prefix_turn_count
        return self.conversations.prefixes.get_prefix_length(request) if has_prefix else 0

    def _has_inferred_text(self, request: ChatRequest, stored: ChatRequest) -> bool:
        """Return whether `request` has text that is neither from `stored` nor the operator's."""
        if request is stored:
            return False
        confirmed_texts = {message.text.strip() for message in stored.messages}
        confirmed_texts.add((self.task.instruction or "").strip())
        return any(
            message.text.strip() not in confirmed_texts for message in request.messages
        ) or any(
            format_field(request, name)
            not in ("null", '{"type":"json_object"}', format_field(stored, name))
            for name in TEMPLATE_FIELDS
        )

    def _migrate_request(self, stored: ChatRequest, reference: ChatRequest) -> ChatRequest | None:
        """Convert a request of an earlier template, which a version records, to the current one."""
        old_template = next(
            (old for old in self.traffic.version_templates if old.matches_request(stored)), None
        )
        user_pattern = self.traffic.require_template().user_pattern
        if old_template is None and not matches_pattern(user_pattern, stored.input):
            return None
        messages: list[object] = list(stored.get_raw_messages()[stored.system_message_count :])
        if old_template and len(messages) == 1 and old_template.user_pattern != user_pattern:
            placeholders = extract_placeholders(old_template.user_pattern, stored.input)
            messages = [{"role": "user", "content": max(placeholders or [stored.input], key=len)}]
        return self._merge_with_reference(ChatRequest.from_messages(messages), reference)

    def _build_default_request(self, labels: Sequence[str], extra_tokens: int) -> ChatRequest:
        """Return the reference request of a task that has no traffic."""
        label_tokens = max(map(estimate_output_limit, labels), default=0)
        has_system = self.traffic.require_template().system_pattern != ("",)
        messages = [{"role": "system", "content": self.traffic.instruction}] if has_system else []
        return ChatRequest.from_messages(messages).with_fields(
            temperature=0, max_tokens=label_tokens + _OUTPUT_MARGIN_TOKENS + extra_tokens
        )

    def _merge_with_reference(self, request: ChatRequest, reference: ChatRequest) -> ChatRequest:
        """Give `request` the leading messages, user template and parameters of `reference`."""
        traffic = self.traffic
        messages: list[object] = list(request.get_raw_messages())
        user_pattern = traffic.require_template().user_pattern
        if len(messages) == 1 and not matches_pattern(user_pattern, request.input):
            messages = [
                {"role": "user", "content": traffic.user_template.wrap_input(request.input)}
            ]
        if not request.system_message_count:
            borrows_prefix = traffic.reference_request and not self._get_prefix_length(request)
            turn_count = traffic.prefix_turn_count if borrows_prefix else 0
            leading_count = count_leading_messages(reference, turn_count)
            messages[:0] = reference.get_raw_messages()[:leading_count]
        if (count := len(get_trailing_texts(reference))) and not get_trailing_texts(request):
            messages += reference.get_raw_messages()[-count:]
        parameters = reference.without_fields(*_END_USER_FIELDS).fields
        return ChatRequest.from_fields(parameters | request.fields).with_messages(messages)

    def _prepare_for_replay(self, request: ChatRequest) -> ChatRequest:
        request = request.without_fields(*_DELIVERY_FIELDS)
        if request.get_field("tools", list) == []:
            request = request.without_fields("tools")
        return request if request.model == self.model else request.with_fields(model=self.model)
