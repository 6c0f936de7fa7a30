"""This module lists the GPUs that `--gpu` accepts, with the properties that vLLM looks at."""

from typing import NamedTuple

_GIB = 2**30


class Gpu(NamedTuple):
    name: str
    capability: tuple[int, int]
    memory: int  # The memory also decides vLLM's default batch limits.
    multiprocessors: int


GPUS = {
    "A100": Gpu("NVIDIA A100", (8, 0), 80 * _GIB, 108),
    "L40S": Gpu("NVIDIA L40S", (8, 9), 45 * _GIB, 142),
    "H100": Gpu("NVIDIA H100", (9, 0), 80 * _GIB, 132),
    "H200": Gpu("NVIDIA H200", (9, 0), 140 * _GIB, 132),
    "B200": Gpu("NVIDIA B200", (10, 0), 179 * _GIB, 148),
}
