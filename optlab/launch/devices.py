"""Running trials in parallel, one on each of this machine's devices."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from optlab.catalog.host import Host
from optlab.errors import InputError
from optlab.launch.local import Lane, LocalLauncher, run_on_lanes
from optlab.launch.workers import Workers
from optlab.schema.result import Result
from optlab.schema.trial import Trial

Devices = str | int | Sequence[str | int]

_VISIBLE = {
    "cuda": "CUDA_VISIBLE_DEVICES",
    "xpu": "ZE_AFFINITY_MASK",
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
    "mlu": "MLU_VISIBLE_DEVICES",
}


def parse_devices(devices: Devices) -> tuple[str | None, list[int] | None]:
    """The type of device, if one is named, and the indices, which are None for `all`."""
    text = str(devices) if isinstance(devices, str | int) else ",".join(map(str, devices))
    names = [name.strip() for name in text.lower().split(",")]
    if names == ["all"]:
        return None, None
    if set(names) == {"cpu"}:
        return "cpu", [0] * len(names)
    found = [re.fullmatch(rf"(?:({'|'.join(_VISIBLE)}):)?(\d{{1,9}})", name) for name in names]
    kinds = {match[1] for match in found if match and match[1]}
    if not all(found) or len(kinds) > 1:
        raise InputError(
            f"--devices: must be all, or devices of one type such as 0,1 or cpu,cpu, not '{text}'"
        )
    indices = [int(match[2]) for match in found if match]
    if len(set(indices)) < len(indices):
        raise InputError(f"--devices {text}: names a device twice, which would distort its timings")
    return next(iter(kinds), None), indices


def assign_devices(devices: Devices, host: Host) -> tuple[list[str], dict[str, str]]:
    """The device names, and the environment variables under which those names are valid.

    Other devices are hidden, so that a trial's ranks cannot use them.
    """
    kind, indices = parse_devices(devices)
    if indices is None:
        indices = list(range(host.device_count))
    elif kind != "cpu" and host.device == "cpu":
        raise InputError("--devices: torch finds no GPU here. Leave it out, or use cpu,cpu.")
    elif max(indices) >= host.device_count:
        raise InputError(
            f"--devices: there is no device {max(indices)}; torch finds {host.device_count} "
            f"of type {host.device} here, counted from 0."
        )
    threads = str(max(1, host.threads // len(indices)))
    environment = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
    if (variable := _VISIBLE.get(host.device)) is None:
        return [host.device] * len(indices), environment
    visible = os.environ.get(variable)
    chosen = [visible.split(",")[index].strip() if visible else str(index) for index in indices]
    names = [f"{host.device}:{position}" for position in range(len(indices))]
    return names, environment | {variable: ",".join(chosen)}


@contextmanager
def open_lanes(
    devices: Devices, host: Host, warn: Callable[[str], None]
) -> Iterator[tuple[list[Lane], Host]]:
    """Start workers for each device. Yields them, and the Host that the first one reports."""
    names, environment = assign_devices(devices, host)
    with ExitStack() as stack:
        lanes = [Lane(stack.enter_context(Workers(environment)), name) for name in names]
        hosts = run_on_lanes(lanes, lambda lane: lane.workers.host(lane.device))
        if len(models := {each.hardware for each in hosts}) > 1:
            raise InputError(
                f"--devices: the devices differ ({', '.join(sorted(models))}), so neither their "
                "speeds nor what fits on them would compare. Name devices of one model."
            )
        if host.device == "cpu" and len(lanes) > 1:
            warn("Parallel trials on one CPU distort each other's timings. Losses are unaffected.")
        yield lanes, hosts[0]


@dataclass
class DevicesLauncher(LocalLauncher):
    lanes: list[Lane]

    def launch(self, trials: list[Trial]) -> list[Result]:
        """Trials that have several ranks come last, and each has all the devices to itself."""
        waiting = deque(trial for trial in trials if trial.processes == 1)
        shares = run_on_lanes(
            self.lanes, lambda lane: self.drain(waiting, lane.workers, lane.device)
        )
        alone = super().launch([trial for trial in trials if trial.processes > 1])
        return [result for share in (*shares, alone) for result in share]
