"""Suites that run in this process, on a clock that only planted costs advance."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

import torch
from support import timed
from support.trials import host

from optlab.launch.launcher import Launcher, Listener
from optlab.schema.result import Provenance
from optlab.store import ResultFolder
from optlab.worker.process.outcome import run_trial
from optlab.worker.process.recorder import TrialContext

WORKLOAD = """
import torch
from support.timed import spend
import optlab

def make(samples=100, per_sample=0.0, stream=False):
    x = torch.randn(samples, 4, generator=torch.Generator().manual_seed(0))
    data = list(torch.cat([x, x.sum(1, keepdim=True)], 1))

    def loss(model, batch):
        spend(per_sample * len(batch))
        return (model(batch[:, :4]) - batch[:, 4:]).square().mean()

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(data)

    train = Stream() if stream else data
    return optlab.Workload(model=torch.nn.Linear(4, 1), loss=loss, train=train, val=data[:8])

class Planted(torch.optim.SGD):
    def __init__(self, params, lr=0.01, seconds=0.0):
        super().__init__(params, lr)
        self.seconds = seconds

    def step(self, closure=None):
        spend(self.seconds)
        return super().step(closure)
"""


@dataclass
class InProcess(Launcher):
    ran: list = field(default_factory=list)
    most_trials: int | None = None
    """It is interrupted before the next one."""

    @classmethod
    def at(cls, path, **settings):
        return cls(
            ResultFolder(path), host(), Provenance(optlab="0"), Listener(), False, **settings
        )

    def launch(self, trials):
        return [self._run(trial) for trial in trials]

    def _run(self, trial):
        if len(self.ran) == self.most_trials:
            raise KeyboardInterrupt
        self.ran.append(trial)
        with timed.fake_clock():
            result = run_trial(TrialContext(trial, self.host, torch.device("cpu")))
        now = datetime.fromtimestamp(timed.spend(0), UTC)
        return self.store(result.model_copy(update={"finished_at": now}))
