"""The verdict on made-up histories. tests/end_to_end/test_verdicts.py has real jobs."""

import pytest

from devwatch.incidents.diagnosis import judge
from devwatch.incidents.record.entries import (
    Baseline,
    ExitEntry,
    Holder,
    TensorSnapshot,
    TensorSnapshotEntry,
    Totals,
    VerdictEntry,
)
from devwatch.incidents.report import as_page
from tests.incidents.simulation import JOB, TRAINER, Simulation
from tests.support import GiB, MiB

FAST, SLOW = "stop a fast leak", "stop a slow leak"


def verdict_on(run):
    return judge(run.record())


def leaking(**options):
    return Simulation(**options).run(999, lambda t: GiB + t * 100 * MiB, until=SLOW)


def with_census(run, *holders, grown=GiB):
    census = TensorSnapshot(
        90, True, list(holders), ["train.py:9 in main"], GiB + grown, Baseline(40, 50.0, GiB)
    )
    run.history.add_note("census", TensorSnapshotEntry(run.now, JOB, TRAINER, census))
    return run


def holder(name, size, graphs=0):
    return Holder(name, "train.py", [8], "float32", "cpu", Totals(50, size, graphs, 0), Totals(0, 0, 0, 0))


@pytest.mark.parametrize(("graphs", "kind"), [(100, "kept_graph"), (1, "spike")])
def test_a_sudden_rise_is_no_spike_if_even_one_census_shows_many_graphs(graphs, kind):
    run = Simulation().run(60, 6 * GiB).run(9, lambda t: 6 * GiB + t * 12 * GiB, gap=0.05, until=FAST)
    kept = Holder("kept", "train.py", [], "float32", "cpu", Totals(graphs, 4 * graphs, graphs, 5 * graphs))
    run.history.add_note(
        "census", TensorSnapshotEntry(run.now, JOB, TRAINER, TensorSnapshot(100, True, [kept], [], 15 * GiB))
    )
    assert verdict_on(run.stop()).kind == kind


def test_a_leak_is_told_with_its_pool_limit_process_rate_attempts_and_checkpoint():
    run = with_census(leaking(), holder("history", GiB))
    for _ in range(2):
        run.event("action_finished", action="empty_cache", outcome="done", freed_bytes=MiB)
    verdict = verdict_on(run.event("checkpoint_saved", path="/my runs/7.pt", step=7).stop())
    assert verdict.for_terminal() == [
        "devwatch: train.py was stopped by devwatch. A leak in train.py was filling the cgroup's RAM.",
        "  pool        RAM, under Slurm's limit on cgroup /slurm/job_7: "
        "15.6 GiB of 16.0 GiB used, 15.6 GiB by train.py",
        "  grew        train.py, by 14.5 GiB in 2 min (100.0 MiB/s), mostly in the trainer (PID 100)",
        "  held by     `history` in train.py gained 50 tensors in 50 steps and holds 1.0 GiB (float32 [8] on cpu)",
        "  swap        under `exec --swap 63GiB`, what does not fit in RAM goes to disk and the job runs on",
        "  tried       empty_cache freed 2.0 MiB (2 times); stop done",
        "  checkpoint  step 7, '/my runs/7.pt'",
        "  size        at least `--mem=18G`; that is only a lower bound, since a leak outgrows any size",
        "  next        keep less in `history`: write out or reduce each item as it comes, or keep only the newest; "
        "to go on, call `devwatch.resume()` in the script and give `exec --resume CHECKPOINT`",
    ]


@pytest.mark.parametrize(
    ("holders", "kind", "name"),
    [
        ([holder("scalars", 200)], "leak", None),
        ([holder("a little", 8 * MiB)], "leak", None),
        ([holder("losses", 200, graphs=50)], "kept_graph", "losses"),
        ([holder("losses", 200, graphs=50), holder("images", GiB)], "leak", "images"),
    ],
)
def test_a_holder_is_named_only_if_it_explains_the_growth(holders, kind, name):
    verdict = verdict_on(with_census(leaking(), *holders).stop())
    assert (verdict.kind, verdict.finding.suspect and verdict.finding.suspect.holder.name) == (kind, name)


def test_a_run_that_was_rescued_and_then_finished_is_told_by_the_try_that_went_wrong():
    run = leaking().event("checkpoint_saved", path="/7.pt", step=7).stop()
    run.now += 1
    run.event("job_restarting", None).history.add_note("again", ExitEntry(run.now, "200@2.00", 0))
    verdict = verdict_on(run)
    assert (verdict.kind, verdict.facts["tried"]) == ("leak", "stop done; restarted, and then it finished")
    assert "--resume" not in verdict.facts["next"]


