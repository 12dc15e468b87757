"""Reading pytest-benchmark's JSON files, whether or not optlab's plug-in wrote them."""

import json
import math
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from optlab.analysis.entry import Entry
from optlab.analysis.sample import MEMORY_KEYS, Sample, Scatter
from optlab.catalog import AXES, SETTING_AXES
from optlab.errors import InputError
from optlab.files import read_text
from optlab.schema.trial import digest

_NAMES = ("workload", *AXES, "measure", "device")


class _Stats(BaseModel):
    mean: float = Field(gt=0, allow_inf_nan=False)
    stddev: float = Field(0.0, ge=0, allow_inf_nan=False)
    iqr: float = Field(0.0, ge=0, allow_inf_nan=False)
    rounds: int = 1


class _Benchmark(BaseModel):
    name: str
    fullname: str | None = None
    group: str | None = None
    stats: _Stats
    extra_info: dict[str, Any] = Field(default_factory=dict)


class _File(BaseModel):
    benchmarks: list[_Benchmark]
    machine_info: dict[str, Any] = Field(default_factory=dict)


def read_benchmarks(path: Path) -> tuple[str, list[Entry]]:
    text = read_text(path)
    try:
        stored = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{path}: is neither a results folder nor a JSON file of pytest-benchmark ({error})"
        ) from None
    if not isinstance(stored, dict) or "benchmarks" not in stored:
        raise InputError(
            f"{path}: has no 'benchmarks' key, so pytest-benchmark did not write it. "
            "For the results of `optlab run`, name their folder."
        )
    try:
        file = _File.model_validate(stored)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
    if not file.benchmarks:
        raise InputError(f"{path}: holds no benchmarks.")
    cpu = file.machine_info.get("cpu")
    machine = cpu.get("brand_raw") if isinstance(cpu, dict) else None
    return path.stem, [_entry(benchmark, path, machine) for benchmark in file.benchmarks]


def _entry(benchmark: _Benchmark, path: Path, machine: Any) -> Entry:
    info = dict(benchmark.extra_info)

    def text(key: str) -> str | None:
        value = info.pop(key, None)
        return None if value is None else str(value)

    def number(key: str) -> Any:
        value = info.pop(key, None)
        return value if _is_number(value) else None

    stats, name = benchmark.stats, benchmark.fullname or benchmark.name
    names = {key: text(key) for key in _NAMES}
    names["workload"] = names["workload"] or benchmark.group
    names |= {key: (text if key == "schedule" else number)(key) for key in SETTING_AXES}
    label = text("label") or benchmark.name
    scale = stats.mean * math.sqrt(max(stats.rounds, 1))
    scatter = Scatter(stats.rounds, stats.stddev / scale, stats.iqr / 1.349 / scale)
    sample = Sample(
        status=text("status") or "ok",
        reason=text("reason"),
        hardware=text("hardware") or (str(machine) if machine else None),
        emulated=info.pop("emulated", None) is True,
        lr=number("lr"),
        step_seconds=stats.mean,
        samples_per_step=number("samples_per_step"),
        tokens_per_step=number("tokens_per_step"),
        scatter=scatter if stats.rounds > 1 else None,
        memory={key: number(key) for key in MEMORY_KEYS},
        extras={key: value for key, value in info.items() if _is_number(value)},
    )
    # Ungrouped benchmarks of different test functions do different work.
    group = benchmark.group or name.partition("[")[0]
    return Entry(
        label=label,
        id=digest([str(path.resolve()), name]),
        group=digest([group, names["workload"], names["measure"], names["device"]]),
        slot=(name,),
        source=str(path),
        names=names | {"workload": names["workload"] or benchmark.name.partition("[")[0]},
        samples=[sample],
    )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
