"""The store without a trainer, file systems without locks, and narrow model files."""

import errno
import subprocess

import numpy as np
import pytest

import lockstep as ls

SIMULATION = """
import os, signal, numpy as np, lockstep
with lockstep.CheckpointStore("saved") as store, lockstep.StopRequest() as stop:
    saved = store.load_latest()
    step, field = (saved.step, saved.state["field"]) if saved else (0, np.zeros(3))
    while step < 10 and not stop.is_agreed():
        step, field = step + 1, field + 1
        store.async_save(step, {"field": field})
        if step == 4 and lockstep.world.rank == 1:
            os.kill(os.getpid(), signal.SIGTERM)
if lockstep.world.rank == 0:
    print(saved and saved.step, step, field.sum())
"""


def test_a_simulation_stops_on_request_and_goes_on(run):
    assert run.output(SIMULATION, ranks=2) == "None 4 12.0\n"
    assert run.output(SIMULATION) == "4 10 30.0\n"


def test_a_closed_store_lets_go_of_its_folder(tmp_path):
    with ls.CheckpointStore(tmp_path) as store:
        store.save(3, (b"bytes", {1: 2}), score=0.5)
    with pytest.raises(ls.Error, match="closed"):
        store.save(4, None)
    with ls.CheckpointStore(tmp_path) as again:
        latest = again.load_latest()
    assert latest == ls.Checkpoint(tmp_path / "000001-step-3", 3, 0.5, (b"bytes", {1: 2}))


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_with_no_locks_still_has_one_holder(run, code):
    source = f"#include <errno.h>\nint flock(int file, int how) {{ errno = {code}; return -1; }}"
    shim = run.folder / "shim.so"
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", shim]
    subprocess.run(command, input=source, text=True, check=True)
    program = """
        import lockstep
        with lockstep.CheckpointStore("saved") as store:
            store.save(1, None)
            try:
                lockstep.CheckpointStore("saved")
            except lockstep.Error as error:
                print(error)
        print(lockstep.CheckpointStore("saved").load_latest().step)
    """
    refusal, step = run.output(program, variables={"LD_PRELOAD": str(shim)}).splitlines()
    assert "another job is using it" in refusal and step == "1"


@pytest.mark.parametrize("dtype", [ls.f16, ls.bf16])
def test_a_narrow_model_file_loads_into_f32_layers(tmp_path, dtype):
    values = {"fc.weight": [[1.5, -2.0], [0.25, 3.0]], "fc.bias": [0.5, 8.0]}
    ls.save_safetensors(tmp_path / "half", {n: ls.tensor(x, dtype) for n, x in values.items()})
    model = ls.Classifier(ls.Sequential(ls.Linear("fc", 2, 2)))
    ls.Trainer(model, ls.Sgd(0.1), [([1.0, 2.0], 0)] * 8).load_model(tmp_path / "half")
    for name, parameter in model.parameters().items():
        assert parameter.dtype == ls.f32
        np.testing.assert_array_equal(parameter.numpy(), values[name])
