"""Fine-tunes a tiny model of each transformers family on two ranks, and compares it with one process.

test_families.py runs it, and CONTRIBUTING.md has the commands.
"""

import collections
import copy
import re
import sys
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple

import lightning as L
import torch
import transformers
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from lightning_tp_ckpt import save_checkpoint
from lightning_tp_ckpt._parallel.blocks.repeated import repeated_blocks
from lightning_tp_ckpt._parallel.plans.kinds import blocks_of
from support.models.inputs import find_calls, has_attention, outputs_for
from support.models.plain import trainer
from support.models.tiny import families, outputs_of, tiny_model
from support.ranks import run

PAGE = Path(__file__).parents[3] / "docs" / "results" / "families.md"
WORKS, FAILS, WRONG, UNTESTED = "works", "fails", "wrong", "not tested"
_BATCH = 24  # families for each set of ranks


class Verdict(NamedTuple):
    result: str
    held: float = 0.0  # by one rank, of the repeated blocks' weights
    lone: float = 0.0  # of those weights, in sharded layers that belong to no attention or MLP
    gathers: str = ""
    note: str = ""

    @property
    def meets_target(self):
        return self.result == WORKS and not self.gathers and self.held <= 0.55


class Tuner(L.LightningModule):
    """Two steps along a fixed random direction of the output, which suits a model with any head."""

    def __init__(self, model, calls=None):
        super().__init__()
        self.model, self.calls, self.outputs = model.train(), calls, []

    def training_step(self, *_):
        output = outputs_for(self.model, self.calls) if self.calls else outputs_of(self.model)
        self.outputs.append(output.detach().clone())
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
        return (output * direction).sum() / direction.norm()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.5)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(2))  # every replica gets both, and so the same gradients


def _one_process(folder, family, changes, dtype):
    source = tiny_model(family, **changes)
    if not has_attention(source):
        return None
    for table in source.modules():  # some initialisers clear the padding row even after from_pretrained has read it
        if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:
            table.weight.data[table.padding_idx] = 0
    calls, idle = find_calls(copy.deepcopy(source).train())
    calls = [(path, {k: v.to(dtype) if v.is_floating_point() else v for k, v in call.items()}) for path, call in calls]
    source.to(dtype).save_pretrained(folder / "start")
    model, report = type(source).from_pretrained(folder / "start", output_loading_info=True)
    assert not (report["missing_keys"] and report["unexpected_keys"]), "transformers cannot read back its own folder"
    frozen = {name for name, parameter in source.named_parameters() if not parameter.requires_grad}
    for name, parameter in model.named_parameters():  # from_pretrained thaws fixed position tables
        parameter.requires_grad_(parameter.requires_grad and name not in frozen)
    truth = Tuner(model, calls)
    before = {key: value.clone() for key, value in truth.model.state_dict().items()}
    optimizer = truth.configure_optimizers()
    for _ in range(2):
        optimizer.zero_grad()
        truth.training_step().backward()
        optimizer.step()
    assert truth.outputs[1].isfinite().all(), "its output is not finite"
    return truth, before, idle


def _on_ranks(rank, folder, truth, options):
    kind = type(truth.model)
    torch._dynamo.reset()  # or the earlier families would use up its limit of recompilations
    strategy = {"tp_plan": "auto", "initial_weights": str(folder / "start")} | options
    fitting = trainer(strategy | {"data_parallel_size": options.get("fsdp_size", 1)}, max_epochs=1)
    # No checkpoint or initialiser fills a tensor that is a plain attribute, so such a model cannot start on meta.
    has_loose = any(isinstance(value, torch.Tensor) for m in truth.model.modules() for value in vars(m).values())
    with fitting.init_module(empty_init=not has_loose):
        module = Tuner(
            kind._from_config(kind.config_class.from_pretrained(folder / "start"), dtype=truth.model.dtype), truth.calls
        )
    fitting.fit(module)
    save_checkpoint(str(folder / "weights.pt"), module.model)
    save_checkpoint(str(folder / "export"), module, prefix="model")
    if rank == 0:
        torch.save((module.outputs, sharding_of(module.model)), folder / "outputs.pt")


def sharding_of(model):
    """The `held`, `lone` and `gathers` of a verdict, as the first rank sees them."""
    units = repeated_blocks(model).values() or [model]
    inside = {module for unit in units for module in unit.modules()}
    weights = {id(p): p for unit in units for p in unit.parameters()}.values()
    total, blocks = sum(p.numel() for p in weights), [block for block in blocks_of(model) if block.module in inside]
    held = sum((p.to_local() if isinstance(p, DTensor) else p).numel() for p in weights)
    lone = [
        b.module for b in blocks if b.styles.get(b.module) in ("colwise_gather_output", "Channels", "GatheredWeights")
    ]
    gathers = {f"`{type(block.module).__name__}`: {block.reason}" for block in blocks if block.reason}
    return held / total, sum(p.numel() for m in lone for p in m.parameters()) / total, "; ".join(sorted(gathers))


def _differs(actual, expected, scale):
    """Rounding is far below 1% of `scale`; a term that is missing or counted twice is far above it."""
    if actual.shape != expected.shape:
        return True
    return not (torch.equal(actual, expected) or bool(((actual - expected).abs() <= scale / 100 + 1e-6).all()))


def _layout(folder):
    files = [load_file(path) for path in folder.glob("*.safetensors")]
    return {(key, tuple(value.shape)) for tensors in files for key, value in tensors.items()}


