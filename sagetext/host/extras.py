"""Optional dependencies."""

import importlib.util

from sagetext.contract.errors import SagetextError

_MODULES = {
    "torch": ("torch", "transformers"),
    "sagemaker": ("sagemaker",),
    "plot": ("matplotlib",),
}


def require_extra(extra: str, purpose: str) -> None:
    """Raise an error with the install command, unless the extra is installed."""
    missing = [name for name in _MODULES[extra] if importlib.util.find_spec(name) is None]
    if missing:
        raise SagetextError(
            f"{purpose} needs {' and '.join(missing)}. "
            f'In your clone of sagetext, run: pip install ".[{extra}]"'
        )
