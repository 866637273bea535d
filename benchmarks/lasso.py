"""How far above the least objective the GPU's lasso iteration ends, for random rows and atoms of unit length."""

import torch
import torch.nn.functional as F

from ssnet_torch.kernels.lasso import lasso, lasso_by_admm
from tests.functional.codebooks.test_sparse_code import objective

# Atoms, channels, and a shift that makes the atoms alike.
SHAPES = [(70, 6, 0), (150, 17, 2), (500, 32, 0), (1000, 128, 1), (20, 40, 0), (64, 64, 1)]


def excess(x: torch.Tensor, atoms: torch.Tensor, alpha: float, device: str) -> float:
    """Relative to the CPU's exact solver in float64."""
    totals = []
    for values, index in lasso_by_admm(x.to(device), atoms.to(device), alpha), lasso(x.double(), atoms.double(), alpha):
        codes = torch.zeros(len(x), len(atoms)).to(values).scatter_add(1, index, values)
        totals.append(objective(x, atoms, codes.cpu(), alpha).sum())
    return float(totals[0] / totals[1] - 1)


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(5)
    problems = [[F.normalize(torch.randn(n, width) + shift) for n in (200, size)] for size, width, shift in SHAPES]
    for alpha in (0.15, 0.01, 0.001, 0.0001):
        print(f"alpha {alpha}, on {device}: at most {max(excess(*problem, alpha, device) for problem in problems):.3%}")


if __name__ == "__main__":
    main()
