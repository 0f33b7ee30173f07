"""Tells the operator what runs withhold, and which setting would allow it. It quotes nothing."""

from collections import Counter
from collections.abc import Mapping

from core.settings import Settings
from optimizer.dataset.label_space import WithholdingReason
from optimizer.dataset.task_spec import TaskSpec
from optimizer.llm.roles import DISCRIMINATOR, JUDGE, WRITER, find_restricted_roles
from optimizer.scorers import JUDGE_SCORER_NAME

_ADVERSARIAL_METHOD = "adv-icl"


def list_privacy_notices(settings: Settings, spec: TaskSpec, method: str, scorer: str) -> list[str]:
    notices, roles = _describe_withheld_names(spec), find_restricted_roles(settings)
    if WRITER in roles and (
        requirements := _list_requirements(spec, spec.needs_unconfirmed_template)
    ):
        extent = "where that text is needed" if spec.is_instruction_confirmed else "instead"
        effect = f"the task's own model writes {extent}"
        notices.append(_describe_restriction(WRITER, effect, requirements))
    if DISCRIMINATOR in roles and method == _ADVERSARIAL_METHOD and not spec.is_exportable:
        requirements = _list_requirements(spec, not spec.is_template_confirmed)
        effect = "the task's own model discriminates instead"
        notices.append(_describe_restriction(DISCRIMINATOR, effect, requirements))
    if JUDGE in roles and spec.rubric:
        notices.append(
            "The judge is on another endpoint, which gets no logged request, so a run that would "
            f"score one with the rubric fails. Set `may_see_private` under [{JUDGE}] to allow that."
        )
    elif JUDGE in roles and scorer == JUDGE_SCORER_NAME and not spec.is_instruction_confirmed:
        effect = "it judges without the instruction"
        notices.append(_describe_restriction(JUDGE, effect, ["set the task's `instruction`"]))
    return notices


def _list_requirements(spec: TaskSpec, lacks_template: bool) -> list[str]:
    """Return what the operator must do so that another endpoint may read `spec`."""
    requirements = [] if spec.is_instruction_confirmed else ["set the task's `instruction`"]
    if lacks_template:
        requirements.append("include the user message's template in `instruction`")
    if spec.public_classes:
        if not all(map(spec.has_confirmed_names, spec.categories)):
            requirements.append("name every class in `instruction` or `classes`")
    elif any(
        category.tool or spec.is_request_schema(category.schema) for category in spec.categories
    ):
        requirements.append("allow the requests' tools or schema with `may_see_private`")
    elif not all(map(spec.has_confirmed_format, spec.categories)):
        requirements.append("name every JSON key in `instruction`")
    return requirements


def _describe_restriction(role: str, effect: str, requirements: list[str]) -> str:
    return (
        f"The {role} is on another endpoint, which gets no text inferred from traffic, so "
        f"{effect}. To change that, {', and '.join(requirements)}. Setting `may_see_private` under "
        f"[{role}] allows all such text."
    )


def _describe_withheld_names(spec: TaskSpec) -> list[str]:
    notices = []
    if spec.withheld_labels:
        notices.append(
            f"Some labels are withheld from prompts ({_count_reasons(spec.withheld_labels)}). If "
            "they are the application's own, list them in the task's `classes`."
        )
    if spec.withheld_keys:
        notices.append(
            f"Some JSON keys are withheld from prompts ({_count_reasons(spec.withheld_keys)}). If "
            "they are the application's own, name them in the instruction or the request's schema, "
            "or list the outputs in the task's `classes`."
        )
    return notices


def _count_reasons(reasons: Mapping[str, WithholdingReason]) -> str:
    counts = Counter(reasons.values())
    return "; ".join(
        f"{reason.value}: {counts[reason]}" for reason in WithholdingReason if counts[reason]
    )
