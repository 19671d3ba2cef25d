"""Python values that are known at compile time, as LLVM constants."""

import enum
from collections import deque
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from rachel.rl.compiler.emitter import READ_ONLY, Emitter, Value, hash_string
from rachel.rl.compiler.errors import UnsupportedError
from rachel.rl.compiler.operations.lists import LIST_HEADER
from rachel.rl.compiler.type_inference import (
    MAPPINGS,
    create_mapping_type,
    get_enum_type,
    get_field_names,
    get_field_values,
    has_string_keys,
)
from rachel.rl.compiler.value_types import (
    BOOL,
    F64,
    FLOAT,
    I1,
    I64,
    INT,
    NONE,
    POINTER,
    STRING,
    ArrayType,
    EnumType,
    ListType,
    NumpyScalarType,
    RecordType,
    StaticType,
    try_unify,
    unify,
)

_MAX_TUPLE_FIELDS = 8  # a longer tuple of one type is indexed in memory


def create_constant(emitter: Emitter, value: object) -> Value:
    value_type = infer_constant_type(emitter, value)
    if emitter.is_dry_run and not isinstance(value, int):
        return emitter.create_zero(value_type)
    return Value(value_type, _emit_constant(emitter, value, value_type))


def infer_constant_type(emitter: Emitter, value: Any) -> types.Type:
    cls = type(value)
    if cls is int and not -(2**63) <= value < 2**63:
        raise UnsupportedError(f"the integer {value} exceeds 64 bits; split it into smaller ones")
    if scalar_type := {bool: BOOL, int: INT, float: FLOAT, str: STRING, type(None): NONE}.get(cls):
        return scalar_type
    if isinstance(value, enum.Enum):
        return get_enum_type(cls)
    if isinstance(value, np.generic) or cls is np.ndarray:
        return ArrayType(value.dtype, value.ndim) if value.ndim else NumpyScalarType(value.dtype)
    if cls is range:
        return RecordType(range, dict.fromkeys(("start", "step", "length"), INT))
    if cls in (tuple, list, deque, set, frozenset):
        items = [infer_constant_type(emitter, item) for item in value]
        if cls is tuple and (len(items) <= _MAX_TUPLE_FIELDS or try_unify(set(items)) is None):
            return types.BaseTuple.from_types(items)
        return ListType(_unify_items(items), cls)
    if cls in MAPPINGS:
        keys, values = ([infer_constant_type(emitter, item) for item in part] for part in (value, value.values()))
        if has_string_keys(value) and len(set(values)) > 1:
            return RecordType(tuple(value), dict(zip(value, values, strict=True)))
        return create_mapping_type(cls, _unify_items(keys), _unify_items(values))
    if get_field_names(cls) is None:
        return StaticType(value)
    declared = emitter.program.registry.get_record_type(cls)
    fields = {name: infer_constant_type(emitter, getattr(value, name)) for name in declared.fields}
    fields = {name: try_unify([declared.fields[name], field]) or field for name, field in fields.items()}
    return RecordType(cls, fields, declared.is_mutable)


def _unify_items(items: list[types.Type]) -> types.Type:
    tuple_lengths = {len(item) for item in items if isinstance(item, types.BaseTuple)}
    return unify([ListType(unify([]), tuple), *items] if len(tuple_lengths) > 1 else items)


def _emit_constant(emitter: Emitter, value: Any, value_type: Any) -> ir.Constant:
    ir_type = emitter.get_ir_type(value_type)
    match value_type:
        case types.Optional():
            return ir_type(None if value is None else [_emit_constant(emitter, value, value_type.type), I1(1)])
        case EnumType():
            return I64(value_type.codes[value_type.members.index(value)])
        case types.BaseTuple():
            return ir_type([_emit_constant(emitter, *pair) for pair in zip(value, value_type, strict=True)])
        case ListType():
            items = [_emit_constant(emitter, item, value_type.item) for item in value]
            data = _add_global(emitter, ir.ArrayType(emitter.get_ir_type(value_type.item), len(items))(items or None))
            max_length = value.maxlen if isinstance(value, deque) and value.maxlen is not None else -1
            return _add_global(emitter, LIST_HEADER([len(items), -1, data, 0, 0, max_length]))
        case ArrayType():
            array = np.ascontiguousarray(value)
            data = _add_global(emitter, ir.ArrayType(ir.IntType(8), array.nbytes)(bytearray(array.tobytes())))
            dimensions = ir.ArrayType(I64, array.ndim)
            return ir_type([data, dimensions(list(array.shape)), dimensions(list(array.strides)), I1(0)])
        case RecordType():
            pairs = zip(get_field_values(value, value_type), value_type.fields.values(), strict=True)
            fields = [_emit_constant(emitter, *pair) for pair in pairs]
            if value_type.is_mutable:
                return _add_global(emitter, emitter.get_record_struct(value_type)([I64(READ_ONLY), *fields]))
            return ir_type(fields or None)
    if isinstance(value_type, StaticType) or value_type == NONE:
        return ir_type(None)
    return ir_type(hash_string(value) if value_type == STRING else float(value) if ir_type == F64 else int(value))


def _add_global(emitter: Emitter, content: ir.Constant) -> ir.Constant:
    module = emitter.builder.module
    variable = ir.GlobalVariable(module, content.type, module.get_unique_name("constant"))
    variable.linkage, variable.global_constant, variable.initializer, variable.align = "internal", True, content, 8
    return variable.bitcast(POINTER)
