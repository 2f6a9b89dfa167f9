"""The limit on a row's active codes."""

import triton
import triton.language as tl

from lrs_kernels.shared import FRESH, Buffers, read_modes


@triton.jit
def _can_narrow(low: tl.tensor, high: tl.tensor, count: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    middle = (low + high) * 0.5
    return tl.max(((count > COUNT) & (low < middle) & (middle < high)).to(tl.int32)) > 0


@triton.jit
def _keep_largest(codes: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Of each row's codes that are not 0, the `COUNT` largest; in a tie, the first.

    Bisects for a value that exactly `COUNT` of them reach, which is less work than sorting them.
    """
    ranked = tl.where(codes != 0, codes, float("-inf"))
    high = 2 * tl.max(tl.abs(codes), 1, keep_dims=True)
    low, count = -high, tl.sum((codes != 0).to(tl.int32), 1, keep_dims=True)
    while _can_narrow(low, high, count, COUNT):
        for _ in tl.static_range(4):  # between two tests, which make every warp wait
            middle = (low + high) * 0.5
            reached = tl.sum((ranked >= middle).to(tl.int32), 1, keep_dims=True)
            low, high = tl.where(reached >= COUNT, middle, low), tl.where(reached >= COUNT, high, middle)
            count = tl.where(reached >= COUNT, reached, count)
    latents = tl.arange(0, codes.shape[1])[None, :]
    while tl.max(count) > COUNT:  # a tie at `low`
        last = tl.max(tl.where((ranked == low) & (count > COUNT), latents, -1), 1, keep_dims=True)
        ranked = tl.where(latents == last, float("-inf"), ranked)
        count -= 1
    return tl.where(ranked >= low, ranked, 0.0)


@triton.jit(noinline=True)
def limit_codes(at: Buffers, row_count: int, NET: tl.constexpr) -> None:
    rows, _, active = read_modes(at, tl.program_id(0), row_count)
    places = at.codes + rows * NET.latents + tl.arange(0, NET.latents)[None, :]
    tl.store(places, _keep_largest(tl.load(places, active, 0.0, cache_modifier=FRESH), NET.most_active), active)
