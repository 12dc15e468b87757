# mypy: ignore-errors
"""The two kernels: `advance` counts the step, and `update` decodes, applies a rule and encodes.

A program of `update` takes one tile of one tensor, which it finds through the table of addresses.
All address arithmetic is 64-bit; only offsets within a tile are 32-bit.
"""

import triton
import triton.language as tl

from optlab.optim.fused import rounding, rules, table
from optlab.optim.fused.cuda import codes
from optlab.optim.fused.cuda.rounding import (
    BLOCK,
    FP32,
    GOLDEN,
    NEAREST,
    load,
    load_values,
    mix,
    rms_dither,
    short_dither,
    store,
    store_weights,
)
from optlab.optim.fused.cuda.rules import ADAMW, LION, apply, step_factors

WEIGHTS, GRAD, SIZE = map(tl.constexpr, (table.WEIGHTS, table.GRAD, table.SIZE))
FIRST_CHUNK, KEY, STEP = map(tl.constexpr, (table.FIRST_CHUNK, table.KEY, table.STEP))
CORRECTION, STATE, COLUMNS = map(tl.constexpr, (table.CORRECTION, table.STATE, table.COLUMNS))
POSITIONS, CHANNELS = map(tl.constexpr, (table.POSITIONS, table.CHANNELS))
RMS_STREAM = tl.constexpr(rounding.RMS_STREAM)
MOMENTUM_STREAM = tl.constexpr(rounding.MOMENTUM_STREAM)
FROM_UNIT = tl.constexpr(rules.FROM_UNIT)
#: The overflow flag follows the coefficients.
SKIP = tl.constexpr(rules.COEFFICIENTS)
#: For each tensor: three step factors, the first-step flag, and this step's random key.
OWN = tl.constexpr(5)
RAGGED_ROWS = tl.constexpr(4)
ADVANCE_WIDTH = tl.constexpr(128)


@triton.jit(do_not_specialize=["count"])
def advance(
    rows,
    count,
    owns,
    c,
    values,
    skip,
    log_beta1,
    log_beta2,
    RULE: tl.constexpr,
    MOVES: tl.constexpr,
):
    """Host numbers travel as arguments, so nothing is copied and a CUDA graph can hold them."""
    skipped = tl.full((), 0, tl.int1) if skip is None else tl.load(skip) != 0
    if tl.program_id(0) == 0:
        for i in tl.static_range(SKIP):
            tl.store(c + i, values[i])
        tl.store(c + SKIP, skipped.to(tl.float32))

    index = tl.program_id(0) * ADVANCE_WIDTH + tl.arange(0, ADVANCE_WIDTH)
    mask, row, own = index < count, rows + index * COLUMNS, owns + index * OWN
    counter = tl.load(row + STEP, mask=mask, other=0).to(tl.pointer_type(tl.int64))
    step = tl.load(counter, mask=mask, other=0) + 1
    if MOVES:
        tl.debug_barrier()  # With more threads than rows, several read the same counter.
        # Not `mask & ~skipped`: Triton 3.9's interpreter broadcasts a scalar truth to another type.
        tl.store(counter, step, mask=index < tl.where(skipped, 0, count))
    if RULE == ADAMW:
        factors = step_factors(step, log_beta1, log_beta2)
        for i in tl.static_range(3):
            tl.store(own + i, factors[i], mask=mask)
    tl.store(own + 3, (step == 1).to(tl.float32), mask=mask)
    key = mix(tl.load(row + KEY, mask=mask, other=0).to(tl.uint32) + step.to(tl.uint32) * GOLDEN)
    tl.store(own.to(tl.pointer_type(tl.uint32)) + 4, key, mask=mask)


@triton.jit
def _in_memory(offsets, start, row, which: tl.constexpr):
    """Where row-major `offsets` from `start` lie in channels-last weights (0) or gradients (1)."""
    positions = tl.load(row + POSITIONS).to(tl.int32)
    channels = tl.load(row + CHANNELS + which).to(tl.int32)
    within = ((start % (channels * positions)).to(tl.int32) + offsets) % (channels * positions)
    return offsets - within + within % positions * channels + within // positions


