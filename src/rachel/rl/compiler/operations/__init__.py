"""The operations that rules are lowered to. Each gives Python's result, or leaves compiled code."""