def test_stairs_are_a_leak():
    run = Simulation().run(9999, lambda t: GiB + t // 600 * 3.7 * GiB, gap=5, until="release caches when low")
    assert verdict_on(run.stop()).kind == "leak"


def test_a_jump_is_no_leak_for_the_job_having_trained_on_after_it():
    run = Simulation(source="cuda:0", pool="GPU-1").run(60, 2 * GiB).run(8, 14 * GiB)
    run.event("job_error", kind="device_oom", message="CUDA out of memory.")
    assert verdict_on(run.exit(1)).kind == "spike"


def test_a_leak_that_begins_late_is_no_spike():
    run = Simulation().run(20_000, 4 * GiB, gap=10).run(999, lambda t: 4 * GiB + t * 40 * MiB, until=SLOW)
    assert verdict_on(run.stop()).kind == "leak"


@pytest.mark.parametrize("gap", [0.02, 0.1])
@pytest.mark.parametrize(("seconds", "kind"), [(0.8, "spike"), (1.8, "leak"), (2.2, "leak"), (5, "leak")])
def test_an_even_climb_is_timed_whole(seconds, kind, gap):
    run = Simulation().run(seconds, lambda t: min(1, t / seconds) * 15.9 * GiB, gap=gap, stepping=False)
    assert verdict_on(run.exit(-9, oom_kill_ago=0)).finding.cause.kind == kind


def test_growing_workers_are_not_the_trainers_leak():
    run = Simulation().run(999, 8 * GiB, worker=lambda t: t * 50 * MiB, until=SLOW)
    verdict = verdict_on(run.stop())
    assert verdict.kind == "loader_workers"
    assert "(PID 101 the most)" in verdict.facts["grew"]


@pytest.mark.parametrize("stepping", [True, False])
def test_one_jump_after_a_start_up_and_a_calm_is_a_spike(stepping):
    run = Simulation().run(20, lambda t: t * 300 * MiB, stepping=False).run(600, 6 * GiB, stepping=stepping)
    run.run(9, lambda t: 6 * GiB + t * 5 * GiB, gap=0.05, stepping=stepping, until=FAST)
    assert verdict_on(run.stop()).kind == "spike"


@pytest.mark.parametrize("use", [14 * GiB, lambda t: 10 * GiB + t % 10 * 0.5 * GiB])
def test_a_steady_job_near_its_limit_is_no_leak(use):
    verdict = verdict_on(Simulation().run(600, use).exit(0))
    assert verdict.kind == "tight_fit"
    assert verdict.summary.startswith("train.py finished.")


def test_a_small_growing_neighbour_is_blamed_and_not_the_large_steady_job():
    run = Simulation().run(999, 12 * GiB, others=lambda t: t * 30 * MiB, until=SLOW)
    for name, size in (("rsync", 3 * GiB), ("whoever was left", MiB)):
        consumer = {"consumer": name, "consumer_pid": 7, "consumer_bytes": size}
        run.event("action_finished", None, action="stop", rule=SLOW, outcome="skipped", **consumer)
    verdict = verdict_on(run.exit(0))
    assert (verdict.kind, verdict.facts["neighbour"]) == ("neighbour", "rsync (PID 7), which held 3.0 GiB")


@pytest.mark.parametrize(("loaded", "cause"), [(9 * GiB, "leak"), (13 * GiB, "neighbour")])
def test_a_job_that_grows_until_it_is_killed_just_after_a_neighbour_has_loaded(loaded, cause):
    run = Simulation().run(20, GiB, others=lambda t: loaded * min(1, t / 10))
    run.run(20, lambda t: GiB + (15 * GiB - loaded) * t / 20, others=loaded)
    assert verdict_on(run.exit(-9, oom_kill_ago=0)).finding.cause.kind == cause


def test_the_daemons_incident_on_a_pool_blames_no_job():
    run = Simulation().run(999, GiB, others=lambda t: t * 30 * MiB, until=SLOW).record()
    run.header.command = "run"
    run.entries.append(VerdictEntry(run.end, "", "", pool="/slurm/job_7"))
    verdict = judge(run)
    assert verdict.summary == "Room was short in the cgroup's RAM, and no job was shown to be the cause."
    assert "30.0 MiB/s" in verdict.facts["grew"]
    assert "<svg" in as_page(run)


@pytest.mark.parametrize(("status", "ago"), [(-9, 0), (137, 0), (1, 40)])
def test_the_kernels_kill_is_told_with_what_led_to_it(status, ago):
    verdict = verdict_on(leaking().exit(status, oom_kill_ago=ago))
    assert (verdict.kind, verdict.finding.cause.kind) == ("kernel_oom_kill", "leak")


@pytest.mark.parametrize(
    ("use", "ending", "kind"),
    [
        (GiB, {"status": -9}, "outside_kill"),
        (GiB, {"status": -9, "oom_kill_ago": 50}, "outside_kill"),  # somebody else's, earlier
        (GiB, {"status": -9, "counter": None}, "unknown"),
        (15.9 * GiB, {"status": -9}, "unknown"),  # another OOM daemon, or not
        (15.9 * GiB, {"status": 1}, "unknown"),
        (GiB, {"status": -7}, "unknown"),
    ],
)
def test_memory_is_neither_blamed_nor_cleared_without_evidence(use, ending, kind):
    assert verdict_on(Simulation().run(100, use).exit(**ending)).kind == kind


def test_a_calm_node_points_to_the_one_that_was_rescued_and_a_leaking_one_keeps_its_own_verdict():
    runs = Simulation().run(100, GiB), Simulation().run(130, lambda t: GiB + t * 100 * MiB)
    kinds = [verdict_on(run.exit(1).event("node_rescued", pid=TRAINER, rank=1)).kind for run in runs]
    assert kinds == ["other_node", "leak"]


def test_a_record_that_just_stops_is_explained_only_if_memory_was_short():
    assert verdict_on(Simulation().run(100, GiB)).kind == "unknown"
    verdict = verdict_on(leaking())
    assert verdict.kind == "leak"
    assert "devwatch died too" in verdict.summary


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 99000000000 bytes.", "spike"),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.", "unknown"),
        ("DataLoader worker (pid 101) is killed by signal: Segmentation fault.", "unknown"),
        ("DataLoader worker (pid 101) is killed by signal: Bus error.", "unknown"),
    ],
)
def test_an_error_with_ram_to_spare(message, kind):
    run = Simulation().run(100, GiB).event("job_error", kind="memory_error", message=message)
    assert verdict_on(run.exit(1)).kind == kind


