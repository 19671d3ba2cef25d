"""The memory layout of lists, deques, sets and variable-length tuples."""

from collections.abc import Sequence

from llvmlite import ir

from rachel.rl.compiler.emitter import Emitter, Value, reject_operands
from rachel.rl.compiler.value_types import I64, NEVER, POINTER, ListType

# LENGTH is -1 once the list has been converted to another item type. CAPACITY is -1 for a constant.
# ITEM_TAG identifies the item type that a list which started empty has taken. MAX_LENGTH is a deque's maxlen, or -1.
# VISIT_NUMBER is the last traversal that reached the list.
LENGTH, CAPACITY, DATA, VISIT_NUMBER, ITEM_TAG, MAX_LENGTH = range(6)
LIST_HEADER = ir.LiteralStructType([I64, I64, POINTER, I64, I64, I64])


def read_header(emitter: Emitter, items: Value, field: int) -> ir.Value:
    return emitter.builder.load(emitter.get_address(items.ir, LIST_HEADER, field=field))


def write_header(emitter: Emitter, items: Value, field: int, value: ir.Value) -> None:
    emitter.builder.store(value, emitter.get_address(items.ir, LIST_HEADER, field=field))


def get_item_size(emitter: Emitter, items: Value) -> ir.Value:
    return emitter.get_size(emitter.get_ir_type(items.type.item))


def allocate_list(emitter: Emitter, list_type: ListType, length: ir.Value, spare_count: int = 0) -> Value:
    """Return a list of `length` uninitialized items, with capacity for `spare_count` more."""
    builder, header_size = emitter.builder, emitter.get_size(LIST_HEADER)
    emitter.require(builder.icmp_unsigned("<", length, I64(2**40)), "a list is too long")
    item_size = emitter.get_size(emitter.get_ir_type(list_type.item))
    capacity = builder.add(length, I64(0 if list_type.item == NEVER else spare_count))
    items = Value(list_type, emitter.allocate(builder.add(header_size, builder.mul(capacity, item_size))))
    for field, value in enumerate([length, capacity, builder.gep(items.ir, [header_size]), I64(0), I64(0), I64(-1)]):
        write_header(emitter, items, field, value)
    return items


def build_list(emitter: Emitter, list_type: ListType, values: Sequence[ir.Value]) -> Value:
    items = allocate_list(emitter, list_type, I64(len(values)))
    for index, value in enumerate(values):
        emitter.builder.store(value, get_item_address(emitter, items, I64(index)))
    return items


def get_list_length(emitter: Emitter, items: Value) -> ir.Value:
    length = read_header(emitter, items, LENGTH)
    reason = "a list takes items of another type while a second name refers to it; create it with the final type"
    emitter.require(emitter.compare(length, "==" if items.type.item == NEVER else ">=", 0), reason)
    return length


def get_item_address(emitter: Emitter, items: Value, index: ir.Value) -> ir.Value:
    return emitter.get_address(read_header(emitter, items, DATA), emitter.get_ir_type(items.type.item), index)


def load_item(emitter: Emitter, items: Value, index: ir.Value) -> Value:
    return Value(items.type.item, emitter.builder.load(get_item_address(emitter, items, index)))


def require_writable(emitter: Emitter, items: Value) -> ir.Value:
    """Return the list's capacity."""
    if not isinstance(items.type, ListType) or not items.type.is_mutable:
        raise reject_operands("a change in place", items, advice="use a list")
    capacity = read_header(emitter, items, CAPACITY)
    emitter.require(emitter.compare(capacity, ">=", 0), "the rules change a constant list; copy it with list()")
    return capacity


def resize_list(emitter: Emitter, items: Value, length: ir.Value) -> None:
    """Set the length. New items are uninitialized."""
    builder, item_size = emitter.builder, get_item_size(emitter, items)
    with builder.if_then(emitter.compare(length, ">", require_writable(emitter, items)), likely=False):
        capacity = builder.add(builder.mul(length, I64(2)), I64(14))
        data, byte_count = emitter.allocate(builder.mul(capacity, item_size)), get_list_length(emitter, items)
        emitter.copy_memory(data, read_header(emitter, items, DATA), builder.mul(byte_count, item_size))
        write_header(emitter, items, DATA, data)
        write_header(emitter, items, CAPACITY, capacity)
    write_header(emitter, items, LENGTH, length)
