"""An input for the layers of other libraries, and what their imported weights make of it."""

import jax_lstm
from reference import random_array

BATCH, TIME, INPUT, HIDDEN = 6, 3, 5, 4
X = random_array(BATCH, TIME, INPUT)


def run(weights, x=X, *arguments, **options):
    function = jax_lstm.gru if isinstance(weights, jax_lstm.GRUWeights) else jax_lstm.lstm
    return function(weights, x, *arguments, precision="highest", implementation="xla", **options)


def output_of(weights, x=X, **options):
    return run(weights, x, **options)[1]
