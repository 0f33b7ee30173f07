"""The gepa library on its own: its default adapter, reflection prompt and settings."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gepa
import httpx
from gepa.adapters.default_adapter.default_adapter import DefaultAdapter, EvaluationResult

MAX_VALIDATION_ROWS = 70
THREAD_COUNT = 32
REFLECTION_TOKENS = 400


class ConcurrentAdapter(DefaultAdapter):
    """`DefaultAdapter` calls a model that is a function for one row at a time."""

    def evaluate(self, batch, candidate, capture_traces=False):
        evaluate_rows = super().evaluate
        with ThreadPoolExecutor(THREAD_COUNT) as executor:
            results = list(executor.map(lambda row: evaluate_rows([row], candidate, True), batch))
        return gepa.EvaluationBatch(
            [result.outputs[0] for result in results],
            [result.scores[0] for result in results],
            [result.trajectories[0] for result in results] if capture_traces else None,
        )


def optimize_instruction(dataset, base_url, call_count):
    """Return the instruction that GEPA selects with about `call_count` scored calls."""

    def complete_chat(messages, **fields):
        body = {"model": dataset.model, "messages": messages, **fields}
        response = client.post("chat/completions", json=body).raise_for_status()
        return response.json()["choices"][0]["message"]["content"] or ""

    def reflect_on_failures(prompt):
        messages = [{"role": "user", "content": prompt}]
        return complete_chat(messages, temperature=1, max_tokens=REFLECTION_TOKENS)

    def score_output(row, output):
        score = dataset.score_output(row, output)
        feedback = f"It scored {score:.2f} out of 1. The expected output is: {row['output']}"
        return EvaluationResult(score, feedback)

    validation_count = min(MAX_VALIDATION_ROWS, len(dataset.train_rows) // 2)
    task_model = partial(complete_chat, temperature=0, max_tokens=dataset.max_tokens)
    with httpx.Client(base_url=base_url, timeout=600, trust_env=False) as client:
        result = gepa.optimize(
            seed_candidate={"instruction": dataset.instruction},
            trainset=dataset.train_rows[validation_count:],
            valset=dataset.train_rows[:validation_count],
            adapter=ConcurrentAdapter(task_model, score_output),
            reflection_lm=reflect_on_failures,
            max_metric_calls=call_count,
            seed=dataset.seed,
        )
    return result.best_candidate["instruction"]
