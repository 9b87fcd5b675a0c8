"""The peak rates of dense matrix products that NVIDIA's data sheets give."""

import re
from typing import NamedTuple


class Peak(NamedTuple):
    """In TFLOP/s."""

    bf16: float
    tf32: float
    fp32: float


# By the words that a device's name must have. The first match counts.
_PEAKS = {
    "A100": Peak(312, 156, 19.5),
    "A800": Peak(312, 156, 19.5),
    "L40S": Peak(362, 183, 91.6),
    "H100 PCIe": Peak(756, 378, 51),
    "H100 NVL": Peak(835, 417, 60),
    "H100": Peak(989, 494, 67),
    "H200 NVL": Peak(835, 417, 60),
    "H200": Peak(989, 494, 67),
    "GH200": Peak(989, 494, 67),
    "B200": Peak(2250, 1100, 75),
}


def peak_tflops(model: str, bf16: bool, tf32: bool) -> float | None:
    """Of a device as `Device.model` names it. None if it is unknown, or only a slice of a GPU."""
    words = set(re.findall(r"\w+", model))
    peak = next((peak for name, peak in _PEAKS.items() if words.issuperset(name.split())), None)
    if peak is None or "MIG" in words:
        return None
    if bf16:
        return peak.bf16
    return peak.tf32 if tf32 else peak.fp32
