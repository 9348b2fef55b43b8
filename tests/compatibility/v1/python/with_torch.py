"""Frozen at version 1: never edit this to follow a change.

In an empty folder it suspends itself, which made stored/torch. Given that, it must finish.
"""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

import lockstep
from lockstep.torch import TorchModel, TorchOptimizer

samples = [(torch.tensor([index % 5, index % 3]) / 4, index % 2) for index in range(32)]
network = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2))
optimizer = torch.optim.Adam(network.parameters(), 0.1)
scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 6], 0.5)
trainer = lockstep.Trainer(
    TorchModel(module=network, loss=nn.CrossEntropyLoss()),
    TorchOptimizer(optimizer=optimizer, scheduler=scheduler, every="update", monitor="loss"),
    DataLoader(samples, batch_size=8, shuffle=True),
    epochs=2,
    shards=1,
    checkpoints=lockstep.Checkpoints(sys.argv[1], every_epochs=0),
)
trainer.on("train_batch_end", lambda trainer: trainer.suspend(), filter=lockstep.once(3))
state = trainer.fit()

assert (state.resumed_from_step, network[1].num_batches_tracked) == (3, 8)
assert optimizer.param_groups[0]["lr"] == 0.025
assert abs(state.metrics["train_loss"] - 0.772884) < 1e-4, state.metrics
