"""One small tensor of each kind that keeps its memory in a different way."""

import torch


def _matrix():
    return torch.arange(16.0).reshape(4, 4)


def _ragged(layout):
    return torch.nested.nested_tensor([torch.ones(2), torch.arange(3.0)], layout=layout)


LAYOUTS = {
    "dense": _matrix,
    "coo": lambda: _matrix().to_sparse(),
    "csr": lambda: _matrix().to_sparse_csr(),
    "csc": lambda: _matrix().to_sparse_csc(),
    "bsr": lambda: _matrix().to_sparse_bsr((2, 2)),
    "jagged": lambda: _ragged(torch.jagged),
    "nested": lambda: _ragged(torch.strided),
    "quantized": lambda: torch.quantize_per_tensor(_matrix(), 0.5, 0, torch.quint8),
    "per channel": lambda: torch.quantize_per_channel(
        _matrix(), torch.ones(4), torch.zeros(4, dtype=torch.int64), 0, torch.quint8
    ),
}


def as_dense(tensor):
    """Its values, as nested lists."""
    if tensor.is_nested:
        return tensor.values().tolist()
    return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).tolist()
