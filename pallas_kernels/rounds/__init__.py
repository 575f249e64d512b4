"""The kernels for a step of several rounds. A round is unit-wise work that ends in products or in sums over the units.

The backward pass of such a step is again one, with R transposed. So one kernel runs both, from a `sweep.py`.
Its products are TF32, since a vector between two rounds has no known size: nothing is scaled, and no range is checked.
"""
