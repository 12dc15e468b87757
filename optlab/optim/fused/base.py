"""Base class of the fused optimizers: state, plans, loss scaling, clipping and state dicts."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from optlab.optim.dtensors import local
from optlab.optim.fused import rules, shards
from optlab.optim.fused.backends import choose_backend
from optlab.optim.fused.batch import Call, Number
from optlab.optim.fused.format import CORRECTION, DTYPES, VERSION, Field
from optlab.optim.fused.options import check_options
from optlab.optim.fused.plan import GroupTensors, Plan
from optlab.optim.fused.scalars import Scalars, minimum
from optlab.optim.fused.storage import check_allocated
from optlab.optim.groups import ParamGroup, Params
from optlab.optim.state import load_state_exactly, run_closure

_PACKAGE = __name__.rpartition(".")[0]


class Work(NamedTuple):
    """One group at one step."""

    group: ParamGroup
    tensors: GroupTensors
    plan: Plan


class Step(NamedTuple):
    work: list[Work]
    #: Multiplies every gradient: unscaling and clipping together.
    factor: Number
    skip: Tensor | None
    scalars: Scalars

    @property
    def applied(self) -> Any:
        return True if self.skip is None else self.scalars.of(self.skip) == 0


#: A rule to run over a group, and the weights of that group's two sums.
Launch = tuple[Work, rules.Rule, Call, tuple[Any, Any]]


class FusedOptimizer(Optimizer):
    """Subclasses declare their state in `_fields` and launch their rules in `_update`."""

    # Makes GradScaler set `grad_scale` and `found_inf`, and leave the gradients alone.
    _step_supports_amp_scaling = True
    #: The group keys that hold `Scalars`.
    _scalar_keys: ClassVar[tuple[str, ...]] = ()
    #: Options that must be above zero here, though other optimizers accept zero.
    _positive: ClassVar[tuple[str, ...]] = ()

    def __init__(self, params: Params, defaults: dict[str, Any], backend: str) -> None:
        check_options(defaults, self._positive)
        self._requested = backend
        self._reset_plans()
        #: The gradient norm before clipping, at the last step that had a `max_grad_norm`.
        self.grad_norm: Number | None = None
        super().__init__(params, {**defaults, "format": self._format()})

    def _fields(self, group: ParamGroup) -> tuple[Field, ...]:
        raise NotImplementedError

    def _update(self, step: Step) -> None:
        raise NotImplementedError

    def _format(self) -> str:
        family = next(cls for cls in type(self).__mro__ if cls.__module__.startswith(_PACKAGE))
        return f"{family.__name__}/{VERSION}"

    @property
    def backend(self) -> str:
        """The back end in use, such as "cpu-avx512". Several are joined by "+"."""
        devices = {p.device for group in self.param_groups for p in group["params"]}
        return "+".join(sorted({choose_backend(self._requested, d).name for d in devices}))

    @property
    def backends_used(self) -> set[str]:
        """The back ends that have run a kernel for this optimizer."""
        return set(self._used)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        check_options(group, tuple(name for name in self._positive if name != "lr"))
        if len(set(map(id, group["params"]))) < len(group["params"]):
            raise ValueError("params contains the same parameter twice")
        for param in group["params"]:
            if param.requires_grad:
                self._check_dtype(param)
        for device in {param.device for param in group["params"]}:
            choose_backend(self._requested, device)
        group["format"] = self.defaults["format"]
        self.param_groups.append(group)

    @torch._disable_dynamo  # torch.compiler.disable would import dynamo with this module.
    def step(  # type: ignore[override]
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grad_factor: Number = 1.0,
        max_grad_norm: float | None = None,
    ) -> Any:
        """Update the parameters that have a gradient. Gradients are only read.

        Args:
            closure: Computes the loss and its gradients; the loss is returned.
            grad_factor: Multiplies every gradient, inside the kernel.
            max_grad_norm: Clips the norm of all gradients together, after unscaling and
                `grad_factor`. The norm before clipping is left in `grad_norm`.
        """
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise ValueError(f"max_grad_norm must be above zero, or None; got {max_grad_norm!r}")
        loss = run_closure(closure)
        with torch.no_grad():
            try:
                work = self._gather()
            except ValueError as error:
                raise ValueError(f"{type(self).__name__} cannot step: {error}") from None
            scalars = Scalars(self._scalar_device(work))
            factor = scalars.of(grad_factor)
            if (scale := getattr(self, "grad_scale", None)) is not None:
                factor = factor / scalars.of(scale)
            step = Step(work, factor, getattr(self, "found_inf", None), scalars)
            if max_grad_norm is not None:
                squares = [(w, rules.SQUARES, Call([factor, 0.0]), (1.0, 0.0)) for w in work]
                self.grad_norm = norm = self._sum(step, squares)[0] ** 0.5
                step = step._replace(factor=factor * minimum(max_grad_norm / (norm + 1e-6), 1.0))
            self._update(step)
            # Kernels bypass autograd's version counter, which must still detect stale saved
            # weights.
            for item in work:
                torch.autograd.graph.increment_version(item.tensors.weights)
        return loss

    def _run(self, work: Work, rule: rules.Rule, call: Call) -> None:
        for part in work.plan.parts:
            part.run(rule, work.tensors, call)
            self._used.add(part.backend.name)

    def _sum(self, step: Step, launches: Iterable[Launch]) -> tuple[Any, Any]:
        """Run rules, and add up their two sums over all groups and all shards."""
        totals: dict[shards.Split, list[Any]] = {}
        # Sharded some other way than by DTensor. A rank may then hold no gradient at all.
        flat = (None,) if self.param_groups[0].get("fsdp_in_use") else ()
        totals[flat] = [0.0, 0.0]
        for work, rule, call, weights in launches:
            for part in work.plan.parts:
                total = totals.setdefault(part.split or flat, [0.0, 0.0])
                for i, value in enumerate(part.run(rule, work.tensors, call)):
                    total[i] = total[i] + weights[i] * step.scalars.of(value)
                self._used.add(part.backend.name)
        device = next((p.device for g in self.param_groups for p in g["params"]), None)
        sums = [
            shards.sum_over_ranks((a, b), split, device or torch.device("cpu"))
            for split, (a, b) in totals.items()
        ]
        first, second = (sum(step.scalars.of(pair[i]) for pair in sums) for i in range(2))
        return first, second

    def _reset_plans(self) -> None:
        self._plans: dict[int, tuple[Any, Plan]] = {}
        self._state_ids: list[int] = []
        self._used: set[str] = set()

    def _gather(self) -> list[Work]:
        if list(map(id, self.state.values())) != self._state_ids:
            self._plans.clear()
        work, offset, planned = [], 0, False
        for number, group in enumerate(self.param_groups):
            tensors = GroupTensors(group["params"])
            fields = self._fields(group)
            options = {
                "seed": group["seed"],
                "offset": group.get("param_offset", offset),
                "rounding": group["rounding"],
                "bits": group.get("state_bits", 8),
                "stride": group.get("slice_p", 1),
            }
            made_for, plan = self._plans.get(number, (None, None))
            if plan is None or made_for != (fields, options) or not plan.fits(tensors):
                check_options({key: group.get(key, 8) for key in ("rounding", "state_bits")})
                tensors.check_allocated()
                states = [self._state_of(param, group) for param in tensors.params]
                plan, planned = Plan(tensors, states, self._requested, **options), True
                self._plans[number] = (fields, options), plan
            plan.check_moved(tensors)
            work.append(Work(group, tensors, plan))
            offset += len(group["params"])
        if planned:
            self._state_ids = list(map(id, self.state.values()))
        return work

    def _scalar_device(self, work: list[Work]) -> torch.device | None:
        for item in work:
            for part in item.plan.parts:
                if part.backend.name == "triton":
                    return part.batch.kind.device
        return None

    def _check_dtype(self, param: Tensor) -> None:
        if param.dtype not in DTYPES:
            raise ValueError(
                f"params must be float32, bfloat16 or float16 for {type(self).__name__}; "
                f"got {param.dtype}"
            )

    def _layout(self, param: Tensor, group: ParamGroup) -> tuple[Field, ...]:
        corrected = group["rounding"] == "correction" and param.dtype != torch.float32
        return (*self._fields(group), CORRECTION) if corrected else self._fields(group)

    def _state_of(self, param: Tensor, group: ParamGroup) -> dict[str, Tensor]:
        """A parameter's state: complete, on its device, and safe for a kernel to write."""
        self._check_dtype(param)
        if param.grad is not None and param.grad.layout != torch.strided:
            raise ValueError("it does not take sparse gradients")
        if type(local(param).data) is not Tensor:
            raise ValueError(f"params must be plain tensors or DTensors; got {type(param.data)}")
        if param.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("take one step with these gradients before capturing a CUDA graph")
        state, layout = self.state[param], self._layout(param, group)
        self._check_state(param, layout, state)
        check_allocated((local(t) for t in state.values() if torch.is_tensor(t)), "a state tensor")
        if CORRECTION not in layout:
            state.pop(CORRECTION.name, None)
        if "step" not in state:
            state["step"] = torch.zeros((), dtype=torch.int64, device=param.device)
        state["step"] = torch.as_tensor(state["step"]).to(param.device, torch.int64).reshape(())
        for field in layout:
            if field.name not in state:
                state[field.name] = shards.new_state(param, field)
            state[field.name] = state[field.name].to(param.device).contiguous()
        return state

    def _check_state(self, param: Tensor, layout: tuple[Field, ...], state: dict[str, Any]) -> None:
        for field in layout:
            if field.name not in state:
                continue
            value, shape = state[field.name], shards.state_shape(param, field)
            found = (value.dtype, tuple(value.shape)) if isinstance(value, Tensor) else type(value)
            if found != (field.dtype, shape):
                raise ValueError(
                    f"state {field.name!r} of a parameter of shape {tuple(param.shape)} must be "
                    f"{(field.dtype, shape)}, and is {found}: it was made for another model, "
                    "other options or another number of shards"
                )
            if local(value).shape != shards.local_state_shape(param, field):
                raise ValueError(f"state {field.name!r} is not sharded as its parameter is")

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        for group in saved["param_groups"]:
            for key in self._scalar_keys:
                if isinstance(group[key], Tensor):
                    group[key] = int(group[key]) if key == "k" else group[key].item()
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state from any back end. One that does not fit is refused, and nothing changes."""
        load_state_exactly(self, state_dict, self._check_saved)

    def _check_saved(self, state_dict: dict[str, Any]) -> None:
        ours = self._format()
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=False):
            name, _, version = str(saved.get("format", "another optimizer")).partition("/")
            if name != ours.partition("/")[0]:
                hint = "; CompactAdamW and CompactSGD read torch's with load_torch_state_dict"
                raise ValueError(
                    f"state_dict was saved by {name}, not by {type(self).__name__}"
                    + ("" if "format" in saved else hint)
                )
            if not version.isdigit() or int(version) > VERSION:
                raise ValueError(
                    f"state_dict has format version {version}, and this release reads up to "
                    f"{VERSION}: upgrade torch-optlab"
                )
            check_options(saved)
            for index, param in zip(saved["params"], group["params"], strict=False):
                state = state_dict["state"].get(index, {})
                self._check_state(param, self._layout(param, saved), state)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_requested": self._requested, "grad_norm": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._reset_plans()
