"""The suite under construction while a config is converted."""

from pathlib import Path
from typing import Any

from optlab import catalog
from optlab.catalog.host import Host
from optlab.catalog.option import Option
from optlab.catalog.param_groups import PARAM_GROUPS
from optlab.config.suite import load_suite
from optlab.convert.config import COUNT, WHOLE, Config
from optlab.convert.unread import Harmless
from optlab.errors import InputError
from optlab.files import existing
from optlab.plan.cells import expand
from optlab.plan.rules import conflicts_of
from optlab.schema.settings import Train

STAND_IN = {"name": "gpt", "size": "small"}
STAND_IN_MODULES = ("blocks", "attn", "qkv", "mlp")
"""Module names of the stand-in model that a config may also refer to."""
_SAME_TRAINING = ("checkpointing", "cross_entropy", "compile")
"""The axes that change only speed and memory."""


class Draft:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        """Where the config's relative paths start."""
        self.workload: dict[str, Any] = dict(STAND_IN)
        self.train: dict[str, Any] = {"schedule": {"name": "constant"}}
        self.axes: dict[str, dict[str, Any]] = {}
        self.seed: int | None = None
        self.notes: list[str] = []
        self.warnings: list[str] = []
        """The notes that tell of a difference in the training."""
        self.programs: list[str] = []
        """The positional words of the config's command, without their folders."""
        self.included: list[Config] = []
        """Other files that the config names, and that were read too."""

    @property
    def stands_in(self) -> bool:
        return bool(self.workload["name"] == STAND_IN["name"])

    def warn(self, note: str) -> None:
        self.notes.append(note)
        self.warnings.append(note)

    def existing(self, name: str | Path) -> Path | None:
        """A path that the config names, from its own folder or else the current one."""
        path = existing(self.folder, str(name)) or existing(Path.cwd(), str(name))
        return path and path.resolve()

    def has_length(self, steps: int) -> bool:
        """Whether the run has so many steps. It gets them if it has no length yet."""
        return "epochs" not in self.train and bool(self.train.setdefault("steps", steps) == steps)

    def set_group(self, selector: str, **options: Any) -> None:
        self.axes["optimizer"].setdefault(PARAM_GROUPS, {})[selector] = options

    def decay_everything(self) -> None:
        """For a tool that decays biases and norms, which a suite spares unless told."""
        chosen = self.axes["optimizer"]
        if not (decay := chosen.get("weight_decay")) or self.name_of("adapter") == "lora":
            return
        before = self.conflicts(self.axes)
        self.set_group("vectors", weight_decay=decay)
        if self.conflicts(self.axes) == before:
            self.notes.append("The weight decay reaches biases and norms too, by param_groups.")
        else:
            del chosen[PARAM_GROUPS]
            self.warn("The tool decays biases and norms too, and the suite does not.")

    def name_of(self, axis: str) -> str:
        return str(self.axes.get(axis, {}).get("name", catalog.default(axis).name))

    def choose(self, axis: str, name: str, **options: Any) -> None:
        self.axes[axis] = {"target" if ":" in name else "name": name, **options}

    def set_train(
        self, setting: str, config: Config, key: str, option: Option, default: Any = None
    ) -> None:
        if (value := config.take(key, option, default)) is not None:
            self.train[setting] = value

    def set_option(
        self, axis: str, option: str, config: Config, key: str, default: Any = None
    ) -> None:
        """Convert a key into an option of the axis's technique, if it has that option."""
        chosen, name = self.axes.setdefault(axis, {"name": self.name_of(axis)}), self.name_of(axis)
        if "target" in chosen:
            name = chosen["target"]
            known = Option("float") if option in ("lr", "weight_decay", "eps") else None
            if known is None and config.has(key):
                chosen[option] = config.take_loose(key)
                return
        else:
            known = catalog.find(axis, name).options.get(option)
        if known is None:
            config.drop(f"{name} has no such option", key)
        elif (value := config.take(key, known, default)) is not None:
            chosen[option] = value

    def set_seed(self, config: Config) -> None:
        self.seed = config.take("seed", WHOLE)

    def set_ranks(self, config: Config, key: str) -> None:
        """Set DeepSpeed's number of ranks, or else choose DDP."""
        ranks = config.take(key, COUNT) if str(config.peek(key)) not in ("gpu", "cpu") else None
        if ranks and self.name_of("parallel") != "single":
            self.axes["parallel"]["ranks"] = ranks
        elif ranks and ranks > 1:
            self.attempt("parallel", {"name": "ddp", "ranks": ranks}, config, key)

    def choose_optimizer(self, name: str | None, config: Config, key: str) -> bool:
        """Returns False if optlab has no counterpart, and then reports that AdamW is used."""
        if name is not None:
            self.choose("optimizer", name)
            if ":" not in name or not self.conflicts({"optimizer": self.axes["optimizer"]}):
                return True
        self.choose("optimizer", "adamw")
        config.drop(
            f"optlab has no counterpart of {config.peek(key)}, so adamw stands in. "
            "Put your optimizer's class in its place with target",
            key,
        )
        return False

    def attempt(self, axis: str, choice: dict[str, Any], config: Config, key: str) -> bool:
        """Choose a technique, unless it conflicts with those already chosen."""
        if self.name_of(axis) != catalog.default(axis).name:
            fault = f"the suite takes one value of {axis}, and has {self.name_of(axis)}"
        else:
            before = self.conflicts(self.axes)
            added = [x for x in self.conflicts(self.axes | {axis: choice}) if x not in before]
            fault = " ".join(added).rstrip(".")
        if not fault:
            self.axes[axis] = choice
        elif key in config.names():
            config.drop(Harmless(fault) if axis in _SAME_TRAINING else fault, key)
        else:
            say = self.notes.append if axis in _SAME_TRAINING else self.warn
            say(f"{axis}: {choice['name']} is left out: {fault}.")
        return not fault

    def attempt_workload(self, options: dict[str, Any], config: Config, *keys: str) -> bool:
        """Set options of the stand-in workload, unless they are invalid for it."""
        try:
            load_suite({"workload": self.workload | options})
        except InputError as error:
            cause = str(error).split(": ", 2)[-1].rstrip(".")
            config.drop(f"the stand-in workload cannot take it: {cause}", *keys)
            return False
        self.workload |= options
        return True

    def conflicts(self, axes: dict[str, dict[str, Any]]) -> list[str]:
        """Why no machine could run these techniques together."""
        try:
            # Leave out the config's own model, since loading it would contact the hub.
            train = {key: value for key, value in self.train.items() if key != "epochs"}
            suite = {"workload": STAND_IN, "train": train, "matrix": axes}
            loaded = load_suite(suite, backends=lambda *_: [axes["compile"]["name"]])
        except InputError as error:
            return [str(error).removeprefix("suite: ")]
        return conflicts_of(expand(loaded, Host(device="cuda"))[0])

    def suite(self) -> dict[str, Any]:
        train: dict[str, Any] = {"eval_samples": "auto"} | self.train
        if not {"steps", "epochs"} & train.keys():
            starts = (
                train["schedule"].get("warmup", 0),
                self.axes.get("layers", {}).get("start_step", 0),
            )
            train["steps"] = max(Train().steps, 2 * int(max(starts)))
            self.notes.append(
                f"The config gives no number of updates, so train.steps is {train['steps']}."
            )
        if self.stands_in:
            self.notes.insert(
                0,
                "The config names no model that optlab can build, so a small GPT stands in. "
                "Replace the workload with your own.",
            )
        for conflict in self.conflicts(self.axes):
            self.warn(f"It cannot run as it is: {conflict}")
        matrix = {
            axis: [chosen["name"] if list(chosen) == ["name"] else chosen]
            for axis in catalog.AXES
            if (chosen := self.axes.get(axis, {"name": "adamw"} if axis == "optimizer" else None))
        }
        seeds = {} if self.seed is None else {"seeds": [self.seed]}
        ordered = {key: train[key] for key in Train.model_fields if key in train}
        return {"workload": self.workload, "train": ordered, **seeds, "matrix": matrix}
