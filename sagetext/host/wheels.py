"""The build of torch that an image or an artifact installs."""

import os

TORCH = "torch==2.13.0"


def torch_cpu_index() -> str:
    """The default build links to gigabytes of CUDA. `TORCH_CPU_INDEX` names a mirror."""
    return os.environ.get("TORCH_CPU_INDEX") or "https://download.pytorch.org/whl/cpu"
