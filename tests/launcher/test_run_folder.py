import fcntl
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from devwatch.launcher.run_folder import RunFolder

SLURM = {"SLURM_JOB_ID": "77", "SLURM_PROCID": "0"}


def used_folder(output, environ=SLURM, argv=("train",), name=None):
    folder = RunFolder(output, argv, environ, name)
    (folder.path / "checkpoint").touch()
    return folder


def test_runs_side_by_side_never_share_a_folder(tmp_path):
    assert len({used_folder(tmp_path, environ).path for environ in ({}, {}, SLURM, SLURM)}) == 4


def test_runs_that_come_and_go_at_the_same_moment_each_get_a_folder_to_themselves(tmp_path):
    def come_and_go(_):
        folder = RunFolder(tmp_path / "devwatch-output", ["train"], {}, "bert")
        (folder.path / "held").touch(exist_ok=False)
        (folder.path / "held").unlink()
        folder.release(finished=False)
        return folder.path

    with ThreadPoolExecutor(4) as runs:  # flock sets threads apart as it does processes
        assert len(set(runs.map(come_and_go, range(1000)))) > 1


def test_a_requeued_job_gets_its_folder_back_and_another_command_does_not(tmp_path):
    first = used_folder(tmp_path)
    first.release(finished=False)
    assert used_folder(tmp_path, argv=("evaluate",)).path != first.path
    assert used_folder(tmp_path).path == first.path


def test_a_finished_run_is_not_resumed_by_the_next(tmp_path):
    first = used_folder(tmp_path)
    first.release(finished=True)
    assert used_folder(tmp_path).path != first.path


def test_an_unused_folder_is_removed_and_so_is_an_output_folder_made_for_it(tmp_path):
    RunFolder(tmp_path / "made", ["train"], {}).release(finished=True)
    RunFolder(tmp_path, ["train"], {}).release(finished=True)
    assert list(tmp_path.iterdir()) == []


def test_a_name_leads_to_one_folder_from_any_job_until_it_has_finished(tmp_path):
    first = used_folder(tmp_path, name="bert")
    first.release(finished=False)
    again = used_folder(tmp_path, {"SLURM_JOB_ID": "78"}, ["torchrun", "--master-addr=other"], name="bert")
    assert again.path == first.path == tmp_path / "bert"
    again.release(finished=True)
    used_folder(tmp_path, name="bert-2").release(finished=False)
    assert used_folder(tmp_path, name="bert").path.name == "bert+2"


def test_unfinished_work_is_found_when_the_first_folder_of_its_name_is_gone(tmp_path):
    healthy, stopped = RunFolder(tmp_path, ["train"], {}, "bert"), used_folder(tmp_path, name="bert")
    healthy.release(finished=True), stopped.release(finished=False)
    assert used_folder(tmp_path, name="bert").path == stopped.path


def test_slurm_tasks_of_one_name_find_their_own_folders_in_any_order(tmp_path):
    tasks = [{"SLURM_PROCID": task, "SLURM_ARRAY_TASK_ID": index} for task in "01" for index in "01"]
    folders = [used_folder(tmp_path, task, name="bert") for task in tasks]
    for folder in folders:
        folder.release(finished=False)
    again = [used_folder(tmp_path, task, name="bert").path for task in reversed(tasks)]
    assert again[::-1] == [folder.path for folder in folders]


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(("module", "call"), [(os, "open"), (fcntl, "flock")])
def test_a_run_that_ends_while_the_next_takes_its_folder(tmp_path, monkeypatch, module, call, finished):
    ending = used_folder(tmp_path) if finished else RunFolder(tmp_path, ["train"], SLURM)

    def end_first(*arguments):
        monkeypatch.undo()
        ending.release(finished=finished)
        return getattr(module, call)(*arguments)

    monkeypatch.setattr(module, call, end_first)
    taken = used_folder(tmp_path)
    assert (taken.path == ending.path) != finished
    assert used_folder(tmp_path).path != taken.path
