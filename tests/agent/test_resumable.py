"""With only `resumable` added, an interrupted loop ends as an unbroken one does, or is told why not."""

import random

import pytest

import devwatch
from tests.support import write

SCRIPT = "resumable_loops.py"
EXACT = [
    *("epochs", "workers", "persistent_workers", "own_generator", "augmentation", "stream", "accumulation"),
    *("scheduler_first", "scheduler_before_validation", "subset_each_epoch", "gan"),
    *(
        "steps",
        "steps_over_a_loader",
        "the_loader_itself",
        "the_loader_in_each_epoch",
        "resume_with_a_loader",
    ),
    *("best_model_in_a_dict", "with_accelerate"),
]
TOLD = {
    "augmentation_in_workers": "workers draw random numbers",
    "best_model_in_variables": "these variables start afresh: best_loss;",
    "batches_by_hand": "starts again from its top",
}


def last_line(text):
    return text.splitlines()[-1]


@pytest.mark.parametrize("loop", [*EXACT, *TOLD])
def test_a_loop_goes_on_where_it_was(loop, job, interrupted):
    unbroken = job(SCRIPT, loop)
    assert unbroken.wait() == 0, unbroken.stderr
    for place in random.Random(loop).sample(range(8, 21), 2):
        printed, steps, said = interrupted(SCRIPT, loop, "sigterm", place)
        assert len(steps) == 1, (place, said)
        is_equal = last_line(printed) == last_line(unbroken.stdout)
        assert (is_equal or TOLD[loop] in said) if loop in TOLD else (is_equal and not said), (place, said)


@pytest.mark.parametrize("loop", ["epochs", "persistent_workers", "the_loader_in_each_epoch"])
def test_a_save_at_the_turn_of_an_epoch_is_exact_too(loop, job, interrupted):
    unbroken = job(SCRIPT, loop)
    assert unbroken.wait() == 0, unbroken.stderr
    printed, steps, said = interrupted(SCRIPT, loop, "sigterm", 14 if "loader" in loop else 12)
    assert (last_line(printed), steps, said) == (
        last_line(unbroken.stdout),
        [14 if "loader" in loop else 10],
        "",
    )


@pytest.mark.parametrize("loop", ["epochs", "scheduler_before_validation"])
@pytest.mark.parametrize("epoch", [1, 3])
def test_an_evaluation_that_was_cut_short_is_run_again_on_the_same_weights(loop, epoch, job, interrupted):
    unbroken = job(SCRIPT, loop)
    assert unbroken.wait() == 0, unbroken.stderr
    printed, steps, _ = interrupted(SCRIPT, loop, "crash", 7 * epoch + 7)
    assert steps == [5 * epoch + 5]
    assert printed.splitlines()[0] == unbroken.stdout.splitlines()[epoch]
    assert len(printed.splitlines()) == len(unbroken.stdout.splitlines()) - epoch


def test_a_later_fold_resumes_and_an_earlier_one_runs_again(job, interrupted):
    unbroken = job(SCRIPT, "k_fold")
    assert unbroken.wait() == 0, unbroken.stderr
    printed, steps, said = interrupted(SCRIPT, "k_fold", "sigterm", 28 + 9)
    assert (last_line(printed), steps) == (last_line(unbroken.stdout), [7])
    assert "it is another training's" in said


@pytest.mark.parametrize("batches", ["loader", "tqdm(loader)", "enumerate(tqdm(loader))"])
def test_skipped_samples_are_not_loaded_and_a_crashed_batch_is_trained_on(batches, job, tmp_path):
    source = f"""
        import torch, devwatch, parts
        from interrupting import place
        from tqdm import tqdm
        class Numbers(torch.utils.data.Dataset):
            def __len__(self): return 12
            def __getitem__(self, index):
                print("loaded", index)
                return index
        model, optimizer, take_step = parts.simple()
        loader = torch.utils.data.DataLoader(Numbers(), shuffle=True)
        for epoch in devwatch.resumable(range(2)):
            for _ in {batches}:
                with torch.enable_grad():
                    place()
                take_step()
    """

    def loaded(run, status):
        assert run.wait() == status, run.stderr
        return [line for line in run.stdout.splitlines() if line.startswith("loaded")]

    (tmp_path / "interrupt").write_text("crash 17")
    script = str(write(tmp_path / "train.py", source))
    first = loaded(job(script), 1)
    second = loaded(job(script), 0)
    assert second[0] == first[-1]
    assert sorted(first[12:-1] + second) == sorted(first[:12])


def test_a_crash_after_a_break_does_not_reopen_the_pass(job, tmp_path):
    source = """
        import torch, devwatch, parts
        from interrupting import place
        model, optimizer, take_step = parts.simple()
        for epoch in devwatch.resumable(range(2)):
            for number in torch.utils.data.DataLoader(range(9)):
                print("epoch", epoch, "batch", int(number))
                take_step()
                if number == 2:
                    break
            place()
    """
    (tmp_path / "interrupt").write_text("crash 1")
    script = str(write(tmp_path / "train.py", source))
    assert job(script).wait() == 1
    again = job(script)
    assert again.wait() == 0, again.stderr
    assert "batch 3" not in again.stdout
    assert "epoch 1 batch 0" in again.stdout


@pytest.mark.parametrize("loop", ["epochs", "steps"])
def test_it_can_be_added_after_the_checkpoint_was_made(loop, job, new_supervisor, tmp_path):
    script = {
        "epochs": "for _ in WRAP(range(4)):\n            for inputs in loader:\n                update(inputs)",
        "steps": "for _ in WRAP(range(20)):\n            update(torch.randn(4, 8))",
    }
    source = f"""
        import torch, devwatch, parts
        from interrupting import place
        model, optimizer, _ = parts.simple()
        loader = torch.utils.data.DataLoader(torch.randn(20, 8), batch_size=4, shuffle=True)
        def update(inputs):
            place()
            optimizer.zero_grad(), model(inputs).square().mean().backward(), optimizer.step()
        {script[loop]}
        print(parts.fingerprint(model.state_dict()))
    """
    unbroken = job(source.replace("WRAP", ""))
    assert unbroken.wait() == 0, unbroken.stderr
    (tmp_path / "interrupt").write_text("sigterm 12")
    first, second = new_supervisor(), new_supervisor()
    assert job(source.replace("WRAP", ""), under=first, save_on_sigterm=True).wait() != 0
    assert first.events("checkpoint_saved")[0]["loop"].endswith("job-1.py:9")
    again = job(source.replace("WRAP", "devwatch.resumable"), under=second, resume_dir=first.run_dir)
    assert again.wait() == 0, again.stderr
    assert again.stdout == unbroken.stdout
    assert "is taken to be one" in second.events("checkpoint_resumed")[0]["missing"]


def test_outside_devwatch_it_is_the_plain_iterable():
    epochs = range(3)
    assert devwatch.resumable(epochs, {"best": 0}) is epochs
    with pytest.raises(TypeError, match="the loop's iterable first, not a int"):
        devwatch.resumable(3)
