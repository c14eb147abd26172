"""Teaches Numba the functions of lane_kernels.py, as LLVM vector instructions. LLVM fits them to the processor."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import lower_builtin, models, register_model, type_callable

from rowmill.knn import lane_kernels as lanes

_BIT, _SHORT, _INT, _LONG = ir.IntType(1), ir.IntType(16), ir.IntType(32), ir.IntType(64)
_FEATURES = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
_TILE_WIDTH = 64 if "+avx512f" in _FEATURES else lanes.STRIP


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.width))


class _Call:
    """One call that is being compiled."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.context, self.builder, self.types, self.values = context, builder, signature.args, values
        self.returns = signature.return_type

    def argument(self, place: int, wanted: Any) -> Any:
        """Converts the argument. A number goes into every lane of a vector."""
        if isinstance(wanted, Vector) and not isinstance(self.types[place], Vector):
            return self.spread(self.argument(place, wanted.dtype), wanted.width)
        return self.context.cast(self.builder, self.values[place], self.types[place], wanted)

    def spread(self, value: Any, width: int) -> Any:
        single = self.builder.insert_element(ir.VectorType(value.type, 1)(None), value, _INT(0))
        return self.builder.shuffle_vector(single, single, ir.VectorType(_INT, width)(None))

    def pick(self, vector: Any, places: range) -> Any:
        return self.builder.shuffle_vector(vector, vector, ir.VectorType(_INT, len(places))(list(places)))

    def join(self, parts: list[Any]) -> Any:
        while len(parts) > 1:
            both = _lane_numbers(2 * parts[0].type.count)
            parts = [self.builder.shuffle_vector(a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def array(self) -> Any:
        return self.context.make_array(self.types[0])(self.context, self.builder, self.values[0])

    def address(self, offset: Any = None, of: Any = None) -> Any:
        """A place in the first argument, by default at the offset that the second gives."""
        pointer = self.builder.gep(self.array().data, [self.argument(1, types.int64) if offset is None else offset])
        return pointer if of is None else self.builder.bitcast(pointer, of.as_pointer())

    def load(self, width: int, offset: Any = None) -> Any:
        vector = self.context.get_value_type(Vector(self.types[0].dtype, width))
        return self.builder.load(self.address(offset, vector), align=1)

    def intrinsic(self, name: str, returns: Any, *arguments: Any) -> Any:
        signature = ir.FunctionType(returns, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, signature, name), arguments)

    def on_lanes(self, name: str) -> Any:
        """Calls a floating-point intrinsic whose arguments and result are of one type."""
        arguments = [self.argument(place, self.returns) for place in range(len(self.values))]
        suffix = f"v{self.returns.width}f{self.returns.dtype.bitwidth}"
        return self.intrinsic(f"llvm.{name}.{suffix}", arguments[0].type, *arguments)


def _lowers(function: Any, result_type: Callable[..., Any], *patterns: tuple[Any, ...]) -> Callable[[Any], Any]:
    def register(emit: Callable[[_Call], Any]) -> Callable[[_Call], Any]:
        def lower(context: Any, *call: Any) -> Any:
            value = emit(_Call(context, *call))
            return context.get_dummy_value() if value is None else value

        type_callable(function)(lambda context: result_type)
        for pattern in patterns or [(types.VarArg(types.Any),)]:
            lower_builtin(function, *pattern)(lower)
        return emit

    return register


def _vector_among(a: Any, b: Any) -> Any:
    return next((given for given in (a, b) if isinstance(given, Vector)), None)


def _lower_arithmetic(instruction: str, *operators: Any) -> None:
    def emit(call: _Call) -> Any:
        return getattr(call.builder, instruction)(call.argument(0, call.returns), call.argument(1, call.returns))

    for function in operators:
        _lowers(function, _vector_among, (Vector, Vector), (Vector, types.Number), (types.Number, Vector))(emit)


def _lower_choice(function: Any, comparison: str) -> None:
    @_lowers(function, _vector_among)
    def emit(call: _Call) -> Any:
        a, b = call.argument(0, call.returns), call.argument(1, call.returns)
        return call.builder.select(call.builder.fcmp_ordered(comparison, a, b), a, b)


_lower_arithmetic("fadd", operator.add, operator.iadd)
_lower_arithmetic("fsub", operator.sub)
_lower_arithmetic("fmul", operator.mul)
_lower_arithmetic("fdiv", operator.truediv)
_lower_choice(lanes.least, "<")
_lower_choice(lanes.greatest, ">")
_lowers(abs, lambda a: _vector_among(a, a), (Vector,))(lambda call: call.on_lanes("fabs"))
_lowers(lanes.root, lambda a: a)(lambda call: call.on_lanes("sqrt"))
_lowers(lanes.multiply_add, lambda a, b, c: c)(lambda call: call.on_lanes("fmuladd"))
_lowers(lanes.zeros, lambda like: like)(lambda call: call.values[0].type(None))
_lowers(lanes.element, lambda array, offset: array.dtype)(lambda call: call.builder.load(call.address()))
_lowers(lanes.tile_width, lambda: types.int64)(lambda call: _LONG(_TILE_WIDTH))


@_lowers(lanes.load, lambda a, offset, n: Vector(a.dtype, n.literal_value) if isinstance(n, types.Literal) else None)
def _load(call: _Call) -> Any:
    return call.load(call.returns.width)


@_lowers(lanes.load_tile, lambda strips, offset, stride: Vector(strips.dtype, _TILE_WIDTH))
def _load_tile(call: _Call) -> Any:
    builder, offset, stride = call.builder, call.argument(1, types.int64), call.argument(2, types.int64)
    offsets = [builder.add(offset, builder.mul(stride, _LONG(strip))) for strip in range(_TILE_WIDTH // lanes.STRIP)]
    return call.join([call.load(lanes.STRIP, at) for at in offsets])


@_lowers(lanes.store, lambda array, offset, vector: types.none if array.dtype == vector.dtype else None)
def _store(call: _Call) -> None:
    call.builder.store(call.values[2], call.address(of=call.values[2].type), align=1)


@_lowers(lanes.put, lambda array, offset, value: types.none)
def _put(call: _Call) -> None:
    call.builder.store(call.argument(2, call.types[0].dtype), call.address())


@_lowers(lanes.put_pair, lambda array, offset, first, second: types.none)
def _put_pair(call: _Call) -> None:
    for half in range(2):
        call.builder.store(
            call.argument(2 + half, types.int16), call.builder.gep(call.address(of=_SHORT), [_INT(half)])
        )


@_lowers(lanes.multiply_add_pairs, lambda a, b, c: c)
def _multiply_add_pairs(call: _Call) -> Any:
    builder, width = call.builder, call.returns.width
    a, b = (builder.bitcast(call.argument(place, call.returns), ir.VectorType(_SHORT, 2 * width)) for place in (0, 1))
    if "+avx512bw" in _FEATURES or "+avx2" in _FEATURES:  # LLVM does not always find this instruction by itself.
        name, step = ("avx512.pmaddw.d.512", 32) if "+avx512bw" in _FEATURES else ("avx2.pmadd.wd", 16)
        registers = [[call.pick(side, range(at, at + step)) for side in (a, b)] for at in range(0, 2 * width, step)]
        sums = call.join([call.intrinsic(f"llvm.x86.{name}", ir.VectorType(_INT, step // 2), *r) for r in registers])
    else:
        products = builder.mul(*(builder.sext(side, ir.VectorType(_INT, 2 * width)) for side in (a, b)))
        sums = builder.add(*(call.pick(products, range(half, 2 * width, 2)) for half in (0, 1)))
    return builder.bitcast(builder.add(builder.bitcast(call.values[2], sums.type), sums), call.values[2].type)


@_lowers(lanes.from_whole, lambda vector: vector)
def _from_whole(call: _Call) -> Any:
    whole = call.builder.bitcast(call.values[0], ir.VectorType(_INT, call.returns.width))
    return call.builder.sitofp(whole, call.values[0].type)


@_lowers(lanes.gather, lambda points, rows, axis: Vector(types.float64, rows.width))
def _gather(call: _Call) -> Any:
    builder, width = call.builder, call.returns.width
    dimensions, axis = builder.extract_value(call.array().shape, 1), call.argument(2, types.int64)
    gathered = call.context.get_value_type(Vector(call.types[0].dtype, width))(None)
    for lane in map(_INT, range(width)):  # Single loads: the gather instruction is slower on many processors.
        row = builder.sext(builder.extract_element(call.values[1], lane), _LONG)
        value = builder.load(call.address(builder.add(builder.mul(row, dimensions), axis)))
        gathered = builder.insert_element(gathered, value, lane)
    if call.types[0].dtype == types.float64:
        return gathered
    return builder.fpext(gathered, ir.VectorType(ir.DoubleType(), width))


@_lowers(lanes.prefetch, lambda array, offset: types.none)
def _prefetch(call: _Call) -> None:
    read, every_cache, data = _INT(0), _INT(3), _INT(1)
    call.intrinsic("llvm.prefetch.p0", ir.VoidType(), call.address(of=ir.IntType(8)), read, every_cache, data)


@_lowers(lanes.mask_at_most, lambda vector, bound: types.int64)
def _mask_at_most(call: _Call) -> Any:
    bits = call.builder.fcmp_ordered("<=", call.values[0], call.argument(1, call.types[0]))
    return call.builder.zext(call.builder.bitcast(bits, ir.IntType(call.types[0].width)), _LONG)


@_lowers(lanes.count_above, lambda counts, vector, value: counts)
def _count_above(call: _Call) -> Any:
    above = call.builder.icmp_signed(">", call.values[1], call.argument(2, call.types[1]))
    return call.builder.add(call.values[0], call.builder.zext(above, call.values[0].type))


@_lowers(lanes.rough_tags, lambda keys, first: Vector(types.int32, keys.width))
def _rough_tags(call: _Call) -> Any:
    builder, width = call.builder, call.returns.width
    tags = ir.VectorType(_INT, width)
    bits = builder.bitcast(builder.fptrunc(call.values[0], ir.VectorType(ir.FloatType(), width)), tags)
    flip = builder.lshr(builder.ashr(bits, tags([31] * width)), tags([1] * width))
    numbers = builder.add(call.argument(1, call.returns), _lane_numbers(width))
    return builder.or_(builder.and_(builder.xor(bits, flip), tags([-64] * width)), numbers)


@_lowers(lanes.highest_bit, lambda mask: types.int64)
def _highest_bit(call: _Call) -> Any:
    return call.builder.sub(_LONG(63), call.builder.ctlz(call.argument(0, types.int64), _BIT(0)))


def _lane_numbers(width: int) -> Any:
    return ir.VectorType(_INT, width)(list(range(width)))
