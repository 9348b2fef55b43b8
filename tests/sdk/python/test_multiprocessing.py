"""Process, Pool, Queue and which_numa.

A test runs a program of its own where the parent's exit, signals or Env matter.
"""

import ast
import copy
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import lockstep
from lockstep._life_cycle import COMMAND
from lockstep.multiprocessing import Pool, Process, Queue, which_numa

SIMULATED = {
    "LOCKSTEP_PLUGIN_PATH": str(COMMAND.resolve().parents[1] / "tests/plugins"),
    "LOCKSTEP_BACKEND": "simcuda",
    "SIMULATE": "devices=2",
}
MEMORY_ERRORS = "sys/devices/system/edac/mc/mc0/ue_count"
PATIENCE = 100

needs_simulation = pytest.mark.skipif(
    not Path(SIMULATED["LOCKSTEP_PLUGIN_PATH"], "liblockstep_simcuda.so").exists(),
    reason="it needs the simulated GPUs of a build tree",
)


def program(definitions, main):
    return (
        "import multiprocessing, os, signal, sys, threading, time\n"
        "import lockstep\n"
        "from lockstep.multiprocessing import Pool, Process, Queue, which_numa\n"
        f"{textwrap.dedent(definitions)}\n"
        "if __name__ == '__main__':\n"
        f"{textwrap.indent(textwrap.dedent(main), '    ')}\n"
    )


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def ended(process):
    process.start()
    process.join(PATIENCE)
    return process


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A made-up sysfs with sound memory. This process's children see it too."""
    root = tmp_path / "host"
    write(root / MEMORY_ERRORS, "0\n")
    monkeypatch.setenv("LOCKSTEP_HOST_ROOT", str(root))
    return root


def test_a_process_behaves_as_multiprocessings_own(run):
    source = program(
        """
        state = "imported"

        def leaf(queue, *, word):
            queue.put((word, multiprocessing.parent_process().name))

        class Branch(Process):
            def __init__(self, queue, go):
                super().__init__(name="branch")
                self.queue, self.go = queue, go

            def run(self):
                self.go.recv()
                assert multiprocessing.current_process() is self
                assert multiprocessing.parent_process().is_alive()
                child = Process(target=leaf, args=[self.queue], kwargs={"word": state})
                child.start()
                child.join()
        """,
        """
        from multiprocessing.connection import wait
        state = "changed"
        queue, (go, send_go) = Queue(), multiprocessing.Pipe()
        branch = Branch(queue, go)
        assert isinstance(branch, multiprocessing.Process)
        branch.start()
        assert multiprocessing.active_children() == [branch]
        assert branch.is_alive() and branch.exitcode is None and not wait([branch.sentinel], 0)
        send_go.send(None)
        print(*queue.get())
        wait([branch.sentinel])
        branch.join()
        print(branch.exitcode, branch.verdict, multiprocessing.active_children())
        branch.close()
        print(multiprocessing.get_start_method(allow_none=True), lockstep.env.has_started)
        """,
    )
    result = run(source)
    assert (result.stdout, result.stderr) == ("imported branch\n0 None []\nNone False\n", "")


def test_a_closed_process_leaves_no_descriptor_or_thread():
    ended(Process()).close()  # The first starts the resource tracker.
    descriptors, threads = set(Path("/proc/self/fd").iterdir()), set(threading.enumerate())
    ended(Process()).close()
    with pytest.raises(TypeError, match="pickle"):
        Process(args=[threading.Lock()]).start()
    assert set(Path("/proc/self/fd").iterdir()) <= descriptors
    wait_until(lambda: set(threading.enumerate()) <= threads)


def test_a_queue_for_forks_is_refused():
    with pytest.raises(lockstep.Error, match="made for the fork method"):
        Process(args=[multiprocessing.get_context("fork").Queue()]).start()


