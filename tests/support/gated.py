"""A workload that signs a book at its start, and crawls from step 3 while a file exists."""

import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import TensorDataset

import optlab


def make():
    # From the environment, since an option would give each test's trials ids of their own.
    folder, seed, steps = Path(os.environ["GATED_FOLDER"]), torch.initial_seed(), []
    job = "_".join(os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK"))
    job = os.environ.get("SLURM_JOB_ID", "none") if job == "_" else job
    with (folder / "book").open("a") as book:
        book.write(f"{seed} {os.getpid()} {job} {torch.get_num_threads()}\n")

    def loss(model, batch):
        if model.training:
            steps.append(None)
            (folder / f"steps-{os.getpid()}").write_text(str(len(steps)))
            if len(steps) >= 3 and (folder / f"hold-{seed}").exists():
                (folder / f"held-{seed}").touch()
                # Slow and not stuck, so that a trial that is told to stop gets to save.
                time.sleep(0.5)
        return (model(batch[0]) - batch[1]).square().mean()

    inputs = torch.linspace(-1, 1, 64).reshape(16, 4)
    data = TensorDataset(inputs, inputs.sum(1, keepdim=True))
    return optlab.Workload(model=nn.Linear(4, 1), loss=loss, train=data, val=data)
