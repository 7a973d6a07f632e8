"""What the server asks of a task, and of a model that does not generate."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sagetext.contract.tasks import Task
from sagetext.engine.requests import Precision
from sagetext.server.options import ServerOptions

if TYPE_CHECKING:
    from sagetext.engine.engine import Engine
    from sagetext.models.folder import ModelFiles

Progress = Callable[[str], None]


class OutputTensor(NamedTuple):
    """How KServe gives one member of a prediction."""

    datatype: str
    # None is the model's own name.
    name: str | None = None


class Predictor:
    """A model that gives one prediction for each input.

    Any thread may tokenize. One at a time may run it, on inputs from any number of requests.
    """

    task: Task
    # The fingerprint of its weights.
    weights: str
    precision: Precision = "exact"
    # The most in one input, with any prompt and the special tokens.
    max_tokens: int
    # About how many tokens make a call short enough for other requests to wait on it.
    slice_tokens: int
    # By the members of a prediction.
    output_tensors: Mapping[str, OutputTensor]

    def close(self) -> None:
        """Ends its threads, if it has any."""


class ServedTask(ABC):
    task: Task
    # An empty file that tells a prepared folder's task, which is otherwise generation.
    mark: str | None = None

    def has_marked(self, folder: Path) -> bool:
        return self.mark is not None and (folder / self.mark).exists()

    @abstractmethod
    def prepare(
        self, files: "ModelFiles", out: Path, options: ServerOptions, progress: Progress | None
    ) -> None:
        """Writes the model into an empty folder, in the form that `load` reads."""

    @abstractmethod
    def prepare_cached(
        self, files: "ModelFiles", options: ServerOptions, progress: Progress
    ) -> Path:
        """A folder on this machine that `load` reads quickly."""

    @abstractmethod
    def load(self, folder: Path, options: ServerOptions) -> "Engine | Predictor":
        """`folder` is a prepared one, or a checkpoint."""