def test_a_pool_maps_raises_replaces_its_workers_and_ends_quietly(capfd):
    with Pool(1, maxtasksperchild=2) as pool:
        assert pool.map(abs, [-1, -2], chunksize=2) == [1, 2]
        first = pool.apply(os.getpid)
        assert pool.apply(os.getpid) != first
        with pytest.raises(ValueError, match="invalid literal"):
            pool.apply(int, ["x"])
    assert capfd.readouterr().err == ""


def test_a_queue_keeps_to_its_size():
    queue = Queue(1)
    queue.put("only")
    assert queue.full()
    assert queue.get(timeout=PATIENCE) == "only"


def test_items_of_several_slices_pass_through_a_queue_and_a_pool():
    array = np.arange(3_000_000, dtype=np.float32).reshape(1000, -1)
    items = [array, array.T, array[:, ::2], array[:0], array.tobytes(), "x" * 5_000_000]
    queue = Queue()
    with Pool(1) as pool:
        for item in items:
            queue.put(item)
            for received in queue.get(timeout=PATIENCE), pool.apply(copy.copy, [item]):
                assert np.array_equal(received, item)


def test_an_item_that_cannot_be_pickled_spoils_no_other(capfd):
    queue = Queue()
    queue.put(threading.Lock())
    queue.put("next")
    assert queue.get(timeout=PATIENCE) == "next"
    assert "cannot pickle" in capfd.readouterr().err
    with Pool(1) as pool:
        with pytest.raises(TypeError, match="cannot pickle"):
            pool.apply(id, [threading.Lock()])
        assert pool.apply(abs, [-1]) == 1


def test_a_dropped_queue_ends_its_thread():
    before = set(threading.enumerate())
    queue = Queue()
    queue.put(None)
    (feeder,) = set(threading.enumerate()) - before
    del queue
    feeder.join(PATIENCE)
    assert not feeder.is_alive()


# NUMA


def test_all_threads_are_bound_before_the_arguments_are_unpickled(run, host):
    processor = max(os.sched_getaffinity(0))
    write(host / "sys/devices/system/node/node0/cpulist", f"{processor},4000-4003\n")
    source = program(
        """
        from pathlib import Path
        threading.Thread(target=threading.Event().wait, daemon=True).start()

        def look():
            return {
                (tuple(os.sched_getaffinity(int(task.name))),
                 (task / "numa_maps").read_text().split()[1])
                for task in Path("/proc/self/task").iterdir()
            }

        class Looker:
            def __reduce__(self):
                return look, ()
        """,
        """
        before = os.sched_getaffinity(0)
        child = Process(target=print, args=[Looker()], numa=0)
        child.start()
        child.join()
        assert os.sched_getaffinity(0) == before
        assert "bind" not in Path("/proc/self/numa_maps").read_text()
        """,
    )
    result = run(source)
    if "cannot bind its memory" in result.stderr or not Path("/proc/self/numa_maps").exists():
        pytest.skip("this host does not let a process bind its memory")
    assert result.returncode == 0, result.stderr
    assert ast.literal_eval(result.stdout) == {((processor,), "bind:0")}


def test_a_binding_that_is_not_allowed_is_a_warning(host):
    write(host / "sys/devices/system/node/node999/cpulist", "4000\n")
    with pytest.warns(RuntimeWarning) as warned:
        assert ended(Process(name="far", numa=999)).exitcode == 0
    assert [str(each.message).split(":")[0] for each in warned] == [
        "far cannot bind its processors to NUMA node 999",
        "far cannot bind its memory to NUMA node 999",
    ]
    assert warned[0].filename == __file__


def test_a_wrong_node_is_an_error_in_the_parent(host):
    for node in 0, 2:
        write(host / f"sys/devices/system/node/node{node}/cpulist", "0\n")
    with pytest.raises(lockstep.Error, match="no NUMA node 1. This host has: 0, 2"):
        Process(numa=1)
    with pytest.raises(lockstep.Error, match="node is -1"):
        Process(numa=-1)
    for wrong in "0", True:
        with pytest.raises(TypeError, match="must be an integer"):
            Process(numa=wrong)


