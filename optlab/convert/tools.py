"""The tools that are built on Hugging Face's Trainer: their names for its settings, and defaults.

docs/convert.md names the version of each source that these tables were read from.
"""

from dataclasses import dataclass
from typing import Any

from optlab.catalog.option import Option
from optlab.convert.config import Config


@dataclass(frozen=True)
class Tool:
    kind: str
    title: str
    keys: dict[str, str]
    """A setting's spellings, separated by spaces. One that is not listed has its own name."""
    defaults: dict[str, Any]

    def variant(
        self, kind: str, title: str, keys: dict[str, str], defaults: dict[str, Any]
    ) -> "Tool":
        return Tool(kind, title, self.keys | keys, self.defaults | defaults)


TRAINER = Tool(
    "hf",
    "Trainer",
    {
        "model": "model_name_or_path model model_id_or_path",
        "revision": "model_revision",
        "context": "max_length max_seq_length block_size cutoff_len",
        "data": "train_file dataset dataset_name",
        "val_data": "validation_file val_dataset",
        "subset": "dataset_config_name dataset_config",
        "batch_size": "per_device_train_batch_size batch_size",
        "eval_strategy": "eval_strategy evaluation_strategy",
        "ranks": "nproc_per_node num_processes num_gpus",
        "checkpointing": "gradient_checkpointing activation_checkpointing",
        "dtype": "torch_dtype dtype",
        "tuner": "train_type tuner_type sft_type finetuning_type",
        "use_lora": "use_peft use_lora lora_enable",
        "lora_rank": "lora_rank lora_r",
        "lora_targets": "target_modules lora_target_modules lora_target",
        "modules_to_save": "modules_to_save lora_modules_to_save additional_target",
        "double_quant": "bnb_4bit_use_double_quant use_bnb_nested_quant double_quantization",
        "quant_type": "bnb_4bit_quant_type quantization_type",
        "quant_bits": "quant_bits quantization_bit",
        "quant_method": "quant_method quantization_method",
        "galore_targets": "galore_target_modules optim_target_modules",
    },
    {
        "num_train_epochs": 3,
        "batch_size": 8,
        "learning_rate": 5e-5,
        "weight_decay": 0.0,
        "optim": "adamw_torch_fused",
        "adam_beta2": 0.999,
        "lr_scheduler_type": "linear",
        "lora_rank": 8,
        "lora_alpha": 8,
        "double_quant": False,
        "galore_rank": 128,
        "galore_update_proj_gap": 50,
        "galore_scale": 1.0,
        "galore_proj_type": "std",
    },
)
SWIFT = TRAINER.variant(
    "swift",
    "ms-swift",
    {"loraplus_lr_ratio": "lorap_lr_ratio", "held_out": "split_dataset_ratio"},
    {
        "batch_size": 1,
        "learning_rate": 1e-5,
        "lora_learning_rate": 1e-4,
        "weight_decay": 0.1,
        "adam_beta2": 0.95,
        "lr_scheduler_type": "cosine",
        "checkpointing": True,
        "tuner": "lora",
        "lora_alpha": 32,
        "lora_dropout": 0.05,
        "lora_targets": ["all-linear"],
        "double_quant": True,
        "galore_proj_quant": False,
        "galore_proj_bits": 4,
        "galore_proj_group_size": 256,
        "galore_cos_threshold": 0.4,
        "galore_gamma_proj": 2,
        "galore_queue_size": 5,
    },
)
TRL = TRAINER.variant(
    "trl",
    "TRL",
    {"split": "dataset_train_split", "val_split": "dataset_test_split"},
    {
        "context": 1024,
        "learning_rate": 2e-5,
        "checkpointing": True,
        "bf16": True,
        "lora_rank": 16,
        "lora_alpha": 32,
        "lora_dropout": 0.05,
    },
)
AXOLOTL = TRAINER.variant(
    "axolotl",
    "axolotl",
    {
        "model": "base_model",
        "revision": "revision_of_model",
        "tokenizer_name": "tokenizer_config",
        "context": "sequence_len",
        "packing": "sample_packing",
        "held_out": "val_set_size",
        "batch_size": "micro_batch_size",
        "per_device_eval_batch_size": "eval_batch_size",
        "num_train_epochs": "num_epochs",
        "optim": "optimizer",
        "lr_scheduler_type": "lr_scheduler",
        "tuner": "adapter",
    }
    | {key: f"q{key}" for key in SWIFT.defaults if key.startswith("galore_")},
    {key: value for key, value in SWIFT.defaults.items() if key.startswith("galore_")}
    | {
        "context": 512,
        "batch_size": 1,
        "num_train_epochs": 1,
        "lr_scheduler_type": "cosine",
        "bf16": True,
        "double_quant": True,
        "galore_rank": 256,
        "galore_update_proj_gap": 200,
        "galore_scale": 0.25,
        "galore_proj_quant": True,
    },
)
LLAMA_FACTORY = TRAINER.variant(
    "llama-factory",
    "LLaMA-Factory",
    {
        "val_data": "eval_dataset",
        "held_out": "val_size",
        "train_on_inputs": "train_on_prompt",
        "use_liger_kernel": "enable_liger_kernel",
        "galore_targets": "galore_target",
        "galore_update_proj_gap": "galore_update_interval",
    },
    {
        "context": 2048,
        "checkpointing": True,
        "tuner": "lora",
        "lora_alpha": None,  # twice the rank, as in a suite
        "lora_targets": ["all"],
        "double_quant": True,
        "galore_targets": ["all"],
        "galore_rank": 16,
        "galore_update_proj_gap": 200,
        "galore_scale": 2.0,
    },
)
TOOLS = (TRAINER, SWIFT, TRL, AXOLOTL, LLAMA_FACTORY)


@dataclass(frozen=True)
class Arguments(Config):
    """A tool's training arguments, which are asked for by the names in `Tool.keys`."""

    tool: Tool = TRAINER

    def key(self, setting: str) -> str:
        return self.first(*self.tool.keys.get(setting, setting).split())

    def read(self, setting: str, option: Option) -> Any:
        return self.take(self.key(setting), option, self.tool.defaults.get(setting))

    def source(self, setting: str) -> tuple[Config, str, Any]:
        """The last three arguments of `Draft.set_option`."""
        return self, self.key(setting), self.tool.defaults.get(setting)
