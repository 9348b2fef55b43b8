"""Writes official.safetensors with the safetensors library itself. It needs PyTorch."""

from pathlib import Path

import torch
from safetensors.torch import save_file

tensors = {
    "bool": torch.tensor([True, False]),
    "subnormal": torch.tensor([2**-9]).to(torch.float8_e4m3fn),
    'a "scalar" é': torch.tensor(7.0),
    "empty": torch.zeros(2, 0),
}
for name in ("float32", "float64", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"):
    tensors[name] = torch.tensor([-1.5, 0.25, 448]).to(getattr(torch, name))
for name in ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"):
    limits = torch.iinfo(getattr(torch, name))
    values = [limits.min, min(limits.max, 2**63 - 1)]
    tensors[name] = torch.tensor(values, dtype=getattr(torch, name))
save_file(tensors, Path(__file__).with_name("official.safetensors"), metadata={"format": "pt"})
