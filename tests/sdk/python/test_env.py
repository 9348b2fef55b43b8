import json

from conftest import SIMULATED

CHILD = """
import subprocess, sys
def child():
    source = "import lockstep as ls; print(ls.env.backend, ls.env.seed, ls.seed_everything())"
    subprocess.run([sys.executable, "-c", source], env=os.environ | {"LOCKSTEP_CONFIG": ""})
"""


def test_the_backend_can_be_set_until_the_first_use(run):
    source = """
        import lockstep as ls
        ls.set_backend("cdua")
        try:
            ls.ones(1)
        except ls.Error as error:
            print(error.code, '"cdua"' in str(error), ls.env.has_started)
        ls.set_backend("simcuda")
        print(ls.ones(1).item(), ls.env)
        ls.set_backend("cpu")
        """
    result = run(source, variables={"LOCKSTEP_PLUGIN_PATH": SIMULATED["LOCKSTEP_PLUGIN_PATH"]})
    assert result.stdout == "invalid_setting True False\n1.0 <lockstep.env on simcuda:0>\n"
    assert 'set_backend("cpu") comes too late' in result.stderr


def test_a_process_may_fork_before_the_first_use_and_is_told_after_it(run):
    source = """
        import multiprocessing, os, sys, time, lockstep as ls
        def child():
            ls.submit(lambda x: (time.sleep(0.1), print(x.sum(), flush=True)), ls.reads(ls.ones(2)))
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        x = ls.ones(3)
        if os.fork() == 0:
            try:
                x + x
            except ls.Error as error:
                print(error.code, ls.world.rank)
            sys.exit(4)
        print(os.waitstatus_to_exitcode(os.wait()[1]), ls.sum(x).item())
        """
    assert run.output(source) == "2.0\nunsupported 0\n4 3.0\n"


def test_children_inherit_what_code_or_a_file_chose(run, tmp_path):
    plugins = {"LOCKSTEP_PLUGIN_PATH": SIMULATED["LOCKSTEP_PLUGIN_PATH"]}
    start = "import os, lockstep as ls" + CHILD
    in_code = start + "ls.set_backend('simhip'); print(ls.seed_everything(), flush=True); child()"
    drawn, *inherited = run.output(in_code, variables=plugins).split()
    assert inherited == ["simhip", drawn, drawn]

    (tmp_path / "own.json").write_text(json.dumps({"backend": "simcuda", "seed": 2**63 + 5}))
    in_file = run.output(
        start + "ls.ones(1); child()", variables=plugins | {"LOCKSTEP_CONFIG": "own.json"}
    )
    assert in_file.split() == ["simcuda", str(2**63 + 5), str(2**63 + 5)]


def test_close_raises_what_has_failed_and_work_goes_on_after_it(run):
    source = """
        import lockstep as ls
        ls.submit(lambda: 1 / 0)
        try:
            ls.env.close()
        except ZeroDivisionError:
            print(ls.sum(ls.ones(2)).item())
        """
    assert run.output(source) == "2.0\n"
