"""Cutting Muon's work into batches of bounded size, once, and running a batch at each step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optlab.optim.fused import rules
from optlab.optim.fused.base import Step, Work
from optlab.optim.fused.batch import Call
from optlab.optim.fused.cpu.polar import padded
from optlab.optim.fused.muon import polar
from optlab.optim.fused.muon.ranks import Exchange, Sharing
from optlab.optim.fused.plan import GroupTensors, Plan
from optlab.optim.matrices import Layout

ROW_AVERAGES = "row_avg_sq"
# The most copies of a stack that the iteration holds at once, with the kernel's packed operands.
_COPIES = 8
# An update has this RMS, which is typical of AdamW's (Liu and others, arXiv 2502.16982).
_UPDATE_RMS = 0.2

MakePlan = Callable[[Work, GroupTensors, str], Plan]
RunRule = Callable[[Work, rules.Rule, Call], None]
State = Mapping[Tensor, dict[str, Any]]


class Form(NamedTuple):
    """All that the matrices of one stack share."""

    outputs: int
    inputs: int
    transposed: bool
    coefficients: str
    normalize_rows: bool

    @property
    def room(self) -> int:
        """Elements that one matrix needs while it is orthogonalised."""
        return _COPIES * padded(self.outputs) * padded(self.inputs)


class Item:
    """One parameter, which is member `index` of the step's group `number`."""

    def __init__(self, work: Work, number: int, index: int) -> None:
        self.number, self.index = number, index
        self.param = param = work.tensors.params[index]
        self.layout = layout = Layout.of(work.group)
        self.count, _, inputs = layout.sizes(param.shape)
        options = work.group["coefficients"], work.group["normalize_rows"]
        self.forms = [
            Form(each, inputs, layout.transposed, *options) for each in layout.outputs(param.shape)
        ]
        self.room = self.count * sum(form.room for form in self.forms)
        self.cost = param.numel() * min(self.forms[0].outputs, inputs)


class _Slot(NamedTuple):
    """Some of the matrices in one part of an item."""

    item: Item
    part: int
    start: int
    stop: int


def make_batches(items: list[Item], sharing: Sharing, elements: int) -> Iterator[list[list[Item]]]:
    """For each batch, each rank's items. All ranks come to the same answer.

    A batch takes items while its temporaries stay within `elements`, and at least one.
    """
    # Beside its stacks, a rank holds every rank's directions, or its own as shards and as wholes.
    held = sharing.size if sharing.dim is None else 3
    owned: list[list[Item]] = [[] for _ in range(sharing.size)]
    costs, rooms = [0] * sharing.size, [0] * sharing.size
    for item in sorted(items, key=lambda item: (-item.cost, item.forms)):
        room, rank = item.room + held * item.param.numel(), costs.index(min(costs))
        if owned[rank] and rooms[rank] + room > elements:
            yield owned
            owned = [[] for _ in range(sharing.size)]
            costs, rooms, rank = [0] * sharing.size, [0] * sharing.size, 0
        owned[rank].append(item)
        costs[rank] += item.cost
        rooms[rank] += room
    yield owned


