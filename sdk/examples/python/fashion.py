"""The reference job from Python. It gives the same bytes as lockstep-fashion.

lockstep run -n 2 -- python fashion.py --output model.safetensors
"""

import argparse
from pathlib import Path

import fashion_data

import lockstep
from lockstep import Linear, ReLU


def load(folder: Path, split: str, limit: int | None) -> lockstep.TensorDataset:
    images, labels = fashion_data.read(folder, split, limit)
    pixels = lockstep.tensor(images).reshape(-1, 784)
    return lockstep.TensorDataset(pixels, lockstep.tensor(labels), factor=1 / 255)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=fashion_data.FOLDER)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--train-limit", type=int)
    parser.add_argument("--test-limit", type=int)
    parser.add_argument("--checkpoint-dir", type=Path)
    parser.add_argument("--output", type=Path)
    flags = parser.parse_args()

    network = lockstep.Sequential(
        Linear("fc1", 784, 256), ReLU(), Linear("fc2", 256, 128), ReLU(), Linear("fc3", 128, 10)
    )
    trainer = lockstep.Trainer(
        lockstep.Classifier(network),
        lockstep.Sgd(0.05, momentum=0.9),
        lockstep.DataLoader(load(flags.data, "train", flags.train_limit), batch_size=128),
        epochs=flags.epochs,
        validation=load(flags.data, "t10k", flags.test_limit),
        checkpoints=flags.checkpoint_dir,
    )
    trainer.fit()
    if flags.output:
        trainer.save_model(flags.output)


if __name__ == "__main__":
    main()
