"""Frozen at version 1: never edit this to follow a change.

In an empty folder it suspends itself, which made stored/python. Given that, it must finish.
"""

import sys

import numpy as np

import lockstep as ls

KEPT = {"z": (1, {2}, b"3"), "big": 2**70, "array": np.arange(3, dtype=np.int8), "@": None}


class Line:
    def __len__(self):
        return 40

    def __getitem__(self, index):
        x = ls.uniform(1).item()
        return {"x": [x], "y": [3 * x + 1], "index": index}


class Regression(ls.Model):
    def __init__(self):
        self.network = ls.Sequential(
            ls.Linear(name="a", inputs=1, outputs=4), ls.ReLU(), ls.Dropout(probability=0.1)
        )
        self.head = ls.Linear("b", 4, 1)
        self.steps = 0

    def parameters(self):
        return self.network.parameters() | self.head.parameters()

    def train_step(self, x, y):
        hidden, first = self.network.forward(x)
        predictions, second = self.head.forward(hidden)
        error = predictions - y
        return ls.Outputs(losses=ls.sum(error * error, 1), saved=(first, second, error))

    def forward(self, x, y):
        error = self.head(self.network(x)) - y
        return {"loss": ls.sum(error * error, 1), "predictions": error + y}

    def backward(self, outputs, factor, gradients):
        first, second, error = outputs.saved
        dy = self.head.backward(error * factor, second, gradients)
        self.network.backward(dy, first, gradients, needs_dx=False)
        gradients.add(name="b.bias", term=ls.zeros(1))

    def end_step(self):
        self.steps += 1

    def save(self):
        return self.steps

    def load(self, saved):
        self.steps = saved


class Count(ls.Metric):
    def reset(self):
        return 0

    def update(self, tally, batch, outputs):
        return tally + len(outputs.predictions)

    def merge(self, tally, later):
        return tally + later

    def compute(self, tally):
        return {"count": tally}


class Keeper(ls.Callback):
    name = "keeper"
    filters = {"train_batch_begin": ls.every(2)}
    seen = 0

    def on_train_batch_begin(self, trainer, info):
        self.seen += len(info.indices)

    def save(self):
        return self.seen, KEPT

    def load(self, saved):
        self.seen, kept = saved
        assert repr(kept) == repr(KEPT)


model, keeper = Regression(), Keeper()
trainer = ls.Trainer(
    model=model,
    optimizers=[
        ls.Sgd(rate=0.1, momentum=0.5, weight_decay=0.01, parameters=model.network.parameters()),
        ls.AdamW(0.1, beta1=0.8, beta2=0.9, epsilon=1e-6, parameters=model.head.parameters()),
    ],
    data=ls.DataLoader(Line(), batch=8, drop_last=True, sampler=ls.random_sampler()),
    epochs=3,
    most_steps=100,
    shards=2,
    accumulate=2,
    precision=ls.f32,
    validation=[ls.Evaluator(Line(), name="own", mode="test", metrics=[Count()])],
    evaluate_every=0,
    sanity_batches=1,
    checkpoints=ls.Checkpoints(sys.argv[1], every_steps=0, every_epochs=0, keep_last=1),
    callbacks=[
        keeper,
        ls.clip_by_norm(10),
        ls.clip_by_value(10),
        ls.rate_schedule(warmup_steps=2, decay=ls.cosine_decay(last=0.5)),
        ls.early_stopping(ls.Monitor(metric="own/loss", better="lower", margin=0), patience=5),
    ],
    progress="none",
    match_names=True,
)
trainer.on("train_batch_end", lambda trainer: trainer.suspend(), filter=ls.once(7), name="suspend")
state = trainer.fit()

assert (state.resumed_from_step, state.steps, state.updates, state.outcome) == (
    7,
    15,
    7,
    "finished",
)
assert (model.steps, keeper.seen, state.metrics["own/count"]) == (15, 56, 40)
assert trainer.planned_steps == trainer.calls("train_batch_end") == 15
assert abs(state.metrics["own/loss"] - 0.208713) < 1e-4, state.metrics
trainer.save_model("model.safetensors")
trainer.load_model("model.safetensors")
assert ls.evaluate(model, ls.Evaluator(Line(), mode="predict")).predictions.shape == (40, 1)

data = ls.TensorDataset(inputs=ls.ones(4, 1), targets=ls.zeros(4, dtype=ls.i64), factor=2)
classifier = ls.Classifier(ls.Sequential(ls.Linear("c", 1, 1)))
batches = ls.budgeted_batches(ls.sorted_sampler([1, 2, 3, 4]), lengths=[1, 2, 3, 4], budget=4)
result = ls.evaluate(classifier, ls.DataLoader(data, batch_sampler=batches))
assert (result.samples, result.metrics["accuracy"]) == (4, 1)
