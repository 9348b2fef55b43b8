"""Fine-tunes distilgpt2 with LoRA on padded text, in a loop of your own.

The adapters have the same bits on 1 to 4 ranks, however often the job is killed and resumed.

lockstep run -n 2 -- python torch_lora.py --checkpoint-dir saved --output adapters.pt
"""

import argparse
import functools
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peft
import torch
import transformers
from torch.utils.data import DataLoader

import lockstep
import lockstep.torch

MODEL = "distilbert/distilgpt2"


def load_model(dropout: float) -> torch.nn.Module:
    rates = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], dropout)
    base = transformers.AutoModelForCausalLM.from_pretrained(MODEL, **rates)
    return peft.get_peft_model(base, peft.LoraConfig(lora_dropout=dropout, fan_in_fan_out=True))


def padded(tokenizer: Any, length: int, texts: list[str]) -> Any:
    batch = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch


def loader_of(texts: Any, batch_size: int, length: int) -> DataLoader[str]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    return DataLoader(texts, batch_size, collate_fn=functools.partial(padded, tokenizer, length))


def paragraphs(file: Path | None) -> list[str]:
    """By default those of Python's own manual."""
    text = file.read_text("utf-8-sig") if file else "\n\n".join(topics.values())
    return [" ".join(each.split()) for each in text.split("\n\n") if each.strip()]


def tokens_in(batch: Any) -> Any:
    """The loss is a mean over these. Nothing predicts a text's first token."""
    return (batch["labels"][:, 1:] != -100).sum()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="paragraphs, with empty lines between them")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--length", type=int, default=64, help="the most tokens of a paragraph")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--checkpoint-dir", type=Path)
    parser.add_argument("--checkpoint-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--output", type=Path, help="for the adapters and the held-out loss")
    flags = parser.parse_args()

    lockstep.seed_everything(0, per_rank=False)
    model = load_model(flags.dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.25, total_iters=10)
    texts = paragraphs(flags.text)
    held_out = loader_of(texts[:16], flags.batch_size, flags.length)
    training = loader_of(texts[16:], flags.batch_size, flags.length)
    saving = flags.checkpoint_dir and lockstep.Checkpoints(
        flags.checkpoint_dir, every_steps=flags.checkpoint_every
    )

    run = lockstep.torch.prepare(model, optimizer, scheduler, training, checkpoints=saving)
    for step in run.steps(max_steps=flags.steps):
        for batch in step:
            step.backward(model(**batch).loss, weight=tokens_in(batch))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    evaluation = run.evaluate(held_out)
    for batch in evaluation:
        evaluation.record(loss=model(**batch).loss, weight=tokens_in(batch))
    if lockstep.world.rank == 0:
        print(f"held-out loss {evaluation.metrics['loss']:.4f}")
        if flags.output:
            adapters = {n: x.detach() for n, x in model.named_parameters() if x.requires_grad}
            torch.save({"adapters": adapters, "metrics": evaluation.metrics}, flags.output)


if __name__ == "__main__":
    main()
