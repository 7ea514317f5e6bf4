import subprocess

from tests.agent.outputs import assert_goes_on_alike, load, wait_for_step
from tests.support import GiB, MiB, wait_until


def memory(pid, key):
    with open(f"/proc/{pid}/status") as lines:  # noqa: PTH123
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(key))


def cached_bytes(folder):
    """Of the files in `folder`, by util-linux's fincore. They may be renamed under it."""
    files = list(folder.glob("checkpoints/*/checkpoint.pt"))
    command = ["fincore", "--bytes", "--noheadings", "--output=RES", *files]
    return sum(map(int, subprocess.run(command, capture_output=True).stdout.split())) if files else 0


def test_saving_a_gibibyte_raises_peak_memory_by_under_five_percent(job, supervisor):
    running = job(
        """
        import torch, parts
        model, optimizer, take_step = parts.simple()
        for number in range(4):
            model.register_buffer(f"ballast{number}", torch.ones(64 << 20))
        for _ in parts.paced():
            take_step()
        """,
        fresh=True,
    )
    wait_for_step(running, 5)
    with open(f"/proc/{running.pid}/clear_refs", "w") as peak:  # noqa: PTH123
        peak.write("5")
    before, cached = memory(running.pid, "VmRSS"), []
    request_id = supervisor.send(supervisor.trainers())

    def finished():
        cached.append(cached_bytes(supervisor.run_dir))
        return supervisor.peers[0].of_type("result", id=request_id)

    assert wait_until(finished)[0]["outcome"] == "done"
    rise, saved = memory(running.pid, "VmHWM") - before, supervisor.wait_for("checkpoint_saved")
    print(
        f"\npeak RSS +{rise / MiB:.1f} MiB, page cache at most {max(cached) / MiB:.1f} MiB, {saved['seconds']} s"
    )
    assert saved["bytes"] > GiB
    assert rise + max(cached) < 0.05 * GiB
    supervisor.checkpoints()[0].unlink()


def test_a_model_compiled_by_inductor_resumes_bit_for_bit(job, supervisor, tmp_path):
    original = job("loops.py", "inductor", fresh=True)
    saved = load(supervisor.ask()["detail"])
    assert (saved["exact"], len(saved["models"])) == (True, 1)
    wait_for_step(original, saved["step"] + 5)
    (tmp_path / "resume").touch()
    assert_goes_on_alike(job("loops.py", "inductor", fresh=True), original, saved["step"])
