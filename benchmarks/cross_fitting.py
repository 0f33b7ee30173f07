"""Simulate task lifetimes with real predictors: cross-fitted gates, and refits between them.

Each request has two texts, equally informative about its class. The active version's predictor
reads one, and each candidate's reads the other, so a candidate is about as often worse as better.
The model follows the predictor. A promotion is false if the candidate's accuracy on all requests is
no higher than that of the served fit.
"""

import argparse
import asyncio
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import msgspec
import numpy as np
from scipy.sparse import csr_array

from benchmarks.biased_feedback import REQUEST_COUNT, SimulatedTask
from core.prediction.classes import ClassModel
from core.prediction.features import encode_text
from core.prompt.block import EMPTY_BLOCK
from core.prompt.components.predictor import Predictor
from core.protocol.chat_request import ChatRequest
from core.text.normalization import compute_fingerprint
from core.text.patterns import ANY_TEXT
from optimizer.dataset.cases import EvaluationCase, is_held_out
from optimizer.dataset.output_format import OutputFormat
from optimizer.evaluation.block_fitter import BlockFitter
from optimizer.evaluation.corpus_builder import CorpusBuilder
from optimizer.evaluation.cross_fitter import CrossFitter
from optimizer.evaluation.predictor_scores import PredictorScorer
from optimizer.evaluation.run_progress import RunProgress
from optimizer.prediction.trainer import PredictorTrainer
from optimizer.runner.refits import refit_unless_worse
from optimizer.scorers.exact_match import score_exact_match
from optimizer.stats.paired_test import SignificanceTest

CLASSES = ("red", "green", "blue")
WORDS_PER_CLASS, WORDS_PER_TEXT = 30, 5
INITIAL_LABELS, LABELS_PER_RUN, RUNS_PER_LIFETIME = 100, 40, 3


@cache
def build_view(view_index):
    """Return a case for each request, with the text of this view, and the texts' features."""
    shared_random, random = np.random.default_rng(0), np.random.default_rng(view_index + 1)
    class_indices = shared_random.integers(len(CLASSES), size=REQUEST_COUNT)
    clarities = shared_random.uniform(0.1, 0.8, REQUEST_COUNT)
    vocabulary = random.integers(1 << 16, size=(len(CLASSES), WORDS_PER_CLASS))
    cases = []
    for index, (class_index, clarity) in enumerate(zip(class_indices, clarities, strict=True)):
        is_informative = random.random(WORDS_PER_TEXT) < clarity
        rows = np.where(
            is_informative, class_index, random.integers(len(CLASSES), size=WORDS_PER_TEXT)
        )
        words = vocabulary[rows, random.integers(WORDS_PER_CLASS, size=WORDS_PER_TEXT)]
        text = " ".join(f"{word:04x}" for word in words)
        cases.append(
            EvaluationCase(
                request=ChatRequest.from_messages([{"role": "user", "content": text}]),
                user_text=text,
                conversation_key=compute_fingerprint(str(index)),
                end_user=str(index),
                is_self_contained=True,
                references=(CLASSES[class_index],),
                example_id=index,
            )
        )
    texts = (encode_text("", case.user_text, with_tokens=False) for case in cases)
    return cases, csr_array(np.array([text.to_dense_features() for text in texts]))


class SimulatedPredictor:
    def __init__(self, view_index):
        self.cases, self.features = build_view(view_index)
        self.block = EMPTY_BLOCK
        self.fitter = BlockFitter(
            instruction=" ".join(CLASSES),
            declared_classes=CLASSES,
            output_format=OutputFormat(),
            corpus_builder=CorpusBuilder("", ANY_TEXT, True, 60, RunProgress()),
            trainer=PredictorTrainer(60),
        )

    def select_cases(self, indices):
        return [self.cases[index] for index in indices]

    def create_scorer(self, labelled_indices):
        cross_fitter = CrossFitter(self.fitter, self.select_cases(labelled_indices))
        return PredictorScorer(cross_fitter, score_exact_match)

    async def fit(self, indices):
        predictor = await self.fitter.create_predictor("class", self.select_cases(indices))
        self.block = EMPTY_BLOCK.with_component(predictor)

    async def refit(self, indices):
        scorer, cases = self.create_scorer(indices), self.select_cases(indices)
        self.block = await refit_unless_worse(self.block, cases, self.fitter, scorer)

    def score_all_requests(self):
        """Return the stored fit's score on each request, as one matrix product."""
        fit = self.block.get_component(Predictor).fit
        model = msgspec.msgpack.decode(fit.weights, type=ClassModel)
        weights = model.classifier.weights.array
        predicted = np.array(model.classes)[(self.features @ weights[:-1] + weights[-1]).argmax(1)]
        return (predicted == [case.label for case in self.cases]).astype(float)

    async def score_as_gate(self, labelled_indices, held_out_indices):
        """Return the score on each request, cross-fitted on `held_out_indices`."""
        scores = self.score_all_requests()
        predictions = await self.create_scorer(labelled_indices).score_predictions(
            self.block, self.select_cases(held_out_indices)
        )
        scores[held_out_indices] = [prediction.score for prediction in predictions.values()]
        return scores


async def simulate_lifetime(random, has_only_corrections):
    """Return whether a candidate that is no better is promoted. Every candidate is tested."""
    active, candidate = map(SimulatedPredictor, random.permutation(2).tolist())
    arrivals = iter(random.permutation(REQUEST_COUNT).tolist())
    labelled = [next(arrivals) for _ in range(INITIAL_LABELS)]
    await active.fit(labelled)
    task, rejection_count, corrections = SimulatedTask(random, 0, 0), 0, set()
    for _ in range(RUNS_PER_LIFETIME):
        served_scores = active.score_all_requests()
        new_indices = (
            index for index in arrivals if not (has_only_corrections and served_scores[index])
        )
        labelled += [next(new_indices) for _ in range(LABELS_PER_RUN)]
        corrections.update(i for i in labelled[-LABELS_PER_RUN:] if not served_scores[i])
        await active.refit(labelled)
        await candidate.fit(labelled)
        held_out = [i for i in labelled if is_held_out(active.cases[i].conversation_key)]
        task.labelled_indices = np.array(labelled)
        task.unlabelled_indices = np.setdiff1d(np.arange(REQUEST_COUNT), labelled)
        task.served_scores = await active.score_as_gate(labelled, held_out)
        candidate_scores = await candidate.score_as_gate(labelled, held_out)
        test = SignificanceTest.from_rejection_count(rejection_count)
        flags = [index in corrections for index in held_out]
        if not task.evaluate_candidate(test, candidate_scores, held_out, are_corrections=flags)[0]:
            rejection_count += 1
            continue
        true_gains = candidate.score_all_requests() - active.score_all_requests()
        if true_gains[task.unlabelled_indices].mean() <= 0:
            return True
        active, candidate = candidate, active
    return False


def run_lifetime(seed, has_only_corrections):
    return asyncio.run(simulate_lifetime(np.random.default_rng(seed), has_only_corrections))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lifetimes", type=int, default=200, help="simulated tasks per row")
    count = parser.parse_args().lifetimes
    print("| New labels | Lifetimes with a false promotion |\n| --- | --- |")
    with ProcessPoolExecutor() as executor:
        for title, has_only_corrections in (("Unbiased", False), ("Corrections only", True)):
            results = executor.map(run_lifetime, range(count), [has_only_corrections] * count)
            print(f"| {title} | {sum(results)} of {count} |", flush=True)


if __name__ == "__main__":
    main()
