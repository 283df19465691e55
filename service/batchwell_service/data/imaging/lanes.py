"""Vector arithmetic for kernels, where numba's own vectoriser would give up.

A function under `@inlined` runs once, when a kernel that calls it is compiled, and each operation
on its `Lanes` emits a portable LLVM instruction. Memory is reached by address, without checks.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Union

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

Operand = Union["Lanes", int, float]


def _ir_type(dtype: np.dtype[Any], count: int) -> Any:
    element = ir.FloatType() if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)
    return ir.VectorType(element, count) if count > 1 else element


class Lanes:
    """A number or a vector of them. Integers wrap, and a number is spread over a vector's lanes."""

    def __init__(self, builder: Any, value: Any, dtype: Any) -> None:
        self._builder, self.value, self.dtype = builder, value, np.dtype(dtype)

    def __len__(self) -> int:
        return int(getattr(self.value.type, "count", 1))

    def __add__(self, other: Operand) -> "Lanes":
        return self._combine("fadd" if self.dtype.kind == "f" else "add", other)

    def __sub__(self, other: Operand) -> "Lanes":
        return self._combine("fsub" if self.dtype.kind == "f" else "sub", other)

    def __mul__(self, other: Operand) -> "Lanes":
        return self._combine("fmul" if self.dtype.kind == "f" else "mul", other)

    def __and__(self, other: Operand) -> "Lanes":
        return self._combine("and_", other)

    def __lshift__(self, other: Operand) -> "Lanes":
        return self._combine("shl", other)

    def __rshift__(self, other: Operand) -> "Lanes":
        return self._combine("lshr" if self.dtype.kind == "u" else "ashr", other)

    def __getitem__(self, lanes: int | slice | Sequence[int]) -> "Lanes":
        if isinstance(lanes, int):
            return self._like(self._builder.extract_element(self.value, ir.IntType(32)(lanes)))
        return self._shuffle(self, range(len(self))[lanes] if isinstance(lanes, slice) else lanes)

    def constant(self, values: Sequence[float], dtype: Any = None) -> "Lanes":
        dtype = np.dtype(dtype or self.dtype)
        kind = _ir_type(dtype, len(values))
        return Lanes(self._builder, kind(list(values) if len(values) > 1 else values[0]), dtype)

    def spread(self, count: int) -> "Lanes":
        return joined([self, self])[[0] * count]

    def to(self, dtype: Any) -> "Lanes":
        """Converts as C does: a float is cut towards zero, an integer loses its high bits."""
        old, new = self.dtype, np.dtype(dtype)
        if "f" in (old.kind, new.kind):
            name = "sitofp" if new.kind == "f" else "fptosi"
        else:
            name = "trunc" if new.itemsize < old.itemsize else {"u": "zext", "i": "sext"}[old.kind]
        converted = getattr(self._builder, name)(self.value, _ir_type(new, len(self)))
        return Lanes(self._builder, converted, new)

    def view(self, dtype: Any) -> "Lanes":
        new = np.dtype(dtype)
        kind = _ir_type(new, len(self) * self.dtype.itemsize // new.itemsize)
        return Lanes(self._builder, self._builder.bitcast(self.value, kind), new)

    def to_bytes(self) -> "Lanes":
        """Signed integers, held to 0..255."""
        builder, value = self._builder, self.value
        for sign, bound in (("<", 0), (">", 255)):
            limit = self.constant([bound] * len(self)).value
            value = builder.select(builder.icmp_signed(sign, value, limit), limit, value)
        return self._like(value).to(np.uint8)

    def at_most(self, limit: "Lanes") -> "Lanes":
        """For unsigned integers."""
        builder, bound = self._builder, limit.spread(len(self)).value
        is_over = builder.icmp_unsigned(">", self.value, bound)
        return self._like(builder.select(is_over, bound, self.value))

    def times(
        self, step: Callable[["Lanes", list["Lanes"]], list["Lanes"]], state: list["Lanes"]
    ) -> list["Lanes"]:
        """A loop: state = step(n, state), for each n from 0 up to this number."""
        builder = self._builder
        cells = [cgutils.alloca_once_value(builder, each.value) for each in state]

        def current() -> list[Lanes]:
            return [each._like(builder.load(cell)) for each, cell in zip(state, cells, strict=True)]

        with cgutils.for_range(builder, self.value) as loop:
            for each, cell in zip(step(self._like(loop.index), current()), cells, strict=True):
                builder.store(each.value, cell)
        return current()

    def find(self, number: int) -> "Lanes":
        """The first lane that holds the number, or the count of lanes."""
        return self._first("==", self.constant([number] * len(self)))

    def first_difference(self, other: "Lanes") -> "Lanes":
        """The first lane in which they differ, or the count of lanes."""
        return self._first("!=", other)

    def choose(self, chosen: "Lanes", other: "Lanes") -> "Lanes":
        """`chosen` unless this number is 0. It never becomes a branch, which could be missed."""
        builder = self._builder
        is_set = builder.icmp_unsigned("!=", self.value, self.value.type(0))
        picked = builder.select(is_set, chosen.value, other.value)
        picked.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen._like(picked)

    def expected(self, number: int) -> "Lanes":
        """Itself. A branch on it is laid out, and given registers, for this number."""
        kind = ir.FunctionType(self.value.type, [self.value.type] * 2)
        name = f"llvm.expect.{self.value.type}"
        hint = cgutils.get_or_insert_function(self._builder.module, kind, name)
        return self._like(self._builder.call(hint, [self.value, self.value.type(number)]))

    def byteswap(self) -> "Lanes":
        return self._like(self._builder.bswap(self.value))

    def load(self, dtype: Any, count: int = 1) -> "Lanes":
        """What lies at this address."""
        kind = _ir_type(np.dtype(dtype), count)
        pointer = self._builder.inttoptr(self.value, kind.as_pointer())
        return Lanes(self._builder, self._builder.load(pointer, align=1), dtype)

    def prefetch(self) -> None:
        """A hint, for which any address will do."""
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        hint = cgutils.get_or_insert_function(self._builder.module, kind, "llvm.prefetch.p0")
        # For reading, into every cache, as data.
        self._builder.call(
            hint, [self._builder.inttoptr(self.value, pointer), *map(number, (0, 3, 1))]
        )

    def store(self, lanes: "Lanes") -> None:
        pointer = self._builder.inttoptr(self.value, lanes.value.type.as_pointer())
        self._builder.store(lanes.value, pointer, align=1)

    def _first(self, sign: str, other: "Lanes") -> "Lanes":
        builder = self._builder
        hits = builder.icmp_unsigned(sign, self.value, other.value)
        first = builder.cttz(builder.bitcast(hits, ir.IntType(len(self))), ir.IntType(1)(0))
        return Lanes(builder, first, f"u{len(self) // 8}")

    def _like(self, value: Any) -> "Lanes":
        return Lanes(self._builder, value, self.dtype)

    def _combine(self, name: str, other: Operand) -> "Lanes":
        right = other if isinstance(other, Lanes) else self.constant([other] * len(self))
        left, count = self, max(len(self), len(right))
        left, right = (each if len(each) == count else each.spread(count) for each in (left, right))
        return self._like(getattr(self._builder, name)(left.value, right.value))

    def _shuffle(self, other: "Lanes", lanes: Sequence[int]) -> "Lanes":
        picks = self.constant(lanes, np.int32).value
        return self._like(self._builder.shuffle_vector(self.value, other.value, picks))


def joined(parts: Sequence[Lanes]) -> Lanes:
    """One vector of a power of two of equally long parts."""
    if len(parts) > 2:
        parts = [joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])]
    first, second = parts
    if len(first) > 1:
        return first._shuffle(second, range(2 * len(first)))
    vector = _ir_type(first.dtype, 2)(ir.Undefined)
    for lane, part in enumerate(parts):
        vector = first._builder.insert_element(vector, part.value, ir.IntType(32)(lane))
    return first._like(vector)


