"""Runs a program of kernel calls on several threads, without going back to Python.

A program is a list of stages, and each stage has the same number of tasks. A thread takes the next
task by its ticket, and starts it once every task of the earlier stages is done. No task belongs to
a thread, so one that is asleep or has lost its core holds nobody up.
"""

from typing import Any

from llvmlite import ir

from sagetext.engine.kernels.language import Int, Ints, Kernel, as_long_as, function, span, when
from sagetext.engine.kernels.products import AHEAD, CACHE_LINE, prefetch_lines
from sagetext.engine.kernels.values import (
    I32,
    I64,
    POINTER,
    VOID,
    Emitting,
    Pointer,
    Value,
    Variable,
    as_type,
    call,
)

# The words that the threads share. The counters only ever rise, and each has a cache line.
NEXT_TICKET, DONE, END_TICKET = 0, 16, 32
FIRST_TICKET, STAGES, TASKS, YIELD = range(33, 37)
SHARED_WORDS = 48
# A stage is the address of its first call and their number, and then the address and the number of
# the panels that its product reads, and a panel's size.
STAGE_WORDS = 5
# A call is the address of its function, and then its arguments.
CALL_WORDS = 24

# A waiting thread offers its core to another this often.
_SPINS_BETWEEN_YIELDS = 256
# The most that a waiting thread prefetches of the weights that it is about to read.
_HEAD_START = 32768


@Kernel
def run_program(shared: Ints, stages: Int, count: Int, tasks: Int) -> None:
    first = shared[END_TICKET]
    shared[FIRST_TICKET], shared[STAGES], shared[TASKS] = first, stages, tasks
    end = first + count * tasks
    Emitting.builder.atomic_rmw("xchg", (shared + END_TICKET).raw, end.raw, "release")
    take_tasks(shared, 0)
    spins = Variable(0)
    with as_long_as(lambda: _acquire(shared + DONE) < end):
        _relax(shared, spins)


@Kernel
def take_tasks(shared: Ints, patience: Int) -> None:
    """Returns once it has found no task for `patience` spins."""
    builder, idle = Emitting.builder, Variable(0)
    with as_long_as(lambda: idle <= patience):
        ticket = _acquire(shared + NEXT_TICKET)
        available = ticket < _acquire(shared + END_TICKET)
        with when(available):
            swap = builder.cmpxchg(
                (shared + NEXT_TICKET).raw, ticket.raw, (ticket + 1).raw, "acq_rel", "acquire"
            )
            with when(Value(builder.extract_value(swap, 1))):
                _run_task(shared, ticket)
                idle.set(0)
        with when(available ^ 1):
            _relax(shared, idle)


def define_caller(module: Any, kernel: Kernel, variant: str) -> None:
    """Defines the function that a program calls: it unpacks the words of a call for the kernel."""
    with function(module, caller_name(kernel, variant), [I64, I64, POINTER]) as raws:
        task, tasks, words = raws
        arguments = [
            (Pointer(words, I64) + n).view(type_)[0].raw
            for n, type_ in enumerate(kernel.machine_types[2:])
        ]
        Emitting.builder.call(kernel.define(module, variant), [task, tasks, *arguments])


def caller_name(kernel: Kernel, variant: str) -> str:
    return f"{kernel.name(variant)}_caller"


def _run_task(shared: Pointer, ticket: Value) -> None:
    tasks, number = shared[TASKS], ticket - shared[FIRST_TICKET]
    task = number % tasks
    stage = (shared + STAGES).follow(I64) + number // tasks * STAGE_WORDS
    weights = (stage + 2).follow() + stage[3] * task // tasks * stage[4]
    fetched, spins = Variable(0), Variable(0)
    with as_long_as(lambda: _acquire(shared + DONE) < ticket - task):
        with when((fetched < _HEAD_START) & (stage[3] > 0)):
            prefetch_lines(weights + fetched, 8 * CACHE_LINE)
            fetched += 8 * CACHE_LINE
        _relax(shared, spins)
    with when(stage[3] > 0):
        for offset in span(fetched, AHEAD, CACHE_LINE, plain=True):
            (weights + offset).prefetch()
    for n in span(0, stage[1], plain=True):
        words = stage.follow(I64) + n * CALL_WORDS
        _call_address(words[0], task.raw, tasks.raw, (words + 1).raw)
    Emitting.builder.atomic_rmw("add", (shared + DONE).raw, I64(1), "release")


def _acquire(word: Pointer) -> Value:
    return Value(Emitting.builder.load_atomic(word.raw, "acquire", 8, typ=I64))


def _call_address(address: Value, *arguments: Any) -> None:
    signature = ir.FunctionType(VOID, [each.type for each in arguments])
    Emitting.builder.call(Emitting.builder.inttoptr(address.raw, signature.as_pointer()), arguments)


def _relax(shared: Pointer, spins: Variable) -> None:
    spins += 1
    if Emitting.processor.architecture == "x86_64":
        call("llvm.x86.sse2.pause", VOID)
    else:
        call("llvm.aarch64.isb", VOID, as_type(15, I32))
    with when((spins % _SPINS_BETWEEN_YIELDS).equals(0)):
        _call_address(shared[YIELD])