def _stacks(items: Sequence[Item], elements: int) -> list[tuple[Form, list[_Slot]]]:
    """One stack for each form. Only a tensor that is too large for a batch needs more."""
    stacks: dict[Form, list[list[_Slot]]] = {}
    elements -= sum(item.param.numel() for item in items)
    for item in items:
        for part, form in enumerate(item.forms):
            most, made = max(1, elements // form.room), stacks.setdefault(form, [])
            for start in range(0, item.count, most):
                stop = min(start + most, item.count)
                if not made or sum(x.stop - x.start for x in made[-1]) + stop - start > most:
                    made.append([])
                made[-1].append(_Slot(item, part, start, stop))
    return [(form, slots) for form, made in stacks.items() for slots in made]


class MuonBatch:
    """Tensors whose directions exist at the same time."""

    def __init__(
        self, owned: list[list[Item]], sharing: Sharing, method: polar.Method, elements: int
    ) -> None:
        self.sharing, self._method = sharing, method
        self._owned = [[item.param for item in each] for each in owned]
        self._items = items = [item for each in owned for item in each]
        self._stacks = _stacks(owned[sharing.rank], elements)
        self._members: dict[int, list[int]] = {}
        for item in items:
            self._members.setdefault(item.number, []).append(item.index)
        self._plans: dict[tuple[int, rules.Rule], Plan] = {}

    def step(self, step: Step, state: State, make_plan: MakePlan, run: RunRule) -> None:
        exchange = Exchange(self.sharing, self._owned, self._method.dtype)

        def launch(rule: rules.Rule) -> None:
            for number, members in self._members.items():
                work = step.work[number]
                tensors = work.tensors.select(members)
                directions = [exchange.shards[param] for param in tensors.params]
                if rule is rules.MUON_MOMENTUM:
                    tensors.weights, rounding = directions, "stochastic"
                else:
                    tensors.grads, rounding = directions, work.group["rounding"]
                if (number, rule) not in self._plans:
                    self._plans[number, rule] = make_plan(work, tensors, rounding)
                plan = self._plans[number, rule]
                run(Work(work.group, tensors, plan), rule, _call(rule, work, step))

        launch(rules.MUON_MOMENTUM)
        averages = {
            item.param: state[item.param][ROW_AVERAGES]
            for item in self._items
            if item.forms[0].normalize_rows
        }
        wholes = exchange.collect()
        for form, slots in self._stacks:
            self._orthogonalize(form, slots, wholes, averages, step.applied)
        exchange.distribute(wholes)
        exchange.synchronize(averages)
        launch(rules.MUON_APPLY)

    def _orthogonalize(
        self,
        form: Form,
        slots: list[_Slot],
        wholes: dict[Tensor, Tensor],
        averages: dict[Tensor, Tensor],
        applied: bool | Tensor,
    ) -> None:
        """Replace the slots' directions by their updates."""
        sources = [
            x.item.layout.parts(wholes[x.item.param])[x.part][x.start : x.stop] for x in slots
        ]
        counts = [slot.stop - slot.start for slot in slots]
        shape = (form.inputs, form.outputs) if form.transposed else (form.outputs, form.inputs)

        def like_sources(stack: Tensor) -> list[Tensor]:
            pairs = zip(stack.split_with_sizes(counts), sources, strict=True)
            return [matrices.view_as(source) for matrices, source in pairs]

        stack = sources[0].new_empty(sum(counts), *shape)
        torch._foreach_copy_(like_sources(stack), sources)
        rounds = polar.COEFFICIENTS[form.coefficients]
        stack = polar.orthogonalize(stack, rounds, kernel=self._method.kernel)
        scale = _UPDATE_RMS * max(shape) ** 0.5
        if form.normalize_rows:
            kept = [_averages_of(slot, averages[slot.item.param]) for slot in slots]
            old = torch.cat(kept)
            factors, new = polar.row_factors(stack, old, 1 if form.transposed else 2)
            if isinstance(applied, Tensor):
                new = new.where(applied, old)
            torch._foreach_copy_(kept, new.split_with_sizes(counts))
            stack.mul_((factors * scale).to(stack.dtype))
        else:
            stack.mul_(scale)
        torch._foreach_copy_(sources, like_sources(stack))


def _averages_of(slot: _Slot, averages: Tensor) -> Tensor:
    """They are stored matrix by matrix, and within one, part by part."""
    outputs = [form.outputs for form in slot.item.forms]
    rows = averages.view(slot.item.count, -1)[slot.start : slot.stop]
    return rows.split_with_sizes(outputs, 1)[slot.part]


def _call(rule: rules.Rule, work: Work, step: Step) -> Call:
    group = work.group
    if rule is rules.MUON_MOMENTUM:
        factor, beta = -step.factor if group["maximize"] else step.factor, group["momentum"]
        of_g, of_m = (1 - beta, beta) if group["nesterov"] else (0.0, 1.0)
        # The direction's size does not matter. Halved, it cannot round up to infinity.
        return Call([factor, 0.0, beta, 1 - beta, of_g / 2, of_m / 2], step.skip)
    lr = step.scalars.of(group["lr"])
    keep = 1 - lr * group["weight_decay"]
    return Call([1.0, 0.0, keep, lr, 1.0 if group["cautious_decay"] else keep], step.skip)
