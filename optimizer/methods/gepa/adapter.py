"""Connects the gepa library to an `InstructionSearch`. All of it runs on the library's thread."""

from collections.abc import Mapping, Sequence
from typing import Any

from gepa.api import optimize
from gepa.core.adapter import EvaluationBatch, ProposalFn

from optimizer.dataset.cases import EvaluationCase
from optimizer.methods.gepa.instruction_search import InstructionSearch
from optimizer.methods.gepa.thread_bridge import ThreadBridge

_COMPONENT = "instruction"

ReflectiveDataset = Mapping[str, Sequence[Mapping[str, Any]]]


class _SilentLogger:
    """The library's default logger prints every instruction, which can quote an example."""

    def log(self, message: str) -> None:
        pass


class _SearchAdapter:
    """Implements the library's `GEPAAdapter`. A trajectory is the case itself."""

    def __init__(self, search: InstructionSearch, bridge: ThreadBridge) -> None:
        self._search, self._bridge = search, bridge
        # With this attribute, the library neither builds a reflection prompt nor calls a model.
        self.propose_new_texts: ProposalFn | None = self._propose_instruction

    def evaluate(
        self, batch: list[EvaluationCase], candidate: dict[str, str], capture_traces: bool = False
    ) -> EvaluationBatch[EvaluationCase, None]:
        scores = self._bridge.call_async(
            lambda: self._search.score_instruction(candidate[_COMPONENT], batch)
        )
        return EvaluationBatch([None] * len(batch), scores, batch if capture_traces else None)

    def make_reflective_dataset(
        self,
        candidate: dict[str, str],
        eval_batch: EvaluationBatch[EvaluationCase, None],
        components_to_update: list[str],
    ) -> ReflectiveDataset:
        return {_COMPONENT: [{"case": case} for case in eval_batch.trajectories or ()]}

    def _propose_instruction(
        self,
        candidate: dict[str, str],
        reflective_dataset: ReflectiveDataset,
        components_to_update: list[str],
    ) -> dict[str, str]:
        cases = [record["case"] for record in reflective_dataset[_COMPONENT]]
        text = self._bridge.call_async(
            lambda: self._search.propose_instruction(candidate[_COMPONENT], cases)
        )
        return {_COMPONENT: text} if text else {}


def run_optimization(search: InstructionSearch, bridge: ThreadBridge, seed: int) -> None:
    """Run the library's loop until `search` is finished. Without `run_dir`, it writes no file."""

    def should_stop(gepa_state: object) -> bool:
        return not search.start_iteration()

    optimize(
        seed_candidate={_COMPONENT: search.initial_block.instruction},
        trainset=list(search.reflection_cases),
        valset=list(search.validation_cases),
        adapter=_SearchAdapter(search, bridge),
        reflection_minibatch_size=search.minibatch_size,
        stop_callbacks=should_stop,
        logger=_SilentLogger(),
        track_best_outputs=False,
        seed=seed,
    )
