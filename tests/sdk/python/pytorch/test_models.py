"""Models and data as they really arrive, under the trainer and in an own loop."""

import os

import peft
import pytest
import torch
import transformers
from jobs import assert_identical, first_step, fit, gradient_of, network, points, prepare
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils import data

import lockstep as ls
from lockstep.torch import TorchModel


def by_trainer(model, loader, loss=cross_entropy, **options):
    fit(TorchModel(model, loss), torch.optim.SGD(model.parameters(), 0.1), loader, **options)


def by_loop(model, loader, loss=cross_entropy, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in prepare(model, optimizer, loader, **options).steps():
        for x, y in step:
            step.backward(loss(model(x), y))
        optimizer.step()
        optimizer.zero_grad()


either = pytest.mark.parametrize("train", [by_trainer, by_loop])


def test_the_trainer_and_the_loop_give_the_same_bits():
    models = [network(nn.BatchNorm1d(8), nn.Dropout()) for _ in range(2)]
    for train, model in zip((by_trainer, by_loop), models, strict=True):
        train(model, data.DataLoader(points(), 8, shuffle=True))
    assert_identical(models[0].state_dict(), models[1].state_dict())


@either
@pytest.mark.parametrize("samples", [5, 18, 19, 23])
def test_batch_norm_takes_any_last_batch_that_it_takes_in_pytorch(train, samples):
    model = network(nn.BatchNorm1d(8))
    train(model, data.DataLoader(points(samples), 16))
    assert model[1].num_batches_tracked == -(-samples // 16)


@either
def test_sync_batch_norm_is_refused_unless_it_is_frozen_or_sees_the_whole_batch(train):
    loader = data.DataLoader(points(), 22)
    with pytest.raises(ls.Error, match='"1" is a SyncBatchNorm.*4 shards.*shards=1'):
        train(network(nn.SyncBatchNorm(8)), loader)
    train(network(nn.SyncBatchNorm(8).eval()), loader)
    model, plain = network(nn.SyncBatchNorm(8)), network(nn.BatchNorm1d(8))
    train(model, loader, shards=1)
    plain(points().tensors[0])
    torch.testing.assert_close(model[1].running_var, plain[1].running_var)


@either
def test_weights_at_odd_addresses_train_and_resume_and_frozen_ones_stay_there(train, tmp_path):
    def make(is_odd):
        model = network()
        for each in model.parameters() if is_odd else ():
            raw = bytearray(1) + each.detach().numpy().tobytes()
            each.data = torch.frombuffer(raw, dtype=each.dtype, offset=1).view(each.shape)
        model[0].requires_grad_(False)
        return model

    aligned, loader = make(False), data.DataLoader(points(), 8)
    train(aligned, loader)
    for _ in range(2):
        train(odd := make(True), loader, checkpoints=tmp_path)
        torch.testing.assert_close(odd.state_dict(), aligned.state_dict())
        assert odd[0].weight.data_ptr() % 2 == 1


@either
@pytest.mark.parametrize(
    ("stored", "factor", "given"),
    [(ls.i64, 1, torch.int64), (ls.i32, 1, torch.int32), (ls.i64, 2, torch.float32)],
)
def test_integer_inputs_stay_integers_unless_they_are_scaled(train, stored, factor, given):
    model, seen = network(), []
    model.register_forward_pre_hook(lambda _, x: (seen.append(x[0]), x[0].float())[1])
    inputs = ls.tensor([[2**24 + 1] * 4] * 8, stored)
    train(model, ls.DataLoader(ls.TensorDataset(inputs, ls.tensor([0] * 8), factor)))
    assert seen[0].dtype == given and (factor != 1 or seen[0][0, 0] == 2**24 + 1)


def test_narrow_gradients_accumulate_in_f32():
    x = (torch.rand(96, 64, generator=torch.manual_seed(0)) + 0.5).bfloat16()
    model, seen = nn.Linear(64, 1, bias=False).bfloat16(), []
    trainer = ls.Trainer(
        TorchModel(model, lambda y, _: y.float().flatten()),
        torch.optim.SGD(model.parameters()),
        data.DataLoader(data.TensorDataset(x, x), 6),
        shards=6,
        accumulate=16,
    )
    trainer.on("before_optimizers_step", lambda _: seen.append(gradient_of(model)))
    trainer.fit()
    assert_identical(seen[0], x.double().mean(0).float().bfloat16().double())


def test_frozen_parameters_are_in_no_sum():
    model, names = network(), []
    model[0].requires_grad_(False)
    trainer = ls.Trainer(
        TorchModel(model, cross_entropy), torch.optim.SGD(model.parameters()), points()
    )
    trainer.on("before_optimizers_step", lambda _: names.extend(trainer.gradients()))
    trainer.fit()
    assert names == ["2.bias", "2.weight"]


def loaded():
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)
    return transformers.GPT2Model(config).eval()


def with_new_head():
    model = network(nn.Dropout()).eval()
    model[-1] = nn.Linear(8, 3)
    return model


def with_part_in_eval():
    model = loaded().train()
    model.h.eval()
    return model


def with_frozen_backbone():
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2ForSequenceClassification(config).eval()
    model.transformer.requires_grad_(False)
    model.score.train()
    return model


@pytest.mark.parametrize(
    ("make", "off"),
    [
        (with_frozen_backbone, 4),
        (loaded, 0),
        (with_new_head, 0),
        (
            lambda: peft.get_peft_model(
                loaded(), peft.LoraConfig(lora_dropout=0.1, fan_in_fan_out=True)
            ),
            0,
        ),
        (
            lambda: peft.get_peft_model(
                network(nn.Dropout()).eval(), peft.LoraConfig(target_modules=["0"])
            ),
            0,
        ),
        (lambda: nn.Sequential(loaded(), nn.Linear(8, 3)), 0),
        (lambda: nn.Sequential(loaded().requires_grad_(False), nn.Linear(8, 3)), 4),
        (with_part_in_eval, 3),
        (lambda: network(nn.Dropout().eval(), nn.Dropout()), 1),
    ],
)
def test_a_model_that_arrives_in_eval_has_its_dropouts_on_but_for_frozen_parts(make, off):
    for begin in (prepare, lambda *things: fit(*things, epochs=0)):
        model = make()
        begin(model, torch.optim.SGD(model.parameters()), data.DataLoader(points()))
        assert sum(not x.training for x in model.modules() if isinstance(x, nn.Dropout)) == off


def unpooling(logits, y):
    return nn.functional.max_unpool1d(
        logits[:, None], torch.arange(3).expand(len(y), 1, 3), 2
    ).mean()


def test_an_operation_with_no_deterministic_kernel_has_a_cure_and_a_way_to_go_on(run):
    with pytest.raises(ls.Error, match="no deterministic kernel for max_unpool.*warn_only=True"):
        by_trainer(network(), points(), unpooling)
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with pytest.warns(UserWarning, match="deterministic"):
            first_step(TorchModel(network(), unpooling), points())
    finally:
        torch.use_deterministic_algorithms(True)
    source = """
        import torch, lockstep.torch
        for step in lockstep.torch.prepare(torch.utils.data.DataLoader([0])).steps():
            for x in step:
                x.put_(x, x)
        """
    assert "lockstep: PyTorch has no deterministic kernel for put_" in run(source).stderr
    assert not torch.utils.deterministic.fill_uninitialized_memory
    assert os.environ["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"
