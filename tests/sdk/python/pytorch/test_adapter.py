import copy
import json
import signal
import subprocess
import sys
import time

import pytest
import torch
from conftest import BUILD, SOURCE
from torch import nn
from torch.utils import data

import lockstep as ls
from lockstep.torch import TorchModel, TorchOptimizer

POINTS = data.TensorDataset(
    torch.randn(24, 4, generator=torch.manual_seed(0)), torch.arange(24) % 3
)


def fit(model, optimizer, loader=None, **options):
    loader = data.DataLoader(POINTS, 8) if loader is None else loader
    if isinstance(model, nn.Sequential | nn.Linear):
        model = TorchModel(model, nn.functional.cross_entropy)
    return ls.Trainer(model, optimizer, loader, progress="none", **options).fit()


def assert_identical(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_the_example_is_identical_on_any_ranks_and_workers_and_across_a_kill(tmp_path):
    def start(ranks, workers, name):
        flags = [
            "--epochs",
            "2",
            "--train-limit",
            "1000",
            "--test-limit",
            "200",
            "--checkpoint-every",
            "3",
        ]
        return subprocess.Popen(
            [BUILD / "bin/lockstep", "run", "-n", str(ranks), "--", sys.executable,
             SOURCE / "sdk/examples/python/torch_convnet.py", *flags, "--workers", str(workers),
             "--checkpoint-dir", f"{name}.saved", "--output", name],
            cwd=tmp_path, stderr=subprocess.PIPE, text=True,
        )  # fmt: skip

    def result(ranks, workers, name):
        with start(ranks, workers, name) as job:
            errors = job.stderr.read()
        assert job.returncode == 0, errors
        assert ("resuming" in errors) == (name == "killed")
        return torch.load(tmp_path / name)

    whole = result(1, 0, "whole")
    assert whole["metrics"]["accuracy"] > 0.5
    assert whole["state_dict"]["0.1.num_batches_tracked"] == 16
    with start(2, 2, "killed") as job:
        while not list(tmp_path.glob("killed.saved/*-step-3")) and job.poll() is None:
            time.sleep(0.005)
        job.kill()
        job.stderr.read()
    assert not (tmp_path / "killed").exists()
    assert_identical(result(4, 0, "killed"), whole)


def test_it_computes_what_pytorch_alone_does():
    ours = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()
    theirs = copy.deepcopy(ours)
    points = data.TensorDataset(POINTS.tensors[0].double(), POINTS.tensors[1])
    loader = data.DataLoader(points, 7)

    def stepping(module):
        optimizer = torch.optim.Adam(module.parameters(), 0.1)
        return optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 6])

    class Clip(ls.Callback):
        def on_before_optimizers_step(self, trainer):
            nn.utils.clip_grad_norm_(ours.parameters(), 0.3)

    fit(ours, TorchOptimizer(*stepping(ours), every="update"), loader, epochs=2, callbacks=[Clip()])
    optimizer, scheduler = stepping(theirs)
    for x, y in [*loader, *loader]:
        optimizer.zero_grad()
        nn.functional.cross_entropy(theirs(x), y).backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 0.3)
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-10, atol=1e-10)
    assert torch.get_num_threads() == 1 and torch.are_deterministic_algorithms_enabled()


def test_every_shard_starts_from_the_steps_buffers_and_shard_zeros_are_kept():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.zeros(()))
            self.register_buffer("total", torch.tensor(0))
            self.register_buffer("flag", torch.tensor(False), persistent=False)
            self.seen = []

        def forward(self, index):
            self.seen.append((int(self.total), bool(self.flag), self.training))
            self.total += index.sum()
            self.flag = ~self.flag
            return self.weight * index

    module = Counting()
    loader = data.DataLoader(range(1, 7), 2)
    fit(
        module, torch.optim.SGD([module.weight]), loader, shards=2, validation=[9], sanity_batches=0
    )
    steps = [(0, False, True), (1, True, True), (4, False, True)]
    assert module.seen == [step for step in steps for _ in range(2)] + [(9, True, False)]
    assert (module.total, module.flag, module.training) == (9, True, True)


