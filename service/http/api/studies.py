"""The routes for studies, which tune a user's own kernel. The client runs it, and the service says what to try."""

from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from history_db.pages import Page
from history_db.studies import studies, trials
from history_db.studies.fields import Name, Settings
from history_db.studies.studies import Study, StudyStatus
from history_db.studies.trials import StudyTrial
from service.http.api.parameters import Caller, Cursor, Limit, TheService, plain_id
from service.http.prefix import prefixed
from service.studies import rounds
from service.studies.requests import AskRequest, StudyRequest, TellRequest

router = APIRouter(prefix="/v1/studies", tags=["studies"])


class Offer(BaseModel):
    configs: list[Settings]


@router.post("")
def open_study(body: StudyRequest, request: Request, service: TheService, token: Caller, response: Response) -> Study:
    """Open a study. An equal one that is running is joined, and one that has finished is the answer."""
    study = rounds.open_study(service, body, token)
    response.headers["Location"] = prefixed(request, f"/v1/studies/{study.id}")
    return study


@router.get("")
def list_studies(
    service: TheService,
    kernel: Annotated[Name | None, Query()] = None,
    status: StudyStatus | None = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Page[Study]:
    """List the studies, newest first."""
    with service.database.read() as connection:
        return studies.page(connection, limit, cursor, kernel, status)


@router.get("/{id}")
def get_study(id: str, service: TheService) -> Study:
    return rounds.get(service, plain_id("study", id))


@router.get("/{id}/trials")
def list_study_trials(id: str, service: TheService, limit: Limit = 100, cursor: Cursor = None) -> Page[StudyTrial]:
    """List a study's trials, in the order in which they were told."""
    with service.database.read() as connection:
        return trials.page(connection, rounds.find(connection, plain_id("study", id)), limit, cursor)


@router.post("/{id}/ask")
def ask_study(id: str, service: TheService, body: AskRequest | None = None) -> Offer:
    """Get up to `count` configs to try. The list is empty once the study has ended, and only then."""
    configs = rounds.ask(service, plain_id("study", id), (body or AskRequest()).count)
    return Offer(configs=[dict(config) for config in configs])


@router.post("/{id}/tell")
def tell_study(id: str, body: TellRequest, service: TheService) -> Study:
    """Report trials. A config counts once: its first result stands, unless a later one says that it is `wrong`."""
    return rounds.tell(service, plain_id("study", id), body.trials)
