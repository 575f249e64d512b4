"""What the Flax modules are built from."""
