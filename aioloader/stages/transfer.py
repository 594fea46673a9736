"""The last stage of a loader that has a device."""

from dataclasses import dataclass
from typing import Any

from aioloader.engine.context import Context
from aioloader.engine.station import Station
from aioloader.engine.stream import Stream
from aioloader.executors.job import Step
from aioloader.stages.base import Site, Stage
from aioloader.stages.options import Running
from aioloader.stages.staffing import team_for
from aioloader.tensors.choice import DeviceChoice
from aioloader.tensors.device import Transfer


@dataclass(frozen=True, kw_only=True)
class ToDevice(Stage):
    device: DeviceChoice

    def open(self, site: Site, context: Context, saved: Any) -> Stream:
        device = self.device.fixed
        assert device is not None
        # As the worker's `setup`, the transfer waits for its last copies on that worker's thread.
        step = Step(self.name, site.key, _send, setup=lambda: Transfer(device))
        context.meters.stage(site.key, self.name, "device")
        team = team_for(context, (site.key, device), [step], [Running(concurrency=1)])
        return Station(context, site.open_upstream(context, saved), team, ordered=True, reads_ahead=False)


def _send(batch: Any, transfer: Transfer) -> Any:
    return transfer(batch)
