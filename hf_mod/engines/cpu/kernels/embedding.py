"""One output's weights, from the format that `model/quantized_layers.py` describes."""

from typing import Any

from numba import float32 as f32

from hf_mod.engines.cpu.kernels.native import flags, floats, inlined
from hf_mod.model.quantized_layers import GROUP_HEADER, PANEL_HEADER, PANEL_OUTPUTS


@inlined
def _code(plane: Any, width: int, lane: int, at: int) -> int:
    """The bits that a plane of this width has for a group's input `at`."""
    per_vector = 32 // width
    byte = plane[(at // per_vector * PANEL_OUTPUTS + lane) * 4 + at % 4]
    return byte >> at % per_vector // 4 * width & (1 << width) - 1


def unpack(panel: int, lane: int, per_input: int, bits: int, group: int, inputs: int, out: int) -> None:
    groups, low, plane_bytes = (inputs + group - 1) // group, 8 if bits == 8 else 4, PANEL_OUTPUTS * group // 8
    input_scales, means, step = floats(per_input, 0), floats(per_input, groups * group), f32((1 << bits) / 256)
    for g in range(groups):
        start = panel + PANEL_HEADER + g * (GROUP_HEADER + plane_bytes * bits)
        scale = f32(flags(start, lane)[0]) * floats(panel, lane)[0]
        zero = f32(flags(start, PANEL_OUTPUTS + lane)[0]) * step
        for at in range(min(group, inputs - g * group)):
            code, i = _code(flags(start, GROUP_HEADER), low, lane, at), g * group + at
            if bits > low:
                code |= _code(flags(start, GROUP_HEADER + plane_bytes * low), bits - low, lane, at) << low
            floats(out, i)[0] = means[i] + (f32(code) - zero) * scale * input_scales[i]
