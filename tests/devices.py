import jax

from pallas_kernels import device


def card():
    """The limits of the default device, if it is a GPU that the kernels run on."""
    default = jax.devices()[0]
    limits = device.read([default]) if default.platform == "gpu" else None
    return limits if isinstance(limits, device.Device) else None


def has_kernels():
    return card() is not None