@triton.jit
def _tile(
    row,
    own,
    c,
    start,
    count,
    RULE: tl.constexpr,
    COUPLED: tl.constexpr,
    MOVES: tl.constexpr,
    CODED: tl.constexpr,
    FLOATS: tl.constexpr,
    WEIGHT_TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    MODE: tl.constexpr,
    BITS: tl.constexpr,
    STRIDE: tl.constexpr,
    FILTERS: tl.constexpr,
    ROWS: tl.constexpr,
    WHOLE: tl.constexpr,
):
    blocks = tl.arange(0, ROWS)
    offsets = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    mask, block_mask = offsets < count, blocks * BLOCK < count
    sampled = offsets if STRIDE == 1 else offsets.to(tl.int64) * STRIDE
    weights = tl.load(row + WEIGHTS) + start * STRIDE * (4 if WEIGHT_TYPE == FP32 else 2)
    grad = tl.load(row + GRAD) + start * STRIDE * (4 if GRAD_TYPE == FP32 else 2)
    correction = tl.load(row + CORRECTION) + start * STRIDE
    at_w = _in_memory(offsets, start, row, 0) if FILTERS else sampled
    at_g = _in_memory(offsets, start, row, 1) if FILTERS else sampled
    w = load_values(weights, at_w, correction, sampled, mask, WEIGHT_TYPE, MODE, WHOLE)
    g = load_values(grad, at_g, correction, sampled, mask, GRAD_TYPE, NEAREST, WHOLE)

    # Coded state alternates: codes, then four bytes for each block.
    each = start * BITS // 8 if CODED else start * 4
    per_block = start // BLOCK * 4 if CODED else each
    slot0, slot1 = tl.load(row + STATE) + each, tl.load(row + STATE + 1) + per_block
    slot2, slot3 = tl.load(row + STATE + 2) + each, tl.load(row + STATE + 3) + per_block
    a, b, third = tl.zeros_like(g), tl.zeros_like(g), tl.zeros_like(g)
    if CODED:
        code = codes.load_codes(slot0, count, True, ROWS, BITS, WHOLE)
        scales = load(slot1, tl.float32, blocks, block_mask, False)
        if CODED == 1:
            a = codes.decode_squared(code, scales)
        else:
            a, third = code.to(tl.float32), tl.broadcast_to(scales[:, None], g.shape)
            code = codes.load_codes(slot2, count, False, ROWS, BITS, WHOLE)
            b = codes.decode_rms(code, load(slot3, tl.int32, blocks, block_mask, False))
    if FLOATS >= 1:
        a = load(slot0, tl.float32, offsets, mask, WHOLE)
    if FLOATS >= 2:
        b = load(slot1, tl.float32, offsets, mask, WHOLE)
    if FLOATS >= 3:
        third = load(slot2, tl.float32, offsets, mask, WHOLE)

    g = g * tl.load(c)
    w, a, b, third, first_term, second_term = apply(w, g, a, b, third, c, own, RULE, COUPLED)

    key = tl.load(own.to(tl.pointer_type(tl.uint32)) + 4)
    draws = mix(key + (start // BLOCK).to(tl.uint32) + blocks.to(tl.uint32))
    if MOVES:
        store_weights(weights, at_w, correction, offsets, mask, w, draws, WEIGHT_TYPE, MODE, WHOLE)
    if CODED:
        noise = short_dither(draws * MOMENTUM_STREAM)
        if CODED == 1:
            code, scales = codes.encode_squared(a, g, noise, BITS, RULE == LION)
        else:
            code, scales = codes.encode_linear(a, noise, BITS)
            scales = scales * tl.load(c + FROM_UNIT)
            rms_code, grids = codes.encode_rms(b, rms_dither(draws * RMS_STREAM, BITS), BITS)
        # Many threads read a block's scale and one writes it, so all must have read it first.
        tl.debug_barrier()
        codes.store_codes(slot0, count, code, ROWS, BITS, WHOLE)
        store(slot1, tl.float32, blocks, scales, block_mask, False)
        if CODED == 2:
            codes.store_codes(slot2, count, rms_code, ROWS, BITS, WHOLE)
            store(slot3, tl.int32, blocks, grids, block_mask, False)
    if FLOATS >= 1:
        store(slot0, tl.float32, offsets, a, mask, WHOLE)
    # The rule that leaves the weights alone also only reads its second state, their first values.
    if FLOATS >= 2 and MOVES:
        store(slot1, tl.float32, offsets, b, mask, WHOLE)
    if FLOATS >= 3:
        store(slot2, tl.float32, offsets, third, mask, WHOLE)
    return tl.sum(first_term), tl.sum(second_term)


@triton.jit
def update(
    rows,
    owners,
    owns,
    c,
    sums,
    RULE: tl.constexpr,
    COUPLED: tl.constexpr,
    MOVES: tl.constexpr,
    CODED: tl.constexpr,
    FLOATS: tl.constexpr,
    WEIGHT_TYPE: tl.constexpr,
    GRAD_TYPE: tl.constexpr,
    MODE: tl.constexpr,
    BITS: tl.constexpr,
    STRIDE: tl.constexpr,
    FILTERS: tl.constexpr,
    ROWS: tl.constexpr,
):
    """CODED counts the moments stored as codes, and FLOATS those in fp32.

    With FILTERS, weights and gradients may be channels-last.
    """
    tile = tl.program_id(0).to(tl.int64)
    owner = tl.load(owners + tile)
    row, own = rows + owner * COLUMNS, owns + owner * OWN
    start = (tile - tl.load(row + FIRST_CHUNK)) * (ROWS * BLOCK)
    count = tl.minimum(tl.load(row + SIZE) - start, ROWS * BLOCK).to(tl.int32)
    # Views into a flat buffer, such as DDP's buckets, may start anywhere.
    addresses = tl.load(row + WEIGHTS) | tl.load(row + GRAD) | tl.load(row + CORRECTION)
    for slot in tl.static_range(4):
        addresses = addresses | tl.load(row + STATE + slot)

    first, second = 0.0, 0.0
    if tl.load(c + SKIP) == 0:
        # fmt: off
        if not FILTERS and (count == ROWS * BLOCK) & (addresses % 16 == 0):
            first, second = _tile(
                row, own, c, start, count, RULE, COUPLED, MOVES, CODED, FLOATS,
                WEIGHT_TYPE, GRAD_TYPE, MODE, BITS, STRIDE, FILTERS, ROWS, True,
            )
        else:
            # Masked accesses need a register each. Taken whole, they would halve the occupancy.
            done = 0
            while done < count:
                first_part, second_part = _tile(
                    row, own, c, start + done, count - done, RULE, COUPLED, MOVES, CODED, FLOATS,
                    WEIGHT_TYPE, GRAD_TYPE, MODE, BITS, STRIDE, FILTERS, RAGGED_ROWS, False,
                )
                first, second = first + first_part, second + second_part
                done += RAGGED_ROWS * BLOCK
        # fmt: on
    if sums is not None:
        tl.store(sums + 2 * tile, first)
        tl.store(sums + 2 * tile + 1, second)
