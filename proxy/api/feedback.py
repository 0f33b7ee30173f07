"""The feedback route."""

import re

from fastapi import Request

from core.errors import InvalidRequestError
from core.offload import run_parser
from core.protocol.json_codec import BYTE_ORDER_MARK, DECODE_ERRORS, decode_raw_list
from core.protocol.json_limits import validate_json_structure
from optimizer.services.schemas.base import ListResponse
from optimizer.services.schemas.completions import FeedbackRequest, FeedbackResponse
from proxy.api.dependencies import parse_body
from proxy.api.routing import create_router

MAX_BATCH_ITEMS = 10_000
_MAX_BATCH_VALUES = 50 * MAX_BATCH_ITEMS
_BATCH_START = re.compile(rb"[%b\s]{0,65536}\[" % BYTE_ORDER_MARK)

router = create_router()


@router.post("/v1/feedback")
async def submit_feedback(
    request: Request,
) -> FeedbackResponse | ListResponse[FeedbackResponse]:
    """Store one feedback object or a list of them. Each has `completion_id`, or `task` and
    `reference_id`, and has `output` or `score`, and an optional `comment`. With `task` and
    `episode_id`, the `score` is for every step of that episode.
    """
    # Resolving three dependencies would cost more than storing the label.
    state = request.state
    body, batcher = state.body, state.app_state.feedback_batcher
    is_batch = _BATCH_START.match(body) is not None
    if is_batch:
        requests = await run_parser(len(body), _parse_batch, body)
    else:
        requests = [await run_parser(len(body), parse_body, FeedbackRequest, body)]
    responses: list[FeedbackResponse] = await batcher.submit_feedback(state.caller, requests)
    if is_batch:
        return ListResponse[FeedbackResponse](object="list", data=responses, has_more=False)
    return responses[0]


def _parse_batch(body: bytes) -> list[FeedbackRequest]:
    """Validate the items one at a time, which releases the GIL and stops at the first error."""
    validate_json_structure(body, _MAX_BATCH_VALUES)
    try:
        items = decode_raw_list(body.removeprefix(BYTE_ORDER_MARK))
    except DECODE_ERRORS as error:
        raise InvalidRequestError(f"body: Invalid JSON: {error}") from None
    if len(items) > MAX_BATCH_ITEMS:
        raise InvalidRequestError(
            f"body: List should have at most {MAX_BATCH_ITEMS} items, not {len(items)}"
        )
    return [
        parse_body(FeedbackRequest, bytes(item), f"body[{index}]")
        for index, item in enumerate(items)
    ]
