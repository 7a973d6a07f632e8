"""Turn a text-generation model into a URL in your own AWS account."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

__version__ = "0.1.0"

# Released import paths, and the modules that now hold their names.
MOVED_MODULES = {
    "sagetext.contract.loopback": "sagetext.local.loopback",
    "sagetext.contract.names": "sagetext.lifecycle.names",
    "sagetext.contract.uploads": "sagetext.lifecycle.names",
    "sagetext.infra.api_keys": "sagetext.infra.api.keys",
    "sagetext.infra.log_keeping": "sagetext.infra.logs",
    "sagetext.settings_file": "sagetext.settings.released",
}


class _MovedModuleImporter:
    """An import hook that answers a released path with the very module that replaced it."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED_MODULES[module.__name__])


sys.meta_path.append(_MovedModuleImporter())