def inlined(function: Callable[..., Lanes | None]) -> Any:
    """Makes a function callable from kernels. Numbers go in as int64 or float32, out as int64."""

    def typed(context: Any, *kinds: Any) -> Any:
        are_floats = [isinstance(kind, types.Float) for kind in kinds]

        def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
            dtypes = (np.float32 if is_float else np.int64 for is_float in are_floats)
            result = function(*map(Lanes, [builder] * len(values), values, dtypes))
            return ir.IntType(64)(0) if result is None else result.to(np.int64).value

        return types.int64(*(types.float32 if each else types.int64 for each in are_floats)), emit

    own = inspect.Parameter("context", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    parameters = [own, *inspect.signature(function).parameters.values()]
    typed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return intrinsic(typed)


@inlined
def byte_at(address: Lanes) -> Lanes:
    return address.load(np.uint8)


@inlined
def word_at(address: Lanes) -> Lanes:
    return address.load(np.int64)


@inlined
def short_at(address: Lanes) -> Lanes:
    return address.load(np.uint16)


@inlined
def put_word(address: Lanes, value: Lanes) -> None:
    address.store(value)


@inlined
def put_short(address: Lanes, value: Lanes) -> None:
    address.store(value.to(np.int16))


@inlined
def either(condition: Lanes, chosen: Lanes, other: Lanes) -> Lanes:
    return condition.choose(chosen, other)


@inlined
def rarely(condition: Lanes) -> Lanes:
    return condition.expected(0)
