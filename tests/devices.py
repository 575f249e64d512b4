import jax


def has_hopper():
    """Whether the default device is one that the kernels run on."""
    return getattr(jax.devices()[0], "compute_capability", None) == "9.0"