@needs_simulation
def test_which_numa_gives_a_devices_node_without_starting_the_env(run, host):
    write(host / "sys/bus/pci/devices/0000:11:00.0/numa_node", "3\n")
    source = program(
        """
        def attempt(backend, device):
            lockstep.set_backend(backend)
            try:
                print(which_numa(device))
            except lockstep.Error as error:
                print(str(error).splitlines()[0])
        """,
        """
        for device in 0, 1, 2:
            attempt("simcuda", device)
        for backend in "cpu", "deviceless", "cdua":
            attempt(backend, 0)
        print(lockstep.env.has_started)
        """,
    )
    lines = run.output(source, variables=SIMULATED).splitlines()
    assert lines[:4] == ["None", "3", "there is no device 2. There are 0 to 1", "None"]
    assert "the driver is missing" in lines[4]
    assert 'no backend named "cdua"' in lines[5]
    assert lines[6] == "False"


def test_which_numa_takes_a_number():
    with pytest.raises(TypeError, match="the device is 'cuda', but must be an integer"):
        which_numa("cuda")


# Large arguments, and timeouts


def available_gigabytes():
    return int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) / 1e6


@pytest.mark.skipif(available_gigabytes() < 12, reason="it needs 12 GB of memory")
def test_an_argument_over_4_gb_arrives(run):
    source = program(
        """
        import numpy as np

        def show(array):
            print(array.size, array[[0, 2**31, 2**32, -1]])
        """,
        """
        array = np.zeros(2**32 + 2, np.uint8)
        array[[0, 2**31, 2**32, -1]] = 1, 2, 3, 4
        Process(target=show, args=[array]).start()
        """,
    )
    assert run.output(source) == f"{2**32 + 2} [1 2 3 4]\n"


