"""A call of an LSTM or a GRU: its config and weights, its arguments, and the choice of kernels or `lax.scan`."""
