"""A family is one module here, named after its `model_type`, with a function `describe`.

`sagetext.models.families` lists the config options that each implements, and its defaults. A model
that sets any other option goes to the torch runner.
"""

import importlib

from sagetext.engine.tuned.architecture import Architecture, Checkpoint, Config
from sagetext.models.families import FAMILIES, text_config


def describe(config: Config, checkpoint: Checkpoint) -> Architecture:
    stated = text_config(config)
    config = {**FAMILIES[stated["model_type"]].defaults, **stated}
    family = importlib.import_module(f"{__name__}.{config['model_type']}")
    architecture: Architecture = family.describe(config, checkpoint)
    return architecture
