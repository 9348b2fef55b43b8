"""Reads Fashion-MNIST, the work of Han Xiao, Kashif Rasul and Roland Vollgraf at Zalando."""

import gzip
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

FOLDER = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist.


def _read(path: Path, header: int, count: int | None) -> NDArray[np.uint8]:
    names = (path.name, path.name.replace("-idx", ".idx"))  # Some programs unpack it as the second.
    choices = (path.with_name(name + ending) for name in names for ending in ("", ".gz"))
    found = next((each for each in choices if each.is_file()), path)
    with gzip.open(found) if found.suffix == ".gz" else found.open("rb") as file:
        file.read(header)
        return np.frombuffer(file.read(-1 if count is None else count), np.uint8)


def read(
    folder: Path, split: str, limit: int | None
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The first images of "train" or "t10k", 28 by 28, and their labels."""
    pixels = _read(folder / f"{split}-images-idx3-ubyte", 16, limit and limit * 28 * 28)
    labels = _read(folder / f"{split}-labels-idx1-ubyte", 8, limit)
    return pixels.reshape(-1, 28, 28), labels.astype(np.int64)
