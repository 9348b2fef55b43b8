import json
import socket

import pytest
from conftest import SIMULATED

import lockstep as ls


@pytest.mark.parametrize("variables", [{}, SIMULATED], ids=["cpu", "simcuda"])
def test_collectives(run, variables):
    source = """
        import lockstep as ls
        from lockstep import world
        rank = world.rank
        def own(*shape):
            return ls.ones(shape) * (rank + 1)

        for reduction, wanted in {"sum": 6, "product": 6, "min": 1, "max": 3}.items():
            world.all_reduce(x := own(2), reduction)
            assert x.tolist() == [wanted] * 2
        world.broadcast(x := own(), 2)
        assert x.item() == 3
        world.reduce(x := own(), root=1)
        assert x.item() == (6 if rank == 1 else rank + 1)
        assert world.reduce_scatter(own(3, 1)).tolist() == [6]
        assert world.all_gather(own()).tolist() == [1, 2, 3]
        world.all_to_all(own(3), out=(y := own(3)))
        assert y.tolist() == [1, 2, 3]
        world.send_receive(own(), (rank + 1) % 3, y := own(), (rank - 1) % 3)
        assert y.item() == (rank - 1) % 3 + 1
        if rank != 1:
            pair = world.group([2, 0])
            assert (pair.rank, pair.size) == (1 - rank // 2, 2)
            pair.send(own(), 1) if pair.rank == 0 else pair.receive(y, 0)
            assert y.item() == (2 if rank == 2 else 3)
        parts = [ls.ones(1) * shard for shard in world.shards_held(5)]
        assert world.shard_sum(parts, 5).item() == 10
        world.barrier()
        places = ls.all_device_placement()
        assert places[rank][3:5] == (ls.env.backend, ls.env.device)
        shown = ls.rank_zero_call(lambda: print([place[:3] for place in places]) or "ran")()
        assert shown == ("ran" if rank == 0 else None)
        ls.env.close()
        """
    places = [(rank, socket.gethostname(), rank) for rank in range(3)]
    assert run.output(source, ranks=3, variables=variables) == f"{places}\n"


def test_a_peer_is_told_of_a_python_exception(run):
    source = """
        import lockstep as ls
        x = ls.ones(1)
        if ls.world.rank == 1:
            ls.submit(lambda values: {}["mine"], ls.writes(x))
        ls.world.all_reduce(x)
        try:
            x.wait()
        except KeyError:
            assert ls.world.rank == 1
        except ls.Error as error:
            print(error.code, error.rank, "KeyError: 'mine'" in str(error))
        """
    assert run.output(source, ranks=2) == "peer_failed 1 True\n"


def test_seed_everything_seeds_each_library_by_rank_or_alike(run):
    source = """
        import json, random, numpy as np, lockstep as ls
        def draws(**named):
            seed = ls.seed_everything(**named)
            return seed, random.random(), np.random.random(), ls.uniform(1).item()
        all = [draws(seed=7), draws(seed=7), draws(seed=8), draws(seed=7, per_rank=False), draws()]
        print(json.dumps([ls.world.rank, *all]) + "\\n", end="")
        """
    zero, one = (
        line[1:] for line in sorted(map(json.loads, run.output(source, ranks=2).splitlines()))
    )
    assert zero[0] == zero[1] and zero[0][0] == 7
    assert len({value for draws in (zero[0], one[0], zero[2], one[2]) for value in draws[1:]}) == 12
    assert zero[3] == one[3]
    assert zero[4][0] == one[4][0] not in (7, 8)


def test_wrong_arguments_are_named():
    with pytest.raises(ls.Error, match='no reduction "mean"'):
        ls.world.all_reduce(ls.ones(1), "mean")
    with pytest.raises(ls.Error, match="the seed is -1"):
        ls.seed_everything(-1)
