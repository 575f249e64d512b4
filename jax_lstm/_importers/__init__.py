"""Weights from PyTorch, Keras and Flax."""
