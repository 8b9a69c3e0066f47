"""`Group` on real ranks: all of them, the rows and columns of a mesh, and any other subset."""

from contextlib import closing
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from perfkit._torch.distributed import registered_groups
from perfkit.distributed.agreement import FailedOnAllRanks, all_ranks_arrive, run_on_all_ranks, run_on_rank_0
from perfkit.distributed.group import FIRST_FREE_TAG, Group
from perfkit.distributed.process_groups import RankLost
from perfkit.distributed.skeleton import CPU, Spec
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow
TIMEOUT = timedelta(seconds=60)
PARTS = {
    "all": [[0, 1, 2, 3]],
    "rows": [[0, 1], [2, 3]],
    "columns": [[0, 2], [1, 3]],
    "three": [[1, 2, 3]],
    "alone": [[0], [1], [2], [3]],
}


def payload():
    """A long text, a tensor that travels inside the header, and one that travels by itself."""
    rank = dist.get_rank()
    return str(rank) * 20_000, torch.tensor([rank]), torch.full((200, 100), rank).t()


def sender_of(data):
    text, small, large = data
    assert text == str(int(small)) * 20_000 and (large == small).all() and large.stride() == (1, 100)
    return int(small)


def exchanges(group):
    """The global ranks that each kind of message came from."""
    last, own = group.size - 1, torch.tensor([dist.get_rank()])
    found = {
        "place": (group.rank, [group.global_rank(peer) for peer in range(group.size)]),
        "broadcast": sender_of(group.broadcast(payload(), last)),
        "share": int(group.share(own if group.rank == last else None, Spec.of(own), last)),
        "all_gather": [sender_of(data) for data in group.all_gather_object(payload())],
        "gather": [sender_of(data) for data in group.gather_object(payload(), last)],
        "numbers": [number for (number,) in group.all_gather_numbers([dist.get_rank()])],
    }
    if last and group.rank == 0:
        group.send(payload(), last)
        group.post(dist.get_rank(), last, FIRST_FREE_TAG)
        group.finish()
    elif last and group.rank == last:
        found["received"] = sender_of(group.receive(0)), group.collect(0, FIRST_FREE_TAG)
    group.add_up(own)
    group.barrier()
    return found | {"sum": int(own)}


def over(parts):
    with closing(Group(CPU, TIMEOUT, parts)) as group:
        return exchanges(group) if group.is_member else None


def mesh():
    row, column = Group.mesh(CPU, TIMEOUT, rows=2)
    with closing(row), closing(column):
        return exchanges(row), exchanges(column)


def subsets(parts, ranks):
    """Each member's bit, added up over `ranks` of its own part."""
    with closing(Group(CPU, TIMEOUT, parts)) as group:
        group.form_group(ranks)
        assert group.form_group(ranks[::-1]) is group.form_group(ranks)
        bits = torch.tensor([1 << dist.get_rank()])
        if group.rank in ranks:
            group.add_up(bits, ranks)
        dist.barrier()
        return int(bits)


def failing():
    def action():
        if dist.get_rank() == 3:
            raise KeyError("only here")
        return dist.get_rank()

    with closing(Group(CPU, TIMEOUT, PARTS["rows"])) as row:
        first = run_on_rank_0(row, action)
        try:
            return first, run_on_all_ranks(row, action)
        except FailedOnAllRanks as error:
            return first, (type(error.__cause__), error.__cause__.__notes__[0].partition("\n")[0])


def arrivals():
    """Both rows use one name. Rank 3 comes only after its row has given up."""
    with closing(Group(CPU, TIMEOUT, PARTS["rows"])) as row:
        if dist.get_rank() == 3:
            row.barrier()
        answer = all_ranks_arrive(row.store, "vote", row.size, 0.05 if dist.get_rank() > 1 else 60)
        if dist.get_rank() != 3:
            row.barrier()
        return answer


