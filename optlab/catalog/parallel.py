"""The parallel axis."""

from collections.abc import Iterator

from optlab.catalog.host import Host, Need, package
from optlab.catalog.option import Option, Options
from optlab.catalog.technique import Technique, unchanged
from optlab.catalog.traits import Trait

DEFAULT_STAGE = 2
SCHEDULERS = ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle", "LRRangeTest")
_PEAKS = {
    "WarmupLR": "warmup_max_lr",
    "WarmupDecayLR": "warmup_max_lr",
    "OneCycle": "cycle_max_lr",
    "LRRangeTest": "lr_range_test_min_lr",
}
OFFLOADS = {
    "none": (),
    "optimizer": ("offload_optimizer",),
    "parameters": ("offload_param",),
    "both": ("offload_optimizer", "offload_param"),
}
"""The keys of `zero_optimization` that each value of `offload` sets."""
ZERO_OPTIONS = {
    "reduce_bucket_size": Option("int", help="gradient values reduced at once", minimum=1),
    "allgather_bucket_size": Option("int", help="weight values gathered at once", minimum=1),
    "sub_group_size": Option("int", help="stage 3: values updated at once"),
    "overlap_comm": Option("bool", help="reduce gradients during the backward pass"),
    "contiguous_gradients": Option("bool", help="copy gradients into one buffer"),
    "reduce_scatter": Option("bool", help="in place of all-reduce"),
    "round_robin_gradients": Option("bool", help="stages 1 and 2, with offload"),
}
"""Options that go into `zero_optimization` under their own names."""

_RANKS = {"ranks": Option("int", 2, "processes, with one accelerator each", minimum=1)}


def _devices(options: Options) -> Iterator[Trait | Need]:
    ranks = options["ranks"]

    def unmet_reason(host: Host) -> str | None:
        if host.device == "mps":
            return "needs collective operations, which mps does not have. Use --device cpu."
        if host.device == "cpu" or ranks <= host.device_count:
            return None
        return (
            f"needs a {host.device} device for each of its {ranks} ranks, and this machine has "
            f"{host.device_count}. Lower ranks, or use --device cpu."
        )

    yield Need(unmet_reason)


def one_lr_key(scheduler: Options) -> str | None:
    """The parameter by which a scheduler gives every group the same lr, if it does."""
    key = _PEAKS.get(scheduler["type"])
    value = scheduler.get("params", {}).get(key, "auto")
    keeps_lrs = key == "warmup_max_lr" and value == "auto"
    return None if keeps_lrs or isinstance(value, list) else key


def _global_batch(options: Options) -> str:
    """The global batch grows with the ranks. How they shard the work changes no result."""
    return unchanged(options) if options["ranks"] == 1 else f"{options['ranks']} ranks"


def _engine_arithmetic(options: Options) -> str:
    return _global_batch(options) + "".join(
        f", {options[key]}" for key in ("scheduler", "ds_config") if key in options
    )


def _zero_implied(options: Options) -> Iterator[Trait | Need]:
    yield from _devices(options)
    stage = options.get("stage", DEFAULT_STAGE)
    if stage >= 1:
        yield from (Trait.SHARDS_STATE, Trait.PARTITIONS)
    if stage == 3:
        yield Trait.SHARDS_WEIGHTS


def zero_fault(options: Options) -> str | None:
    """Why DeepSpeed would ignore one of these options, or None."""
    stage, offload = options["stage"], options["offload"]
    if "offload_param" in OFFLOADS[offload] and stage != 3:
        return f"offload: {offload} needs stage 3; at stage {stage} no parameter is offloaded"
    if offload != "none" and stage == 0:
        return "offload needs stage 1, 2 or 3"
    if (scheduler := options.get("scheduler")) is None:
        return None
    if set(scheduler) - {"type", "params"} or not isinstance(scheduler.get("params", {}), dict):
        return "scheduler takes a type, and a mapping of params"
    if scheduler.get("type") not in SCHEDULERS:
        return f"scheduler.type must be one of {', '.join(SCHEDULERS)}"
    return None


ENTRIES: tuple[Technique, ...] = (
    Technique(axis="parallel", name="single", summary="One process on one device"),
    Technique(
        axis="parallel",
        name="ddp",
        summary="DistributedDataParallel: a whole model on each rank, with gradients averaged",
        target="optlab.worker.treatments.distributed:DDP",
        options=_RANKS
        | {
            "bucket_cap_mb": Option("float", help="MiB of gradients reduced at once", above=0),
            "find_unused_parameters": Option("bool", help="if a step may leave some out"),
        },
        traits=(Trait.DISTRIBUTED,),
        when=_devices,
        arithmetic=_global_batch,
    ),
    Technique(
        axis="parallel",
        name="fsdp2",
        summary="FSDP2: weights, gradients and state sharded, and gathered one block at a time",
        target="optlab.worker.treatments.distributed:FSDP2",
        options=_RANKS
        | {"reshard_after_forward": Option("bool", True, "gather each block again in backward")},
        traits=(Trait.DISTRIBUTED, Trait.SHARDS_STATE, Trait.SHARDS_WEIGHTS, Trait.DTENSORS),
        when=_devices,
        arithmetic=_global_batch,
        aliases=("fsdp",),
    ),
    Technique(
        axis="parallel",
        name="deepspeed",
        summary="DeepSpeed's engine; ZeRO shards state (stage 1), gradients (2) and weights (3)",
        target="optlab.worker.treatments.deepspeed:DeepSpeed",
        options=_RANKS
        | {
            "stage": Option("int", help="of ZeRO; ds_config's, or 2", choices=(0, 1, 2, 3)),
            "offload": Option(
                "str", help="to host memory; ds_config's, or none", choices=tuple(OFFLOADS)
            ),
            **ZERO_OPTIONS,
            "scheduler": Option("mapping", help="DeepSpeed's type and params, for train.schedule"),
            "ds_config": Option("path", help="a DeepSpeed JSON file with further settings"),
        },
        traits=(Trait.DISTRIBUTED, Trait.ENGINE),
        needs=(package("deepspeed", 'pip install "torch-optlab[deepspeed]"'),),
        when=_zero_implied,
        arithmetic=_engine_arithmetic,
        locate="optlab.config.ds_config:locate",
        aliases=("zero",),
    ),
)
