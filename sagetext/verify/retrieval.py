"""Compares an embedder's vectors, or a reranker's scores, with those of sentence-transformers."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sentence_transformers import CrossEncoder, SentenceTransformer

from sagetext.engine.torch.model import loading
from sagetext.models.folder import ModelFiles
from sagetext.verify.cases import Case
from sagetext.verify.remote import Remote
from sagetext.verify.report import Aspect, Cause, Diagnosis, Difference, Result, Tolerance

_LOADING: dict[str, Any] = {"device": "cpu", "local_files_only": True, "trust_remote_code": False}
_OTHER_WIDTH = Diagnosis(
    Cause.CONFIG,
    "The deployment's vectors have another number of dimensions. Check the model setting, and "
    "that its folder has modules.json.",
)
# A text is relevant to itself and not to this, so each case has a high score and a low one.
_UNRELATED = "Fold the egg whites into the batter, and bake it for twenty minutes."
# Past this, a sigmoid no longer shows its logit.
_LARGEST_LOGIT = 25.0


class _Check:
    _kind: Any

    def __init__(
        self, files: ModelFiles, remote: Remote, tolerance: Tolerance, max_tokens: int | None
    ) -> None:
        self._folder, self._remote, self._tolerance = files.folder, remote, tolerance
        with loading(files.folder):
            self._model = self._kind(
                str(files.folder), model_kwargs={"dtype": torch.float32}, **_LOADING
            )
        if max_tokens:
            self._model.max_seq_length = min(self._model.max_seq_length, max_tokens)


class EmbeddingCheck(_Check):
    """The error is the distance between two vectors, as a share of the reference's length."""

    _kind = SentenceTransformer

    def __call__(self, case: Case) -> Result:
        prompts = [None, *(name for name, text in self._model.prompts.items() if text)]
        normalizes = type(self._model[-1]).__name__ == "Normalize"
        result = Result(case.place, case.text, "", compared=[Aspect.VECTOR])
        for prompt in prompts:
            deployed = np.array(self._remote.embed(case, prompt))
            with loading(self._folder, "run"):
                # It cuts a vector to a saved `truncate_dim` after its own step has normalised it.
                local = self._model.encode(
                    case.text, prompt_name=prompt, normalize_embeddings=normalizes
                )
            result.local, result.deployed = _shown(local), _shown(deployed)
            if deployed.shape != local.shape:
                expected, got = (f"{len(vector)} dimensions" for vector in (local, deployed))
                result.difference = Difference(Aspect.VECTOR, expected, got, diagnosis=_OTHER_WIDTH)
                break
            result.errors.append(float(np.linalg.norm(deployed - local) / np.linalg.norm(local)))
            if not result.errors[-1] <= self._tolerance.logprob:
                result.difference = Difference(Aspect.VECTOR, result.local, result.deployed)
                break
        return result


class RerankCheck(_Check):
    """Logits are compared as well as scores, since a sigmoid hides a difference near 0 and 1."""

    _kind = CrossEncoder

    def __call__(self, case: Case) -> Result:
        documents = [case.text, _UNRELATED]
        sigmoids, scores = map(np.array, self._remote.rerank(case, documents))
        pairs = [(case.text, document) for document in documents]
        with loading(self._folder, "run"):
            logits = self._model.predict(pairs, activation_fn=torch.nn.Identity())
            local = self._model.activation_fn(torch.as_tensor(logits)).numpy()
        with np.errstate(divide="ignore"):
            recovered = np.log(sigmoids) - np.log1p(-sigmoids)
        gaps = np.subtract(*np.clip([recovered, logits], -_LARGEST_LOGIT, _LARGEST_LOGIT))
        result = Result(case.place, case.text, _shown(scores), _shown(local), [Aspect.SCORE])
        result.errors = np.maximum(abs(gaps), abs(scores - local)).tolist()
        if not all(error <= self._tolerance.logprob for error in result.errors):
            result.difference = Difference(Aspect.SCORE, _shown(local), _shown(scores))
        return result


def _shown(values: NDArray[Any]) -> str:
    return ", ".join(f"{value:.6g}" for value in values[:4]) + (", ..." if len(values) > 4 else "")
