import re

import pytest
from conftest import SOURCE
from manual import examples

import lockstep


@pytest.mark.parametrize(("source", "ranks"), list(examples(with_torch=False)))
def test_example_runs(run, source, ranks):
    run.output(source, ranks=ranks)


def test_every_public_name_is_in_the_manual():
    words = set(re.findall(r"\w+", "".join(page.read_text() for page in SOURCE.glob("docs/*.md"))))
    assert set(lockstep.__all__) - words == set()
