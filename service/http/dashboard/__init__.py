"""The dashboard: pages rendered from the API's own queries, which keep themselves up to date."""

from fastapi import APIRouter

from service.http.dashboard import (
    assets,
    form,
    jobs,
    maintenance,
    models,
    savings,
    schedules,
    signin,
    studies,
    wanted,
    workers,
)

router = APIRouter(include_in_schema=False)
# The form is before the jobs, so that /jobs/new is not taken for a job's id.
for _part in (savings, form, jobs, schedules, wanted, models, studies, workers, maintenance, signin, assets):
    router.include_router(_part.router)
