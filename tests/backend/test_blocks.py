import itertools

import numpy as np
import pytest

from netdev import InvalidArgument
from netdev.backend import MAX_BLOCKS, Blocks

TRIPLES = [(0, 40, 8), (16, 0, 4), (20, 7, 0)]


@pytest.mark.parametrize(
    "form",
    [
        list,
        iter,
        np.array,
        np.asfortranarray,
        lambda triples: [list(triple) for triple in triples],
        lambda triples: list(np.array(triples)),
        lambda triples: np.array(triples, np.uint8),
        lambda triples: np.array(triples, ">i4"),
        lambda triples: np.array(triples, object),
    ],
)
def test_every_form_gives_the_same_triples_of_plain_integers(form):
    blocks = Blocks.of(form(TRIPLES))
    assert (list(blocks), len(blocks), blocks.total) == (TRIPLES, 3, 12)
    assert (blocks[-1], list(blocks[1:]), blocks[1:].total) == (TRIPLES[-1], TRIPLES[1:], 4)
    assert {type(number) for number in (*blocks[0], *next(iter(blocks)))} == {int}
    assert blocks.array.flags.c_contiguous
    assert Blocks.of(blocks) is blocks


@pytest.mark.parametrize("empty", [[], np.array([]), np.empty((0, 3), int)])
def test_a_batch_may_be_empty(empty):
    blocks = Blocks.of(empty)
    blocks.check(0)
    assert (list(blocks), blocks.total) == ([], 0)


def test_the_callers_array_may_change_afterwards():
    array = np.array(TRIPLES)
    blocks = Blocks.of(array)
    array[:] = -1
    assert list(blocks) == TRIPLES


@pytest.mark.parametrize(
    "wrong",
    [None, [1, 2, 3], [(1, 2)], [(1, 2, 3, 4)], [(0, 1 << 63, 1)], [(0, 0, 1.0)], np.ones((2, 3)), np.arange(3)],
)
def test_what_is_not_triples_of_integers_is_refused(wrong):
    with pytest.raises(InvalidArgument, match="three integers"):
        Blocks.of(wrong)


def test_a_wrong_array_is_described():
    with pytest.raises(InvalidArgument, match=r"shape \(3, 1000\) and dtype int64"):
        Blocks.of(np.zeros((3, 1000), np.int64))


@pytest.mark.parametrize("many", [itertools.repeat((0, 0, 0)), np.broadcast_to(0, (MAX_BLOCKS * 4096, 3))])
def test_too_many_blocks_are_refused_without_reading_them_all(many):
    with pytest.raises(InvalidArgument, match="at most 1,048,576"):
        Blocks.of(many)


@pytest.mark.parametrize("block", [(-1, 0, 1), (0, -1, 1), (4, 0, -1), (17, 0, 4), (21, 0, 0), (1 << 62, 0, 1 << 62)])
def test_the_first_block_outside_the_buffer_is_named(block):
    with pytest.raises(InvalidArgument) as caught:
        Blocks.of([*TRIPLES, block, (99, 0, 1)]).check(20)
    assert str(block) in str(caught.value)
