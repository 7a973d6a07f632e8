"""The kinds of processor that the kernels are compiled for, and which of them this one is."""

import ctypes
import os
import sys
from dataclasses import dataclass
from typing import Literal

from llvmlite import binding

from sagetext.contract.errors import SagetextError

VARIABLE = "SAGETEXT_KERNELS"
# Linux's AT_HWCAP and HWCAP_ASIMDDP.
_CAPABILITIES, _DOT_PRODUCT = 16, 1 << 20


@dataclass(frozen=True)
class Processor:
    name: str
    architecture: Literal["x86_64", "aarch64"]
    # LLVM's name for the oldest such core, and the features that it must have.
    model: str
    features: tuple[str, ...]
    # The floats in one vector register.
    lanes: int
    # The rows of a matrix product whose sums fit in the registers at once.
    tile_rows: int
    # The instruction that multiplies and adds 8-bit integers, if there is one.
    byte_dot: Literal["vnni", "sdot"] | None = None


_AVX2 = ("avx2", "fma", "f16c", "bmi2")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
# The fastest first.
PROCESSORS = (
    Processor("avx512-vnni", "x86_64", "x86-64-v4", (*_AVX512, "avx512vnni"), 16, 8, "vnni"),
    Processor("avx512", "x86_64", "x86-64-v4", _AVX512, 16, 8),
    Processor("avx2", "x86_64", "x86-64-v3", _AVX2, 8, 6),
    Processor("sse2", "x86_64", "x86-64", (), 4, 2),
    Processor("neon-dotprod", "aarch64", "generic", ("dotprod",), 4, 8, "sdot"),
    Processor("neon", "aarch64", "generic", (), 4, 8),
)


def of_this_architecture() -> list[Processor]:
    architecture = binding.get_process_triple().partition("-")[0].replace("arm64", "aarch64")
    return [each for each in PROCESSORS if each.architecture == architecture]


def usable() -> list[Processor]:
    present = {name for name, has in binding.get_host_cpu_features().items() if has}
    candidates = of_this_architecture()
    if any(each.byte_dot == "sdot" for each in candidates) and _arm_has_dot_product():
        present.add("dotprod")
    return [each for each in candidates if present.issuperset(each.features)]


def chosen() -> Processor:
    choices = {each.name: each for each in usable()}
    if not choices:
        raise SagetextError("The engine needs an x86-64 or a 64-bit Arm processor.")
    name = os.environ.get(VARIABLE) or next(iter(choices))
    if name not in choices:
        raise SagetextError(
            f"{VARIABLE} is {name!r}. Unset it, or set it to one that this processor can run: "
            f"{', '.join(choices)}."
        )
    return choices[name]


def _arm_has_dot_product() -> bool:
    """LLVM does not report this feature. Every Mac with an Arm processor has it."""
    if sys.platform == "linux":
        return bool(ctypes.CDLL(None).getauxval(_CAPABILITIES) & _DOT_PRODUCT)
    return sys.platform == "darwin"
