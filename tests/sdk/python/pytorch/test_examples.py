"""The examples of an own loop, held against plain PyTorch on whole batches."""

import subprocess
import sys
import time

import torch
from conftest import BUILD, SOURCE
from jobs import assert_identical, prepare
from torch.nn.functional import softplus
from torch.utils.data import DataLoader

import lockstep as ls

EXAMPLES = SOURCE / "sdk/examples/python"
sys.path.append(str(EXAMPLES))

import fashion_data  # noqa: E402
import torch_contrastive  # noqa: E402
import torch_gan  # noqa: E402
import torch_lora  # noqa: E402


def start(folder, name, ranks, *flags):
    launcher = [BUILD / "bin/lockstep", "run", "-n", str(ranks), "--", sys.executable]
    command = [*launcher, EXAMPLES / name, "--output", "result.pt", *map(str, flags)]
    return subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True)


def result(folder, *arguments):
    with start(folder, *arguments) as job:
        errors = job.stderr.read()
    assert job.returncode == 0 and "lockstep: warning" not in errors, errors
    return torch.load(folder / "result.pt")


def test_the_gan_follows_pytorch(tmp_path):
    found = result(tmp_path, "torch_gan.py", 3, "--epochs", 1, "--train-limit", 195)
    ls.seed_everything(0, per_rank=False)
    generator, critic = torch_gan.networks()
    first = [each.detach().clone() for each in (generator[0].weight, critic[0].weight)]
    generating = torch.optim.Adam(generator.parameters(), 2e-4, betas=(0.5, 0.999))
    judging = torch.optim.Adam(critic.parameters(), 2e-4, betas=(0.5, 0.999))
    loader = DataLoader(torch_gan.ImagesWithNoise(fashion_data.FOLDER, 195), 64, shuffle=True)
    for real, noise in [batch for step in prepare(loader, shards=1).steps() for batch in step]:
        judging.zero_grad()
        (
            softplus(-critic(real)).mean() + softplus(critic(generator(noise).detach())).mean()
        ).backward()
        judging.step()
        generating.zero_grad()
        softplus(-critic(generator(noise))).mean().backward()
        generating.step()
    for state, module, initial in zip(found, (generator, critic), first, strict=True):
        moved = (module[0].weight - initial).norm()
        assert (state["0.weight"] - module[0].weight).norm() < 1e-3 * moved


def test_the_contrastive_loss_follows_pytorch(tmp_path):
    found = result(tmp_path, "torch_contrastive.py", 3, "--epochs", 2, "--train-limit", 517)
    ls.seed_everything(0, per_rank=False)
    model = torch_contrastive.Encoders()
    optimizer = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    images = torch.tensor(fashion_data.read(fashion_data.FOLDER, "train", 517)[0])
    for batch in images.split(256) * 2:
        optimizer.zero_grad()
        model.loss(*model(batch)).backward()
        optimizer.step()
    torch.testing.assert_close(found, model.state_dict(), rtol=1e-4, atol=1e-5)


LORA = ["--steps", 3, "--batch-size", 6, "--length", 24]


def test_lora_with_no_dropout_follows_pytorch(tmp_path):
    found = result(tmp_path, "torch_lora.py", 2, *LORA, "--dropout", 0)
    ls.seed_everything(0, per_rank=False)
    model, texts = torch_lora.load_model(0), torch_lora.paragraphs(None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.25, total_iters=10)
    batches = list(torch_lora.loader_of(texts[16:34], 6, 24))
    assert any((batch["labels"] == -100).any() for batch in batches)
    for batch in batches:
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), optimizer.zero_grad(), scheduler.step()
    for name, adapter in found["adapters"].items():
        right = model.get_parameter(name)
        assert (adapter - right).norm() < 1e-3 * right.norm(), name
    (held_out,) = torch_lora.loader_of(texts[:16], 16, 24)
    assert abs(found["metrics"]["loss"] - model(**held_out).loss.item()) < 1e-4


def test_lora_with_dropout_has_one_set_of_bits_on_any_ranks_and_across_a_kill(tmp_path):
    whole = result(tmp_path, "torch_lora.py", 1, *LORA)
    (tmp_path / "result.pt").unlink()
    saving = ["--checkpoint-dir", "saved", "--checkpoint-every", 1]
    with start(tmp_path, "torch_lora.py", 2, *LORA, *saving) as job:
        while not list(tmp_path.glob("saved/*-step-1")) and job.poll() is None:
            time.sleep(0.005)
        job.kill()
        job.stderr.read()
    assert list(tmp_path.glob("saved/*-step-1")) and not (tmp_path / "result.pt").exists()
    assert_identical(result(tmp_path, "torch_lora.py", 3, *LORA, *saving), whole)
