"""Learn a dictionary for sparse coding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ssnet_torch.functional.codebooks.kmeans import check_sample
from ssnet_torch.functional.codebooks.sparse_code import sparse_pairs
from ssnet_torch.functional.regions.pooling import label_sums


def learn_dictionary(
    rows: Tensor, num_codewords: int, alpha: float, generator: torch.Generator, *, iterations: int = 100
) -> Tensor:
    """``(K, C)`` unit atoms that minimise the objective of :func:`sparse_code` over ``(n, C)`` rows.

    Each step codes a random sample of the rows and then improves the atoms one by one. The sample grows to all the
    rows, so that early steps are cheap and the last are exact.

    Example:
        >>> learn_dictionary(torch.tensor([[3.0, 4.0], [6.0, 8.0]]), 1, 0.1, torch.Generator())
        tensor([[0.6000, 0.8000]])
    """
    check_sample(rows, num_codewords)
    atoms = torch.randn(num_codewords, rows.shape[1], generator=generator, dtype=rows.dtype, device=rows.device)
    smallest = min(len(rows), max(4096, 8 * num_codewords))
    for step in range(iterations):
        size = round(smallest * (len(rows) / smallest) ** (((step + 1) / iterations) ** 4))
        sample = rows[torch.randperm(len(rows), generator=generator, device=rows.device)[:size]]
        if step == 0:
            atoms = _unit(sample[:num_codewords], F.normalize(atoms, dim=1))
        improved = _improve(atoms, sample, alpha)
        # Codes and atoms hold each other back, so stepping past the best atoms for these codes converges sooner.
        atoms = _unit(atoms.lerp(improved, 1.7), improved) if step < 0.9 * iterations else improved
    return atoms


def _unit(rows: Tensor, fallback: Tensor) -> Tensor:
    length = torch.linalg.vector_norm(rows, dim=-1, keepdim=True)
    return torch.where(length > 0, rows / length, fallback)


def _improve(atoms: Tensor, rows: Tensor, alpha: float) -> Tensor:
    """Code the rows, then make each atom in turn the best for those codes."""
    count = len(atoms)
    usage, pull, residuals = atoms.new_zeros(count * count, 1), torch.zeros_like(atoms), []
    for chunk in rows.split(8192):
        index, values = sparse_pairs(chunk, atoms, alpha)
        row, slot = values.nonzero(as_tuple=True)
        atom, weight, width = index[row, slot], values[row, slot, None], int(slot.max()) + 1 if len(slot) else 0
        pairs = (atom[:, None] * count + index[row, :width]).flatten()
        usage.index_put_((pairs,), (weight * values[row, :width]).view(-1, 1), accumulate=True)
        pull += label_sums(weight * chunk[row], atom, count)
        residuals.append(chunk - label_sums(weight * atoms[atom], row, len(chunk)))
    usage, atoms = usage.view(count, count), atoms.clone()
    idle = usage.diagonal() == 0
    usage.fill_diagonal_(0)
    for k in range(count):
        atoms[k] = _unit(torch.addmv(pull[k], atoms.T, usage[k], alpha=-1), atoms[k])
    # An atom that no row uses starts again from what the dictionary explains worst.
    residual = torch.cat(residuals)
    worst = torch.linalg.vector_norm(residual, dim=1).topk(int(idle.sum())).indices
    atoms[idle] = _unit(residual[worst], atoms[idle])
    return atoms
