import gc
import pickle
import threading
import weakref

import numpy as np
import pytest

import lockstep as ls


def test_operators_match_numpy():
    a = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
    b = a[::-1] / 4
    x, y = ls.tensor(a), ls.tensor(b)
    for formula in ("a + b", "a - b", "a * b", "a / b", "-a", "a + 2", "2 - a", "a * 0.5", "3 / a",
                    "a / 3", "np.float32(2) * a", "a @ b.reshape(3, 2)"):  # fmt: skip
        got = eval(formula, {"a": x, "b": y, "np": np})
        assert isinstance(got, ls.Tensor), formula
        assert got.tolist() == eval(formula, {"a": a, "b": b, "np": np}).tolist(), formula


def test_in_place_operators_write_the_shared_elements():
    x = ls.ones(2, 2)
    row = before = x[1]
    row += 1
    row *= row
    row /= 8
    row -= x[0]
    assert row is before
    assert x.tolist() == [[1, 1], [-0.5, -0.5]]
    x[0] += 1
    x[1:] = 7
    x[1][0] = x[0][0]
    assert x.tolist() == [[2, 2], [2, 7]]
    assert x in {x} and x not in [None, row]


def test_functions_take_axes_and_targets():
    x = ls.tensor([[1.0, -2.0], [3.0, 4.0]])
    assert ls.sum(x).item() == 6
    assert ls.max(x, 0).tolist() == [3, 4]
    assert ls.argmax(x, axis=1).tolist() == [0, 1]
    assert ls.matmul(x, x, transpose_a=True).tolist() == (x.numpy().T @ x.numpy()).tolist()
    assert ls.matmul(x, x, transpose_b=True).tolist() == (x.numpy() @ x.numpy().T).tolist()
    assert ls.gather_rows(x, ls.tensor([1, 1])).tolist() == [[3, 4], [3, 4]]
    assert ls.cast(x, ls.u8).tolist() == [[1, 0], [3, 4]]
    ls.relu(x, out=x)
    ls.clamp(x, 0, 3, out=x)
    assert x.tolist() == [[1, 0], [3, 3]]
    big = ls.empty(1, dtype=ls.i64)
    ls.fill(big, 2**62 + 1)
    assert big.item() == 2**62 + 1


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (1.5, ls.f32),
        ([1, 2], ls.i64),
        ([[True]], ls.u8),
        (np.float64(0.1), ls.f64),
        (np.arange(6.0).reshape(2, 3).T, ls.f64),
        (np.arange(3, dtype=">f4"), ls.f32),
        (np.arange(3, dtype=np.int16), ls.i32),
        (np.arange(3, dtype=np.float16), ls.f16),
        (np.frombuffer(b"abc", np.uint8), ls.u8),
        (np.zeros((0, 4), np.float32), ls.f32),
    ],
)
def test_tensor_copies_any_array(values, dtype):
    x = ls.tensor(values)
    assert (x.dtype, x.shape) == (dtype, np.shape(values))
    assert np.array_equal(x.numpy(), values)
    assert np.array_equal(pickle.loads(pickle.dumps(x)).numpy(), values)


def test_tensor_and_numpy_are_copies():
    a = np.zeros(2, np.float32)
    x = ls.tensor(a)
    a[0] = 1
    x.numpy()[1] = 1
    assert x.tolist() == [0, 0]


def test_types_are_converted_without_a_detour():
    assert ls.tensor([0.1], ls.f64).item() == 0.1
    narrow = ls.tensor([1.5], ls.bf16)
    assert narrow.numpy().dtype == np.float32
    assert pickle.loads(pickle.dumps(narrow)).dtype == ls.bf16


