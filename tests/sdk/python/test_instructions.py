import contextlib
import gc
import signal
import threading
import traceback
import weakref

import numpy as np
import pytest

import lockstep as ls


def test_a_function_runs_on_a_worker_in_program_order():
    x, y, threads = ls.ones(3), ls.empty(3), set()

    def square(source, target):
        threads.add(threading.current_thread())
        np.square(source, out=target)

    for _ in range(3):
        x += 1
        ls.submit(square, ls.reads(x), ls.writes(y))
        ls.submit(lambda a, b: np.add(a, b, out=a), ls.updates(x), ls.reads(y * 1))
    assert x.tolist() == [3306] * 3
    assert threading.current_thread() not in threads


def test_submitting_does_not_wait_and_waiting_gives_up_the_gil():
    x, gate = ls.zeros(1), threading.Event()
    ls.submit(lambda values: (gate.wait(), values.fill(1)), ls.writes(x))
    threading.Timer(0.01, gate.set).start()
    assert x.item() == 1


def test_a_full_window_does_not_keep_the_gil_from_the_workers():
    x = ls.zeros(1)
    for _ in range(3000):
        ls.submit(lambda values: np.add(values, 1, out=values), ls.updates(x))
        x += 1
    assert x.item() == 6000


def test_threads_share_the_env():
    def work(x):
        for _ in range(500):
            x += ls.uniform(2) * 0 + 1
            ls.world.all_reduce(x)
            ls.submit(lambda values: None, ls.reads(x))

    tensors = [ls.zeros(2) for _ in range(4)]
    threads = [threading.Thread(target=work, args=(x,)) for x in tensors]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [x.tolist() for x in tensors] == [[500, 500]] * 4


def test_an_exception_comes_back_itself_with_its_traceback():
    class Mine(Exception):
        pass

    def deep():
        raise Mine("no luck \udcff")

    def outer(values):
        deep()

    x = ls.zeros(2)
    ls.submit(outer, ls.writes(x))
    for _ in range(2):
        with pytest.raises(Mine) as caught:
            (x + 1).numpy()
        frames = [frame.name for frame in traceback.extract_tb(caught.tb)]
        assert frames[1:] == ["outer", "deep"]
        assert caught.value.__notes__ == ['lockstep: instruction "outer" failed']
    ls.fill(x, 1)
    assert x.tolist() == [1, 1]


def test_caught_exceptions_do_not_keep_their_frames_for_good():
    class Local:
        pass

    def fail(values):
        raise KeyError

    def attempt():
        x, local = ls.zeros(1), Local()
        ls.submit(fail, ls.writes(x))
        with contextlib.suppress(KeyError):
            x.wait()
        return weakref.ref(local)

    first = ls.zeros(1)
    ls.submit(fail, ls.writes(first))
    with pytest.raises(KeyError):
        first.wait()
    frames = [attempt() for _ in range(100)]
    gc.collect()
    assert sum(each() is not None for each in frames) <= 16
    with pytest.raises(KeyError, match="in fail"):
        first.wait()


def test_a_failure_that_nobody_awaits_comes_from_wait():
    ls.submit(lambda: 1 / 0, name="mine")
    with pytest.raises(ZeroDivisionError, match='"mine"'):
        ls.env.wait()
    ls.env.wait()


def test_what_is_only_read_cannot_be_written_and_nothing_may_be_submitted():
    x = ls.zeros(1)
    ls.submit(lambda values: values.fill(1), ls.reads(x))
    with pytest.raises(ValueError, match="read-only"):
        ls.env.wait()
    ls.submit(lambda: ls.ones(1))
    with pytest.raises(ls.Error, match="inside an instruction"):
        ls.env.wait()
    with pytest.raises(TypeError, match="reads"):
        ls.submit(print, x)


def test_an_array_that_outlives_its_function_keeps_its_values():
    kept, x = [], ls.ones(50)
    ls.submit(kept.append, ls.reads(x))
    ls.submit(kept.append, ls.reads(x + 1))
    ls.env.wait()
    del x
    others = [ls.zeros(50) for _ in range(4)]
    ls.env.wait()
    assert sorted(array.sum() for array in kept) + [others[0].numpy().sum()] == [50, 100, 0]


@pytest.mark.parametrize(
    "wait",
    [
        ls.Tensor.wait,
        ls.Tensor.numpy,
        np.from_dlpack,
        lambda x: ls.env.wait(),
        lambda x: [x + 1 for _ in range(2000)],
    ],
)
def test_ctrl_c_ends_a_wait_and_leaves_the_work_whole(wait):
    x, gate = ls.zeros(1), threading.Event()
    ls.submit(lambda values: (gate.wait(), values.fill(7)), ls.writes(x))
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            wait(x)
    finally:
        signal.signal(signal.SIGALRM, earlier)
        gate.set()
    ls.env.wait()
    assert x.item() == 7


def test_a_signal_handler_may_compute_during_a_wait():
    x, gate, seen = ls.zeros(1), threading.Event(), []
    ls.submit(lambda values: (gate.wait(), values.fill(7)), ls.writes(x))
    earlier = signal.signal(signal.SIGALRM, lambda *_: (gate.set(), seen.append((x + 1).item())))
    signal.setitimer(signal.ITIMER_REAL, 0.05)
    assert x.item() == 7
    signal.signal(signal.SIGALRM, earlier)
    assert seen == [8]
