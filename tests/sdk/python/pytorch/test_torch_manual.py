import pytest
from manual import examples


@pytest.mark.parametrize(("source", "ranks"), list(examples(with_torch=True)))
def test_example_runs(run, source, ranks):
    run.output(source, ranks=ranks)
