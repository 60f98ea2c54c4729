"""From launches to dispatches."""

from collections.abc import Sequence

from ...ops.kernel.launches import Convolve, Launch, Map, Pool, Reduce
from . import gemm, maps, windows
from .device import Device
from .source import Dispatch


def plan(device: Device, steps: Sequence[Launch | Dispatch]) -> list[Dispatch]:
    dispatches = []
    for step in steps:
        if isinstance(step, Dispatch):
            dispatches.append(step)
        elif step.out.size:
            dispatches += plan(device, _lower(device, step))
    return dispatches


def _lower(device: Device, launch: Launch) -> Sequence[Launch | Dispatch]:
    """A launch as dispatches and simpler launches."""
    match launch:
        case Map():
            return [maps.lower_map(device, launch)]
        case Reduce():
            return maps.lower_reduce(device, launch)
        case Pool():
            return [windows.lower_pool(device, launch)]
        case Convolve() if gemm.suits(device, launch):
            return gemm.lower(device, launch)
        case Convolve():
            return [windows.lower_convolve(device, launch)]
