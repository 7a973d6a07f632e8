"""What a comparison found, whether that is within tolerance, and the likely cause if not."""

import os
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any, Self

from sagetext.contract.tasks import EMBEDDING, RERANK, Task

# With fewer tokens than this, one of them can decide the mean.
_ENOUGH_FOR_A_MEAN = 50


@dataclass(frozen=True)
class Tolerance:
    """Each is a difference of log-probabilities. docs/verify.md has the measurements."""

    # How far a chosen token may be behind the reference's choice.
    tie: float
    # For one token, and on average over a run.
    logprob: float
    mean_logprob: float


EXACT = Tolerance(tie=0.001, logprob=0.002, mean_logprob=0.002)
FAST = Tolerance(tie=0.5, logprob=0.5, mean_logprob=0.06)
SMALL = Tolerance(tie=3, logprob=3, mean_logprob=0.4)
# The strictest first.
TOLERANCES = {"exact": EXACT, "fast": FAST, "small": SMALL}
# For the tasks that have no log-probabilities: between vectors, as a share of their length, and
# between a reranker's logits. A distance of 0.14 is a cosine of 0.99.
_OTHER_LIMITS = {
    EMBEDDING: {"exact": 0.0001, "fast": 0.14, "small": 0.14},
    RERANK: {"exact": 0.001, "fast": 1.0, "small": 1.0},
}


def tolerance_for(task: Task, precision: str) -> Tolerance:
    if task not in _OTHER_LIMITS:
        return TOLERANCES[precision]
    limit = _OTHER_LIMITS[task][precision]
    return Tolerance(tie=0, logprob=limit, mean_logprob=limit)


class Cause(StrEnum):
    WEIGHTS = "weights"
    CONFIG = "config"
    TOKENIZER = "tokenizer"
    PERSONA = "persona"
    LAYOUT = "layout"
    DEFAULTS = "defaults"
    PRECISION = "precision"
    UNKNOWN = "unknown"


class Aspect(StrEnum):
    PROMPT = "prompt tokens"
    TEXT = "text"
    LOGPROBS = "log-probabilities"
    LABEL = "label"
    VECTOR = "vectors"
    SCORE = "scores"
    RECORDED = "recorded reply"


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    reason: str


@dataclass(frozen=True)
class Difference:
    """Where a case first went wrong."""

    aspect: Aspect
    # The reference's, or the recording. Then the deployment's.
    expected: str
    got: str
    # Counts tokens from 1, in the prompt or else in the reply. `after` is the text before it.
    token: int | None = None
    after: str = ""
    # None where the numbers differ, and it takes all the cases to say why.
    diagnosis: Diagnosis | None = None

    @classmethod
    def between(cls, aspect: Aspect, expected: str, got: str, diagnosis: Diagnosis | None) -> Self:
        """For two texts whose tokens are not known."""
        alike = os.path.commonprefix([expected, got])  # noqa: RUF071
        return cls(aspect, expected, got, None, alike, diagnosis)


@dataclass
class Result:
    place: str
    text: str
    deployed: str
    local: str | None = None
    compared: list[Aspect] = field(default_factory=list)
    difference: Difference | None = None
    # For each token: how far its log-probability is from the reference's, and how far it was
    # behind the reference's choice.
    errors: list[float] = field(default_factory=list)
    margins: list[float] = field(default_factory=list)
    # The deployment's text has a token that the reference would hardly consider.
    implausible: bool = False

    def as_json(self) -> dict[str, Any]:
        return {
            "place": self.place,
            "input": self.text,
            "passed": self.difference is None,
            "local": self.local,
            "deployed": self.deployed,
            "compared": self.compared,
            "largest_logprob_error": max(self.errors, default=None),
            "difference": self.difference and asdict(self.difference),
        }


@dataclass
class Report:
    url: str
    # None where only recordings were compared.
    model: str | None
    precision: str
    tolerance: Tolerance
    results: list[Result] = field(default_factory=list)
    local_weights: str | None = None
    # A GGUF file is served as it is, whatever the precision setting says.
    gguf: bool = False
    deployed_weights: str | None = None
    deployed_precision: str | None = None
    # None where the deployment passed.
    diagnosis: Diagnosis | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.diagnosis is None

    @property
    def errors(self) -> list[float]:
        return [error for result in self.results for error in result.errors]

    @property
    def mean_error(self) -> float | None:
        return sum(errors) / len(errors) if (errors := self.errors) else None

    @property
    def compared(self) -> list[Aspect]:
        return [one for one in Aspect if any(one in result.compared for result in self.results)]

    @property
    def near_ties(self) -> int:
        margins = (margin for result in self.results for margin in result.margins)
        return sum(0 < margin <= self.tolerance.tie for margin in margins)

    def as_json(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "cause": self.diagnosis and self.diagnosis.cause,
            "reason": self.diagnosis and self.diagnosis.reason,
            "url": self.url,
            "model": self.model,
            "weights": {"local": self.local_weights, "deployed": self.deployed_weights},
            "precision": {"expected": self.precision, "deployed": self.deployed_precision},
            "tolerance": asdict(self.tolerance),
            "compared": self.compared,
            "largest_logprob_error": max(self.errors, default=None),
            "mean_logprob_error": self.mean_error,
            "near_ties": self.near_ties,
            "notes": self.notes,
            "cases": [result.as_json() for result in self.results],
        }


