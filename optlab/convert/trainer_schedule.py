"""Trainer's learning-rate schedules."""

import math

from optlab.catalog.option import Option
from optlab.convert.config import AMOUNT, SHARE, WHOLE, Config
from optlab.convert.draft import Draft
from optlab.convert.tools import AXOLOTL, Arguments
from optlab.convert.unread import Harmless

_SHAPES = {
    "linear": "linear",
    "polynomial": "linear",
    "cosine": "cosine",
    "cosine_with_restarts": "cosine",
    "cosine_with_min_lr": "cosine",
    "cosine_warmup_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "warmup_stable_decay": "wsd",
}


def convert_schedule(args: Arguments, draft: Draft) -> None:
    key = args.key("lr_scheduler_type")
    kind = args.take_word(key, _SHAPES, args.tool.defaults["lr_scheduler_type"])
    warmup = _warmup(args, draft)
    if draft.name_of("optimizer").startswith("schedulefree"):
        _schedule_free(args, draft, kind, warmup)
        return
    if kind == "constant" and warmup:
        why: str = Harmless("Trainer's constant schedule has no warm-up")
        args.drop(why, "warmup_steps", "warmup_ratio")
        warmup = 0
    schedule = draft.train["schedule"] = {"name": _SHAPES.get(kind, "constant"), "warmup": warmup}
    if kind == "cosine_warmup_with_min_lr":
        draft.warn(f"Trainer's {kind} falls one update earlier than the suite's cosine.")
    elif warmup:
        schedule["from_zero"] = True
    extra, lr = args.section("lr_scheduler_kwargs"), draft.axes["optimizer"]["lr"]
    cycles = 1 if "restarts" in kind else 0.5
    if kind not in _SHAPES:
        why = f"optlab has no {kind} schedule, so a constant one stands in after the warm-up"
        args.drop(why, key)
    elif kind == "polynomial" and extra.take("power", AMOUNT, 1.0) != 1:
        extra.drop("optlab's decay is linear, which is power 1", "power")
    elif schedule["name"] == "cosine" and extra.take("num_cycles", AMOUNT) not in (None, cycles):
        extra.drop("optlab's cosine falls once", "num_cycles")
    min_ratio = args.take("cosine_min_lr_ratio", SHARE) if kind == "cosine" else None
    if kind in ("polynomial", "warmup_stable_decay") or kind.endswith("min_lr"):
        end = min(1e-7, lr) if kind == "polynomial" else None
        floor = extra.take(extra.first("lr_end", "min_lr"), Option("float", maximum=lr), end)
        min_ratio = extra.take(extra.first("min_lr_rate", "min_lr_ratio"), SHARE)
        min_ratio = min_ratio or (floor and floor / lr)
    if min_ratio:
        schedule["min_ratio"] = float(f"{min_ratio:.12g}")
    if kind == "warmup_stable_decay":
        _stable_decay(extra, draft)
    extra.drop_rest(f"optlab's {schedule['name']} schedule has no such option")


def _warmup(args: Arguments, draft: Draft) -> float:
    """Updates, or below 1 a share. Trainer rounds a share up, axolotl down, and a suite to even."""
    steps = args.take("warmup_steps", Option("float", maximum=1e12))
    ratio, total = args.take("warmup_ratio", Option("float", below=1)), draft.train.get("steps")
    axolotl = args.tool is AXOLOTL
    if ratio and (steps or (axolotl and steps is not None)):
        args.drop(Harmless("warmup_steps overrides it"), "warmup_ratio")
        ratio = 0
    if axolotl and steps is None and ratio is None:
        if total:
            steps = min(int(0.03 * total), 100)
        else:
            ratio = 0.03
            draft.warn("axolotl ends its default warm-up of 3% at 100 updates; the suite does not.")
    warmup = steps or ratio or 0
    if total and 0 < warmup < 1:
        updates = int(warmup * total) if axolotl else math.ceil(warmup * total)
        if axolotl or updates != round(warmup * total):
            warmup = updates
    if warmup < 1:
        return warmup or 0
    return max(int(warmup), 2 if axolotl else 1)


def _schedule_free(args: Arguments, draft: Draft, kind: str, warmup: float) -> None:
    """Trainer hands the optimizer its warm-up, and applies the schedule as well."""
    draft.train["schedule"] = {"name": "constant", "warmup": warmup}
    radam = draft.name_of("optimizer").endswith("radam")
    if kind != "constant" and (warmup or kind != "constant_with_warmup"):
        draft.warn(
            f"Trainer applies its {kind} schedule to a schedule-free optimizer too. A suite "
            "gives it only the optimizer's own warm-up, and holds the lr after that."
        )
    elif warmup < 1 or radam:  # The optimizer takes a share for a number of updates.
        draft.train["schedule"]["warmup"] = 0


def _stable_decay(extra: Config, draft: Draft) -> None:
    schedule = draft.train["schedule"]
    decay, stable = extra.take("num_decay_steps", WHOLE), extra.take("num_stable_steps", WHOLE)
    if decay is not None and stable is not None:
        total = int(schedule["warmup"]) + stable + decay
        if not draft.has_length(max(total, 1)):
            extra.drop("optlab's decay ends with the run", "num_stable_steps")
    if decay is not None and "steps" in draft.train:
        schedule["decay"] = min(1.0, decay / draft.train["steps"])
    else:
        extra.drop("it needs max_steps, to become a share of the run", "num_decay_steps")
    if (shape := extra.take_word("decay_type", (), "cosine")) != "linear":
        draft.warn(f"The schedule decays linearly, where Trainer's decay is {shape}.")
    if schedule["warmup"] and "min_ratio" in schedule:
        draft.warn("Trainer's warm-up starts at the lowest lr, and the suite's at zero.")
