"""Where a loop of the user's cannot heal, or its replacement cannot join."""

import pytest

LOOP = """
    import itertools, os, signal, time, torch, lockstep.torch

    is_victim = os.environ["RANK"] == "1" and os.environ["LOCKSTEP_RESTART_COUNT"] == "0"
    torch.manual_seed(0)
    model, factor = torch.nn.Linear(4, 4), 1
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    loader = torch.utils.data.DataLoader(torch.randn(200, 4), 4)

    class Loading:
        def state_dict(self):
            return {{}}

        def load_state_dict(self, state):
            {on_load}

    things = model, optimizer, loader, Loading()
    run = lockstep.torch.prepare(*things, checkpoints={saved}, progress="none")
    for epoch in range({first_epoch}, 2):
        for step in run.steps(epoch + 1):
            factor += step.number == 3
            targets = [model(x).detach().tanh() for x in step]
            for x, target in zip(step, targets if {dies_in_pass} else itertools.repeat(0)):
                if is_victim and step.number == 52 and {dies_in_pass}:
                    os.kill(os.getpid(), signal.SIGKILL)
                step.backward((model(x) - target).square().mean() * {factor})
            optimizer.step()
            optimizer.zero_grad()
            if is_victim and step.number == 52:
                os.kill(os.getpid(), signal.SIGKILL)
            if step.number > 52 and lockstep.world.size == 1 and not os.path.exists("go on"):
                time.sleep(1)
    if os.environ["LOCAL_RANK"] == "1" or lockstep.world.size == 1:
        print(model.weight.sum().item())
"""


def loop(**changes):
    usual = {
        "on_load": "pass",
        "saved": None,
        "first_epoch": "run.start_epoch",
        "dies_in_pass": False,
        "factor": 1,
    }
    return LOOP.format(**usual | changes)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"dies_in_pass": True}, "restart 1 of"),
        ({"first_epoch": 0}, "Begin a loop over epochs at run.start_epoch"),
        ({"factor": "factor"}, "gives another gradient there"),
    ],
)
def test_what_cannot_heal_or_join_is_named_and_changes_no_bit(run, changes, cause):
    process, messages = run.start(loop(**changes), 2, options=["--heal"]), ""
    while cause not in messages and (line := process.stderr.readline()):
        messages += line
    (run.folder / "go on").touch()
    assert cause in messages
    assert (process.stdout.read(), process.wait()) == (run.output(loop(**changes), 1), 0)


def test_a_request_to_stop_during_a_join_still_saves(run):
    stop = "os.kill(os.getppid(), signal.SIGTERM), time.sleep(60)"
    result = run(loop(on_load=stop, saved='"saved"'), 2, options=["--heal"])
    assert result.returncode == 75, result.stderr
    assert max(int(each.name.split("-")[-1]) for each in run.folder.glob("saved/*step*")) > 52
