"""The scorers, by name. Each scores an output from 0 to 1, as the application would read it."""

import asyncio

from core.errors import RunError
from core.settings import Settings
from optimizer.llm.budget import Budget
from optimizer.scorers import plugins
from optimizer.scorers.base import (
    LabelFormat,
    ScoreFunction,
    Scorer,
    ScorerInput,
    apply_label_format,
)
from optimizer.scorers.chrf import score_chrf
from optimizer.scorers.code import score_code, score_sql
from optimizer.scorers.exact_match import compute_macro_f1, score_exact_match
from optimizer.scorers.final_number import score_final_number
from optimizer.scorers.json_fields import score_json_fields
from optimizer.scorers.lists import score_ordered_list, score_set
from optimizer.scorers.rouge import score_rouge
from optimizer.scorers.sari import score_sari
from optimizer.scorers.token_f1 import score_token_f1
from optimizer.scorers.tool_call import score_tool_calls
from optimizer.scorers.verdict import score_verdict

SCORE_FUNCTIONS: dict[str, ScoreFunction] = {
    "exact": score_exact_match,
    "set": score_set,
    "ordered-list": score_ordered_list,
    "verdict": score_verdict,
    "json-fields": score_json_fields,
    "tool-call": score_tool_calls,
    "final-number": score_final_number,
    "sql": score_sql,
    "code": score_code,
    "token-f1": score_token_f1,
    "rouge": score_rouge,
    "chrf": score_chrf,
    "sari": score_sari,
}
JUDGE_SCORER_NAME = "judge"
# On a short output, these take less time than a handover to a thread.
_CHEAP_SCORERS = ("exact", "set", "ordered-list", "verdict", "json-fields", "token-f1", "rouge")
_MAX_INLINE_CHARACTERS = 2000


def list_scorer_names(settings: Settings) -> list[str]:
    names = [*SCORE_FUNCTIONS, JUDGE_SCORER_NAME, *plugins.find_plugin_scorers(settings)]
    return list(dict.fromkeys(names))


def load_score_function(name: str, settings: Settings, label_format: LabelFormat) -> ScoreFunction:
    entry_point = plugins.find_plugin_scorers(settings).get(name)
    if entry_point is None and name not in SCORE_FUNCTIONS:
        raise RunError(
            f"The worker has no scorer {name}. Give it the same [scorers] settings. "
            f"Its scorers: {', '.join(list_scorer_names(settings))}."
        )
    if entry_point:
        return plugins.load_plugin_scorer(entry_point)
    return apply_label_format(SCORE_FUNCTIONS[name], label_format)


def load_scorer(name: str, settings: Settings, label_format: LabelFormat) -> Scorer:
    """Return the built-in or plugin scorer `name`. The judge is built from a model instead."""
    function = load_score_function(name, settings, label_format)

    is_cheap = name in _CHEAP_SCORERS and name not in plugins.find_plugin_scorers(settings)

    async def score_output(scorer_input: ScorerInput, _budget: Budget) -> float:
        length = len(scorer_input.output) + sum(map(len, scorer_input.references))
        if is_cheap and length <= _MAX_INLINE_CHARACTERS:
            return function(scorer_input)
        return await asyncio.to_thread(function, scorer_input)

    if name == "exact":
        return Scorer(name, score_output, compute_macro_f1, label_format)
    return Scorer(name, score_output, label_format=label_format)
