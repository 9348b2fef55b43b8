"""Prints the test accuracy of a model file of lockstep-fashion, using NumPy alone."""

import gzip
import json
import sys
from pathlib import Path

import numpy as np


def load_model(path):
    raw = Path(path).read_bytes()
    end = 8 + int.from_bytes(raw[:8], "little")
    model = {}
    for name, entry in json.loads(raw[8:end]).items():
        assert entry["dtype"] == "F32"
        data = raw[end:][slice(*entry["data_offsets"])]
        model[name] = np.frombuffer(data, "<f4").reshape(entry["shape"])
    return model


def load_idx(folder, name, header):
    return np.frombuffer(gzip.decompress(Path(folder, name).read_bytes()), np.uint8, offset=header)


def main(path, folder):
    model = load_model(path)
    assert len(model) == 6
    assert model["fc1.weight"].shape == (256, 784)
    x = load_idx(folder, "t10k-images-idx3-ubyte.gz", 16).reshape(-1, 784) / 255
    for layer in ("fc1", "fc2", "fc3"):
        logits = x @ model[f"{layer}.weight"].T + model[f"{layer}.bias"]
        x = np.maximum(logits, 0)
    print((logits.argmax(1) == load_idx(folder, "t10k-labels-idx1-ubyte.gz", 8)).mean())


main(*sys.argv[1:])
