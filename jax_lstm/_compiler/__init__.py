"""Compiles the step of a `lax.scan` to a cell of the kernels. `loop.py` runs the passes, in this order:

1. `graph.py` flattens the step's jaxpr.
2. `groups.py` sorts the carry into groups that feed themselves. One with a recurrent product is for the kernels.
3. `recurrence.py` follows one unit of such a group through the step, and writes down what it computes as `terms.py`.
   `pieces.py` cuts up vectors of another width.
4. For a step of one round, `vector.py` makes a state of what the recurrent weights multiply. For one of several,
   `moments.py` puts a variance into the round of its mean.
5. `gates.py` merges products and biases into gates.
6. `layer.py` makes the kernels' cell, and `launch.py` gathers their arguments.

`all_steps.py` runs the rest of the step before or after the kernels, for all steps at once.
"""
