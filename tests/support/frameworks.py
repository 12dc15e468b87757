"""Running `recommend`'s code in transformers' Trainer and in Lightning, on a trial's batches."""

import os
import sys
from itertools import islice
from pathlib import Path

import torch
from support import snippet_model
from torch.nn import functional as F
from torch.utils.data import DataLoader

from optlab.schema.trial import Cell
from optlab.worker.train.batches import sample_order
from optlab.worker.train.build import make_workload


class WithLoss(snippet_model.Model):
    """The model as Trainer wants it."""

    def forward(self, tokens, labels):
        return {"loss": F.cross_entropy(super().forward(tokens).float(), labels)}


def model_inputs(batch):
    """A workload's batch as the keywords from which the model computes the same loss itself."""
    if len(batch) == 4:
        return {"input_ids": batch[0], "attention_mask": batch[1], "labels": batch[3]}
    if batch[0].ndim == 1:
        return {"tokens": batch[0], "labels": batch[1]}
    return {"input_ids": F.pad(batch[0], (0, 1)), "labels": F.pad(batch[1], (1, 0), value=-100)}


def batch_of(data, indices):
    if hasattr(data, "fetch"):
        return tuple(map(torch.as_tensor, data.fetch(torch.tensor(indices).numpy())))
    return data[indices]


def prepare(code, cell, seed):
    """The code's names, a new workload, and the trial's samples in their order."""
    names = {}
    exec(code, names)
    workload = make_workload(cell.workload, seed)
    count = cell.train.steps * cell.samples_per_step
    return names, workload, list(islice(sample_order(len(workload.train), seed), count))


def in_trainer(code, cell, seed, folder, resume=None, every=None, **more):
    """The loss of each step, and the workload's validation loss at the end.

    With `every`, it is also evaluated after that many steps.
    """
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)  # It keeps the last one's precision.
    names, workload, order = prepare(code, cell, seed)
    if type(workload.model) is snippet_model.Model:
        workload.model.__class__ = WithLoss
    arguments = names["training_arguments"](
        output_dir=str(folder),
        seed=seed,
        logging_steps=1,
        logging_nan_inf_filter=False,
        disable_tqdm=True,
        train_sampling_strategy="sequential",
        per_device_eval_batch_size=len(workload.val),
        **more | ({"eval_strategy": "steps", "eval_steps": every} if every else {}),
    )
    trainer = names["Trainer"](
        workload.model,
        arguments,
        train_dataset=order,
        eval_dataset=order[:4],
        data_collator=lambda indices: model_inputs(batch_of(workload.train, indices)),
    )
    trainer.train(resume)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    trainer.data_collator = lambda indices: model_inputs(batch_of(workload.val, indices))
    weights = {key: x.clone() for key, x in workload.model.named_parameters()}
    val_loss = trainer.evaluate(list(range(len(workload.val))))["eval_loss"]
    assert all(x.equal(weights[key]) for key, x in workload.model.named_parameters())
    return losses, val_loss


def in_lightning(code, cell, seed, folder, resume=None, every=None, **more):
    names, workload, order = prepare(code, cell, seed)
    first = {}
    # Lightning's own sampler for ranks would shuffle.
    order = order[int(os.environ.get("LOCAL_RANK", 0)) :: cell.ranks]
    more["use_distributed_sampler"] = False
    if resume:  # Lightning starts the loader again, wherever in the epoch it was.
        done = torch.load(resume)["global_step"] * cell.samples_per_step
        order = order[done:] + order[:done]

    class Module(names["Module"]):
        def training_step(self, batch, batch_idx):
            value = super().training_step(batch, batch_idx)
            first.setdefault(batch_idx, value.item())  # A closure repeats it.
            return value

    def loader(data, indices, size):
        return DataLoader(indices, size, collate_fn=lambda chosen: batch_of(data, chosen))

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = names["make_trainer"](
        default_root_dir=folder, val_check_interval=every, **quiet, **more
    )
    module = Module(workload.model, workload.loss, **{"seed": seed} if "seed=0" in code else {})
    size = len(workload.val)
    train = loader(workload.train, order, names["BATCH_SIZE"])
    trainer.fit(module, train, every and loader(workload.train, order[:4], 4), ckpt_path=resume)
    [found] = trainer.validate(module, loader(workload.val, range(size), size), verbose=False)
    losses = torch.tensor([*first.values()], dtype=torch.float64).view(-1, names["ACCUMULATION"])
    return losses.mean(1).tolist(), found["val_loss"]


RUNNERS = {"trainer": in_trainer, "lightning": in_lightning}

if __name__ == "__main__":  # as one of several ranks
    framework, folder = sys.argv[1], Path(sys.argv[2])
    stored = Cell.model_validate_json((folder / "cell.json").read_text())
    _, val_loss = RUNNERS[framework]((folder / "winner.py").read_text(), stored, 0, folder)
    (folder / "val_loss").write_text(repr(val_loss))
