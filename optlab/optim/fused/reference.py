"""The plain torch back end: the readable definition, which runs on any device."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from optlab.optim.fused import codes, rounding
from optlab.optim.fused.batch import Batch, Call, Sums
from optlab.optim.fused.format import BLOCK
from optlab.optim.fused.rules import ADAMW, FROM_UNIT, LION, Rule, at_step

# Large tensors are taken a piece at a time, so that temporaries stay small.
PIECE = 512 * BLOCK


def as_blocks(flat: Tensor) -> Tensor:
    return pad(flat, (0, -len(flat) % BLOCK)).view(-1, BLOCK)


def _put(target: Tensor, values: Tensor) -> None:
    target.copy_(values.flatten()[: len(target)])


def cut(rule: Rule, state: Mapping[str, Tensor], bits: int, start: int, end: int) -> list[Tensor]:
    """Views of the state that belongs to elements `start` to `end`, in the rule's order."""
    pers = [1] * 4 if rule.storage == "floats" else [8 // bits, BLOCK] * 2
    slots = zip(rule.slots, pers, strict=False)
    return [state[name].view(-1)[start // per : -(-end // per)] for name, per in slots]


def decode(rule: Rule, stored: list[Tensor], bits: int) -> list[Tensor]:
    """Stored state as fp32 blocks."""
    if rule.storage in ("none", "floats"):
        return [as_blocks(values) for values in stored]
    momentum = as_blocks(codes.unpack(stored[0], bits, signed=True))
    if rule.storage == "momentum":
        return [codes.decode_squared(momentum, stored[1])]
    rms = codes.decode_rms(as_blocks(codes.unpack(stored[2], bits, signed=False)), stored[3])
    return [codes.decode_linear(momentum, stored[1]), rms]


def encode(
    rule: Rule, stored: list[Tensor], s: list[Tensor], bits: int, draws: Tensor, g: Tensor | None
) -> None:
    """Write fp32 blocks into stored state. `g` is this step's gradient, if there was a step."""
    new = s
    if rule.storage in ("momentum", "adam"):
        noise = rounding.short_dither(draws, rounding.MOMENTUM_STREAM)
        if rule.storage == "momentum":
            keep_sign = g == 0 if rule is LION and g is not None else None
            momentum, scales = codes.encode_squared(s[0], bits, noise, keep_sign)
            new = [codes.pack(momentum, bits), scales]
        else:
            rms, grids = codes.encode_rms(s[1], bits, rounding.rms_dither(draws, bits))
            momentum, scales = codes.encode_linear(s[0], bits, noise)
            new = [codes.pack(momentum, bits), scales, codes.pack(rms, bits), grids]
    for target, values in zip(stored, new, strict=True):
        _put(target, values)


class ReferenceLauncher:
    """Runs one rule over one batch, tensor by tensor. It waits for the device."""

    def __init__(self, rule: Rule, batch: Batch) -> None:
        self._rule, self._batch = rule, batch

    def __call__(self, weights: Sequence[Tensor], grads: Sequence[Tensor], call: Call) -> Sums:
        if call.skip is not None and call.skip.item():
            return 0.0, 0.0
        rule, batch = self._rule, self._batch
        stride = batch.kind.stride if rule.sampled else 1
        values = [float(value) for value in call.coefficients]
        coefficients = torch.tensor(values, dtype=torch.float32, device="cpu")
        sums = [0.0, 0.0]
        for w, g, key, state in zip(weights, grads, batch.keys, batch.states, strict=True):
            step = int(state["step"]) + 1
            c = at_step(rule, coefficients, call.betas, step).tolist()
            corrected = batch.kind.rounding == "correction"
            flat = [w, g, state["correction"]] if corrected else [w, g]
            flat = [tensor.view(-1)[::stride] for tensor in flat]
            for start in range(0, len(flat[0]), PIECE):
                end = min(start + PIECE, len(flat[0]))
                blocks = torch.arange(start // BLOCK, -(-end // BLOCK), device=w.device)
                draws = rounding.block_draws(key, step, blocks)
                stored = cut(rule, state, batch.kind.bits, start, end)
                terms = self._update(c, draws, stored, *(tensor[start:end] for tensor in flat))
                for i, term in enumerate(terms):
                    sums[i] += float(term.sum())
            if rule.counts_step:
                state["step"] += 1
        return sums[0], sums[1]

    def _update(
        self,
        c: list[float],
        draws: Tensor,
        stored: list[Tensor],
        weights: Tensor,
        grad: Tensor,
        correction: Tensor | None = None,
    ) -> list[Tensor]:
        rule, kind = self._rule, self._batch.kind
        if rule is ADAMW:  # It applies the scales itself.
            unscaled = [stored[0], torch.ones_like(stored[1]), *stored[2:]]
            s = [*decode(rule, unscaled, kind.bits), stored[1][:, None]]
        else:
            s = decode(rule, stored, kind.bits)
        grad_factor, l2_penalty, *own = c
        w, g = as_blocks(rounding.widen(weights, correction)), as_blocks(grad.float()) * grad_factor
        if rule.coupled:
            g = g + w * l2_penalty
        w, *terms = rule.apply(w, g, s, *own)
        encode(rule, stored, s, kind.bits, draws, g)
        if rule is ADAMW:
            stored[1].mul_(c[FROM_UNIT])
        if rule.moves:
            if weights.dtype != torch.float32:
                noise = rounding.short_dither(draws, rounding.WEIGHT_STREAM)
                w, rest = rounding.narrow(w, weights.dtype, kind.rounding, noise)
                if correction is not None and rest is not None:
                    _put(correction, rest)
            _put(weights, w)
        return terms
