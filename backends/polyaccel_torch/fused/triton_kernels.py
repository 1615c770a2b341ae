"""Triton kernels that measure and scale any number of tensors in one launch each.

Each program serves one row of `chunks`: a tensor's index in `addresses`, an offset and a length.
"""

import torch
import triton
import triton.language as tl

DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


@triton.jit
def _locate(addresses, chunks, DTYPE: tl.constexpr, ALIGNED: tl.constexpr):
    row = chunks + tl.program_id(0) * 3
    tensor = tl.load(addresses + tl.load(row)).to(tl.pointer_type(DTYPE))
    first = tensor + tl.load(row + 1)
    if ALIGNED:  # The compiler cannot know it of a loaded address, and needs it for wide loads.
        first = tl.multiple_of(first, 16)
    return first, tl.load(row + 2).to(tl.int32)


@triton.jit
def _squared(x):
    # No float32 number's square overflows or underflows float64.
    wide = x.to(tl.float32).to(tl.float64)
    return wide * wide


@triton.jit
def sum_squares(
    addresses, chunks, sums, DTYPE: tl.constexpr, ALIGNED: tl.constexpr, BLOCK: tl.constexpr
):
    first, length = _locate(addresses, chunks, DTYPE, ALIGNED)
    block = first + tl.arange(0, BLOCK)
    totals = tl.zeros([BLOCK], tl.float64)
    # Whole blocks go without a mask, which would prevent wide loads.
    while length >= BLOCK:
        totals += _squared(tl.load(block))
        block += BLOCK
        length -= BLOCK
    totals += _squared(tl.load(block, tl.arange(0, BLOCK) < length, 0.0))
    tl.store(sums + tl.program_id(0), tl.sum(totals))


@triton.jit
def clip(
    addresses,
    chunks,
    total,
    norm_out,
    limit,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    norm = tl.sqrt(tl.load(total))
    if tl.program_id(0) == 0:
        tl.store(norm_out, norm.to(tl.float32))
    # Under the limit, or with a NaN or an infinity, no gradient is read or written.
    if (norm > limit) & (norm < float("inf")):
        factor = limit / norm
        # A factor too small for float32 is applied as its square root, twice.
        early = tl.where(factor < 1e-30, tl.sqrt(factor), 1.0).to(tl.float32)
        late = tl.where(factor < 1e-30, tl.sqrt(factor), factor).to(tl.float32)
        first, length = _locate(addresses, chunks, DTYPE, ALIGNED)
        block = first + tl.arange(0, BLOCK)
        while length >= BLOCK:
            tl.store(block, (tl.load(block).to(tl.float32) * early * late).to(DTYPE))
            block += BLOCK
            length -= BLOCK
        inside = tl.arange(0, BLOCK) < length
        rest = tl.load(block, inside, 0.0).to(tl.float32)
        tl.store(block, (rest * early * late).to(DTYPE), inside)


def is_interpreted() -> bool:
    """Whether Triton's interpreter runs the kernels. It would follow `addresses` on the host."""
    return not isinstance(clip, triton.JITFunction)
