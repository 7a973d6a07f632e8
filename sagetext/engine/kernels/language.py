"""The functions, loops and branches that kernels are written with.

A kernel's Python runs once, when it is compiled, and emits instructions as it goes. So Python's own
`if` and `range` choose and unroll code, while `when` and `span` are branches and loops in the
result. LLVM vectorizes plain loops. Only the matrix products spell out their vectors.
"""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Annotated, Any, get_args, get_type_hints

from llvmlite import ir

from sagetext.engine.kernels.values import (
    F32,
    I8,
    I32,
    I64,
    POINTER,
    VOID,
    Emitting,
    Matrix,
    Operand,
    Pointer,
    Value,
    Variable,
    as_type,
)

# The types of a kernel's parameters. It may also take a Matrix, and a Literal of strings: each
# string gets its own compiled function.
Int = Annotated[Value, I64]
Float = Annotated[Value, F32]
Ints = Annotated[Pointer, I64]
Floats = Annotated[Pointer, F32]
Bytes = Annotated[Pointer, I8]


class Kernel:
    """A decorator that makes a compiled function. Calling it from another kernel emits a call."""

    def __init__(self, body: Callable[..., None]) -> None:
        self._body = body
        hints = get_type_hints(body, include_extras=True)
        del hints["return"]
        # A Literal can only be the first parameter.
        first = get_args(next(iter(hints.values())))
        self.variants: tuple[str, ...] = first if first and isinstance(first[0], str) else ("",)
        self.parameters = dict(itertools.islice(hints.items(), bool(self.variants[0]), None))
        # A Matrix is passed as its address and its stride.
        self.machine_types = [part for hint in self.parameters.values() for part in _parts(hint)]

    def name(self, variant: str = "") -> str:
        return f"sagetext_{self._body.__name__}_{variant}"

    def __call__(self, *arguments: Operand | Pointer | Matrix | str) -> None:
        variant = str(arguments[0]) if self.variants[0] else ""
        raws: list[Any] = []
        for hint, given in zip(self.parameters.values(), arguments[bool(variant) :], strict=True):
            assert not isinstance(given, str)
            if isinstance(given, Matrix):
                raws += given.start.raw, given.stride.raw
            else:
                raws.append(
                    (given if isinstance(given, Pointer) else as_type(given, *_parts(hint))).raw
                )
        builder = Emitting.builder
        builder.call(self.define(builder.module, variant), raws)

    def define(self, module: Any, variant: str = "") -> Any:
        if self.name(variant) not in module.globals:
            with function(module, self.name(variant), self.machine_types) as raws:
                arguments = [_wrap(hint, raws) for hint in self.parameters.values()]
                self._body(*([variant] if variant else []), *arguments)
        return module.globals[self.name(variant)]


@contextmanager
def function(module: Any, name: str, types: list[Any]) -> Iterator[Iterator[Any]]:
    """Emits into a new function, and gives its arguments."""
    defined = ir.Function(module, ir.FunctionType(VOID, types), name)
    defined.attributes.add("noinline")
    defined.attributes.add("nounwind")
    outer = getattr(Emitting, "builder", None)
    entry, start = defined.append_basic_block(), defined.append_basic_block()
    ir.IRBuilder(entry).branch(start)
    Emitting.builder = ir.IRBuilder(start)
    yield iter(defined.args)
    Emitting.builder.ret_void()
    Emitting.builder = outer


def when(condition: Value) -> AbstractContextManager[Any]:
    branch: AbstractContextManager[Any] = Emitting.builder.if_then(condition.raw)
    return branch


@contextmanager
def as_long_as(
    condition: Callable[[], Value], *, plain: bool = True, interleave: int = 1
) -> Iterator[None]:
    """A `while` loop. LLVM vectorizes it unless it is `plain`, with `interleave` vectors a turn."""
    builder = Emitting.builder
    test, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    builder.cbranch(condition().raw, body, after)
    builder.position_at_end(body)
    yield
    back = builder.branch(test)
    hints = [
        ["llvm.loop.unroll.disable"],
        ["llvm.loop.vectorize.width", I32(1 if plain else Emitting.processor.lanes)],
        ["llvm.loop.interleave.count", I32(interleave)],
    ]
    module = builder.module
    identity = module.add_metadata([str(len(module.metadata))])
    identity.operands = (identity, *map(module.add_metadata, hints))
    back.set_metadata("llvm.loop", identity)
    builder.position_at_end(after)


def span(
    start: Operand, stop: Operand, step: Operand = 1, *, plain: bool = False, interleave: int = 1
) -> Iterator[Value]:
    """`for i in span(...)` is a loop in the kernel, as `range` is in Python."""
    index = Variable(start, I64)
    with as_long_as(lambda: index < stop, plain=plain, interleave=interleave):
        yield Value(index.raw)
        index += step


def tiles(start: Operand, stop: Value, size: int) -> Iterator[tuple[Value, int]]:
    """A loop over runs of `size` items, and then over the rest one by one. Gives each run."""
    whole = stop - (stop - start) % size
    for first in span(start, whole, size, plain=True):
        yield first, size
    if size > 1:
        for first in span(whole, stop, plain=True):
            yield first, 1


def share_bounds(count: Value, task: Value, tasks: Value) -> tuple[Value, Value]:
    """Where this task's part of `count` items starts and stops."""
    return count * task // tasks, count * (task + 1) // tasks


def share(count: Value, task: Value, tasks: Value) -> Iterator[Value]:
    """A loop over this task's part of `count` items."""
    return span(*share_bounds(count, task, tasks), plain=True)


def _parts(hint: Any) -> list[Any]:
    if hint is Matrix:
        return [POINTER, I64]
    kind, element = get_args(hint)
    return [POINTER if kind is Pointer else element]


def _wrap(hint: Any, raws: Iterator[Any]) -> Value | Pointer | Matrix:
    if hint is Matrix:
        return Matrix(Pointer(next(raws), F32), Value(next(raws)))
    kind, element = get_args(hint)
    return Pointer(next(raws), element) if kind is Pointer else Value(next(raws))
