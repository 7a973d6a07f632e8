"""What synthesis and the build that makes a managed image's artifact agree on."""

from sagetext.contract.errors import SagetextError
from sagetext.models.families import Config, is_encoder_decoder

# The Python of the PyTorch and Triton images, for which an artifact's wheels are chosen.
IMAGE_PYTHON = "3.12"
# Where a build finds a Triton repository of the user's own that was a folder.
REPOSITORY_FOLDER = "inputs/repository"

# From synthesis for a model on this machine, and from the build for any other.
DIALOGUE_REFUSAL = (
    "model: this is a dialogue model, and this backend would leave out its speaker embeddings. "
    "Use the sagetext, torchserve or triton backend."
)


def refuse_encoder_decoder(config: Config) -> None:
    """For the backends that load the weights themselves, and run only causal models."""
    if is_encoder_decoder(config):
        raise SagetextError(
            f"model: this is an encoder-decoder ({config.get('model_type')}), which this backend "
            "cannot serve. Use the sagetext, torchserve or triton backend."
        )
