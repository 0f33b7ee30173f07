"""Records what a version's generated content came from, and finds which sources are gone.

A request template, a class name or a JSON key is text that many requests or labels share. It may
stay as long as one of them remains, or the operator has entered it in the task's settings.
"""

from collections.abc import Iterable, Set
from itertools import islice

from sqlmodel import Session

from core.prompt.block import PromptBlock
from core.prompt.request_template import RequestTemplate
from core.protocol.chat_request import ChatRequest
from core.text.patterns import ANY_TEXT
from core.text.tokenization import pad_tokens
from optimizer.scorers.base import strip_code_fence
from optimizer.scorers.exact_match import canonicalize_output
from optimizer.scorers.json_fields import count_json_leaves
from store import erasure_queries, examples
from store.provenance import TemplateSource, VersionProvenance
from store.tables import Task, Version

_USER_SAMPLE_REQUEST_COUNT = 200


def build_provenance(
    session: Session,
    task: Task,
    block: PromptBlock,
    template: RequestTemplate,
    parent: Version | None,
) -> VersionProvenance:
    """Return the provenance of a new version. `parent` is the version that its run started from."""
    sample = islice(erasure_queries.iter_requests(session, task.id), _USER_SAMPLE_REQUEST_COUNT)
    user_keys = {
        key
        for body, keys in sample
        if keys and template.matches_request(ChatRequest.parse(body))
        for key in keys
    }
    generated_names = extract_label_names(_get_generated_outputs(block))
    label_names = generated_names & extract_label_names(
        examples.get_outputs_by_id(session, task.id).values()
    )
    sources = [TemplateSource(template, frozenset(user_keys))]
    if parent and _reuses_content(block, parent.block):
        inherited = get_provenance(parent)
        sources += inherited.templates
        label_names |= generated_names & inherited.label_names
    return VersionProvenance(_merge_sources(sources), frozenset(label_names))


def get_provenance(version: Version) -> VersionProvenance:
    """Return the stored provenance or, for a version that has none, that of its own template."""
    template_sources = (TemplateSource(version.template),) if version.template else ()
    return version.provenance or VersionProvenance(template_sources)


def has_remaining_source(session: Session, task: Task, template: RequestTemplate) -> bool:
    """Return whether the task's settings or a stored request has the text of `template`."""
    if "".join((*template.system_pattern, *template.user_pattern)) in (task.instruction or ""):
        if all(value == "null" for value in template.fields.values()):
            return True
        template = RequestTemplate(ANY_TEXT, ANY_TEXT, template.fields)
    requests = erasure_queries.iter_requests(session, task.id)
    return any(template.matches_request(ChatRequest.parse(body)) for body, _ in requests)


def find_orphaned_outputs(
    task: Task, version: Version, erased_names: Set[str], remaining_names: Set[str]
) -> set[str]:
    """Return the version's generated outputs that have a name which only erased labels had."""
    application_text = _collect_application_text(task, version)
    orphaned_names = {
        name
        for name in (get_provenance(version).label_names | erased_names) - remaining_names
        if pad_tokens(name) not in application_text
    }
    return {
        output
        for output in _get_generated_outputs(version.block)
        if not orphaned_names.isdisjoint(extract_label_names([output]))
    }


def find_orphaned_names(
    task: Task, version: Version, erased_labels: Iterable[str], remaining_labels: Iterable[str]
) -> set[str]:
    """Return the names of the version's components that only `erased_labels` had."""
    if not (names := version.block.stored_names):
        return set()
    erased_texts, remaining_texts = (
        [" ".join(map(pad_tokens, _list_label_texts(label))) for label in set(labels)]
        for labels in (erased_labels, remaining_labels)
    )
    remaining_texts.append(_collect_application_text(task, version))
    return {
        name
        for name, tokens in zip(names, map(pad_tokens, names), strict=True)
        if any(tokens in text for text in erased_texts)
        and not any(tokens in text for text in remaining_texts)
    }


def _list_label_texts(label: str) -> list[str]:
    """Return `label` and, since JSON may escape them, its keys and values."""
    leaves = count_json_leaves(strip_code_fence(label)) or ()
    return [label, *(str(text) for path, _, value in leaves for text in (*path, value) if text)]


def _collect_application_text(task: Task, version: Version) -> str:
    template = version.template
    patterns = (
        (*template.system_pattern, *template.user_pattern, *template.fields.values())
        if template
        else ()
    )
    return pad_tokens(" ".join([task.instruction or "", *(task.classes or ()), *patterns]))


def extract_label_names(labels: Iterable[str]) -> set[str]:
    """Return the canonical form of each of `labels`, and the keys of those that are JSON."""
    names = set()
    for label in set(labels):
        names.add(canonicalize_output(label))
        leaves = count_json_leaves(strip_code_fence(label)) or ()
        names.update(key for path, *_ in leaves for key in path if key)
    return names


def _get_generated_outputs(block: PromptBlock) -> set[str]:
    return {row.output for row in block.stored_demonstrations if row.source == "writer"}


def _reuses_content(block: PromptBlock, parent: PromptBlock) -> bool:
    shares_component = not set(block.components).isdisjoint(parent.components)
    # A rewrite does not record the generated demonstration or instruction that it started from.
    has_rewrites = block.instruction or any(
        row.source == "rewritten" for row in block.demonstrations
    )
    return bool(
        shares_component or has_rewrites or set(block.demonstrations) & set(parent.demonstrations)
    )


def _merge_sources(sources: Iterable[TemplateSource]) -> tuple[TemplateSource, ...]:
    merged: list[TemplateSource] = []
    for source in sources:
        index = next((i for i, row in enumerate(merged) if row.template == source.template), None)
        if index is None:
            merged.append(source)
        else:
            merged[index] = TemplateSource(
                source.template, merged[index].user_keys | source.user_keys
            )
    return tuple(merged)
