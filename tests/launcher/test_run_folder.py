from devwatch.launcher.run_folder import RunFolder

SLURM = {"SLURM_JOB_ID": "77", "SLURM_PROCID": "0"}


def used_folder(output, environ=SLURM, argv=("train",)):
    folder = RunFolder(output, argv, environ)
    (folder.path / "checkpoint").touch()
    return folder


def test_runs_side_by_side_never_share_a_folder(tmp_path):
    assert len({used_folder(tmp_path, environ).path for environ in ({}, {}, SLURM, SLURM)}) == 4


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