def conclude(report: Report) -> None:
    """Gives the report, and each difference in it, a diagnosis."""
    numeric = _why_numbers_differ(report)
    found = []
    for result in report.results:
        if difference := result.difference:
            diagnosis = difference.diagnosis or numeric
            result.difference = replace(difference, diagnosis=diagnosis)
            found.append((difference.aspect, diagnosis))
    # A recording can only be judged once the deployment itself is right.
    own = [diagnosis for aspect, diagnosis in found if aspect is not Aspect.RECORDED]
    if own:
        report.diagnosis = _commonest(own)
    elif not _mean_is_within(report, report.tolerance.mean_logprob) or _is_too_fast(report):
        report.diagnosis = numeric
    elif found:
        report.diagnosis = _commonest([diagnosis for _, diagnosis in found])
    if report.passed and _same_files(report) is False:
        report.notes.append(
            f"The deployed weights files ({report.deployed_weights}) are not byte for byte yours "
            f"({report.local_weights}): another save of the model, or a change too small to see."
        )


def _commonest(diagnoses: list[Diagnosis]) -> Diagnosis:
    """In a short reply, one fault can happen to look like another."""
    ((cause, _),) = Counter(one.cause for one in diagnoses).most_common(1)
    return next(one for one in diagnoses if one.cause is cause)


def _why_numbers_differ(report: Report) -> Diagnosis:
    same_files, slight = _same_files(report), _is_slight(report)
    deployed = report.deployed_precision
    if _is_too_fast(report) and (same_files is not False or slight):
        return Diagnosis(
            Cause.PRECISION,
            f"The deployment runs {deployed}, where {report.precision} was expected. Deploy with "
            f'precision = "{report.precision}", or accept it with --precision {deployed}.',
        )
    if same_files and report.gguf and deployed == "fast":
        return Diagnosis(
            Cause.PRECISION,
            "The GGUF file is yours, but 8-bit activations change this model more than they do "
            "most. Deploy its F16 or BF16 file, which is served exactly.",
        )
    if same_files and deployed in ("fast", "small"):
        return Diagnosis(
            Cause.PRECISION,
            f"The weights files are yours, but {deployed} changes this model more than it does "
            'most. Deploy with precision = "exact".',
        )
    if same_files and {Aspect.VECTOR, Aspect.SCORE} & set(report.compared):
        return Diagnosis(
            Cause.CONFIG,
            "The weights files are yours, so the deployment probably has another tokenizer, "
            "pooling, prompt or length limit. Deploy again from your folder.",
        )
    if same_files:
        seen = Aspect.PROMPT in report.compared
        return Diagnosis(
            Cause.CONFIG,
            "The weights files are yours, so the deployment probably has another config.json"
            f"{'' if seen else ' or tokenizer'}. Deploy again from your folder.",
        )
    if same_files is False:
        return Diagnosis(
            Cause.WEIGHTS,
            f"The deployment has other weights: {report.deployed_weights}, where yours are "
            f"{report.local_weights}. Check the model setting, and deploy again.",
        )
    if slight and report.precision == "exact":
        return Diagnosis(
            Cause.PRECISION,
            "The differences are as small as those of half-precision or 8-bit weights, though a "
            "very light fine-tune looks the same. To accept them, pass --precision fast.",
        )
    seen = Aspect.PROMPT in report.compared
    return Diagnosis(
        Cause.WEIGHTS,
        "The differences are too large for rounding, so the deployment probably has other weights"
        f"{'' if seen else ', or another tokenizer'}. Check which model it loads.",
    )


def _same_files(report: Report) -> bool | None:
    if report.deployed_weights is None or report.local_weights is None:
        return None
    return report.deployed_weights == report.local_weights


def _is_too_fast(report: Report) -> bool:
    names = list(TOLERANCES)
    return report.deployed_precision in names[names.index(report.precision) + 1 :]


def _is_slight(report: Report) -> bool:
    """Whether the run would have passed as `fast`."""
    return _mean_is_within(report, FAST.mean_logprob) and all(
        not result.implausible
        and max(result.errors, default=0) <= FAST.logprob
        and max(result.margins, default=0) <= FAST.tie
        for result in report.results
    )


def _mean_is_within(report: Report, limit: float) -> bool:
    return len(report.errors) < _ENOUGH_FOR_A_MEAN or (report.mean_error or 0) <= limit
