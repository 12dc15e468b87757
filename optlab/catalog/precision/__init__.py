"""The precision axis."""

from optlab.catalog.precision import fp8, master, stock

ENTRIES = (*stock.ENTRIES, *master.ENTRIES, *fp8.ENTRIES)

AMBIGUOUS = {
    "bf16": "bf16",
    "bfloat16": "bf16",
    "fp16": "fp16",
    "float16": "fp16",
    "half": "fp16",
    "16": "fp16",
    "fp8": "fp8",
    "float8": "fp8",
}
"""Names of a type that say nothing of how it is used, and the prefix of those that do."""
