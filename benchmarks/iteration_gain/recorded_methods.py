"""Wraps PIAST and adv-ICL so that a run reports its initial block and its finalist in a note.

A rejected run stores no block, so the wrappers race the candidates themselves and skip the gate.
"""

import json
from contextlib import aclosing, suppress
from dataclasses import replace

from core.errors import OutOfBudgetError
from optimizer.evaluation.racing import run_race
from optimizer.methods import BUILT_IN_METHODS, ENTRY_POINT_GROUP

METHOD_PREFIX, NOTE_PREFIX = "recorded-", "Blocks: "
ENTRY_POINTS = f"""[{ENTRY_POINT_GROUP}]
{METHOD_PREFIX}piast = {__name__}:PIAST
{METHOD_PREFIX}adv-icl = {__name__}:ADV_ICL
"""
# The pipeline leaves about this much of what the gate does not need to the search itself.
_SEARCH_FRACTION = 0.75


def _format_block(block):
    """Return `block` as the body of a request that creates a version."""
    examples = [{"input": row.input, "output": row.output} for row in block.demonstrations]
    return {"instruction": block.instruction, "examples": examples}


def _wrap_method(method):
    async def search(context, params):
        blocks = []
        search_context = replace(context, budget=context.budget.allocate(_SEARCH_FRACTION))
        with suppress(OutOfBudgetError):
            async with aclosing(method.search(search_context, params)) as candidates:
                async for block in candidates:
                    blocks.append(block)
        if not blocks:
            return
        finalists = list(dict.fromkeys(reversed(blocks)))[: method.finalist_count]
        finalist, cases = finalists[0], context.dataset.comparison_cases
        with suppress(OutOfBudgetError):
            async for leader in run_race(context.objective, finalists, cases, context.budget):
                finalist = leader
        recorded = {"initial": _format_block(blocks[0]), "final": _format_block(finalist)}
        context.progress.add_note(NOTE_PREFIX + json.dumps(recorded))
        # The pipeline requires a generator. Without a candidate, it spends nothing on the gate.
        for block in ():
            yield block

    return replace(method, search=search, finalist_count=1)


PIAST, ADV_ICL = (_wrap_method(BUILT_IN_METHODS[name]) for name in ("piast", "adv-icl"))
