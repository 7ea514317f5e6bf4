"""`hugging_face.py tiny|MODEL OUTPUT [STEPS [CHECKPOINT|latest]]`: an ordinary Trainer script.

A file named `crash` ends it.
"""

import sys
from pathlib import Path

import torch
import transformers
from parts import fingerprint, leave_group

name, output, last, checkpoint = (*sys.argv[1:], None, None)[:4]
transformers.set_seed(0)
if name == "tiny":
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(n_layer=1, n_head=2, n_embd=16, vocab_size=99)
    )
else:
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
texts = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(99, (2000, 8))]


class Report(transformers.TrainerCallback):
    def on_substep_end(self, *_, **__):
        if Path("crash").exists():
            raise torch.OutOfMemoryError("raised by the test")

    def on_step_end(self, args, state, control, **_):
        if args.process_index == 0:
            print(state.global_step, fingerprint(model.transformer.h[0].mlp.state_dict()))
        control.should_training_stop |= state.global_step == int(last or 0)


arguments = transformers.TrainingArguments(
    output,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    max_steps=100_000,
    save_strategy="no",
    save_total_limit=1,
    disable_tqdm=True,
    use_cpu=True,
)
trainer = transformers.Trainer(model, arguments, train_dataset=texts, callbacks=[Report()])
trainer.train(resume_from_checkpoint=True if checkpoint == "latest" else checkpoint)
if torch.distributed.is_initialized():
    leave_group(trainer)