def test_a_device_that_fills_step_by_step_has_a_leak():
    run = Simulation(source="cuda:0", pool="GPU-0").run(150, lambda t: GiB + t * 100 * MiB)
    verdict = verdict_on(run.event("job_error", kind="device_oom", message="CUDA out of memory.").exit(1))
    assert verdict.kind == "leak"
    assert "cuda:0" in verdict.summary


def test_a_device_that_gave_no_readings_ran_out_for_an_unknown_reason():
    run = Simulation().run(150, GiB).event("job_error", kind="device_oom", message="CUDA out of memory.")
    verdict = verdict_on(run.exit(1))
    assert verdict.kind == "unknown"
    assert "no readings" in verdict.summary
    assert "devwatch doctor" in verdict.facts["next"]


@pytest.mark.parametrize(("stepping", "kind"), [(True, "spike"), (False, "leak")])
def test_an_allocation_that_takes_over_a_second_within_one_step_is_still_a_spike(stepping, kind):
    run = Simulation().run(4, GiB, gap=0.25, stepping=stepping)
    run.run(2, lambda t: GiB + t * 8 * GiB, gap=0.05, stepping=stepping, until=FAST)
    assert verdict_on(run.stop()).kind == kind


@pytest.mark.parametrize(
    ("script", "shown"),
    [
        ("\nfor epoch in range(9):  # all\n    pass", "for epoch in devwatch.resumable(range(9)):"),
        (
            "\ufeff\r\nfor i, (x, y) in zip(\r\n  a, b): pass",
            "for i, (x, y) in devwatch.resumable(zip(a, b)):",
        ),
        ("\nfor epoch in devwatch.resumable(range(9)): pass", None),
        ("\nedited = since", None),
        ("for (", None),
    ],
)
def test_a_job_that_resumes_nothing_is_shown_its_loop_rewritten(script, shown, tmp_path):
    (tmp_path / "train.py").write_text(script)
    run = leaking().event(
        "checkpoint_saved", path="7.pt", step=7, resumable=False, loop=f"{tmp_path}/train.py:2"
    )
    verdict = verdict_on(run.stop())
    assert verdict.facts["next"].split("; ")[-2:] == [  # `resumable` refuses a save that was made without it
        "to go on, call `devwatch.resume()` in the script and give `exec --resume CHECKPOINT`",
        "for new runs, wrap the loop at train.py:2 in `devwatch.resumable()` instead",
    ]
    rows = [line[14:] for line in verdict.for_terminal() if line.startswith("  loop")]
    assert rows == ([f"{shown}  # for new runs"] if shown else [])


