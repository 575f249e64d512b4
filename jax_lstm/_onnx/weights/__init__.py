"""Finds the stacks of LSTM and GRU nodes in a graph, and reads their weights."""
