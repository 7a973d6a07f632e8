"""What synthesis and the build that makes a managed image's artifact agree on."""

# The Python of the PyTorch and Triton images, for which an artifact's wheels are chosen.
IMAGE_PYTHON = "3.12"
# Where a build finds a Triton repository of the user's own that was a folder.
REPOSITORY_FOLDER = "inputs/repository"

# From synthesis for a model on this machine, and from the build for any other.
DIALOGUE_REFUSAL = (
    "model: this is a dialogue model, and this backend would leave out its speaker embeddings. "
    "Use the sagetext, torchserve or triton backend."
)
