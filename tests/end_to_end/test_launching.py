"""The README's code and the examples, started in the ways that users start them."""

import re
from pathlib import Path

import lightning as L
import pytest
import torch
from support.models.plain import assert_same, saved, trainer
from support.programs import ROOT, free_port, python
from support.ranks import alone, run
from torch.utils.data import DistributedSampler
from transformer import Transformer

EXAMPLES = ROOT / "examples"
WORDS = ("a", "rank", "holds", "slices", "of", "whole", "weights", "and", "one", "file")
LINES = [" ".join(WORDS[(row * place + row // 7) % 10] for place in range(2 + row % 9)) for row in range(80)]
NO_WHOLE_LOADS = """
import io, torch
def load(file, original=torch.load, **options):
    assert isinstance(file, io.BytesIO), file
    return original(file, **options)
torch.load = load
"""
FIRST_EXAMPLE = """
import lightning as L
from transformer import Transformer
model = Transformer()

from lightning_tp_ckpt import TensorParallelStrategy

trainer = L.Trainer(devices=2, strategy=TensorParallelStrategy(tensor_parallel_size=2, tp_plan="auto"))
trainer.fit(model, ckpt_path="full.ckpt")
trainer.save_checkpoint("tuned.ckpt")

print(f"losses {model.losses}")  # one write, since both ranks print and the output may be unbuffered
"""


def trained(epochs):
    torch.manual_seed(0)
    (fitting := trainer(max_epochs=epochs)).fit(Transformer())
    return fitting


def printed_losses(output):
    return [float(loss) for loss in re.findall(r"^step \d+: loss (\S+)", output, re.MULTILINE)]


@pytest.mark.parametrize("launcher", ["plain", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_the_resume_example(launcher):
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    output = python(*(*torchrun, f"--master-port={free_port()}") * (launcher == "torchrun"), EXAMPLES / "resume.py")
    rows = re.findall(r"^ *(\d+) +([\d.]+) +([\d.]+)$", output, re.MULTILINE)
    truth = trained(4).lightning_module.losses
    assert [int(step) for step, *_ in rows] == list(range(8, 16))
    for step, *losses in rows:
        assert list(map(float, losses)) == pytest.approx([truth[int(step)]] * 2, abs=3e-5)
    assert len(re.findall(r"Loaded \S+ on 2 ranks", output)) == 1


@pytest.mark.slow
def test_the_pipeline_example_stops_and_resumes():
    output = python(EXAMPLES / "pipeline.py")
    assert "Loaded pipeline.ckpt on 4 ranks" in output
    truth = list(trained(2).lightning_module.losses.values())
    assert printed_losses(output) == pytest.approx(truth, abs=3e-5)
    trainer(max_epochs=2).fit(model := Transformer(), ckpt_path="pipeline.ckpt")
    assert list(model.losses.values()) == pytest.approx(truth[4:], abs=3e-5)


def tuned_on_one_device(name, steps):
    """The losses of transformers alone, on the example's batches."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32),
        AutoTokenizer.from_pretrained(name),
    )
    losses, optimizer = [], torch.optim.AdamW(model.train().parameters(), lr=5e-5)
    for rows in torch.tensor(list(DistributedSampler(LINES, 1, 0))).split(8)[: 2 * steps]:
        batch = tokenizer([LINES[row] for row in rows], padding=True, padding_side="right", return_tensors="pt")
        loss = model(**batch, labels=batch.input_ids.masked_fill(batch.attention_mask == 0, -100)).loss
        (loss / 2).backward()
        losses.append(loss.item())
        if len(losses) % 2 == 0:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return losses, model.state_dict()


TUNE = ("fit", f"--config={EXAMPLES / 'finetune_hf.yaml'}")
RESUME = ("--ckpt_path=last", "--trainer.devices=2", "--trainer.strategy.tensor_parallel_size=1")


@pytest.mark.traced
def test_the_fine_tuning_example_takes_every_option_from_yaml_and_resumes_on_another_layout(tmp_path, capfd):
    from finetune_hf import LightningCLI, Tuner
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(["end", *WORDS])}, "end"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end").save_pretrained("base")
    sizes = {"vocab_size": 1 + len(WORDS), "hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4}
    LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=2, tie_word_embeddings=True)).save_pretrained("base")
    Path("lines.txt").write_text("\n".join(LINES))
    options = [*TUNE, f"--model.name={tmp_path}/base", f"--model.text={tmp_path}/lines.txt"]
    options += ["--trainer.strategy.initial_weights=base", '--trainer.strategy.compile={"backend": "eager"}']

    def tune(*more):
        exec(NO_WHOLE_LOADS, {})
        LightningCLI(Tuner, save_config_callback=None, args=[*options, *more])

    run(
        4,
        lambda _: tune("--trainer.max_steps=2", "--trainer.devices=4", "--trainer.strategy.tensor_parallel_size=2"),
        deadline=300,
    )
    run(2, lambda _: tune(*RESUME))
    losses, tuned = printed_losses(capfd.readouterr().out), LlamaForCausalLM.from_pretrained("tuned").state_dict()
    assert Path("tuned/tokenizer.json").exists()
    truth, weights = alone(lambda: tuned_on_one_device("base", 4))
    assert losses == pytest.approx(truth, abs=3e-5)
    assert_same(tuned, weights, 2e-5)  # four steps move a weight by 2e-4


@pytest.mark.slow
@pytest.mark.download
@pytest.mark.timeout(1800)
def test_the_fine_tuning_example_follows_transformers_on_one_device():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    Path("lines.txt").write_text("\n".join(LINES))
    command = (EXAMPLES / "finetune_hf.py", *TUNE, "--model.text=lines.txt", "--trainer.strategy.compile=false")
    losses = printed_losses(
        python(*command, "--trainer.max_steps=2", deadline=600) + python(*command, *RESUME, deadline=600)
    )
    assert losses == pytest.approx(alone(lambda: tuned_on_one_device(name, 4)[0], deadline=400), abs=2e-3)


@pytest.mark.slow
@pytest.mark.download
def test_the_lora_example_resumes_and_both_exports_have_learnt_its_text():
    from finetune_lora import TEXT

    output = python(EXAMPLES / "finetune_lora.py", deadline=580)
    losses = printed_losses(output)
    assert len(losses) == 10 and losses[5] < losses[4] < losses[0]
    assert 0.25 < losses[-1] < 0.4  # peft on one device ends at 0.28 to 0.35, by its seed
    assert Path("lora.ckpt").stat().st_size < 40 * 2**20  # the base model has 513 MiB
    adapter, merged = (re.search(rf"^{name}: (.*)", output, re.MULTILINE)[1] for name in ("adapter", "merged"))
    assert adapter == merged and TEXT.startswith(adapter[:50])


def test_the_code_in_the_readme():
    Path("readme.py").write_text(FIRST_EXAMPLE)
    trained(1).save_checkpoint("full.ckpt")
    output = python("readme.py", PL_TRAINER_MAX_EPOCHS="2")
    assert (first_loss := re.search(r"losses \{4: ([\d.]+)", output)), output
    assert float(first_loss[1]) == pytest.approx(trained(2).lightning_module.losses[4], abs=1e-5)
    assert saved("tuned.ckpt")["state_dict"].keys() == Transformer().state_dict().keys()


def test_the_strategy_has_a_name_in_lightning():
    assert L.Trainer(strategy="tensor_parallel", accelerator="cpu", devices=2).strategy.num_processes == 2


def test_a_script_on_pytorch_lightning_is_refused():
    imports = ["import pytorch_lightning as pl", "import lightning_tp_ckpt as ours"]
    attempts = [
        f"try: pl.Trainer(strategy={strategy})\nexcept ValueError as error: print(error)"
        for strategy in ("'tensor_parallel'", "ours.TensorParallelStrategy()")
    ]
    assert python("-c", "\n".join(imports + attempts)).count("invalid strategy name") == 2
