"""The pages of a task's runs and evaluations."""

from fastapi import APIRouter, Request, Response

from optimizer.lifecycle.runs import RunRequest
from optimizer.services import evaluations, run_reports, runs, versions
from optimizer.services.schemas.evaluations import EvaluationRequest
from proxy.api.dependencies import ActorDep, ContextDep, TaskIdDep
from proxy.console.forms import FormDep, validate_fields
from proxy.console.rendering import redirect_to_task, render_page
from store.pagination import PageRequest

_MAX_LISTED_RUNS = 25

router = APIRouter(prefix="/console/tasks/{task}")


@router.get("/runs")
def show_runs(
    request: Request, context: ContextDep, task_id: TaskIdDep, after: str | None = None
) -> Response:
    history = run_reports.get_run_history(context, task_id, PageRequest(_MAX_LISTED_RUNS, after))
    return render_page(request, "runs", history=history)


@router.post("/runs")
def start_run(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    actor: ActorDep,
    form: FormDep,
    latest_run: str | None = None,
) -> Response:
    fields = {name: form.get(name, "").strip() or None for name in ("model", "version")}
    run = runs.start_run(
        context, task_id, validate_fields(RunRequest, fields), actor, expected_latest_id=latest_run
    )
    return redirect_to_task(request, task_id, f"/runs/{run.id}")


@router.get("/runs/{run_id}")
def show_run(request: Request, context: ContextDep, task_id: TaskIdDep, run_id: str) -> Response:
    return render_page(request, "run", report=run_reports.get_run_report(context, task_id, run_id))


@router.post("/runs/{run_id}/cancel")
def cancel_run(
    request: Request,
    context: ContextDep,
    task_id: TaskIdDep,
    run_id: str,
    actor: ActorDep,
    keep_proposal: bool = False,
) -> Response:
    run = runs.cancel_run(context, task_id, run_id, actor, keep_proposal=keep_proposal)
    return redirect_to_task(request, task_id, f"/runs/{run.id}")


@router.post("/runs/{run_id}/decline")
def decline_proposal(
    request: Request, context: ContextDep, task_id: TaskIdDep, run_id: str, actor: ActorDep
) -> Response:
    versions.decline_proposal(context, task_id, run_id, actor)
    return redirect_to_task(request, task_id)


@router.post("/evaluations")
def start_evaluation(
    request: Request, context: ContextDep, task_id: TaskIdDep, actor: ActorDep, form: FormDep
) -> Response:
    models = [name.strip() for name in form.get("models", "").split(",") if name.strip()]
    fields = {"versions": form.getlist("versions"), "models": models}
    evaluation = evaluations.start_evaluation(
        context, task_id, validate_fields(EvaluationRequest, fields), actor
    )
    return redirect_to_task(request, task_id, f"/evaluations/{evaluation.id}")


@router.get("/evaluations/{evaluation_id}")
def show_evaluation(
    request: Request, context: ContextDep, task_id: TaskIdDep, evaluation_id: str
) -> Response:
    evaluation = evaluations.get_evaluation(context, task_id, evaluation_id)
    return render_page(request, "evaluation", evaluation=evaluation)


@router.post("/evaluations/{evaluation_id}/cancel")
def cancel_evaluation(
    request: Request, context: ContextDep, task_id: TaskIdDep, evaluation_id: str
) -> Response:
    evaluation = evaluations.cancel_evaluation(context, task_id, evaluation_id)
    return redirect_to_task(request, task_id, f"/evaluations/{evaluation.id}")
