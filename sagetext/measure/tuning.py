"""The search for the settings that give the most throughput within a latency bound."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from sagetext.measure.sweep import Level

# Runs differ by about this much, and a smaller gain is no reason to change the answers or to
# hold more threads and memory.
_WORTHWHILE_GAIN = 1.05


@dataclass(frozen=True)
class Choice:
    """Each field is the setting of the same name."""

    precision: str
    threads: int
    max_batch_size: int


@dataclass(frozen=True)
class Trial:
    choice: Choice
    # With as many callers as the batch holds.
    level: Level

    def meets(self, latency_ms: float) -> bool:
        level = self.level
        answered_all = not (level.failed or level.throttled)
        return answered_all and level.latency_ms is not None and level.latency_ms.p95 <= latency_ms


def search(
    measure: Callable[[Choice], Level],
    *,
    precisions: Sequence[str],
    thread_counts: Sequence[int],
    batch_sizes: Sequence[int],
    latency_ms: float,
) -> Iterator[Trial]:
    for precision in precisions:
        for threads in sorted(thread_counts):
            for batch_size in sorted(batch_sizes):
                choice = Choice(precision, threads, batch_size)
                trial = Trial(choice, measure(choice))
                yield trial
                # A larger batch only makes each caller wait longer.
                if not trial.meets(latency_ms):
                    break


def best(trials: Sequence[Trial], latency_ms: float) -> Trial | None:
    """The least demanding choice that comes close to the fastest one within the bound."""
    passed = [trial for trial in trials if trial.meets(latency_ms)]
    most = max((trial.level.tokens_per_second for trial in passed), default=0)
    close = [trial for trial in passed if trial.level.tokens_per_second * _WORTHWHILE_GAIN >= most]
    return min(close, key=_modesty, default=None)


def default_thread_counts(cores: int) -> list[int]:
    """Decoding is bound by memory, so half of the cores is sometimes as quick as all."""
    return sorted({max(1, cores // 2), cores})


def _modesty(trial: Trial) -> tuple[bool, int, int]:
    choice = trial.choice
    return choice.precision != "exact", choice.max_batch_size, choice.threads
