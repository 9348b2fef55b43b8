import shutil

from conftest import FROZEN


def test_tensors_and_ranks(run):
    run.output((FROZEN / "python/tensors.py").read_text(), ranks=2)


def test_processes(run):
    run.output((FROZEN / "python/processes.py").read_text())


def test_the_stored_checkpoint_resumes(run, tmp_path):
    shutil.copytree(FROZEN / "stored/python", tmp_path / "saved")
    run.output((FROZEN / "python/training.py").read_text(), ranks=2, arguments=["saved"])
