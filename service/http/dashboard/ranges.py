"""What the pages of a range's schedule and job show: its library's latency against size."""

import math
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa

from history_db.winners import schedules
from service.http.dashboard.formats import sizes_text
from service.http.dashboard.roofline import Speed
from tuner.devices.roofline import floor_us
from tuner.ops import Ranged, Workload
from tuner.ranges import sizes as spacing
from tuner.ranges.records import RangeConfig, config_from_json
from warmtune._runtime.device import Device


def latency_against_size(
    connection: sa.Connection, workload: Workload, config: Mapping[str, Any], device: Device
) -> dict[str, Any] | None:
    """Return the figures for the chart, or None unless this is a range's config. Two sizes count as their product."""
    stored = config_from_json(config)
    if not (isinstance(workload, Ranged) and isinstance(stored, RangeConfig)):
        return None

    def figure(sizes: tuple[int, ...], latency_us: float) -> dict[str, Any]:
        point = workload.at(sizes)
        text = f"{sizes_text(workload.named(sizes))}\n{Speed(point, device, latency_us).rate}"
        return {"size": math.prod(sizes), "latency_us": latency_us, "floor_us": floor_us(device, point), "text": text}

    # An imported config may name any sizes.
    timed = {tuple(dict(each.sizes).get(name, 0) for name in workload.range_names): each for each in stored.timings}
    inside = [sizes for sizes in spacing.ascending(timed) if workload.holds(sizes)]
    winners = [
        figure(sizes, winner.latency_us) | {"href": f"/schedules/{winner.id}"}
        for sizes in spacing.points(workload)
        for winner in schedules.page(connection, 1, device=device.id, workload=workload.at(sizes)).items
    ]
    timings = [figure(sizes, timed[sizes].latency_us) for sizes in inside]
    return {"names": workload.range_names, "timings": timings, "winners": winners} if timings else None
