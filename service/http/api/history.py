"""The routes that export and import the whole history."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from history_db.archive.export import export
from service.http.api.parameters import TheService
from service.importing import Imported, import_history
from service.problems import ProblemError

router = APIRouter(prefix="/v1", tags=["history"])
_BODY = {"required": True, "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}}


class HistoryFile(StreamingResponse):
    media_type = "application/octet-stream"


@router.get("/export", response_class=HistoryFile)
def export_history(service: TheService) -> HistoryFile:
    """Download every job that has ended, with its trials and its winner, as a file for `POST /v1/import`."""
    # The export goes through a temporary file, so that a slow reader holds no transaction open.
    with ExitStack() as stack:
        file = stack.enter_context(_spool())
        export(service.database, file)
        size = file.tell()
        file.seek(0)
        held = stack.pop_all()

    def chunks() -> Iterator[bytes]:
        with held:
            yield from iter(lambda: file.read(2**18), b"")

    headers = {"Content-Length": str(size), "Content-Disposition": 'attachment; filename="history.jsonl"'}
    return HistoryFile(chunks(), headers=headers)


@router.post("/import", name="import_history", openapi_extra={"requestBody": _BODY})
async def receive_history(request: Request, service: TheService) -> Imported:
    """Add an exported file of any size, plain or gzipped. A bad file, or the same one again, changes nothing."""
    with _spool() as file:
        try:
            async for chunk in request.stream():
                await run_in_threadpool(file.write, chunk)
        except ClientDisconnect:
            raise ProblemError(400, "the file did not arrive whole") from None
        return await run_in_threadpool(import_history, service.database, file, "the file")


@contextmanager
def _spool() -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise ProblemError(503, f"the service cannot write a temporary file: {error.strerror}") from None