def test_a_parameter_with_no_gradient_on_any_shard_keeps_none(run):
    source = """
        import json, sys, torch, lockstep as ls
        class Branching(torch.nn.Module):
            def __init__(self):
                super().__init__()
                for name in ("always", "rarely", "never"):
                    self.register_parameter(name, torch.nn.Parameter(torch.ones(())))
            def forward(self, index):
                return self.always * (self.rarely if 1 in index else 1)
        module, seen = Branching(), []
        loader = torch.utils.data.DataLoader(range(8), 2)
        trainer = ls.Trainer(
            module, torch.optim.AdamW(module.parameters()), loader,
            shards=2, accumulate=2, max_steps=int(sys.argv[1]), checkpoints="saved",
            progress="none")
        @trainer.on("before_optimizers_step")
        def look(trainer):
            seen.append([each.grad is not None for each in module.parameters()])
        trainer.fit()
        if ls.world.rank == 0:
            print(json.dumps([seen, module.never.item()]))
        """
    # Only rank 1 uses `rarely`, in the first half of an accumulation that another job finishes.
    assert json.loads(run.output(source, ranks=2, arguments=[1])) == [[], 1]
    seen = [[True, True, False], [True, False, False]]
    assert json.loads(run.output(source, arguments=[4])) == [seen, 1]


