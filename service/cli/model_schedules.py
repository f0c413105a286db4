"""Gets the kernels of named schedules: from a service, or from the folder of a model that was built with them."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import ValidationError

from service.cli.connection import Connection, connect
from service.problems import bad_field
from tuner.models.compile.linking import Kernel
from tuner.ops import Workload, parse_workload
from warmtune._runtime.bundle import MANIFEST, LinkedSchedule, read_manifest
from warmtune._runtime.device import Device
from warmtune._runtime.registry import digest


def fetch_kernel(connection: Connection, schedule_id: str, library: Path) -> Kernel:
    """Download a schedule's library to the given path."""
    schedule = connection.built_schedule(schedule_id)
    library.write_bytes(connection.send("GET", f"/v1/schedules/{schedule['id']}/library").content)
    return Kernel(library, schedule["workspace_bytes"], schedule["packed_bytes"], schedule_id)


def recorded_schedules(folder: Path, workloads: Iterable[Workload], device: Device) -> dict[Workload, LinkedSchedule]:
    """Return the schedule that a compiled model records for each workload. It is an error if one has none."""
    manifest = read_manifest(folder)
    if manifest.schedules is None:
        raise bad_field("--schedules", f"{folder} was built by a release that did not record its schedules")
    built_for, here = (f"{each.id} under {each.toolchain.partition(',')[0]}" for each in (manifest.device, device))
    if built_for != here:
        raise bad_field("--schedules", f"{folder} was built for {built_for}, and this build is for {here}")
    try:
        recorded = {parse_workload(schedule.workload): schedule for schedule in manifest.schedules}
    except ValidationError:
        raise bad_field("--schedules", f"{folder / MANIFEST} has a workload that this release cannot read") from None
    try:
        return {workload: recorded[workload] for workload in workloads}
    except KeyError as missing:
        hint = "use the same --shape and --dtype as for that build"
        raise bad_field("--schedules", f"{folder} records no schedule for {missing.args[0].label}; {hint}") from None


def recorded_kernels(
    folder: Path, schedules: dict[Workload, LinkedSchedule], scratch: Path, server: str | None, token: str | None
) -> dict[Workload, Kernel]:
    """Put the schedules' libraries in `scratch`. The service is asked only for those that the folder lacks whole."""
    kernels, missing = {}, {}
    for position, (workload, schedule) in enumerate(schedules.items()):
        kept, library = folder / Path(schedule.library).name, scratch / f"{position}.so"
        if kept.is_file() and digest(kept) == kept.stem:
            library.write_bytes(kept.read_bytes())
            kernels[workload] = Kernel(library, schedule.workspace_bytes, schedule.packed_bytes, schedule.id)
        else:
            missing[workload] = library
    if missing:
        with connect(server, token) as connection:
            for workload, library in missing.items():
                question = {"workload": workload.model_dump(mode="json"), "schedule": schedules[workload].id}
                found = connection.call("POST", "/v1/schedules/lookup", json=question)["schedule"]
                kernels[workload] = fetch_kernel(connection, found["id"], library)
    return {workload: kernels[workload] for workload in schedules}
