"""A program of one's own under `lockstep run --heal`."""

SIMULATION = """
    import os, sys, time
    import numpy as np
    import lockstep as ls

    first_rank = int(os.environ["LOCKSTEP_RANK"])
    seed = ls.seed_everything(per_rank=False)
    state = {"step": 0, "x": np.zeros(3)}

    def move():
        draws = [np.random.default_rng([seed, state["step"], n]) for n in ls.world.shards_held(4)]
        return ls.world.shard_sum([ls.tensor(each.normal(size=3)) for each in draws], 4).numpy()

    while state["step"] < 200:
        ls.resize(4, lambda: state, state.update)
        state["x"] = 0.9 * state["x"] + ls.transaction(move)
        state["step"] += 1
        if str(first_rank) == sys.argv[1] and state["step"] == 5:
            os.kill(os.getpid(), 9)
        time.sleep(0.2 * (ls.world.size < int(sys.argv[2])))
    if ls.world.rank == 0:
        print(seed, ls.world.size, state["x"].tolist())
"""


def test_a_simulation_heals_and_its_replacement_has_the_drawn_seed(run):
    seed, size, x = run.output(SIMULATION, 3, options=["--heal"], arguments=[0, 3]).split(" ", 2)
    assert size == "3"
    assert (
        run.output(SIMULATION, 1, {"LOCKSTEP_SEED": seed}, arguments=["none", 1]) == f"{seed} 1 {x}"
    )


TRAINING = """
    import os, time
    import numpy as np
    import lockstep as ls

    first_rank = int(os.environ["LOCKSTEP_RANK"])
    x = np.ones((8, 2), np.float32)
    if first_rank == 2:
        {in_replacement}
    model = ls.Classifier(ls.Sequential(ls.Linear("fc", 2, 2)))
    samples = ls.TensorDataset(ls.tensor(x), ls.tensor(np.arange(8) % 2))
    trainer = ls.Trainer(model, ls.Sgd(0.1), ls.DataLoader(samples, 4), epochs=300, progress="none")

    @trainer.on("train_batch_end")
    def disturb(trainer):
        if first_rank == 1:
            os.kill(os.getpid(), 9)
        time.sleep(0.1 * (not os.path.exists("go on")))

    print(trainer.fit().steps, ls.world.size)
"""


def test_a_replacement_that_cannot_join_says_why_and_harms_nothing(run):
    for change, cause in (
        ("x[3] = 2", "other data"),
        ("ls.world.broadcast(ls.zeros(1))", "replaces a lost rank"),
    ):
        (run.folder / "go on").unlink(missing_ok=True)
        process = run.start(TRAINING.format(in_replacement=change), 2, options=["--heal"])
        messages = ""
        while "a replacement)" not in messages and (line := process.stderr.readline()):
            messages += line
        (run.folder / "go on").touch()
        assert cause in messages + process.stderr.read()
        assert (process.stdout.read(), process.wait()) == ("600 1\n", 0)
