"""What a snapshot finds in this very process, with real torch."""

import json
import random
import threading
import weakref
from collections import defaultdict, deque

import numpy as np
import pytest
import torch

from devwatch.agent import tensor_snapshot
from devwatch.agent.tensor_snapshot import TensorSnapshot, walk
from devwatch.model import Result

KiB = 1024


@pytest.fixture(autouse=True)
def only_the_tests_variables(monkeypatch):
    """pytest's own frames and modules reach every other test's objects."""
    monkeypatch.setattr(tensor_snapshot, "_is_ours", lambda frame: frame.f_code.co_filename != __file__)
    monkeypatch.setattr(tensor_snapshot, "_first", None)
    monkeypatch.setattr(walk, "_globals", lambda _names: ())


def take(held=None):
    """pytest makes some tests call locals(), which hides their variables. Those pass theirs in."""
    return TensorSnapshot(give_way=lambda: False, seconds=60)


def top_holder(leak):
    first = take()
    leak()
    return take().report(first)["holders"][0]


def tensors(count):
    return [torch.ones(16, 16) for _ in range(count)]


def test_it_names_what_grew_and_not_what_is_large():
    dataset, history = torch.ones(1 << 20), tensors(2)  # noqa: F841
    holder = top_holder(lambda: history.extend(tensors(10)))
    assert holder["name"] == "history"
    assert holder["scope"] == "test_it_names_what_grew_and_not_what_is_large() in test_tensor_snapshot.py"
    assert (holder["shape"], holder["dtype"], holder["device"]) == ((16, 16), "float32", "cpu")
    assert holder["before"] == {"count": 2, "size": 2 * KiB, "graphs": 0, "nodes": 0}
    assert holder["now"] == {"count": 12, "size": 12 * KiB, "graphs": 0, "nodes": 0}


class Meter:
    __slots__ = ("unset", "values")


def test_it_follows_attributes_slots_keys_and_submodules():
    model = torch.nn.Module()
    model.head = torch.nn.Linear(2, 2)
    model.head.meters = defaultdict(Meter)
    model.head.meters["loss"].values = deque()
    holder = top_holder(lambda: model.head.meters["loss"].values.extend(tensors(3)))
    assert holder["name"] == "model.head.meters['loss'].values"


def test_keys_that_are_data_stay_out_of_the_name():
    cache = {}
    holder = top_holder(lambda: cache.update({"patient 17": tensors(3)}))
    assert holder["name"] == "cache"


def test_it_sees_losses_kept_with_their_graph():
    model, losses, detached = torch.nn.Linear(4, 4), [], []

    def leak():
        for _ in range(20):
            losses.append(model(torch.ones(4)).sum())
            detached.append(model(torch.ones(4)).detach())

    holder = top_holder(leak)
    assert (holder["name"], holder["now"]["graphs"]) == ("losses", 20)


def test_it_sees_one_sum_whose_graph_grows():
    model, totals = torch.nn.Linear(4, 4), {"loss": 0}

    def leak():
        for _ in range(50):
            totals["loss"] = totals["loss"] + model(torch.ones(4)).sum()

    leak()
    holder = top_holder(leak)
    assert holder["now"]["count"] == holder["before"]["count"] == 1
    assert holder["now"]["nodes"] >= holder["before"]["nodes"] + 100


@pytest.mark.parametrize("count", [10, 5000])
def test_views_count_their_storage_once_and_whole(count):
    rows = []
    holder = top_holder(lambda: rows.extend(torch.ones(2 * count, 256)[:count].unbind()))
    assert (holder["now"]["count"], holder["now"]["size"]) == (count, 2 * count * KiB)


def test_a_long_list_is_sampled_and_still_adds_up():
    history = []
    holder = top_holder(lambda: history.extend(tensors(10_000)))
    assert (holder["now"]["count"], holder["now"]["size"]) == (10_000, 10_000 * KiB)


@pytest.mark.parametrize(
    ("make", "dtype"),
    [(lambda: np.ones(KiB)[:2], "numpy.float64"), (lambda: bytearray(8 * KiB), "bytearray")],
)
def test_arrays_and_bytes_count_too(make, dtype):
    kept = []
    holder = top_holder(lambda: kept.extend(make() for _ in range(4)))
    assert (holder["name"], holder["dtype"], holder["now"]["size"]) == ("kept", dtype, 32 * KiB)


def test_it_runs_none_of_the_jobs_code_and_survives_odd_tensors():
    calls = []

    class Proxy(list):
        def __getattribute__(self, name):
            calls.append(name)

        def __iter__(self):
            calls.append("iter")

    class Traced(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *arguments, **_):
            calls.append(arguments)

    things = [Proxy(), torch.Tensor._make_subclass(Traced, torch.ones(2)), torch.eye(2).to_sparse()]
    things += [torch.ones(1 << 30, device="meta"), things]
    state = random.getstate()
    [holder] = take(things).report(None)["holders"]
    assert (holder["name"], holder["now"]["count"], holder["now"]["size"]) == ("held", 2, 8)
    assert not calls
    assert random.getstate() == state


def test_it_keeps_nothing_alive():
    batch = torch.ones(4)
    watcher = weakref.ref(batch)
    assert tensor_snapshot.take(give_way=lambda: False).outcome == "done"
    del batch
    assert watcher() is None


def test_the_agents_own_tensors_are_not_the_jobs():
    assert not take(Result("done", tensors(3))).report(None)["holders"]


def test_it_leaves_a_scripts_own_copy_of_its_locals_alone():
    def train(rate):
        config = locals()
        take()
        return config

    assert train(rate=3) == {"rate": 3}


def test_another_thread_reports_the_trainers_stack_and_variables(monkeypatch):
    monkeypatch.setattr(tensor_snapshot.steps, "thread", threading.get_ident())
    history, results = tensors(3), []  # noqa: F841
    listener = threading.Thread(target=lambda: results.append(tensor_snapshot.take(give_way=lambda: False)))
    listener.start()
    listener.join()
    report = json.loads(results[0].detail)
    assert report["holders"][0]["name"] == "history"
    assert report["stack"][-1].endswith("in test_another_thread_reports_the_trainers_stack_and_variables")


def test_it_gives_way_to_a_save_at_once():
    history, asked = tensors(300), []  # noqa: F841
    result = tensor_snapshot.take(give_way=lambda: asked.append(1) or len(asked) > 20)
    assert (result.outcome, result.detail) == ("skipped", "a save comes first")
    assert len(asked) < 25


def test_what_a_snapshot_had_no_time_for_is_not_called_growth():
    cut_short = TensorSnapshot(give_way=lambda: False, seconds=0)
    assert not cut_short.complete
    assert take(tensors(3)).report(cut_short)["holders"][0]["before"] is None


def test_the_answer_fits_in_a_message_whatever_the_names():
    class Bag:
        pass

    bag = Bag()
    vars(bag).update({"\N{SNOWMAN}" * 90 + str(n): tensors(1) for n in range(9)})

    def descend(depth, bag=bag):
        return descend(depth - 1) if depth else tensor_snapshot.take(give_way=lambda: False)

    detail = descend(40).detail
    assert len(detail) <= 4096
    assert json.loads(detail)["holders"][0]["name"].startswith("bag.\N{SNOWMAN}")
