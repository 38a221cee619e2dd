"""`GET /v1/runs`: the runs that pass the filters, a page at a time, with their totals."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from msgspec.structs import replace

from replaycert.audit.run_index import RunStatus
from replaycert.audit.store import Store
from replaycert.daemon.bodies import as_json
from replaycert.daemon.callers import CurrentCaller
from replaycert.daemon.schema import fails, gives
from replaycert.errors import BadInput
from replaycert.reading.evidence import own_evidence
from replaycert.reading.filters import Filters, parse_period
from replaycert.reading.listing import RunList, list_runs

PAGE = 50
LARGEST_PAGE = 200
PARAMETERS = (
    "day",
    "since",
    "until",
    "status",
    "id",
    "policy",
    "token",
    "study",
    "steered",
    "limit",
    "before",
)


def run_list(store: Store) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.get("/runs", responses=gives(RunList) | fails(422, 503))
    def runs(
        request: Request,
        caller: CurrentCaller,
        day: Annotated[str | None, Query(description="A date in UTC, today or yesterday.")] = None,
        since: Annotated[str | None, Query(description="From this date or time, in UTC.")] = None,
        until: Annotated[str | None, Query(description="Through a date, or before a time.")] = None,
        status: Annotated[tuple[RunStatus, ...], Query(description="Any of these.")] = (),
        cell_id: Annotated[str | None, Query(alias="id", description="The cell's id.")] = None,
        policy: Annotated[str | None, Query(description="Its name, or digest's start.")] = None,
        token: Annotated[str | None, Query(description="The name of the one that asked.")] = None,
        study: Annotated[str | None, Query(description="Its id, or the start of that.")] = None,
        steered: Annotated[bool, Query(description="Only runs that were steered.")] = False,
        limit: Annotated[int, Query(ge=1, le=LARGEST_PAGE)] = PAGE,
        before: Annotated[int | None, Query(ge=0, le=2**53, description="A page's `next`.")] = None,
    ) -> Response:
        """The runs that pass the filters, newest first. A reply shows once it is committed."""
        for name in request.query_params:
            if name not in PARAMETERS:  # a misspelt filter would otherwise let every run pass
                raise BadInput(f"{name[:40]!r} is not one of {', '.join(PARAMETERS)}")
        period = parse_period(day, since, until)
        filters = Filters.parse(period, status, cell_id, policy, study, steered, token)
        if caller.confined_to:
            filters = replace(filters, token_id=caller.confined_to.id)
        found = list_runs(own_evidence(store), filters, limit, before)
        return as_json(found.to_dict())

    return router