def test_rows_and_printing():
    x = ls.tensor(np.arange(6, dtype=np.int32)).reshape(-1, 2)
    assert (len(x), x.size, x[-1].tolist(), x[1:].shape, x[5:].shape) == (
        3,
        6,
        [4, 5],
        (2, 2),
        (0, 2),
    )
    assert [row.tolist() for row in x] == x.tolist()
    assert repr(x[:2]) == "tensor([[0, 1],\n        [2, 3]], i32[2, 2])"
    assert str(ls.ones(2000) * 0.1) == "tensor([0.1, 0.1, 0.1, ..., 0.1, 0.1, 0.1], f32[2000])"
    assert f"{ls.tensor(0.25):.1%} {float(x[1][1])} {bool(x[0][0])}" == "25.0% 3.0 False"


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda: ls.ones(2) + ls.ones(3), ls.Error, r"f32\[2\].*f32\[3\]"),
        (lambda: ls.ones(-1), ls.Error, "-1"),
        (lambda: ls.ones(1.5), TypeError, "float"),
        (lambda: ls.ones(2**40, 2**40), ls.Error, "overflow|too many"),
        (lambda: ls.ones(2)[2], IndexError, "no row 2"),
        (lambda: ls.ones(4)[::2], ls.Error, "step"),
        (lambda: ls.ones(2).item(), ls.Error, "one element"),
        (lambda: ls.ones(2) + "a", TypeError, "unsupported"),
        (lambda: ls.ones(2) + np.ones(2), TypeError, "Tensor"),
        (lambda: ls.ones(1) == 1, TypeError, "item()"),
        (lambda: ls.tensor(["a"]), TypeError, "cannot hold"),
        (lambda: ls.tensor([1j]), TypeError, "complex"),
        (lambda: ls.from_dlpack([1]), TypeError, "__dlpack__"),
        (lambda: ls.from_dlpack(np.ones((2, 2)).T), BufferError, "C order"),
        (lambda: ls.from_dlpack(np.frombuffer(b"ab", np.uint8)), BufferError, "writable"),
        (lambda: ls.from_dlpack(np.ones(2, np.int16)), BufferError, "f32, f64"),
        (lambda: ls.ones(1).__dlpack__(stream=7), BufferError, "no stream 7"),
        (lambda: ls.ones(1).__dlpack__(dl_device=(2, 0)), BufferError, "device"),
        (lambda: ls.load_safetensors(b"/no/\xff"), ls.Error, "/no/"),
    ],
)
def test_wrong_calls_name_the_cause(call, kind, words):
    with pytest.raises(kind, match=words):
        call()


def test_random_values_follow_their_stream():
    first, second = (ls.RandomStream(5, "test").derive("part", 1) for _ in range(2))
    x = ls.uniform(10_000, low=2, high=4, random=first).numpy()
    assert np.array_equal(x, ls.uniform((10_000,), low=2, high=4, random=second).numpy())
    assert 2 <= x.min() < 2.01 and 3.99 < x.max() < 4
    y = ls.normal(10_000, mean=1, deviation=3, random=first).numpy()
    assert (y.mean(), y.std()) == pytest.approx((1, 3), abs=0.1)
    assert ls.uniform(4).tolist() != ls.uniform(4).tolist()


def test_safetensors_round_trip(tmp_path):
    ls.save_safetensors(tmp_path / "a", {"größe": ls.tensor([1, 2])})
    assert ls.load_safetensors(tmp_path / "a")["größe"].tolist() == [1, 2]


def test_dlpack_shares_memory_in_both_directions():
    x = ls.ones(3) * 2
    view = np.from_dlpack(x[1:])
    assert view.tolist() == [2, 2]
    view[0] = 5
    assert x.tolist() == [2, 5, 2]
    assert not np.shares_memory(view, np.from_dlpack(x, copy=True))

    a = np.zeros((2, 2))
    y = ls.from_dlpack(a)
    y += 1
    y.wait()
    assert a.tolist() == [[1, 1], [1, 1]]


def test_memory_that_comes_back_or_twice_keeps_its_dependencies():
    x, a = ls.zeros(4), np.zeros(4, np.float32)
    for first, second in (
        (x, ls.from_dlpack(np.from_dlpack(x)[2:])),
        (ls.from_dlpack(a), ls.from_dlpack(a[2:])),
    ):
        gate = threading.Event()
        ls.submit(lambda values, gate=gate: (gate.wait(), values.fill(3)), ls.writes(first))
        later = second + 1
        gate.set()
        assert later.tolist() == [4, 4]


def test_an_export_waits_for_readers():
    x, seen = ls.ones(1), []
    ls.submit(lambda values: (threading.Event().wait(0.05), seen.append(values[0])), ls.reads(x))
    np.from_dlpack(x)[0] = 9
    ls.env.wait()
    assert seen == [1]


def test_shared_memory_lives_as_long_as_either_side_needs_it():
    view = np.from_dlpack(ls.ones(100))
    assert ls.zeros(100).tolist() == [0] * 100  # It would reuse the block.
    assert view.sum() == 100

    a = np.ones(100)
    gone = weakref.ref(a)
    x = ls.from_dlpack(a)
    del a
    gc.collect()
    assert gone() is not None
    total = ls.sum(x)
    del x
    ls.env.wait()
    assert (total.item(), gone()) == (100, None)
