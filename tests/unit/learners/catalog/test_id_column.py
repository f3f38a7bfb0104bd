from random import Random

import pytest

from trailcast.learners.catalog.id_column import IdColumn


@pytest.mark.parametrize("seed", range(3))
def test_column_equals_list_after_arbitrary_replacements(seed):
    rng, column, expected = Random(seed), IdColumn(), []
    for _ in range(2000):
        if not expected or (len(expected) < 40 and rng.random() < 0.1):
            expected.append("")
            column.extend_rows(len(expected))
        row = rng.randrange(len(expected))
        expected[row] = "".join(rng.choices('ab"é😀', k=rng.choice((0, 1, 9, 256))))
        column.set_id(row, expected[row].encode())
        assert [column.get_id(index) for index in range(len(column))] == expected
    assert len(column._text) <= 3 * sum(len(poi.encode()) for poi in expected) + 4096
