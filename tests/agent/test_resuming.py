import pickle
import shutil
from pathlib import Path

import pytest
import torch

from devwatch.config.loading import parse
from tests.agent.outputs import load
from tests.support import write

SECONDS_BETWEEN_EARLY_SAVES = next(
    rule.cooldown for rule in parse(b"", None).rules if rule.name == "save when time is short"
)

# Saves, as it crashes, three steps after wherever it resumed.
SCRIPT = """
    import os, torch, parts, devwatch
    class Position:
        seen = 0
        def state_dict(self): return {"seen": self.seen}
        def load_state_dict(self, state): self.seen = state["seen"]
    model, optimizer, take_step = parts.simple()
    position = Position()
    if os.path.exists("changed"):
        model[3] = torch.nn.Linear(16, 9)
    step = devwatch.resume(torch.compile(model) if os.path.exists("compiled") else model, optimizer, None, position)
    print("resumed at", step, "having seen", position.seen)
    for _ in range(3):
        take_step()
        position.seen += 4
    raise MemoryError
"""


@pytest.fixture
def run(job, tmp_path):
    def run(edit="unedited", **settings):
        (tmp_path / edit).touch()
        running = job(str(write(tmp_path / "train.py", SCRIPT)), **settings)
        assert running.wait() == 1
        (tmp_path / edit).unlink()
        return running.stdout + running.stderr

    return run


def test_steps_count_on_over_restarts_and_old_saves_go(run, supervisor):
    assert "resumed at 0 having seen 0" in run()
    assert "resumed at 3 having seen 12" in run("compiled")
    assert "resumed at 6 having seen 24" in run()
    assert [load(file)["step"] for file in supervisor.checkpoints()] == [6, 9]
    assert supervisor.wait_for("checkpoint_resumed")["exact"] is False


def test_resume_takes_a_run_a_step_or_a_file_and_then_prefers_its_own(run, supervisor, tmp_path):
    run()
    (file,) = supervisor.checkpoints()
    renamed = shutil.copy(file, tmp_path / "renamed.pt")
    for number, given in enumerate([supervisor.run_dir, file.parent, renamed]):
        assert "resumed at 3" in run(resume_dir=given, run_dir=tmp_path / f"later-{number}")
    assert "resumed at 6" in run(resume_dir=renamed, run_dir=tmp_path / "later-0")
    assert supervisor.checkpoints() == [file]


def test_bad_checkpoints_get_clear_errors_and_are_kept(run, supervisor, tmp_path):
    assert "holds no checkpoint; give --resume" in run(resume_dir=tmp_path)
    run(), run()
    older, newer = supervisor.checkpoints()
    assert "fits this Sequential; has the script changed?" in run("changed")
    torch.save(load(newer) | {"format": 3}, newer)
    assert "has format 3, and this devwatch reads up to 2" in run()
    newer.write_bytes(newer.read_bytes()[:1000])
    assert "resumed at 3" in run(run_dir=tmp_path / "later", resume_dir=supervisor.run_dir)
    older.write_bytes(b"")
    assert "is damaged" in run()
    assert supervisor.checkpoints() == [older, newer]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled(run, tmp_path):
    from devwatch.agent.checkpoint import shards

    sprung = tmp_path / "sprung"
    torch.save({"format": 1, "step": Trap(sprung)}, tmp_path / "checkpoint.pt")
    assert "is damaged, or is not devwatch's" in run(resume_dir=tmp_path)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Trap(sprung)))
    with pytest.raises(pickle.UnpicklingError, match="not allowed"):
        shards._Reader(tmp_path).read_metadata()
    assert not sprung.exists()


def test_without_devwatch_there_is_nothing_to_resume(tmp_path, monkeypatch):
    from devwatch import resume, resume_path

    monkeypatch.chdir(tmp_path)
    assert (resume(torch.nn.Linear(1, 1)), resume_path()) == (0, None)
    with pytest.raises(TypeError, match="a str cannot"):
        resume("checkpoint.pt")
    assert list(tmp_path.iterdir()) == []


def test_format_1_keeps_opening(job, tmp_path):
    """Spelled out, so that a change to the writer cannot change this file too."""
    rng = {"python": (3, (*range(624), 624), None), "torch": torch.get_rng_state(), "devices": []}
    group = {"params": [0], "lr": 0.25, "momentum": 0.5, "dampening": 0, "weight_decay": 0}
    saved = {
        "format": 1,
        "step": 7,
        "exact": True,
        "missing": [],
        "layout": "replicated",
        "world_size": 1,
        "models": [{"weight": torch.tensor([[3.0]])}],
        "optimizers": [{"state": {0: {"momentum_buffer": torch.tensor([[2.0]])}}, "param_groups": [group]}],
        "loose_parameters": [{}],
        "schedulers": [],
        "scalers": [],
        "extras": [],
        "rng": rng,
        "rng_at_forward": None,
    }
    torch.save(saved, tmp_path / "checkpoint.pt")
    script = """
        import torch, devwatch
        model = torch.nn.Linear(1, 1, bias=False)
        optimizer = torch.optim.SGD(model.parameters())
        step = devwatch.resume(model, optimizer)
        model(torch.ones(1)).backward()
        optimizer.step()
        print(step, model.weight.item())
    """
    job(script, resume_dir=tmp_path).wait_for_output("7 2.5\n")


@pytest.mark.parametrize(("torchrun", "resumes"), [("first", True), ("second", False)])
def test_a_worker_that_torchrun_restarts_uncounted_is_the_same_training(
    job, supervisor, tmp_path, torchrun, resumes
):
    script = """
        import os, parts, devwatch
        os.setsid()  # as torchrun does
        model, optimizer, take_step = parts.simple()
        print("resumed at", devwatch.resume(model, optimizer))
        for _ in parts.paced():
            take_step()
    """

    def worker(torchrun):
        environ = {"DEVWATCH_TRY": "one", "TORCHELASTIC_RESTART_COUNT": "0"}
        environ["TORCHELASTIC_ERROR_FILE"] = f"/tmp/{torchrun}/attempt_0/0/error.json"
        return job(str(write(tmp_path / "train.py", script)), env=environ)

    first = worker("first")
    step = load(supervisor.ask()["detail"])["step"]
    first.process.end()
    (tmp_path / "finish").touch()
    second = worker(torchrun)
    assert (second.wait(), second.stdout) == (0, f"resumed at {step if resumes else 0}\n")


@pytest.mark.parametrize(("age", "is_exact"), [(SECONDS_BETWEEN_EARLY_SAVES + 10, True), (600, False)])
def test_a_recent_exact_save_is_preferred_to_a_crashs(age, is_exact, job, supervisor, tmp_path):
    source = f"""
        import time, devwatch, parts
        model, optimizer, take_step = parts.simple()
        if not devwatch.resume(model, optimizer):
            for _ in parts.paced():
                take_step()
            take_step()
            devwatch.agent.checkpoint.folders.monotonic = lambda: time.monotonic() + {age}
            raise MemoryError
    """
    script = str(write(tmp_path / "train.py", source))
    first = job(script)
    supervisor.ask()
    (tmp_path / "finish").touch()
    assert (first.wait(), job(script).wait()) == (1, 0)
    exact, crashed = supervisor.events("checkpoint_saved")
    assert exact["step"] < crashed["step"]
    assert supervisor.wait_for("checkpoint_resumed")["step"] == (exact if is_exact else crashed)["step"]
