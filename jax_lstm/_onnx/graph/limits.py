"""What reading one model may cost, so that a small file cannot take unbounded time or memory."""

BASE_BYTES = 256 * 2**20
BYTES_PER_STORED_BYTE = 16
MAX_NESTING = 32
MAX_RANK = 16
MAX_EXPANDED_NODES = 50_000
MAX_OPERATIONS = 10_000
MAX_VISITS = 2_000_000
MAX_FORESEEN_STEPS = 100_000


class LimitError(ValueError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"{cause}, which is past the limit for loading. If the model is genuine, export a smaller part of it, "
            "with its weights stored as plain initializers."
        )


class Budget:
    """Counts the bytes computed, and the nodes evaluated, expanded and visited."""

    def __init__(self) -> None:
        self._allowed = BASE_BYTES
        self._bytes = self._operations = self._visits = self._expanded = 0

    def stored(self, size: int) -> None:
        """Raises the limit for data that the model really holds: large models need large intermediates."""
        self._allowed += BYTES_PER_STORED_BYTE * size

    def allocate(self, size: int, what: str) -> None:
        self._bytes += size
        if self._bytes > self._allowed:
            raise LimitError(f"{what} takes the computed constants to {self._bytes:,} bytes of {self._allowed:,}")

    def operate(self) -> None:
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise LimitError(f"The model's constants and shapes take over {MAX_OPERATIONS:,} operations")

    def expand(self, count: int, what: str) -> None:
        self._expanded += count
        if self._expanded > MAX_EXPANDED_NODES:
            raise LimitError(f"{what} to over {MAX_EXPANDED_NODES:,} nodes")

    def visit(self, count: int) -> None:
        self._visits += count
        if self._visits > MAX_VISITS:
            raise LimitError(f"Following the model's data flow takes over {MAX_VISITS:,} steps")
