"""Frozen at version 1: never edit this to follow a change. It runs as 2 ranks."""

import numpy as np

import lockstep as ls
from lockstep import world

ls.set_backend(name="cpu")
assert not ls.env.has_started
assert ls.seed_everything(seed=5, per_rank=False) == ls.env.seed == 5
assert (ls.env.backend, ls.env.device) == ("cpu", 0) and ls.env.threads >= 1

x = ls.tensor([[1.0, -2.0], [3.0, 4.0]])
assert (x.shape, x.dtype, x.size, len(x)) == ((2, 2), ls.f32, 4, 2)
assert (-(x + x - 1) * 2 / 4 @ ls.ones(2, 1)).reshape(-1).tolist() == [2, -6]
assert ls.divide(ls.multiply(a=x, b=x), ls.subtract(ls.add(x, x), x))[1:].tolist() == [[3, 4]]
assert ls.clamp(ls.scale(x, factor=2), low=0, high=7)[1].tolist() == [6, 7]
assert ls.matmul(x, x, transpose_a=True, transpose_b=False).numpy()[0, 0] == 10
assert ls.argmax(x, axis=1).tolist() == [0, 1] and ls.max(x).item() + ls.sum(x).item() == 10
assert ls.relu_backward(dy=x, y=ls.relu(ls.add_bias(x, bias=x[0])))[0].tolist() == [1, 0]
assert ls.gather_rows(table=x, indices=ls.tensor([1])).tolist() == [[3, 4]]
logits, labels = ls.zeros((1, 2)), ls.zeros(1, dtype=ls.i64)
assert abs(ls.softmax_cross_entropy(logits, labels).item() - np.log(2)) < 1e-6
assert ls.softmax_cross_entropy_backward(logits, labels, factor=2).tolist() == [[-1, 1]]
for dtype in (ls.f64, ls.f16, ls.bf16, ls.i32, ls.Type.u8):
    assert ls.cast(x[1], dtype=dtype).tolist() == [3, 4]
y = ls.empty(2, 2)
ls.fill(y, value=1)
ls.copy(x, out=y).wait()

stream = ls.RandomStream(seed=1, purpose="guard", index=2).derive("part", 3)
assert ls.uniform(1, low=0, high=2**24, random=stream).item() == 10467743
assert ls.normal(1, mean=3, deviation=0).item() == 3

array = np.zeros((2, 2), np.float32)
ls.submit(np.add, ls.reads(x), ls.updates(y), ls.writes(ls.from_dlpack(array)), name="add")
ls.env.wait()
assert np.array_equal(array, 2 * np.from_dlpack(x))
ls.save_safetensors(path=f"{world.rank}.safetensors", tensors={"x": x})
assert ls.load_safetensors(f"{world.rank}.safetensors")["x"].tolist() == x.tolist()
try:
    x + ls.ones(3)
    raise AssertionError
except ls.Error as error:
    assert (error.code, error.rank) == ("invalid_argument", None)

assert isinstance(world, ls.Communicator) and world.size == 2
own, other = ls.ones(2) * (world.rank + 1), 1 - world.rank
assert world.all_gather(own[0]).tolist() == world.all_to_all(own).tolist() == [1, 2]
assert world.reduce_scatter(own, reduction="max").item() == 2
assert world.shard_sum(held=[own for _ in world.shards_held(4)], shards=4).tolist() == [6, 6]
world.send_receive(x=own, to=other, y=y[0], source=other)
world.send(own, to=1) if world.rank == 0 else world.receive(y[0], source=0)
assert y[0].tolist() == [other + 1] * 2
world.reduce(own, root=1, reduction="sum")
world.broadcast(own, root=1)
world.group(ranks=[1, 0]).all_reduce(own)
world.barrier()
assert own.tolist() == [6, 6]
place = ls.all_device_placement()[1]
assert (place.rank, place.local_rank, place.backend, place.device) == (1, 1, "cpu", 0)
assert ls.rank_zero_call(abs)(-1) == [1, None][world.rank]
ls.env.close()
