"""SmolLM2 under torchrun, with workers: loaded on three ranks, stopped by SIGTERM, and resumed on another layout."""

import os
import random
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from support import devices
from support.jobs.main_job import STEPS, FineTuner
from support.models.plain import assert_same, saved, trainer
from support.programs import ROOT, published, python, started
from support.ranks import alone
from transformers import LlamaForCausalLM

pytestmark = [pytest.mark.slow, pytest.mark.download, pytest.mark.timeout(900)]


def torchrun(world, *arguments):
    options = ("--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={world}")
    return "-m", "torch.distributed.run", *options, ROOT / "tests/support/jobs/main_job.py", *arguments


def stop_and_resume(hardware, world, degree):
    source = published("HuggingFaceTB/SmolLM2-135M")
    # torchrun's 30 s before SIGKILL are too few for ranks that share two cores with other tests.
    variables = {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "300"}
    variables["CUDA_VISIBLE_DEVICES"] = "" if hardware == "cpu" else os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    step, delay = random.SystemRandom().randrange(STEPS - 1), random.SystemRandom().uniform(0, 2)
    print(f"SIGTERM comes {delay} s into step {step}")
    with started(sys.executable, *torchrun(3, source, 3, hardware), **variables) as finish:
        while not Path(f"step{step}").exists() and finish.process.poll() is None:
            time.sleep(0.05)
        time.sleep(delay)
        finish.process.send_signal(signal.SIGTERM)
        time.sleep(1)
        Path("signalled").touch()
        output = finish(code=1)
    assert os.listdir("run") == ["stopped.ckpt"], output
    assert step < torch.load("run/stopped.ckpt", mmap=True)["global_step"] < STEPS
    output = python(*torchrun(world, source, degree, hardware), deadline=400, **variables)
    assert f"stopped.ckpt on {world} ranks" in output
    os.remove("run/stopped.ckpt")

    def compare():
        trainer(max_epochs=1).fit(truth := FineTuner(LlamaForCausalLM.from_pretrained(source, dtype=torch.float32)))
        assert_same(saved("final.ckpt")["state_dict"], truth.state_dict(), atol=5e-6)

    alone(compare, deadline=300)
    os.remove("final.ckpt")


@pytest.mark.parametrize("world, degree", [(2, 2), (3, 1)])
def test_on_the_cpu(world, degree):
    stop_and_resume("cpu", world, degree)


@pytest.mark.gpu
@pytest.mark.parametrize("world, degree", [(2, 2), (3, 1)])
def test_on_cuda(world, degree):
    stop_and_resume("simulator" if devices.is_simulated() else "cuda", world, degree)
