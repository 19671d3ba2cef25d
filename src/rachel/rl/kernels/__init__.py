"""Compiled code: arrays in, arrays out. Callers check shapes, since kernels do not."""
