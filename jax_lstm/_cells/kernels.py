"""The kernels' form of each cell."""

from jax_lstm._core.config import Config, GRUConfig
from pallas_kernels import cells


def kernel_cell(config: Config) -> cells.Cell:
    """The cell that the kernels compute for a config, leaving aside a projection and `reset_after=False`."""
    by_role = zip(*(config.activations or [config.standard_activations]), strict=True)
    gate, candidate, *output = (tuple((each.name, each.alpha, each.beta) for each in role) for role in by_role)
    clipped = cells.Activation(gate, config.clip), cells.Activation(candidate, config.clip)
    if isinstance(config, GRUConfig):
        return cells.GRU(*clipped)
    if config.activations or config.clip or config.peepholes or config.input_forget:
        return cells.OnnxLSTM(*clipped, cells.Activation(output[0]), config.peepholes, config.input_forget)
    return cells.LSTM()
