"""Baseline prompting methods that do not use Shotcaller's optimizer.

Each takes a dataset and a base URL, and returns a function that maps an input to an instruction
and a list of demonstrations.
"""

import asyncio
import os
from functools import partial
from random import Random

import numpy as np

from core.protocol.chat_request import ChatRequest
from core.retrieval import embedding
from core.settings import OptimizerSettings
from core.text.patterns import ANY_TEXT
from optimizer.dataset.cases import EvaluationCase
from optimizer.dataset.output_format import OutputFormat
from optimizer.prediction.public_names import InferredNames
from optimizer.prediction.trainer import FitSpec, PredictorTrainer


def fit_zero_shot(dataset, _base_url):
    return lambda _: (dataset.instruction, [])


def fit_random_few_shot(demonstration_count, dataset, _base_url):
    demonstrations = Random(dataset.seed).sample(dataset.train_rows, demonstration_count)
    return lambda _: (dataset.instruction, demonstrations)


def fit_knn_few_shot(demonstration_count, dataset, _base_url):
    """Retrieve from all training rows by cosine similarity, with the most similar row last."""
    embed = embedding.load_encoder(OptimizerSettings().embedding_model)
    vectors = np.array([embed(row["input"]) for row in dataset.train_rows], float)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

    def build_prompt(input_text):
        indices = np.argsort(vectors @ embed(input_text))[-demonstration_count:]
        return dataset.instruction, [dataset.train_rows[index] for index in indices]

    return build_prompt


def fit_dspy(optimizer_name, dataset, base_url):
    # Without this variable, importing DSPy downloads a model list from the internet.
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "true"
    from benchmarks.quality import dspy_baseline

    prompt = dspy_baseline.optimize_prompt(optimizer_name, dataset, base_url)
    return lambda _: prompt


def fit_gepa(dataset, base_url, calls=1000):
    """`calls` is the name in `gepa-alone:calls=N`: the number of scored calls."""
    from benchmarks.quality import gepa_baseline

    instruction = gepa_baseline.optimize_instruction(dataset, base_url, int(calls))
    return lambda _: (instruction, [])


def build_predictor_fit(rows, output_type, embedding_model, instruction=""):
    cases = [
        EvaluationCase(
            request=ChatRequest.from_messages([{"role": "user", "content": row["input"]}]),
            user_text=row["input"],
            conversation_key=str(index),
            end_user=str(index),
            is_self_contained=True,
            references=(row["output"],),
        )
        for index, row in enumerate(rows)
    ]
    spec = FitSpec(output_type, embedding_model, ANY_TEXT)
    names = InferredNames(instruction, (), OutputFormat(), cases)
    return asyncio.run(PredictorTrainer(600).fit_predictor(spec, cases, names))


def fit_predictor(dataset):
    """Return a function from an input to the output of Shotcaller's predictor, without a model."""
    output_type = {"json-fields": "json", "set": "class-set"}.get(dataset.scorer, "class")
    embedding_model = OptimizerSettings().embedding_model
    fit = build_predictor_fit(dataset.train_rows, output_type, embedding_model, dataset.instruction)
    model = fit.load_model()
    return lambda input_text: next(iter(model.predict(input_text).outputs), "")


NO_BLOCK, PREDICTOR_ALONE = "no-block", "predictor-alone"
BASELINES = {
    NO_BLOCK: fit_zero_shot,
    "random-16": partial(fit_random_few_shot, 16),
    "nearest-10": partial(fit_knn_few_shot, 10),
    "dspy-random-search": partial(fit_dspy, "random-search"),
    "dspy-mipro": partial(fit_dspy, "mipro"),
    "gepa-alone": fit_gepa,
}
