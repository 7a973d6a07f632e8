"""Numbers, vectors and pointers whose operators emit LLVM instructions instead of computing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

from llvmlite import ir

from sagetext.engine.kernels.processors import Processor

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, POINTER, VOID = ir.HalfType(), ir.FloatType(), ir.PointerType(), ir.VoidType()


class Emitting:
    """Where the next instruction goes. `library` compiles under a lock, so one is enough."""

    builder: Any
    processor: Processor


def vector(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes)


def _element(type_: Any) -> Any:
    return getattr(type_, "element", type_)


def _is_float(type_: Any) -> bool:
    return _element(type_) in (F16, F32)


def _operator(
    on_integers: str, on_floats: str = "", *, reflected: bool = False
) -> Callable[["Value", "Operand"], "Value"]:
    def emit(first: "Value", second: "Operand") -> "Value":
        operands = _alike(first, second)[:: -1 if reflected else 1]
        if _is_float(operands[0].type):
            return Value(getattr(Emitting.builder, on_floats)(*operands, flags=["contract"]))
        return Value(getattr(Emitting.builder, on_integers)(*operands))

    return emit


def _comparison(sign: str) -> Callable[["Value", "Operand"], "Value"]:
    def emit(first: "Value", second: "Operand") -> "Value":
        builder = Emitting.builder
        compare = builder.fcmp_ordered if _is_float(first.type) else builder.icmp_signed
        return Value(compare(sign, *_alike(first, second)))

    return emit


class Value:
    """A number or a vector. Integers are signed, except that `>>` shifts in zeros."""

    def __init__(self, raw: Any) -> None:
        self._raw, self.type = raw, raw.type

    @property
    def raw(self) -> Any:
        return self._raw

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __mod__ = _operator("sdiv"), _operator("srem")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__, __gt__, __ge__ = (_comparison(sign) for sign in ("<", "<=", ">", ">="))
    equals = _comparison("==")

    def __bool__(self) -> bool:
        raise TypeError("This value is not known until the kernel runs. Use `when` or `where`.")

    def __abs__(self) -> "Value":
        return intrinsic("llvm.fabs", self)

    def to(self, element: Any) -> "Value":
        """Converts each number to another type, or an integer to a wider or a narrower one."""
        if _is_float(element):
            cast = "fpext" if _is_float(self.type) else "sitofp"
        else:
            cast = "sext" if element.width > _element(self.type).width else "trunc"
        lanes = getattr(self.type, "count", None)
        target = vector(element, lanes) if lanes else element
        return Value(getattr(Emitting.builder, cast)(self.raw, target))

    def view(self, element: Any) -> "Value":
        """The same bits, read as another type."""
        if hasattr(self.type, "count"):
            element = vector(element, self.type.count * _size(self.type.element) // _size(element))
        return Value(Emitting.builder.bitcast(self.raw, element))

    def pick(self, lanes: Sequence[int]) -> "Value":
        order = ir.Constant(vector(I32, len(lanes)), list(lanes))
        return Value(Emitting.builder.shuffle_vector(self.raw, self.raw, order))

    def sum_of_lanes(self) -> "Value":
        """Adds the two halves of a vector until one number is left."""
        half = self.type.count // 2
        if not half:
            return Value(Emitting.builder.extract_element(self.raw, I32(0)))
        return (self.pick(range(half)) + self.pick(range(half, 2 * half))).sum_of_lanes()


Operand = Value | int | float


class Variable(Value):
    """A value that a loop or a branch may change."""

    def __init__(self, first: Operand, type_: Any = None) -> None:
        self.type = type_ or (first.type if isinstance(first, Value) else _type_of(first))
        builder = Emitting.builder
        # LLVM keeps a variable in a register only if its place is made in the first block.
        with builder.goto_entry_block():
            self._place = builder.alloca(self.type)
        self.set(first)

    @property
    def raw(self) -> Any:
        return Emitting.builder.load(self._place, typ=self.type)

    def set(self, value: Operand) -> None:
        Emitting.builder.store(as_type(value, self.type).raw, self._place)

    def __iadd__(self, term: Operand) -> Self:
        self.set(self + term)
        return self

    def add_in_any_order(self, term: Value) -> None:
        """LLVM vectorizes a sum of floats only when it may reorder the terms."""
        self.set(Value(Emitting.builder.fadd(self.raw, term.raw, flags=["reassoc", "contract"])))


@dataclass(frozen=True)
class Pointer:
    raw: Any
    element: Any

    def __add__(self, count: Operand) -> "Pointer":
        offset = as_type(count, I64).raw
        return Pointer(
            Emitting.builder.gep(self.raw, [offset], source_etype=self.element), self.element
        )

    def __getitem__(self, index: Operand) -> Value:
        return self._read(index, self.element)

    def __setitem__(self, index: Operand, value: Operand) -> None:
        """A vector fills the places from `index` on."""
        raw = (value if isinstance(value, Value) else as_type(value, self.element)).raw
        Emitting.builder.store(raw, (self + index).raw, align=_size(self.element))

    def load(self, index: Operand, lanes: int) -> Value:
        return self._read(index, vector(self.element, lanes))

    def view(self, element: Any) -> "Pointer":
        return Pointer(self.raw, element)

    def follow(self, element: Any = I8) -> "Pointer":
        """The pointer that is stored here."""
        return Pointer(self.view(POINTER)[0].raw, element)

    def prefetch(self) -> None:
        """Asks for this cache line. Unlike a load, it is harmless at any address."""
        read, keep, data = (as_type(flag, I32) for flag in (0, 3, 1))
        call("llvm.prefetch.p0", VOID, Value(self.raw), read, keep, data)

    def _read(self, index: Operand, type_: Any) -> Value:
        place = (self + index).raw
        return Value(Emitting.builder.load(place, typ=type_, align=_size(self.element)))


@dataclass(frozen=True)
class Matrix:
    """Rows of floats."""

    start: Pointer
    stride: Value

    def __getitem__(self, row: Operand) -> Pointer:
        return self.start + self.stride * row

    def corner(self, row: Operand, column: Operand = 0) -> "Matrix":
        return Matrix(self[row] + column, self.stride)


def as_type(operand: Operand, type_: Any) -> Value:
    """Makes a constant of a Python number, and repeats a scalar in each lane of a vector."""
    if not isinstance(operand, Value):
        return Value(ir.Constant(type_, float(operand) if _is_float(type_) else operand))
    if hasattr(type_, "count") and not hasattr(operand.type, "count"):
        empty = ir.Constant(vector(operand.type, 1), ir.Undefined)
        single = Value(Emitting.builder.insert_element(empty, operand.raw, I32(0)))
        return single.pick([0] * type_.count)
    return operand


def where(condition: Value, if_true: Value, if_false: Operand) -> Value:
    return Value(Emitting.builder.select(condition.raw, *_alike(if_true, if_false)))


def either(condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer:
    chosen = Emitting.builder.select(condition.raw, if_true.raw, if_false.raw)
    return Pointer(chosen, if_true.element)


def smaller(first: Value, second: Operand) -> Value:
    return where(first > second, as_type(second, first.type), first)


def larger(first: Value, second: Operand) -> Value:
    return where(first < second, as_type(second, first.type), first)


def call(name: str, result: Any, *arguments: Value, flags: Sequence[str] = ()) -> Value:
    """Calls one of LLVM's intrinsics by its full name."""
    builder, signature = Emitting.builder, ir.FunctionType(result, [a.type for a in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return Value(builder.call(function, [each.raw for each in arguments], fastmath=flags))


def intrinsic(name: str, first: Value, *others: Value, flags: Sequence[str] = ()) -> Value:
    """Calls an intrinsic whose arguments and result all have the type of `first`."""
    lanes = f"v{first.type.count}" if hasattr(first.type, "count") else ""
    arguments = first, *(as_type(other, first.type) for other in others)
    full_name = f"{name}.{lanes}{_element(first.type).intrinsic_name}"
    return call(full_name, first.type, *arguments, flags=flags)


def _alike(first: Value, second: Operand) -> tuple[Any, Any]:
    type_ = (
        second.type if isinstance(second, Value) and hasattr(second.type, "count") else first.type
    )
    return as_type(first, type_).raw, as_type(second, type_).raw


def _type_of(number: float) -> Any:
    return I64 if isinstance(number, int) else F32


def _size(element: Any) -> int:
    return int({F16: 2, F32: 4, POINTER: 8}.get(element) or element.width // 8)
