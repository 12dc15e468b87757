"""Telling which tool a config is for, and refusing by name the tools that have no converter."""

import re
from collections.abc import Iterable

from optlab.convert import deepspeed, fairseq, valle
from optlab.convert.config import Config
from optlab.errors import InputError

_TRAINER_KEYS = re.compile(
    r"(optim|optim_\w+|learning_rate|adam_beta\d|adam_epsilon|lr_scheduler_\w+|warmup_(steps|ratio)"
    r"|torch_compile\w*|(gradient|activation)_checkpointing|per_device_\w+|max_grad_norm|max_steps"
    r"|num_train_epochs|output_dir|model_name_or_path|(use_)?galore\w*|(train|sft|tuner)_type)"
)
_PROGRAMS = {
    "fairseq.*": "fairseq",
    "swift": "swift",
    "trl": "trl",
    "axolotl.*": "axolotl",
    "llamafactory.*|lmf": "llama-factory",
}
_OWN_KEYS = {
    "axolotl": "base_model sequence_len sample_packing",
    "llama-factory": "finetuning_type stage+cutoff_len stage+template lora_target galore_target",
    "swift": "train_type tuner_type sft_type rlhf_type split_dataset_ratio",
    "trl": "use_peft dataset_mixture dataset_mixer dataset_text_field dataset_train_split "
    "dataset_config assistant_only_loss completion_only_loss max_prompt_length "
    "model_name_or_path+packing model_name_or_path+dataset_num_proc",
}
"""Keys that only one tool has. Those joined by + must all be there. The first match wins."""
_OTHER_PROGRAMS = {
    "tune": "torchtune",
    "megatron": "Megatron-SWIFT",
    "litgpt": "LitGPT",
    r"verl\.trainer\..*|\+*actor_rollout_ref\..*": "verl",
    r"megatron_\w+_(pretraining|finetuning)\.py|\+*model\.optim\.\w+=.*": "NeMo",
}
"""Overrides with several dots are positional words of a command, as its program is."""
_OTHER_KEYS = {
    "torchtune": "checkpointer *._component_",
    "Accelerate's launcher": "compute_environment distributed_type",
    "LLaMA-Factory's v1 trainer": "model+train_dataset model+model_class",
    "Megatron": "global_batch_size+micro_batch_size+lr tensor_model_parallel_size+lr",
    "Lightning or LitGPT": "seed_everything *.class_path train.global_batch_size",
    "LLM Foundry": "max_duration",
    "diffusers or kohya": "pretrained_model_name_or_path",
    "NeMo": "exp_manager",
    "verl": "actor_rollout_ref",
    "nanotron": "parallelism+tokens",
    "GPT-NeoX": "pipe_parallel_size pipe-parallel-size",
}
_NOT_TRAINING = {"infer", "export", "deploy", "rollout", "eval", "sample", "app", "chat", "webchat"}


def detect(config: Config, programs: list[str], kinds: Iterable[str]) -> str:
    """`programs` are the positional words of a command, without their folders."""
    source, names = config.document.source, set(config.names())
    if "workload" in names:
        raise InputError(f"{source}: is a suite already. Run it with: optlab run")
    keys = names | {
        f"{x}.{y}" for name in names for y in config.at(name).names() for x in (name, "*")
    }
    others = [
        tool
        for pattern, tool in _OTHER_PROGRAMS.items()
        if any(re.fullmatch(pattern, word) for word in programs)
    ]
    if other := next(iter(others), _first_match(_OTHER_KEYS, keys)):
        raise InputError(
            f"{source}: is a config for {other}, which optlab cannot convert. "
            f"Write a suite by hand, or name its tool with --from: {', '.join(kinds)}."
        )
    for word, following in zip(programs, [*programs[1:], ""], strict=False):
        for pattern, kind in _PROGRAMS.items():
            if re.fullmatch(pattern, word):
                if following in _NOT_TRAINING and kind != "fairseq":
                    raise InputError(f"{source}: runs {word} {following}, which trains nothing")
                return kind
    if names & {"infer_backend", "export_dir"} and not names & {"learning_rate", "do_train"}:
        raise InputError(f"{source}: is a config for inference or export, and trains nothing")
    if own := _first_match(_OWN_KEYS, keys):
        return own
    sections = {name for name in names if isinstance(config.peek(name), dict | list)}
    scores = {
        "vall-e": 2 * len(sections & valle.KEYS),
        "deepspeed": len(names & deepspeed.KEYS)
        + len(sections & {"fp16", "bf16"})
        + sum(config.at(name).has("type") for name in ("optimizer", "scheduler")),
        "fairseq": len(names & fairseq.KEYS),
        "hf": sum(bool(_TRAINER_KEYS.fullmatch(name)) for name in names),
    }
    best = max(scores, key=scores.__getitem__)
    if list(scores.values()).count(scores[best]) > 1:
        raise InputError(
            f"{source}: its keys do not tell which tool it is for. "
            f"Name one with --from: {', '.join(kinds)}."
        )
    return "swift" if best == "hf" and any("galore" in name for name in names) else best


def _first_match(table: dict[str, str], keys: set[str]) -> str | None:
    for name, markers in table.items():
        if any(keys >= set(marker.split("+")) for marker in markers.split()):
            return name
    return None
