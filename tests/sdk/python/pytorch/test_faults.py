"""Weights that go wrong, another platform, and the record that shows where jobs part."""

import json
import subprocess

import pytest
import torch
from jobs import network, on_ranks, points, prepare
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils import data

import lockstep as ls
from lockstep._life_cycle import COMMAND
from lockstep.torch import TorchModel


def by_trainer(model, loader, folder, epochs=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    saving = folder and ls.Checkpoints(folder, every_steps=2, every_epochs=0)
    wrapped = TorchModel(model, cross_entropy)
    ls.Trainer(wrapped, optimizer, loader, epochs=epochs, checkpoints=saving, progress="none").fit()


def by_loop(model, loader, folder, epochs=3):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    saving = folder and ls.Checkpoints(folder, every_steps=2, every_epochs=0)
    for step in prepare(model, optimizer, loader, checkpoints=saving).steps(epochs):
        for x, y in step:
            step.backward(cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()


both = pytest.mark.parametrize("train", [by_trainer, by_loop])


@both
def test_a_nan_is_traced_to_its_shard_and_never_saved(train, tmp_path):
    samples = points(40)
    samples.tensors[0][2 * 8 + 5] = torch.nan
    with pytest.raises(ls.Error, match="after 4 steps.*step 2, shard 2"):
        train(network(), data.DataLoader(samples, 8), tmp_path)
    assert [each.name for each in tmp_path.glob("*step*")] == ["000001-step-2"]


@both
def test_an_infinity_from_the_start_is_meant(train, tmp_path):
    model = network()
    model[-1].bias.data[2] = -torch.inf
    x, y = points().tensors
    train(model, data.DataLoader(data.TensorDataset(x, y % 2), 8), tmp_path)
    assert list(tmp_path.glob("*step-9"))
    x[:] = torch.nan
    with pytest.raises(ls.Error, match="step 9, shard 0"):
        train(model, data.DataLoader(data.TensorDataset(x, y % 2), 8), tmp_path, epochs=4)


@both
def test_a_resume_on_another_platform_warns(train, tmp_path, monkeypatch, capfd):
    for epochs in (1, 2):
        train(network(), data.DataLoader(points(), 8), tmp_path, epochs)
    assert "may differ" not in capfd.readouterr().err
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "VSX")
    train(network(), data.DataLoader(points(), 8), tmp_path)
    assert "the instruction set is VSX, but was" in capfd.readouterr().err


def train_both(spoiled_sample=None):
    for train in (by_trainer, by_loop):
        samples = points(24)
        if train is by_loop and spoiled_sample:
            samples.tensors[0][spoiled_sample] += 1
        train(network(nn.Dropout(0.2)), data.DataLoader(samples, 8), None)


def test_records_agree_on_any_ranks_and_show_other_data(run, monkeypatch):
    for name, ranks, spoiled in (("one", 1, None), ("three", 3, None), ("other", 1, 8 + 7)):
        monkeypatch.setenv("LOCKSTEP_RECORD", name)
        on_ranks(run, ranks, train_both, spoiled)
    record = (run.folder / "one").read_text()
    assert record == (run.folder / "three").read_text()
    assert len(record.splitlines()) == 2 * (1 + 9) and "null" not in record
    command = [COMMAND, "diff", "--json", "one", "other"]
    found = json.loads(subprocess.run(command, cwd=run.folder, stdout=subprocess.PIPE).stdout)
    assert [found[key] for key in ("loop", "step", "shard", "what")] == [1, 1, 3, "data"]
