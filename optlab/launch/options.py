"""Where a run's trials go: the options of `optlab run` beyond one device."""

from dataclasses import dataclass
from typing import Any, Self

from optlab.errors import InputError, suggest
from optlab.launch.devices import Devices, parse_devices
from optlab.launch.flags import FLAGS
from optlab.launch.shards import Shard
from optlab.launch.slurm.resources import Resources

LAUNCHERS = ("local", "slurm")


@dataclass(frozen=True)
class LaunchOptions:
    devices: Devices | None = None
    shard: Shard | None = None
    slurm: Resources | None = None

    @classmethod
    def parse(
        cls,
        devices: Devices | None = None,
        shard: str | None = None,
        launcher: str = "local",
        **resources: Any,
    ) -> Self:
        """Takes the values of `launch.flags.FLAGS`."""
        known = [flag.name for flag in FLAGS]
        for name in resources.keys() - known:
            raise TypeError(f"unexpected keyword argument '{name}'. {suggest(name, known)}")
        if launcher not in LAUNCHERS:
            hint = suggest(str(launcher), LAUNCHERS)
            raise InputError(f"--launcher: unknown launcher '{launcher}'. {hint}")
        given = {name: value for name, value in resources.items() if value not in (None, (), [])}
        if launcher == "local" and given:
            raise InputError(f"--{next(iter(given)).replace('_', '-')}: needs --launcher slurm")
        if launcher == "slurm" and devices is not None:
            raise InputError("--devices: is for this machine. With Slurm, use --gpus.")
        slurm = Resources.parse(**given) if launcher == "slurm" else None
        return cls(devices, None if shard is None else Shard.parse(shard), slurm)

    def device(self, given: str) -> str:
        """The device to use, given both `--device` and `--devices`."""
        if self.devices is None:
            return given
        kind, _ = parse_devices(self.devices)
        if ":" in given or (kind and given.lower() not in ("auto", kind)):
            raise InputError(f"--device {given}: disagrees with --devices. Drop either.")
        return kind or given
