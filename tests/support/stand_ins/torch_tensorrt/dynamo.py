"""The backend's settings and rules. An "engine" runs the graph as it is, without autograd."""

from dataclasses import dataclass, field, fields, replace

import torch
from torch import fx, nn


@dataclass
class CompilationSettings:
    min_block_size: int = 5
    pass_through_build_failures: bool = False
    require_full_compilation: bool = False
    disable_tf32: bool = False
    use_fp32_acc: bool = False
    enable_autocast: bool = False
    optimization_level: int | None = None
    immutable_weights: bool = True
    dryrun: bool = False
    timing_cache_path: str = "a path that every process shares"


@dataclass
class State:
    """What the tests read, and the faults that they switch on."""

    builds: list = field(default_factory=list)
    dropped: set = field(default_factory=set)
    engine_calls: int = 0
    build_fails: bool = False
    output_factor: float = 1.0


state = State()


class TorchTensorRTModule(nn.Module):
    def __init__(self, graph):
        super().__init__()
        self.graph = graph

    def forward(self, *inputs):
        state.engine_calls += 1
        with torch.no_grad():
            return tuple(output * state.output_factor for output in self.graph(*inputs))


class _Partitioned(nn.Module):
    def __init__(self, part):
        super().__init__()
        self._run_on_acc_0 = part

    def forward(self, *inputs):
        return self._run_on_acc_0(*inputs)


def backend(graph: fx.GraphModule, sample_inputs, **kwargs):
    # Beside any other keyword, such as mode, the library never looks inside `options`.
    given = kwargs["options"] if set(kwargs) == {"options"} else kwargs
    known = {each.name for each in fields(CompilationSettings)}
    state.dropped |= given.keys() - known
    settings = replace(CompilationSettings(), **{k: v for k, v in given.items() if k in known})
    state.builds.append(settings)
    if sum(node.op.startswith("call") for node in graph.graph.nodes) < settings.min_block_size:
        return graph
    if state.build_fails:
        if settings.pass_through_build_failures:
            raise RuntimeError("the engine could not be built")
        return graph
    return _Partitioned(graph if settings.dryrun else TorchTensorRTModule(graph))
