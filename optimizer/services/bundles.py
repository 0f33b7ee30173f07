"""Exports a version as a bundle, and imports one."""

import asyncio
from dataclasses import replace

import msgspec
from pydantic import TypeAdapter, ValidationError
from sqlmodel import Session

from core.errors import ConflictError, InvalidRequestError
from core.prompt.block import PromptBlock
from core.prompt.components.base import ComponentUnavailableError, RenderOptions
from core.prompt.components.predictor import Predictor
from core.prompt.components.retrieval import Retrieval
from core.prompt.components.uninstalled import UninstalledComponent
from core.prompt.serialization import deserialize_block, serialize_block
from core.protocol.chat_request import ChatRequest
from optimizer.dataset.traffic_profile import MIN_USERS
from optimizer.lifecycle import activation
from optimizer.lifecycle.provenance import get_provenance
from optimizer.scorers import list_scorer_names
from optimizer.services.bundle_format import Bundle, decode_bundle, encode_bundle
from optimizer.services.context import ServiceContext
from optimizer.services.schemas.versions import VersionResponse
from store import audit, examples, tasks, versions
from store.audit import AuditActor
from store.evidence import Evidence, VersionOrigin
from store.provenance import VersionProvenance
from store.tables import Task, Version

# These name rows of the exporting server.
_LOCAL_EVIDENCE: dict[str, object] = {"fixed": [], "broken": [], "run": None, "against": None}
_EVIDENCE_ADAPTER = TypeAdapter[Evidence](Evidence)
_TEXTLESS_FIELD_VALUES = ("null", '{"type":"json_object"}')
_MAX_PREDICTION_CHARACTERS, _MAX_SHORTLIST_SIZE = 100_000, 100
_MAX_PATH_CHARACTERS = 255


def export_bundle(context: ServiceContext, task_id: str, number: int) -> bytes:
    with context.database.snapshot() as session:
        task = tasks.get_task(session, task_id)
        version = versions.get_unrevoked_version(session, task_id, number)
        _require_exportable(task, version)
        block, predictor = version.block, version.block.get_component(Predictor)
        fitted_ids = predictor.fit.example_ids if predictor and predictor.fit else ()
        fingerprints = examples.get_fingerprints_by_ids(session, fitted_ids)
        contains_shared_text = _has_shared_text(session, version)
    try:
        detached = replace(
            block, components=tuple(item.detach(fingerprints) for item in block.components)
        )
    except NotImplementedError as error:
        raise ConflictError(str(error)) from None
    bundle = Bundle(
        task=version.origin.task if version.origin else task.id,
        version=version.origin.version if version.origin else number,
        method=version.method,
        model=version.model,
        contains_shared_text=contains_shared_text,
        contains_inferred_text=_has_inferred_prompt(task, version) or _has_inferred_fields(version),
        instruction=task.instruction,
        rubric=task.rubric,
        scorer=task.scorer,
        template=version.template,
        evidence=_detach_evidence(version.evidence) if version.evidence else None,
        block=serialize_block(detached),
    )
    return encode_bundle(bundle)


def import_bundle(
    context: ServiceContext, task_id: str, data: bytes, actor: AuditActor, *, activate: bool
) -> VersionResponse:
    bundle = decode_bundle(data)
    block = _load_block(bundle)
    _require_embedding_models(block, context.settings.optimizer.embedding_model)
    _require_renderable(block)
    try:
        evidence = _EVIDENCE_ADAPTER.validate_python(bundle.evidence) if bundle.evidence else None
    except ValidationError:
        raise InvalidRequestError("The bundle is damaged: its evidence is not valid.") from None
    with context.open_transaction() as session:
        is_new_task = session.get(Task, task_id) is None
        task = tasks.get_or_create_task(session, task_id)
        if is_new_task:
            is_known_scorer = bundle.scorer in list_scorer_names(context.settings)
            task.instruction = bundle.instruction
            task.rubric = bundle.rubric
            task.scorer = bundle.scorer if is_known_scorer else None
        version = versions.add_version(session, task_id, block)
        version.model, version.template = bundle.model, bundle.template
        version.method, version.evidence = bundle.method, evidence
        # No local request is a source of its template, so erasing one must not revoke it.
        version.provenance = VersionProvenance()
        version.origin = VersionOrigin(
            task=bundle.task,
            version=bundle.version,
            checksum=bundle.checksum,
            contains_shared_text=bundle.contains_shared_text,
        )
        audit.add_entry(session, actor, task_id, "version-imported", version=version.number)
        if activate:
            activation.activate_version(session, task, version.number, actor)
        return VersionResponse.from_version(version, task)


