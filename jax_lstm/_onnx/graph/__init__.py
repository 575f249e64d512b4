"""A file as a graph: its nodes, its tensors, its shapes and constants, and what reading it may cost."""
