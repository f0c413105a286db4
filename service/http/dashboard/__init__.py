"""The dashboard: pages rendered from the API's own queries, which keep themselves up to date."""

from fastapi import APIRouter

from service.http.dashboard import assets, form, jobs, models, savings, schedules, signin, studies, wanted, workers

router = APIRouter(include_in_schema=False)
for _part in (
    savings,
    form,
    jobs,
    schedules,
    wanted,
    models,
    studies,
    workers,
    signin,
    assets,
):  # /jobs/new before /jobs/{id}
    router.include_router(_part.router)
