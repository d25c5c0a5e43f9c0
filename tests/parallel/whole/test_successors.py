"""Parameters that code took from a model before it was sharded go on standing for the model's own."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import fabrics
from support.fabrics import assert_alike, launch, loss_of, whole
from support.models.plain import PLAN, Net, fit, saved, shard, step, tokens, trainer, weights, world_mesh
from support.ranks import alone, failure, run
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn import functional as F

from lightning_tp_ckpt import apply_tp_plan, clip_grad_norm_, load_checkpoint, save_checkpoint

FSDP = {"tp_plan": None, "tensor_parallel_size": 1, "fsdp_size": 2}
LAYOUTS = pytest.mark.parametrize("layout", [{"tp_plan": PLAN}, FSDP], ids=["tp", "fsdp"])


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


def equals_one_device(script):
    truth = alone(script)
    for result in run(2, lambda _: script()):
        assert_alike(result, truth)


class Keeping(Net):
    def __init__(self):
        super().__init__()
        self.kept, self.by_name = list(self.blocks.parameters()), {"head": self.head.weight}

    def configure_optimizers(self):
        return sgd([{"params": self.kept}, {"params": self.head.parameters(), "lr": 0.2}])

    def training_step(self, batch, _):
        product = (self.blocks[1].up.weight * self.kept[2]).sum()
        logits = F.linear(self.embed(batch), self.by_name["head"])
        return self.loss(batch) + 0.01 * sum(p.square().sum() for p in self.kept) + product + logits.sin().mean()

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        torch._foreach_mul_(self.kept, 0.9)
        self.kept[2].data = self.kept[2].data * 1.1
        self.kept[3][5] = 1
        self.kept[5] += 0.1

    def on_train_epoch_start(self):
        self.kept[4].requires_grad = self.current_epoch == 0

    def on_save_checkpoint(self, checkpoint):
        checkpoint["kept"] = self.by_name


@LAYOUTS
def test_a_list_from_init_is_read_written_frozen_and_saved(layout):
    def script():
        fit(Keeping(), layout, max_epochs=1, save="a.ckpt")
        with torch.device("meta" if dist.is_initialized() else "cpu"):
            model = Keeping()
        is_first = fit(model, layout, max_epochs=2, ckpt_path="a.ckpt", save="b.ckpt").is_global_zero
        result = fabrics.weights(model)
        assert torch.equal(saved("b.ckpt" if is_first else "../b.ckpt")["kept"]["head"], result["head.weight"])
        return result

    equals_one_device(script)


def test_it_holds_no_memory_and_a_copy_of_the_model_has_its_own():
    class ByHand(Keeping):
        def configure_model(self):
            shard(self, self.device_mesh["tensor_parallel"])

    def main(_):
        fit(model := ByHand(), max_steps=1)
        with torch._C.DisableTorchFunctionSubclass():
            assert torch.Tensor.untyped_storage(model.kept[2]).nbytes() == 0
        assert torch.equal(model.kept[2].to_local(), model.blocks[0].up.weight.to_local())
        twin = copy.deepcopy(model := apply_tp_plan(Keeping(), world_mesh(), PLAN))
        assert twin.by_name["head"] is twin.head.weight is not model.head.weight

    run(2, main)


def test_it_may_be_taken_out_of_the_model_and_put_back():
    def script():
        model = Keeping()
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), PLAN)
        model.head.weight = nn.Parameter(model.head.weight.detach() * 2)
        step(model, sgd(model.parameters()))
        model.head.weight = model.by_name["head"]
        step(model, sgd(model.parameters()), 2)
        return weights(model)

    equals_one_device(script)


@LAYOUTS
@pytest.mark.parametrize("clip", [torch.nn.utils.clip_grad_norm_, clip_grad_norm_])
def test_an_optimizer_that_is_set_up_first_or_gets_older_parameters_later_trains_them(layout, clip):
    def script():
        fabric, built = launch(**layout), Net()
        everything, later = list(built.parameters()), list(built.blocks.parameters())
        optimizer = fabric.setup_optimizers(sgd(built.head.parameters()))
        model, norms = fabric.setup_module(built), []
        for number, batch in enumerate(tokens(3)):
            if number == 1:
                optimizer.add_param_group({"params": later})
            model.zero_grad()
            fabric.backward(loss_of(fabric, model, batch))
            norms.append(whole(clip(everything, 0.1)))
            optimizer.step()
        return norms, fabrics.weights(model)

    equals_one_device(script)


@pytest.mark.traced
def test_a_compiled_function_takes_it():
    def script():
        model = Keeping()
        if dist.is_initialized():
            apply_tp_plan(model, world_mesh(), PLAN)
        torch.compile(lambda weight: weight.sin().sum(), backend="aot_eager")(model.by_name["head"]).backward()
        return whole(model.head.weight.grad)

    equals_one_device(script)


def sharded_in_part():
    model = Net()
    model.head.weight = model.embed.weight
    if dist.is_initialized():
        apply_tp_plan(nn.ModuleDict({"embed": model.embed}), world_mesh(), {"embed": "embedding_rowwise"})
    return model


@pytest.mark.parametrize("then", [None, {"head": "colwise_gather_output"}, {"blocks.0.up": "colwise_gather_output"}])
def test_a_weight_stays_tied_to_a_module_outside_the_one_that_is_sharded(then):
    def script():
        model = sharded_in_part()
        if dist.is_initialized() and then:
            assert apply_tp_plan(model, world_mesh(), then).head.weight is model.embed.weight
        step(model, optimizer := sgd(model.named_parameters()), 2)
        if dist.is_initialized():
            assert isinstance(model.head.weight, DTensor)
            save_checkpoint("a.pt", model, optimizer=optimizer)
            load_checkpoint("a.pt", model, optimizer=optimizer)
        step(model, optimizer, 2)
        return weights(model), optimizer.param_groups[0]["param_names"]

    equals_one_device(script)


def test_sharding_tied_modules_one_by_one_is_refused():
    def main(_):
        head = nn.ModuleDict({"head": sharded_in_part().head})
        return failure(apply_tp_plan, head, world_mesh(), {"head": "colwise_gather_output"}, kind=ValueError)

    assert run(2, main)[0].startswith("head.weight: tied to a model that was set up earlier")


def tie_data(model):
    model.head.weight.data = model.embed.weight.data


def tie_transposed(model):
    model.blocks[0].down.weight = nn.Parameter(model.blocks[0].up.weight.T)


def tie_rows(model):
    model.register_buffer("rows", model.head.weight.data[4:6])


@LAYOUTS
def test_weights_that_share_only_their_memory_serve_for_inference_and_are_not_trained_apart(layout):
    def main(_):
        texts = []
        for tie in (tie_data, tie_transposed, tie_rows):
            tie(truth := Net()), tie(model := Net())
            model = launch(**layout).setup(model)
            assert_alike(model(tokens()[0]), truth(tokens()[0]))
            texts.append(failure(model(tokens()[0]).sum().backward, kind=ValueError).split(" shared their memory")[0])
        return texts

    names = ["embed.weight and head.weight", "blocks.0.up.weight and blocks.0.down.weight", "head.weight and rows"]
    assert run(2, main)[0] == names


def test_weights_that_lie_side_by_side_or_interleaved_in_one_storage_are_trained():
    def script():
        model = Net()
        rows, columns = torch.randn(16, 8).chunk(2), torch.randn(8, 16).chunk(2, dim=1)
        for block, up, down in zip(model.blocks, rows, columns, strict=True):
            block.up.weight, block.down.weight = nn.Parameter(up), nn.Parameter(down)
        fit(model, {"tp_plan": PLAN}, max_steps=2)
        return weights(model)

    equals_one_device(script)


def test_training_through_a_view_from_before_the_sharding_is_refused():
    def main(_):
        view = (model := Net()).head.weight.T
        apply_tp_plan(model, world_mesh(), PLAN)
        return failure(view.sum().backward, kind=ValueError)

    assert run(2, main)[0].startswith("a view of Linear.weight was taken before the model was sharded")


@LAYOUTS
def test_a_model_that_is_first_sharded_in_inference_mode_keeps_its_list(layout):
    class Predicting(Keeping):
        def predict_step(self, batch):
            return F.linear(self.embed(batch), self.by_name["head"])

    def script():
        loader = torch.utils.data.DataLoader(tokens(1), batch_size=None)
        predicted = trainer(layout).predict(model := Predicting(), loader)
        fit(model, layout, max_steps=2)
        return predicted, weights(model)

    equals_one_device(script)


def test_a_plain_loops_own_fully_shard_keeps_older_optimizers_lists_and_ties():
    def script(_=None):
        model, mesh = Net(), None
        everything, first = list(model.parameters()), sgd(model.blocks.parameters())
        if dist.is_initialized():
            mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("data_parallel", "tensor_parallel"))
            apply_tp_plan(model, mesh, PLAN)
        second = sgd(model.head.parameters())
        if mesh is not None:
            save_checkpoint("a.pt", fabrics.with_fsdp(model, mesh), optimizer=first)
            load_checkpoint("a.pt", model, optimizer=first)
            tied = Net()
            tied.head.weight = tied.embed.weight
            fully_shard(apply_tp_plan(tied, mesh, PLAN).embed, mesh=mesh["data_parallel"])
            assert "would untie" in failure(fully_shard, tied, mesh=mesh["data_parallel"], kind=ValueError)
        for batch in tokens(2):
            model.loss(batch).backward()
            torch.nn.utils.clip_grad_norm_(everything, 0.1)
            first.step(), second.step(), model.zero_grad()
        return weights(model)

    equals_one_device(script)
