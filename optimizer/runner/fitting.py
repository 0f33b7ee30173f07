"""Builds the fitter of a task, for a run or for a refit."""

from core.settings import Settings
from optimizer.dataset.output_format import OutputFormat
from optimizer.dataset.traffic_profile import TrafficProfile
from optimizer.evaluation.block_fitter import BlockFitter
from optimizer.evaluation.corpus_builder import CorpusBuilder
from optimizer.evaluation.run_progress import RunProgress
from optimizer.prediction.trainer import PredictorTrainer
from store.tables import Task

_ENCODING_TIME_FRACTION = 0.1


def create_block_fitter(
    settings: Settings,
    task: Task,
    traffic: TrafficProfile,
    is_classification: bool,
    time_limit_seconds: float,
    progress: RunProgress,
) -> BlockFitter:
    template = traffic.require_template()
    timeout_seconds = time_limit_seconds * _ENCODING_TIME_FRACTION + 1
    return BlockFitter(
        instruction=traffic.instruction,
        declared_classes=task.classes or (),
        output_format=OutputFormat.from_template(template),
        corpus_builder=CorpusBuilder(
            settings.optimizer.embedding_model,
            template.user_pattern,
            is_classification,
            timeout_seconds,
            progress,
        ),
        trainer=PredictorTrainer(timeout_seconds),
    )
