import shutil

from conftest import FROZEN


def test_the_stored_checkpoint_resumes(run, tmp_path):
    shutil.copytree(FROZEN / "stored/torch", tmp_path / "saved")
    run.output((FROZEN / "python/with_torch.py").read_text(), arguments=["saved"])