class Unusual(nn.Module):
    """With tied, complex, sparse-gradient and channels-last weights, and extra state."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.phase = nn.Parameter(torch.randn(4, dtype=torch.cfloat))
        self.table = nn.Embedding(3, 4, sparse=True)
        self.convolution = nn.Conv2d(2, 3, (2, 1)).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm1d(4)
        self.extra = {"made": torch.rand(1)}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state

    def forward(self, x, labels):
        x = self.norm(self.second(self.first(x)) + self.table(labels)).float()
        x = nn.functional.dropout((x * self.phase).abs(), 0.3, self.training)
        logits = self.convolution(x.reshape(-1, 2, 2, 1)).flatten(1)
        return {"loss": nn.functional.cross_entropy(logits, labels), "predictions": logits}


@pytest.mark.parametrize("precision", [ls.f32, ls.bf16, ls.f16])
def test_an_unusual_module_resumes_exactly_after_an_exception(tmp_path, precision):
    def train(folder, fatal_step=None):
        module = Unusual()
        if precision != ls.f32:
            module.phase = nn.Parameter(module.phase.abs())
        optimizer = torch.optim.AdamW(module.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        trainer = ls.Trainer(
            TorchModel(module), TorchOptimizer(optimizer, scheduler),
            data.DataLoader(POINTS, 8, shuffle=True), epochs=4, precision=precision,
            validation=data.DataLoader(POINTS, 8), progress="none",
            checkpoints=ls.Checkpoints(folder, every_epochs=0, on_exception=True),
            callbacks=[ls.load_best_model(ls.Monitor("accuracy", "higher"))],
        )  # fmt: skip
        trainer.on("train_batch_end", lambda _: trainer.state.steps != fatal_step or 1 / 0)
        state = trainer.fit()
        assert optimizer.param_groups[0]["lr"] < 0.05
        return state.resumed_from_step, (
            module.state_dict(),
            optimizer.state_dict()["state"],
            state.metrics,
        )

    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "a", fatal_step=7)
    step, resumed = train(tmp_path / "a")
    assert step == 7
    assert_identical(resumed, train(tmp_path / "b")[1])


def test_a_model_file_is_the_state_dict_even_after_an_assignment(tmp_path):
    module = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    optimizer = torch.optim.SGD(module.parameters(), 1)
    trainer = ls.Trainer(
        TorchModel(module, nn.CrossEntropyLoss()),
        optimizer,
        POINTS,
        callbacks=[ls.rate_schedule(4)],
    )
    trainer.fit()
    assert optimizer.param_groups[0]["lr"] == 0.25
    module[0].weight.data = torch.ones(3, 4)
    trainer.save_model(tmp_path / "model")
    saved = {
        name: torch.from_dlpack(x) for name, x in ls.load_safetensors(tmp_path / "model").items()
    }
    assert_identical(saved, dict(module.state_dict()))
    assert saved["0.weight"].sum() == 12
    module[0].weight.data = torch.zeros(3, 4)
    trainer.load_model(tmp_path / "model")
    assert module[0].weight.sum() == 12


def test_sigterm_saves_and_stops_a_job_with_loader_workers(run, tmp_path):
    source = """
        import torch, lockstep as ls, lockstep.torch
        module = torch.nn.Linear(1, 1)
        samples = [(torch.ones(1), torch.ones(1))] * 10**4
        trainer = ls.Trainer(
            ls.torch.TorchModel(module, torch.nn.MSELoss()), torch.optim.SGD(module.parameters()),
            torch.utils.data.DataLoader(samples, 4, num_workers=1),
            epochs=1000, progress="none", checkpoints="saved")
        trainer.on("train_batch_end", lambda _: print("ready", flush=True), filter=ls.once(2))
        trainer.fit()
        """
    job = run.start(source, ranks=1)
    assert job.stdout.readline() == "ready\n"
    job.send_signal(signal.SIGTERM)
    _, errors = job.communicate(timeout=100)
    assert job.returncode == 75, errors
    assert list(tmp_path.glob("saved/*-step-*"))


def test_tensors_pass_both_ways_and_the_seed_reaches_torch():
    theirs = torch.ones(2, dtype=torch.bfloat16)
    ls.fill(ls.from_dlpack(theirs), 3)
    ls.env.wait()
    assert theirs.tolist() == [3, 3]
    ours = ls.tensor(theirs)
    torch.from_dlpack(ours).add_(1)
    assert (ours.dtype, ours.tolist(), theirs.tolist()) == (ls.bf16, [4, 4], [3, 3])
    draws = [(ls.seed_everything(seed), torch.rand(1).item())[1] for seed in (1, 2, 1, 0)]
    assert draws[0] == draws[2] != draws[1]


def test_wrong_modules_and_optimisers_are_named():
    module = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(module.parameters())
    with pytest.raises(ls.Error, match=r"is \[2, 3\].*TorchModel"):
        fit(TorchModel(module), optimizer, data.DataLoader(POINTS.tensors[0], 8))
    with pytest.raises(ls.Error, match="no parameter of the module"):
        fit(nn.Linear(4, 3), optimizer)
    with pytest.raises(TypeError, match="torch optimiser"):
        fit(module, ls.Sgd())
    with pytest.raises(ls.Error, match="lazy module"):
        fit(nn.Sequential(nn.LazyLinear(3)), optimizer)
    with pytest.raises(TypeError, match="got the whole batch"):
        fit(TorchModel(module), optimizer)
    with pytest.raises(ls.Error, match='every="epoch"'):
        TorchOptimizer(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    with pytest.raises(ls.Error, match="needs the trainer to have validation"):
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        fit(module, TorchOptimizer(optimizer, plateau))
    module.transposed = nn.Parameter(module.weight.t())
    with pytest.raises(ls.Error, match='"transposed" shares its memory'):
        fit(module, optimizer)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda self: self.bias.data.add_(1), 'changed the parameter "bias"'),
        (lambda self: setattr(self, "cache", torch.ones(1)), '"cache" has been added'),
        (lambda self: setattr(self, "bias", nn.Parameter(torch.ones(3))), '"bias" has been added'),
        (lambda self: setattr(self, "kept", torch.ones(2)), '"kept" was'),
    ],
)
def test_a_change_that_would_be_lost_is_named(change, words):
    module = nn.Linear(4, 3)
    module.register_buffer("cache", None)
    module.register_buffer("kept", torch.ones(1))
    module.register_forward_pre_hook(lambda self, _: (change(self), None)[1])
    with pytest.raises(ls.Error, match=words):
        fit(module, torch.optim.SGD(module.parameters()))


def test_frozen_parts_stay_so_and_the_seed_sets_one_thread():
    module = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)).eval()
    module[1].train()
    fit(module, torch.optim.SGD(module.parameters()))
    assert module[0].num_batches_tracked == 0
    fit(module.eval(), torch.optim.SGD(module.parameters()))
    assert module[0].num_batches_tracked == 3
    torch.set_num_threads(2)
    ls.seed_everything(0)
    assert torch.get_num_threads() == 1
