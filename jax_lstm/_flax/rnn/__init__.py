"""Flax's `RNN` with its own cells and variables, run on the kernels."""