class Calling:
    """An argument that makes a call when it is unpickled."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def test_start_and_join_do_not_wait_for_a_child_that_reads_no_arguments():
    process = Process(args=[Calling(signal.pause), bytes(2**24)])
    process.start()
    process.join(0.05)
    assert process.is_alive()
    process.kill()
    process.join()
    assert (process.exitcode, process.verdict) == (-signal.SIGKILL, None)


def test_a_child_that_dies_before_it_has_read_its_arguments_has_failed(host):
    process = ended(Process(args=[Calling(os._exit, 4), bytes(2**24)]))
    assert (process.exitcode, process.verdict["healthy"]) == (4, True)


def test_join_keeps_to_its_timeout_when_the_child_has_closed_its_sentinel():
    process = Process(args=[Calling(os.closerange, 3, 4096), Calling(signal.pause)])
    process.start()
    assert multiprocessing.connection.wait([process.sentinel], PATIENCE)
    process.join(0.05)
    assert process.is_alive()
    process.terminate()
    process.join()
    assert (process.exitcode, process.verdict) == (-signal.SIGTERM, None)


def test_join_keeps_to_its_timeout_during_the_health_check(host):
    count = host / MEMORY_ERRORS
    count.unlink()
    os.mkfifo(count)
    process = Process(target=sys.exit, args=[3])
    process.start()
    with count.open("w") as held:  # That returns once the check has come to read it.
        process.join(0.05)
        assert (process.exitcode, process.verdict) == (3, None)
        count.unlink()
        held.write("2\n")
    process.join()
    assert process.verdict["healthy"] is False


# Failures


def test_a_failure_gets_a_verdict_without_a_join(host, capfd):
    write(host / MEMORY_ERRORS, "2\n")
    process = Process(target=signal.raise_signal, args=[signal.SIGKILL], name="victim")
    process.start()
    wait_until(lambda: process.verdict)
    assert process.verdict["healthy"] is False
    process.join()
    heading, finding = capfd.readouterr().err.splitlines()
    assert heading == (
        f"lockstep: victim (process {process.pid}) was killed by signal 9, and the health check "
        "has found a hardware fault"
    )
    assert finding.startswith("  fault    host memory")


def test_a_health_check_that_cannot_run_says_why(monkeypatch, capfd):
    monkeypatch.setenv("LOCKSTEP_CONFIG", "/no/such.json")
    assert ended(Process(target=sys.exit, args=[3])).verdict["healthy"] is None
    assert "/no/such.json" in capfd.readouterr().err


def test_an_exception_aborts_the_childs_env_and_the_exit_awaits_the_verdict(run, host):
    source = program(
        """
        def fail():
            from multiprocessing.util import Finalize
            lockstep.world.barrier()
            Finalize(None, look, exitpriority=0)
            raise ValueError("broken")

        def look():
            try:
                lockstep.world.barrier()
            except lockstep.Error as error:
                print(error.code)
        """,
        "Process(target=fail).start()",
    )
    result = run(source)
    assert (result.returncode, result.stdout) == (0, "aborted\n")
    assert "ValueError: broken" in result.stderr
    assert "exited with status 1, and the health check has found no hardware fault" in result.stderr


@pytest.mark.parametrize("ranks", [None, 1])
def test_a_child_that_stops_or_is_ended_has_not_failed(run, ranks):
    source = program(
        """
        def resent(ready):
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
            ready.put(None)
            while True:
                time.sleep(0.01)

        def interrupted():
            signal.raise_signal(signal.SIGINT)
        """,
        """
        ready = Queue()
        children = [
            Process(target=sys.exit, args=[75]),
            Process(target=interrupted),
            Process(target=resent, args=[ready]),
            Process(target=signal.pause),
        ]
        for child in children:
            child.start()
        children[3].kill()
        ready.get()
        children[2].terminate()
        for child in children:
            child.join()
            print(child.exitcode, child.verdict)
        Process(target=signal.pause, daemon=True).start()
        """,
    )
    result = run(source, ranks)
    assert (result.returncode, result.stdout) == (0, "75 None\n1 None\n9 None\n-9 None\n")
    assert "lockstep:" not in result.stderr


def test_ctrl_c_is_no_failure_while_a_child_starts_or_flushes_its_queue(run):
    source = program(
        """
        def overfill(queue):
            from multiprocessing.util import Finalize
            queue.put(bytes(2**20))
            Finalize(None, signal.raise_signal, [signal.SIGINT], exitpriority=0)
            queue.cancel_join_thread()
        """,
        """
        queue = Queue()
        starting, flushing = Process(target=signal.pause), Process(target=overfill, args=[queue])
        starting.start()
        os.kill(starting.pid, signal.SIGINT)
        flushing.start()
        for child in starting, flushing:
            child.join()
            print(child.verdict)
        """,
    )
    result = run(source)
    assert result.stdout == "None\nNone\n"
    assert result.stderr.count("\nKeyboardInterrupt") == 2


@pytest.mark.parametrize(
    "then",
    ["while True: pass", "lockstep.world.barrier()", "child.join(); os._exit(0)"],
    ids=["busy", "blocked", "joining"],
)
def test_a_childs_failure_ends_the_job_with_its_status(run, host, then):
    source = program(
        "",
        f"""
        if lockstep.world.rank == 0:
            signal.pause()
        print("not flushed")
        child = Process(target=sys.exit, args=[7], name="helper")
        child.start()
        {then}
        """,
    )
    result = run(source, ranks=2, variables={"PYTHONUNBUFFERED": ""})
    assert (result.returncode, result.stdout) == (7, "not flushed\n")
    for part in "lockstep: helper (process", "lockstep: rank 1 (process", "no hardware fault":
        assert part in result.stderr


def test_a_grandchilds_hardware_fault_restarts_the_job(run, host):
    source = program(
        f"""
        def harm():
            with open({str(host / MEMORY_ERRORS)!r}, "w") as count:
                count.write("1")
            signal.raise_signal(signal.SIGKILL)

        def branch():
            Process(target=harm).start()
            signal.pause()
        """,
        """
        if os.environ["LOCKSTEP_RESTART_COUNT"] == "0":
            Process(target=branch).start()
            signal.pause()
        print("restarted")
        """,
    )
    result = run(source, ranks=1)
    assert (result.returncode, result.stdout) == (0, "restarted\n")
    assert "exited with status 137" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_the_job_kills_the_child_but_lets_the_rank_save(run, number):
    source = program(
        "",
        f"""
        signal.signal({int(number)}, lambda *_: None)
        child = Process(target=signal.pause)
        child.start()
        print("ready", flush=True)
        child.join()
        print(child.exitcode)
        sys.exit(75)
        """,
    )
    job = run.start(source, ranks=1)
    assert job.stdout.readline() == "ready\n"
    job.send_signal(number)
    assert job.communicate(timeout=PATIENCE) == (f"{-number}\n", "")
    assert job.returncode == 75


def test_a_sigterm_to_the_child_alone_ends_the_job_and_leaves_no_semaphore(run, host):
    source = program(
        "",
        """
        lock = multiprocessing.get_context("spawn").Lock()
        print(lock._semlock.name.lstrip("/"), end="")
        Process(target=signal.raise_signal, args=[signal.SIGTERM]).start()
        signal.pause()
        """,
    )
    result = run(source, ranks=1)
    assert result.returncode == 128 + signal.SIGTERM
    assert result.stdout and not Path(f"/dev/shm/sem.{result.stdout.strip()}").exists()


# What a child inherits

SHOW = """
    def show(label):
        env, world = lockstep.env, lockstep.world
        world.barrier()
        line = f"{label} {env.backend}:{env.device} seed {env.seed} rank {world.rank}/{world.size}"
        os.write(1, f"{line}\\n".encode())

    def show_child(label):
        child = Process(target=show, args=[label])
        child.start()
        child.join()
    """


@needs_simulation
def test_a_child_inherits_the_seed_and_backend_that_code_has_chosen(run):
    source = program(
        SHOW, "lockstep.set_backend('simcuda'); lockstep.seed_everything(42); show_child('child')"
    )
    output = run.output(source, variables=SIMULATED | {"LOCKSTEP_BACKEND": "cpu"})
    assert output == "child simcuda:0 seed 42 rank 0/1\n"


@needs_simulation
def test_a_ranks_child_is_a_job_of_its_own_on_the_same_device(run):
    source = program(
        SHOW,
        """
        if os.environ["LOCKSTEP_RANK"] == "1":
            show_child("early")
            assert not lockstep.env.has_started
        show("rank")
        if lockstep.world.rank == 1:
            show_child("late")
        """,
    )
    assert sorted(run.output(source, ranks=2, variables=SIMULATED).splitlines()) == [
        "early simcuda:1 seed 0 rank 0/1",
        "late simcuda:1 seed 0 rank 0/1",
        "rank simcuda:0 seed 0 rank 0/2",
        "rank simcuda:1 seed 0 rank 1/2",
    ]


@needs_simulation
def test_so_is_the_child_of_another_launchers_rank(run):
    place = {"RANK": "7", "WORLD_SIZE": "8", "LOCAL_RANK": "3", "MASTER_ADDR": "127.0.0.1"}
    output = run.output(program(SHOW, "show_child('child')"), variables=SIMULATED | place)
    assert output == "child simcuda:1 seed 0 rank 0/1\n"


def test_a_child_has_a_trace_file_of_its_own(run, tmp_path):
    write(tmp_path / "settings.json", '{"trace": "job.json"}')
    source = program(
        """
        def work(name):
            lockstep.submit(len, lockstep.reads(lockstep.ones(1)), name=name)
            lockstep.env.close()
        """,
        "work('of the rank'); Process(target=work, args=['of the child']).start()",
    )
    run.output(source, ranks=1, variables={"LOCKSTEP_CONFIG": "settings.json"})
    (childs,) = tmp_path.glob("job.*.json")
    assert "of the child" in childs.read_text()
    jobs = (tmp_path / "job.json").read_text()
    assert "of the rank" in jobs and "of the child" not in jobs


def test_the_import_leaves_the_heavy_parts_of_multiprocessing_alone():
    source = "import sys, lockstep.multiprocessing; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    assert not {"multiprocessing.queues", "multiprocessing.pool"} & set(modules)
