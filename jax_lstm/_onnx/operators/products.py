"""Matrix products."""

from jax_lstm._onnx.operators.registry import Namespace, Tensor, operator


@operator("MatMul")
def _matmul(xp: Namespace, a: Tensor, b: Tensor) -> Tensor:
    return xp.matmul(a, b).astype(a.dtype)


@operator("Gemm")
def gemm(
    xp: Namespace,
    a: Tensor,
    b: Tensor,
    c: Tensor = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    y = xp.matmul(a.mT if transA and a.ndim > 1 else a, b.mT if transB and b.ndim > 1 else b)
    y = y if alpha == 1 else alpha * y
    if c is not None and beta:
        y = y + (c if beta == 1 else beta * c)
    return y.astype(a.dtype)


@operator("Einsum", on_host=False)
def _einsum(xp: Namespace, *xs: Tensor, equation: str) -> Tensor:
    return xp.einsum(equation.replace(" ", ""), *xs)
