"""A whole model as a JAX function.

A `Program` gives each node an evaluator, and a `Frame` runs those while JAX traces. A value is a NumPy array if it is
known by then, as shapes are, and else JAX's.
"""
