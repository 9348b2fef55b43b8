"""spawn: a whole job, started from Python."""

import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import lockstep
from lockstep.multiprocessing import spawn

PATIENCE = 100

WAITING_JOB = """
    import os, signal, subprocess, sys, time
    import lockstep
    from lockstep.multiprocessing import spawn

    def wait(saves):
        if saves:
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(75))
        helper = subprocess.Popen(["sleep", "1000"], start_new_session=True)
        os.write(1, f"{os.getppid()} {os.getpid()} {helper.pid}\\n".encode())
        while True:
            time.sleep(0.01)

    if __name__ == "__main__":
        spawn(wait, 2, [len(sys.argv) > 1])
    """


def state_of(process):
    try:
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "X"


def is_running(process):
    return state_of(process) not in "XZ"


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_function_of_main_runs_on_every_rank_and_returns_its_result(run):
    source = """
        import dataclasses, multiprocessing, os, signal
        import lockstep
        from lockstep.multiprocessing import spawn

        @dataclasses.dataclass
        class Result:
            rank: int
            total: float
            seed: int

        def work(value):
            x = lockstep.ones(1) * value
            lockstep.world.all_reduce(x)
            return Result(lockstep.world.rank, x.numpy().item(), lockstep.env.seed)

        if __name__ == "__main__":
            lockstep.seed_everything(9)
            descriptors = os.listdir("/proc/self/fd")
            print(spawn(work, 2, [3]) == [Result(0, 6, 9), Result(1, 6, 9)])
            print(os.listdir("/proc/self/fd") == descriptors)
            print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
            print(multiprocessing.get_start_method(allow_none=True))
        """
    result = run(source)
    assert (result.stdout, result.stderr) == ("True\nTrue\nTrue\nNone\n", "")


def test_any_thread_may_spawn():
    results = []
    thread = threading.Thread(target=lambda: results.extend(spawn(os.getenv, 2, ["RANK"])))
    thread.start()
    thread.join(PATIENCE)
    assert results == ["0", "1"]


def test_the_exception_of_the_rank_at_fault_comes_back(run):
    source = """
        import traceback
        import lockstep
        from lockstep.multiprocessing import spawn

        def culprit():
            if lockstep.world.rank == 1:
                raise KeyError("missing")
            lockstep.world.barrier()

        if __name__ == "__main__":
            try:
                spawn(culprit, 2)
            except KeyError as error:
                print(error.rank, *traceback.format_exception(error))
        """
    output = run.output(source)
    assert output.startswith("1 ")
    for part in "in culprit", 'raise KeyError("missing")', "lockstep: raised on rank 1":
        assert part in output


def test_an_instruction_that_has_failed_unawaited_fails_the_job():
    source = "import lockstep as ls; ls.submit(lambda _: 1 / 0, ls.reads(ls.ones(1)))"
    with pytest.raises(ZeroDivisionError):
        spawn(exec, 1, [source, {}])


def test_an_exception_that_cannot_be_pickled_comes_back_as_text():
    with pytest.raises(lockstep.Error, match="ValueError: <function") as caught:
        spawn(exec, 1, ["raise ValueError(lambda: 0)", {}])
    assert caught.value.rank == 0


def test_a_result_that_cannot_be_pickled_is_the_ranks_exception():
    with pytest.raises(TypeError, match="cannot pickle 'generator'"):
        spawn(eval, 1, ["(x for x in [])", {}])


def test_a_rank_that_dies_is_not_hidden_by_its_peers_exception():
    source = "import os, lockstep; lockstep.world.rank and os.kill(os.getpid(), 9)\n"
    with pytest.raises(lockstep.Error, match="status 137, which stands for signal 9"):
        spawn(exec, 2, [source + "lockstep.world.barrier()", {}])


def test_a_rank_that_exits_with_0_has_no_result():
    assert spawn(sys.exit, 1) == [None]


def test_a_restart_gives_the_results_of_the_last_attempt(tmp_path):
    source = "1 / int(__import__('os').environ['LOCKSTEP_RESTART_COUNT'])"
    options = {"restart": "hardware", "max_restarts": 1, "grace": 5, "stall_timeout": PATIENCE}
    results = spawn(
        eval, 1, [source, {}], health_check="exit 1", numa="off", log_dir=tmp_path, **options
    )
    assert results == [1]
    assert "ZeroDivisionError" in (tmp_path / "rank-0.log").read_text()


def test_a_missing_guard_is_an_error_and_starts_no_further_job(run, tmp_path):
    source = """
        from lockstep.multiprocessing import spawn
        with open("imports", "a") as file:
            file.write("x")
        spawn(print, 1)
        """
    result = run(source)
    assert result.returncode == 1
    assert 'under `if __name__ == "__main__":`' in result.stderr.splitlines()[-2]
    assert (tmp_path / "imports").read_text() == "xx"


def test_a_function_of_a_prompt_is_refused():
    source = "from lockstep.multiprocessing import spawn\ndef f(): pass\nspawn(f, 1)"
    result = subprocess.run([sys.executable, "-"], input=source, capture_output=True, text=True)
    assert "Define it in a script or a module" in result.stderr


def test_wrong_arguments_are_named(capfd):
    with pytest.raises(lockstep.Error, match="ranks is 0, but must be from 1 to 1024"):
        spawn(print, 0)
    with pytest.raises(TypeError, match="ranks is '2'"):
        spawn(print, "2")
    with pytest.raises(TypeError, match="the function is 2"):
        spawn(2, print)
    with pytest.raises(TypeError, match="pickles the function and its arguments"):
        spawn(print, 1, [threading.Lock()])
    with pytest.raises(lockstep.Error, match="--grace -1` has refused"):
        spawn(print, 1, grace=-1)
    assert "needs a number from 0" in capfd.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_callers_end_leaves_no_process_or_file(run, tmp_path, number):
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    caller = run.start(WAITING_JOB, variables={"TMPDIR": str(temporary)})
    processes = (caller.stdout.readline() + caller.stdout.readline()).split()
    assert len(processes) == 6 and all(map(is_running, processes))
    caller.send_signal(number)
    assert caller.wait(PATIENCE) == -number
    if number == signal.SIGKILL:  # The caller cannot wait for them then.
        wait_until(lambda: not any(map(is_running, processes)))
    assert not any(map(is_running, processes))
    assert not any(temporary.iterdir())


def test_ctrl_z_pauses_the_job_with_its_caller(run):
    caller = run.start(WAITING_JOB)
    processes = [caller.pid, *(caller.stdout.readline().split()[1] for _ in range(2))]
    caller.send_signal(signal.SIGTSTP)
    wait_until(lambda: all(state_of(each) == "T" for each in processes))
    caller.send_signal(signal.SIGCONT)
    wait_until(lambda: all(state_of(each) in "RS" for each in processes))
    assert caller.poll() is None


def test_a_job_that_saves_on_the_callers_sigterm_stops_it_with_75(run):
    caller = run.start(WAITING_JOB, arguments=["saves"])
    assert caller.stdout.readline() and caller.stdout.readline()
    caller.terminate()
    assert caller.wait(PATIENCE) == 75
