"""One result from those of a trial's ranks."""

from typing import Any

Fields = dict[str, Any]


def merge_ranks(results: list[Fields]) -> Fields:
    """Rank 0's result with the slowest rank's speed, the largest memory, and any failed evidence.

    The results are in the order of their ranks, and each is ok or inactive.
    """
    merged = dict(results[0])
    if len(results) == 1:
        return merged
    if timings := [result["timing"] for result in results if result["timing"]]:
        merged["timing"] = max(timings, key=lambda timing: timing["step_seconds"] or 0.0)
    if memories := [result["memory"] for result in results if result["memory"]]:
        merged["memory"] = _largest(memories)
    merged["notes"] = list(dict.fromkeys(note for result in results for note in result["notes"]))
    inactive = [rank for rank, result in enumerate(results) if result["status"] != "ok"]
    if inactive and (rank := inactive[0]):
        merged |= {key: results[rank][key] for key in ("status", "evidence")}
        merged["reason"] = f"On rank {rank}, {results[rank]['reason']}"
    return merged


def _largest(memories: list[Fields]) -> Fields:
    largest = dict(max(memories, key=lambda memory: memory["state_bytes"] or 0))
    for key in largest:
        if sizes := [memory[key] for memory in memories if isinstance(memory[key], int)]:
            largest[key] = max(sizes)
    return largest
