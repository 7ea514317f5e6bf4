"""Unchanged Trainer and Lightning scripts leave our checkpoint and their own, and go on from theirs."""

from pathlib import Path

from tests.agent.outputs import fingerprints, load, wait_for_step
from tests.agent.scripts.parts import fingerprint

# Runs a script with the path that devwatch gives as its last argument.
RESUMED = """
    import runpy, sys, devwatch
    sys.argv = [*sys.argv[1:], devwatch.resume_path()]
    runpy.run_module(sys.argv[0], run_name="__main__")
"""


def assert_same_steps(resumed, original, steps):
    assert resumed.wait() == 0, resumed.stderr
    assert fingerprints(resumed) == {step: fingerprints(original)[step] for step in steps}


def test_trainer(job, supervisor, tmp_path):
    users = tmp_path / "out/checkpoint-1"
    users.mkdir(parents=True)
    (users / ".saved-by-devwatch").write_text("an earlier run")
    original = job("hugging_face.py", "tiny", "out")
    steps = []
    for _ in range(3):
        saved = load(supervisor.ask()["detail"])
        steps.append(step := saved["step"])
        wait_for_step(original, step + 3)
    assert (saved["exact"], saved["schedulers"][0]["last_epoch"], len(saved["models"])) == (True, step, 1)
    assert {path.name for path in users.parent.iterdir()} == {f"checkpoint-{n}" for n in (1, *steps[1:])}
    assert supervisor.events("checkpoint_warning") == []

    resumed = job(
        RESUMED, "hugging_face", "tiny", "out", step + 3, resume_dir=supervisor.run_dir, run_dir="later"
    )
    assert_same_steps(resumed, original, range(step + 1, step + 4))

    (tmp_path / "crash").touch()
    assert original.wait() == 1
    assert (users.parent / f"checkpoint-{max(fingerprints(original))}/optimizer.pt").exists()


def test_lightning(job, supervisor, tmp_path):
    original = job("lightning_fit.py")
    saved = load(supervisor.ask()["detail"])
    step = saved["step"]
    wait_for_step(original, step + 3)
    assert (saved["exact"], saved["schedulers"][0]["last_epoch"]) == (True, step)
    assert fingerprint(saved["models"][0]) == fingerprints(original)[step]
    resumed = job(RESUMED, "lightning_fit", step + 3, resume_dir=supervisor.run_dir, run_dir="later")
    assert_same_steps(resumed, original, range(step, step + 3))

    (tmp_path / "crash").touch()
    assert original.wait() == 1
    crashed = supervisor.wait_for("checkpoint_saved")
    assert crashed["step"] == max(fingerprints(original))
    assert "optimizer step" not in crashed["missing"]
    assert load(Path(crashed["path"]).with_name("lightning.ckpt"))["global_step"] == crashed["step"]
