"""DLPack on the simulated GPU, which ends the process if two streams use memory in no order."""

import pytest
from conftest import BUILD, SIMULATED

# Another library, with a stream of its own.
OTHER = f"""
import ctypes, sys, lockstep as ls
from ctypes import c_size_t, c_void_p
other = ctypes.CDLL("{BUILD}/tests/sdk/python/libother_library.so")
other.open_stream.restype = ctypes.pythonapi.PyCapsule_GetPointer.restype = c_void_p
x = ls.zeros(4, dtype=ls.u8)
stream = other.open_stream()

def fill(capsule, value):
    tensor = ctypes.pythonapi.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor")
    other.fill(c_void_p.from_address(tensor), value, c_size_t(4), c_void_p(stream))

class Theirs:
    def __dlpack_device__(self):
        return x.__dlpack_device__()
    def __dlpack__(self, stream, producer=stream):
        if sys.argv[1] != "careless producer":
            other.order(c_void_p(producer), c_void_p(stream))
        return x.__dlpack__(stream=-1)

for value in range(20):
    ls.fill(x, 99)
    fill(x.__dlpack__(stream=-1 if sys.argv[1] == "no stream" else stream), value)
    assert ls.from_dlpack(Theirs()).tolist() == [value] * 4
print(x.__dlpack_device__())
"""


@pytest.mark.parametrize(("backend", "kind"), [("simcuda", 2), ("simhip", 10)])
def test_both_directions_keep_the_order_of_the_streams(run, backend, kind):
    variables = SIMULATED | {"LOCKSTEP_BACKEND": backend}
    assert run.output(OTHER, variables=variables, arguments=["careful"]) == f"({kind}, 0)\n"


@pytest.mark.parametrize("fault", ["no stream", "careless producer"])
def test_the_simulator_would_notice_a_missing_order(run, fault):
    assert run(OTHER, variables=SIMULATED, arguments=[fault]).returncode == 70


def test_the_host_gets_only_copies(run):
    source = """
        import numpy as np, lockstep as ls
        x = ls.tensor([1.0, 2.0])
        ls.submit(lambda values: np.square(values, out=values), ls.updates(x))
        print(np.from_dlpack(x, device="cpu"), np.asarray(x))
        ls.from_dlpack(np.ones(2))
        """
    result = run(source, variables=SIMULATED)
    assert result.stdout == "[1. 4.] [1. 4.]\n"
    assert "BufferError: the array is on DLPack's device (1, 0)" in result.stderr