@pytest.mark.parametrize(
    ("save", "advice"),
    [({"resumable": True}, ["to go on, give `exec --resume CHECKPOINT`"]), ({"bytes": None}, [])],
)
def test_a_script_that_can_resume_is_not_told_to_change(save, advice):
    verdict = verdict_on(leaking().event("checkpoint_saved", path="7.pt", step=7, **save).stop())
    assert [part for part in verdict.facts["next"].split("; ") if "resum" in part] == advice


def test_the_verdict_says_in_what_a_resumed_run_differs():
    run = leaking().event("checkpoint_resumed", step=3, missing="")
    run.event("checkpoint_resumed", step=8, missing="an evaluation was cut short")
    assert (
        verdict_on(run.stop()).facts["resumed"] == "from steps 3, 8; not exact: an evaluation was cut short"
    )


def loop_shown(tmp_path, iterable, leak, **save):
    (tmp_path / "train.py").write_text(f"for epoch in {iterable}:\n    pass")
    save = {"resumable": "resumable" in iterable, "loop": f"{tmp_path}/train.py:1"} | save
    run = with_census(leaking(), leak).event("checkpoint_saved", path="7.pt", step=7, **save)
    rows = [line for line in verdict_on(run.stop()).for_terminal() if line.startswith("  loop")]
    return rows[0].partition(" in ")[2].partition(":")[0] if rows else None


@pytest.mark.parametrize(
    ("iterable", "shown"),
    [
        ("range(epochs)", 'devwatch.resumable(range(epochs), forget=["history"])'),
        ("devwatch.resumable(range(epochs))", 'devwatch.resumable(range(epochs), forget=["history"])'),
        ("tqdm(resumable(files, model))", 'tqdm(resumable(files, model, forget=["history"]))'),
        ("resumable(files, forget=['log'])", """resumable(files, forget=['log', "history"])"""),
        ("resumable(files, forget=NAMES)", 'resumable(files, forget=[*NAMES, "history"])'),
        ("resumable(files, forget=['history'])", None),
    ],
)
def test_the_loop_is_shown_forgetting_the_variable_that_leaks(iterable, shown, tmp_path):
    assert loop_shown(tmp_path, iterable, holder("history", GiB)) == shown


def test_only_a_whole_variable_of_the_script_that_is_in_the_way_is_forgotten(tmp_path):
    in_library, graphs = holder("history", GiB), holder("total", 200, graphs=50)
    in_library.scope = "logs.py"
    for leak in (holder("model.cache", GiB), in_library, graphs):
        assert loop_shown(tmp_path, "resumable(files)", leak) is None
    shown = loop_shown(tmp_path, "resumable(files)", graphs, unsaved=["total"])
    assert shown == 'resumable(files, forget=["total"])'


def test_a_refused_resume_is_told_with_the_try_that_ran_out():
    run = leaking().event("checkpoint_saved", path="7.pt", step=7, unsaved=["history"]).stop()
    run.now += 1
    run.event("job_restarting", None).event("resume_refused", "200@2.00", message="`history` was too large")
    run.history.add_note("again", ExitEntry(run.now, "200@2.00", 1))
    verdict = verdict_on(run)
    assert (verdict.kind, verdict.facts["resumed"]) == ("leak", "refused: `history` was too large")
    assert verdict.facts["checkpoint"] == "step 7, 7.pt; it could not hold `history`, so a resume will refuse"


def test_a_try_that_was_abandoned_is_not_the_one_to_explain():
    run = leaking().stop()
    run.now += 1
    run.event("job_restarting", None).event("restart_abandoned", "200@2.00")
    run.history.add_note("again", ExitEntry(run.now, "200@2.00", -9, stopped=True))
    assert verdict_on(run).kind == "leak"


def test_a_trainer_that_died_behind_a_pipe_has_not_finished():
    run = leaking().event("action_finished", action="checkpoint", outcome="done")
    run.event("checkpoint_saved", path="7.pt", step=7, resumable=True).event("job_exited", cut_off=True)
    verdict = verdict_on(run.exit(0))
    assert verdict.summary.startswith(
        "train.py exited with status 0, but its training did not reach its end."
    )
    assert verdict.facts["next"].endswith("to go on, give `exec --resume CHECKPOINT`")


@pytest.mark.parametrize(
    ("steps", "resumed", "is_told"), [(140, False, True), (40, False, False), (140, True, False)]
)
def test_tries_that_ended_alike_without_resuming_are_pointed_out(steps, resumed, is_told):
    run = Simulation().event("training_began", "earlier", resumed=False)
    record = run.event("training_began", resumed=resumed).run(150, lambda t: t * 100 * MiB).stop().record()
    record.samples[0].steps["earlier"] = steps
    told = judge(record).facts.get("restarts", "")
    assert told.startswith("2 tries ended alike, after about 150 steps each") == is_told