def _judge(folder, truth, before, idle):
    outputs, sharding = torch.load(folder / "outputs.pt")
    for step, (actual, expected) in enumerate(zip(outputs, truth.outputs, strict=True)):
        if _differs(actual, expected, expected.abs().max() / (5 if step else 100)):
            return Verdict(
                WRONG, *sharding, f"the output of step {step} is off by {(actual - expected).abs().max():.1e}"
            )
    ours = torch.load(folder / "weights.pt")["state_dict"]
    for key, expected in truth.model.state_dict().items():
        if expected.numel() and _differs(
            ours[key].double(), expected.double(), (expected.double() - before[key].double()).abs().max()
        ):
            return Verdict(WRONG, *sharding, f"{key} differs after two steps")
    exported, report = type(truth.model).from_pretrained(folder / "export", output_loading_info=True)
    changed = [key for key, value in exported.state_dict().items() if not torch.equal(value, ours[key])]
    if changed or any(report.values()):
        return Verdict(WRONG, *sharding, f"the export is read back differently: {changed[:1] or report}")
    if (ours := _layout(folder / "export")) != (theirs := _layout(folder / "start")):
        return Verdict(FAILS, *sharding, f"the export's layout is not save_pretrained's: {min(ours ^ theirs)}")
    idle = dict.fromkeys(re.sub(r"\.\d+", "", path) for path in idle)
    return Verdict(WORKS, *sharding, "; ".join(f"no input reaches `{path}`" for path in idle))


def _last_error(text):
    lines = re.findall(r"^[\w.]*(?:Error|Exception)\b:?\s*.*(?:\n +\w.*)?", text, re.MULTILINE) or [text]
    return " ".join(lines[-1].replace("|", "/").split()).partition(" but it was not found")[0][:200]


def check(cases, degree=2, **options):
    """Yields the name and verdict of each case that has attention.

    `cases` maps a name to a family and the settings to change in its config. `options` are the strategy's.
    """
    warnings.simplefilter("ignore")
    names = list(cases)
    for batch in (names[at : at + _BATCH] for at in range(0, len(names), _BATCH)):
        for dtype in (torch.float32, torch.float64):  # rounding may flip a ReLU or a router, but hardly in 64 bits
            with tempfile.TemporaryDirectory() as scratch:
                verdicts = dict(_check_batch({n: cases[n] for n in batch}, Path(scratch), degree, options, dtype))
            batch = [name for name, verdict in verdicts.items() if verdict.result == WRONG and dtype is torch.float32]
            for name, verdict in verdicts.items():
                if dtype is torch.float64:
                    result = WORKS if verdict.result == WORKS else WRONG
                    yield name, verdict._replace(result=result, note=f"in float64; {verdict.note}".rstrip("; "))
                elif name not in batch:
                    yield name, verdict


def _check_batch(cases, scratch, degree, options, dtype):
    truths = {}
    for name, (family, changes) in cases.items():
        try:
            if truth := _one_process(scratch / name, family, changes, dtype):
                truths[name] = truth
        except Exception as error:
            yield name, Verdict(UNTESTED, note=_last_error(f"{type(error).__name__}: {error}"))

    def main(rank):
        for name, (truth, *_) in truths.items():
            _on_ranks(rank, scratch / name, truth, options)

    while truths:  # an error ends the ranks, and new ones take the families after it
        failure = ""
        try:
            run(degree * options.get("fsdp_size", 1), main, deadline=900, timeout=120)
        except AssertionError as error:
            failure = str(error)
        for name in list(truths):
            truth = truths.pop(name)
            if not (scratch / name / "outputs.pt").exists():
                print(name, failure, file=sys.stderr)
                yield name, Verdict(FAILS, note=_last_error(failure))
                break
            try:
                verdict = _judge(scratch / name, *truth)
            except Exception as error:  # the export cannot be read
                verdict = Verdict(FAILS, note=_last_error(f"{type(error).__name__}: {error}"))
            yield name, verdict


def record(verdicts):
    """Writes the page of results."""
    results = collections.Counter(verdict.result for verdict in verdicts.values())
    tested, good = len(verdicts) - results[UNTESTED], [v for v in verdicts.values() if v.meets_target]
    totals = (
        f"With transformers {transformers.__version__}, {tested} families with attention run on one process. Of those, "
        f"{results[WORKS]} work, {results[FAILS]} fail with an error and {results[WRONG]} give a wrong result.\n\n"
        f"In {len(good)} ({len(good) / tested:.1%}), no repeated block gathers and a rank holds at most 55% of those "
        f"blocks' weights. {sum('no input' in v.note for v in good)} of these have attention that no input reaches, "
        f"and in {sum(v.lone > 0.25 for v in good)} more than a quarter of those weights are in lone layers."
    )

    def row(family, verdict):
        shares = [f"{share:.0%}" if verdict.held else "" for share in (verdict.held, verdict.lone)]
        gathers = "; ".join(dict.fromkeys(re.sub(r" \(\w+Error: .*?\)(?=; `|$)", "", verdict.gathers).split("; ")))
        return f"| `{family}` | {' | '.join([verdict.result, *shares, gathers, verdict.note])} |"

    head = ["| family | result | held | lone | gathers | note |", "|---|---|---|---|---|---|"]
    table = "\n".join([*head, *(row(*item) for item in sorted(verdicts.items()))])
    method = "[transformers models](../models/transformers.md#tested-families) says how each is tested."
    PAGE.write_text(f"# Model families\n\n{method}\n\n{totals}\n\n{table}\n")


def sweep(names=(), **options):
    """Checks the named families. With no names it checks all, and without options it then writes the page."""
    verdicts = {}
    for name, verdict in check({family: (family, {}) for family in names or families()}, **options):
        print(name, *verdict, flush=True)
        verdicts[name] = verdict
    if not (names or options):
        record(verdicts)
    return verdicts
