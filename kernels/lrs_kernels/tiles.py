"""How the step's work is cut into programs. No size depends on the batch, so neither does a row's result."""

from typing import NamedTuple

from lrs_kernels.layout import ACTIVATIONS, LINEAR, LayerLayout, Layout
from lrs_kernels.shared import INTERPRETED

TILE_BYTES = 32768
IEEE_DEPTH = 16
"""An IEEE product holds its whole depth in registers. The interpreter has none, so it takes deep ones."""


class Tiles(NamedTuple):
    span: int
    """of the state, in one part of the encoder's sum"""
    spans: int
    latents: int
    """that an encoding program computes"""
    units: int
    """in one slice of the reward model"""
    slices: int
    """0 for a reward model that cannot be sliced"""
    columns: int
    """of the state, that a decoding program corrects at a time"""
    depth: int
    """the most that one product sums over"""
    layer_depth: int
    layer_width: int


def choose_tiles(layout: Layout, layers: tuple[LayerLayout, ...], weight_bytes: int) -> Tiles:
    is_shallow = weight_bytes == 4 and not INTERPRETED
    can_slice = len(layers) == 2 and layers[0].activation == LINEAR and ACTIVATIONS[layers[1].activation] != "norm"
    span, width = min(layout.padded_hidden, 256), layers[1].width
    across_latents = min(TILE_BYTES // (weight_bytes * layout.latents), 128)
    units = min(across_latents, width & -width)
    depth = 256 if layout.latents <= 256 else 128  # wider codes leave fewer registers for a product
    return Tiles(
        span=span,
        spans=-(-layout.hidden // span),
        latents=min(layout.latents, 64),
        units=units,
        slices=width // units if can_slice else 0,
        columns=min(layout.padded_hidden, across_latents),
        depth=IEEE_DEPTH if is_shallow else depth,
        layer_depth=IEEE_DEPTH if is_shallow else 128,
        layer_width=128,
    )
