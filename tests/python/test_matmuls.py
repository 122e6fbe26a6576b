"""LibTorch's matmuls on the engine's thread, which our kernel may take over."""

import pytest
import torch
from python.training import TYPES, every_precision, mlp, start


@every_precision
@pytest.mark.parametrize("world", [2])
def test_matmuls_and_their_gradients_are_exact_on_integers(world, precision):
    start(mlp(), 3)
    forms = [
        (torch.mm, [(9, 5), (5, 11)]),
        (lambda x, w, b: torch.nn.functional.linear(x, w, b), [(2, 9, 5), (11, 5), (11,)]),
        (lambda c, a, b: torch.addmm(c, a.T, b[:, ::2], alpha=-2), [(9, 1), (5, 9), (5, 22)]),
        (lambda c, a, b: torch.addmm(c, a, b, beta=2), [(9, 11), (9, 5), (5, 11)]),
        (lambda c, a, b: torch.addmm(c, a, b), [(), (9, 0), (0, 11)]),
        (lambda a, b: a @ b.mT, [(2, 3, 9, 5), (3, 11, 5)]),
        (torch.baddbmm, [(3, 1, 11), (3, 9, 5), (3, 5, 11)]),
        (lambda a, b: a.expand(9, 5) @ b.expand(5, 11), [(1, 5), (5, 1)]),
    ]
    for function, shapes in forms:
        operands = [torch.randint(-2, 3, shape) for shape in shapes]
        results = []
        for dtype in (TYPES[precision], torch.float64):
            leaves = [operand.to(dtype).requires_grad_() for operand in operands]
            output = function(*leaves)
            assert output.dtype == dtype
            results.append([value.double() for value in (output, *torch.autograd.grad(output.sum(), leaves))])
        torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("world", [2])
def test_bad_operands_get_pytorchs_errors(world):
    start(mlp(), 3)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        torch.ones(9, 5) @ torch.ones(6, 9)
    with pytest.raises(RuntimeError, match="expanded size"):
        torch.addmm(torch.ones(4), torch.ones(9, 5), torch.ones(5, 9))