def _detach_evidence(evidence: Evidence) -> dict[str, object]:
    fields = evidence.model_dump(mode="json", exclude_unset=True)
    return {key: _LOCAL_EVIDENCE.get(key, value) for key, value in fields.items()}


def _require_exportable(task: Task, version: Version) -> None:
    if version.needs_refit:
        raise ConflictError(
            f"Version {version.number} is being fitted without an erased example. Try again."
        )
    if not any(0 < len(row.user_keys) < MIN_USERS for row in get_provenance(version).templates):
        return
    problem = (
        f"The request template of version {version.number} comes from fewer than {MIN_USERS} end "
        "users, so it may hold their text."
    )
    if _has_inferred_fields(version):
        raise ConflictError(
            f"{problem} It has tools or a response schema. Once {MIN_USERS} end users have sent "
            "such requests, export a version from a new run."
        )
    if _has_inferred_prompt(task, version):
        raise ConflictError(f"{problem} If it does not, add it to the task's `instruction`.")


def _has_inferred_prompt(task: Task, version: Version) -> bool:
    template = version.template
    literals = (*template.system_pattern, *template.user_pattern) if template else ()
    return any(literal.strip() not in (task.instruction or "") for literal in literals)


def _has_inferred_fields(version: Version) -> bool:
    values = version.template.fields.values() if version.template else ()
    return any(value not in _TEXTLESS_FIELD_VALUES for value in values)


def _has_shared_text(session: Session, version: Version) -> bool:
    """A run's version may reuse an imported one's text, which names no local example."""
    block = version.block
    rows = block.stored_demonstrations
    if block.source_example_ids or any(row.source in ("example", "rewritten") for row in rows):
        return True
    return any(
        other is version or (block.instruction and block.instruction == other.block.instruction)
        for other in versions.iter_by_task(session, version.task_id)
        if other.origin and other.origin.contains_shared_text
    )


def _load_block(bundle: Bundle) -> PromptBlock:
    try:
        block = deserialize_block(bundle.block)
    except msgspec.ValidationError as error:
        raise InvalidRequestError(f"The bundle's block is damaged: {error}.") from None
    for component in block.components:
        if isinstance(component, UninstalledComponent):
            raise InvalidRequestError(
                f"The bundle needs the component {component.stored_type_name[:100]!r}, which is "
                "not installed."
            )
    if problem := _find_block_problem(block):
        raise InvalidRequestError(f"The bundle's block is damaged: {problem}.")
    return block


def _find_block_problem(block: PromptBlock) -> str | None:
    """Return why no server can have exported `block`, although its types are valid."""
    predictor, retrieval = block.get_component(Predictor), block.get_component(Retrieval)
    if block.source_example_ids or (predictor and predictor.fit and predictor.fit.example_ids):
        return "it names another server's examples"
    if len({component.type_name for component in block.components}) < len(block.components):
        return "it has two components of one type"
    if predictor and predictor.fit is None:
        return "its predictor has no `fit`"
    if predictor and not 0 < predictor.max_output_characters <= _MAX_PREDICTION_CHARACTERS:
        return f"`max_output_characters` must be from 1 to {_MAX_PREDICTION_CHARACTERS:,}"
    if predictor and not 0 <= predictor.shortlist_size <= _MAX_SHORTLIST_SIZE:
        return f"`shortlist_size` must be from 0 to {_MAX_SHORTLIST_SIZE}"
    if retrieval and (retrieval.count < 1 or not retrieval.corpus.demonstrations):
        return "its retrieval needs a positive `count` and at least one demonstration"
    return None


def _require_embedding_models(block: PromptBlock, configured_model: str) -> None:
    """Raise unless each is configured or on this machine: a file must not select a download."""
    predictor, retrieval = block.get_component(Predictor), block.get_component(Retrieval)
    sources = (predictor.fit if predictor else None, retrieval.corpus if retrieval else None)
    for model in {source.embedding_model for source in sources if source} - {"", configured_model}:
        from core.retrieval.embedding import is_model_local

        if len(model) > _MAX_PATH_CHARACTERS or not is_model_local(model):
            raise InvalidRequestError(
                f"The bundle needs the embedding model {model[:_MAX_PATH_CHARACTERS]!r}, which "
                "this server lacks. Copy its files, or set `optimizer.embedding_model` to it."
            )


def _require_renderable(block: PromptBlock) -> None:
    """Render each component once, since the relay would serve a failing block in degraded form."""
    request = ChatRequest.from_messages([{"role": "user", "content": "Any input."}])
    for component in block.dynamic_components:
        try:
            asyncio.run(component.render(request, RenderOptions()))
        except ComponentUnavailableError as error:
            raise InvalidRequestError(
                f"The bundle's block is damaged, or its embedding model cannot be loaded. {error}"
            ) from None