def lost():
    """Rank 3 ends its row while rank 2 waits for it. The other row goes on."""
    row, message = Group(CPU, TIMEOUT, PARTS["rows"]), None
    dist.barrier()
    if dist.get_rank() < 3:
        try:
            row.broadcast("fine", 1)
        except RankLost as error:
            message = str(error)
    row.close(after_failure=dist.get_rank() > 1)
    row.close()
    return message, str(row.lost(RuntimeError("gloo/: Timed out waiting")))


def refused():
    with mock.patch.object(dist, "new_group") as new_group:
        for parts in ([], [[0, 1], [1, 2]], [[0], [1, 2]], [[3, 4]]):
            with pytest.raises(ValueError, match="not disjoint sets"):
                Group(CPU, TIMEOUT, parts)
        with pytest.raises(ValueError, match="4 ranks do not divide into 3"):
            Group.mesh(CPU, TIMEOUT, rows=3)
    return new_group.called


def run_all():
    dist.init_process_group("gloo", timeout=TIMEOUT)
    found = {name: over(parts) for name, parts in PARTS.items()}
    found["of three"] = subsets(PARTS["three"], [0, 2])
    found |= {case.__name__: case() for case in (mesh, failing, arrivals, lost, refused)}
    found["left"] = len(registered_groups())
    dist.barrier()
    return found


@pytest.fixture(scope="module")
def results():
    ranks = on_ranks(4, run_all)
    return {name: [found[name] for found in ranks] for name in ranks[0]}


def expected(parts, rank):
    part = next((part for part in parts if rank in part), None)
    if part is None:
        return None
    found = {"place": (part.index(rank), part), "broadcast": part[-1], "share": part[-1], "sum": sum(part)}
    found |= {"all_gather": part, "numbers": part, "gather": part if rank == part[-1] else []}
    return found | ({"received": (part[0], part[0])} if part[0] != rank == part[-1] else {})


@pytest.mark.parametrize("name", PARTS)
def test_ranks_and_messages_stay_within_the_group(results, name):
    assert results[name] == [expected(PARTS[name], rank) for rank in range(4)]


def test_a_mesh_gives_each_rank_its_row_and_its_column(results):
    assert results["mesh"] == [(expected(PARTS["rows"], r), expected(PARTS["columns"], r)) for r in range(4)]


def test_some_members_of_a_subset_add_up_among_themselves(results):
    assert results["of three"] == [0b0001, 0b1010, 0b0100, 0b1010]


def tied_on_a_mesh():
    dist.init_process_group("gloo", timeout=TIMEOUT)
    row, column = Group.mesh(CPU, TIMEOUT, rows=2)
    row.form_group((0, 2))
    in_row = torch.tensor([1 << dist.get_rank()])
    if row.rank != 1:
        row.add_up(in_row, (0, 2))
    column.add_up(in_both := in_row.clone())
    dist.barrier()
    return int(in_row), int(in_both)


def test_the_ends_of_each_row_add_up_and_then_the_columns():
    in_row, in_both = zip(*on_ranks(6, tied_on_a_mesh), strict=True)
    assert in_row == (0b101, 0b010, 0b101, 0b101000, 0b010000, 0b101000)
    assert in_both == (0b101101, 0b010010, 0b101101) * 2


def test_a_failure_is_raised_on_all_of_its_group_and_nowhere_else(results):
    assert results["failing"] == [(0, [0, 1])] * 2 + [(2, (KeyError, "It was raised on rank 3:"))] * 2


def test_all_members_get_one_answer_to_whether_all_arrived(results):
    assert results["arrivals"] == [True, True, False, False]


def test_a_lost_rank_is_named_by_its_rank_in_the_job(results):
    (first, _), (second, _), (third, timeout), _ = results["lost"]
    assert first is second is None and third.startswith("Rank 2 lost its connection to rank 3")
    assert "from rank 3 within the timeout of 60 s" in timeout and "Pipeline" not in timeout


def test_parts_that_cannot_be_groups_are_refused_before_any_is_made(results):
    assert results["refused"] == [False] * 4


def test_closing_leaves_only_the_world(results):
    assert results["left"] == [1] * 4
