"""Arrays of tasks, written as Slurm writes them."""

import itertools
import random
import tracemalloc

import pytest

from tycoon_core.errors import InvalidInput
from tycoon_core.ranges import MAX_PIECES, MAX_TASKS, format_ids, parse_array


def refusal(text):
    with pytest.raises(InvalidInput) as caught:
        parse_array(text)
    assert caught.value.code == "bad_array"
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "ids", "throttle"),
    [
        ("1001-2000", range(1001, 2001), None),
        ("0-15:4", [0, 4, 8, 12], None),
        ("0-15%4", range(16), 4),
        ("3-5,9,20-21", [3, 4, 5, 9, 20, 21], None),
        ("7", [7], None),
        (" 9 , 1 - 5 : 2 % 3 ", [9, 1, 3, 5], 3),
        ("0-4:2,1-5:2", [0, 2, 4, 1, 3, 5], None),
        ("001,002,010-011", [1, 2, 10, 11], None),
        (str(2**53), [2**53], None),
    ],
)
def test_slurm_forms_give_their_tasks_in_the_order_written(text, ids, throttle):
    tasks = parse_array(text)
    assert list(tasks) == list(ids)
    assert (tasks.lowest, tasks.highest, tasks.throttle) == (min(ids), max(ids), throttle)


@pytest.mark.parametrize(
    ("text", "character", "cause"),
    [
        ("", 1, "missing"),
        (",1", 1, "a task id"),
        ("1,", 3, "missing"),
        ("1-", 3, "missing"),
        ("1,9-5", 3, "Write 5-9"),
        ("1-9:0", 5, "step cannot be 0"),
        ("1-9%0", 5, "no task run"),
        ("1-9%2,11", 6, "come last"),
        ("-3-5", 1, "negative"),
        ("1-9:-1", 5, "negative"),
        ("5,1-9", 3, "task 5 is listed twice"),
        ("0-99:4,2-99:6", 8, "task 8 is listed twice"),
        ("1 2", 3, "a comma"),
        ("1..5", 2, "1-100"),
        ("1:5", 2, "1-100"),
        ("[1-5]", 1, "brackets"),
        ("1-10,000", 6, "thousands"),
        (str(2**53 + 1), 1, "above"),
        pytest.param("9" * 5000, 1, "above", id="digits"),
        (f"0-{MAX_TASKS}", 1, "10,000,000 tasks"),
        pytest.param("1," * MAX_PIECES + "1", 200_001, "100,000 pieces", id="pieces"),
    ],
)
def test_refusal_points_at_the_fault(text, character, cause):
    message = refusal(text)
    assert f"at character {character}" in message
    assert cause in message
    assert len(message) < 300


def test_endless_interleaving_is_refused_rather_than_compared():
    assert "interleave" in refusal(",".join(f"{n}-{n + 10**6}:{10**6}" for n in range(5000)))


def test_largest_range_is_not_expanded():
    tracemalloc.start()
    try:
        tasks = parse_array(f"1-{MAX_TASKS}")
        assert (len(tasks), tasks[-1], tasks.position(MAX_TASKS)) == (MAX_TASKS, MAX_TASKS, MAX_TASKS - 1)
        assert tracemalloc.get_traced_memory()[1] < 200_000
    finally:
        tracemalloc.stop()
    with pytest.raises(IndexError):
        tasks[MAX_TASKS]


def test_any_array_behaves_like_its_expansion():
    rng = random.Random(1)
    for _ in range(3000):
        firsts = rng.choices(range(60), k=rng.randint(1, 4))
        pieces = [range(first, first + rng.randint(1, 40), rng.randint(1, 12)) for first in firsts]
        text = ",".join(f"{piece.start}-{piece.stop - 1}:{piece.step}" for piece in pieces)
        ids = list(itertools.chain(*pieces))
        if len(set(ids)) < len(ids):
            assert "twice" in refusal(text)
            continue
        tasks, positions = parse_array(text), {task_id: at for at, task_id in enumerate(ids)}
        assert [tasks[at] for at in range(len(tasks))] == ids
        assert all(tasks.position(task_id) == positions.get(task_id) for task_id in range(-1, 101))
        assert list(parse_array(format_ids(ids, 200))) == ids


def test_ids_are_shown_as_runs_and_cut_when_there_are_many():
    assert format_ids([3, 4, 5, 9, 20, 21], 3) == "3-5,9,20-21"
    assert format_ids(itertools.count(0, 2), 3) == "0,2,4,..."
    assert format_ids([]) == ""
