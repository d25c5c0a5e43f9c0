"""What `on_load_checkpoint`, `on_save_checkpoint` and callbacks that load weights can do."""

import copy

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import EMAWeightAveraging, WeightAveraging
from support.models.plain import PLAN, Net, SelfSharding, assert_same, fit, saved, trainer, weights
from support.ranks import failure, run
from torch.distributed.tensor import DTensor


@pytest.fixture
def state():
    fit(Net(), max_epochs=1, save="a.ckpt")
    return saved("a.ckpt")["state_dict"]


def loaded(hook, **kwargs):
    """The weights on each of two ranks, after a load through `hook`."""

    class Model(SelfSharding):
        on_load_checkpoint = hook

    def main(_):
        trainer().test(model := Model(seed=1, **kwargs), ckpt_path="a.ckpt", verbose=False)
        return weights(model)

    return run(2, main)


def test_edits_in_place_through_views_and_by_assignment(state):
    def hook(_, checkpoint):
        edited = checkpoint["state_dict"]
        edited["blocks.0.up.weight"].mul_(2)
        edited["blocks.0.down.weight"][:, 5:] = 0
        edited["blocks.1.up.weight"].data.t()[0].fill_(3)
        edited["blocks.1.up.bias"].numpy()[:] = 4
        edited["head.weight"] = edited["head.weight"].detach().clone().double() + 1
        edited["embed.weight"] = torch.nn.Parameter(edited["embed.weight"])

    hook(None, {"state_dict": state})
    for result in loaded(hook):
        assert_same(result, {key: value.detach().float() for key, value in state.items()})


def test_rank_zeros_edits_count_and_other_ranks_may_look(state):
    def hook(self, checkpoint):
        if self.global_rank == 0:
            checkpoint["state_dict"]["head.weight"].zero_()
        else:
            assert_same(checkpoint["state_dict"]["embed.weight"] + 0, state["embed.weight"])

    assert_same(loaded(hook)[1], state | {"head.weight": torch.zeros(13, 8)})


def test_padding_a_vocabulary(state):
    def hook(_, checkpoint):
        for key in ("embed.weight", "head.weight"):
            checkpoint["state_dict"][key] = torch.cat([checkpoint["state_dict"][key], torch.ones(3, 8)])

    hook(None, {"state_dict": state})
    assert_same(loaded(hook, vocab=16)[1], state)


@pytest.mark.parametrize("make", [torch.zeros_like, torch.clone, lambda saved: saved], ids=["zeros", "clone", "itself"])
def test_a_hook_may_make_the_models_tensors_from_those_of_the_file(make):
    class Growing(Net):
        def __init__(self, vocab=13, seed=1):
            super().__init__(vocab=vocab, seed=seed)
            self.register_buffer("queue", torch.randn(vocab))

        def on_load_checkpoint(self, checkpoint):
            state = checkpoint["state_dict"]
            self.queue, self.head.weight = make(state["queue"]), torch.nn.Parameter(make(state["head.weight"]))
            self.embed.weight = torch.nn.Parameter(make(state["embed.weight"]))

    def main(_=None):
        fit(model := Growing(), {"tp_plan": PLAN}, "a.ckpt", max_epochs=2)
        assert type(model.queue) is torch.Tensor
        return weights(model)

    fit(Growing(vocab=18, seed=0), max_epochs=1, save="a.ckpt")
    assert_same(run(2, main), [main()] * 2, 1e-5)


MEETINGS = {
    "into rows": lambda own, saved: (own.data[:9].copy_(saved[:9]), own)[1],
    "plain values into rows": lambda own, _: (own.data[2:].copy_(torch.ones(11, 8)), own)[1],
    "into rows of a new tensor": lambda own, saved: (new := own.new_zeros(own.shape), new[:3].copy_(saved[:3]))[0],
    "as data": lambda own, saved: (setattr(own, "data", saved.clone()), own)[1],
    "blend": lambda own, saved: 0.3 * own.data + 0.7 * saved,
    "blend after a look": lambda own, saved: (is_first() and saved.norm().item(), saved + own.data)[1],
    "joined": lambda own, saved: torch.cat([own.data[:5], saved[5:]]),
    "compared": lambda own, saved: saved + torch.equal(own, saved) + (own - saved).norm().item(),
}


def is_first():
    return not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0


@pytest.mark.parametrize(
    "strategy", [{"tp_plan": PLAN}, {"tensor_parallel_size": 1, "fsdp_size": 2}], ids=["tp", "fsdp"]
)
@pytest.mark.parametrize("in_callback", [False, True])
def test_a_hook_may_combine_a_sharded_weight_with_the_files_tensors(state, strategy, in_callback):
    def resumed(meet):
        def hook(model, checkpoint):
            entries = checkpoint["state_dict"]
            entries["head.weight"] = result = meet(model.head.weight, entries["embed.weight"])
            model.scale = result.detach().mean(0) * entries["blocks.0.norm.weight"]

        class Model(Net):
            def __init__(self):
                super().__init__(seed=1)
                self.register_buffer("scale", torch.zeros(8), persistent=False)

            def on_load_checkpoint(self, checkpoint):
                in_callback or hook(self, checkpoint)

        callback = L.pytorch.callbacks.LambdaCallback(on_load_checkpoint=lambda _, *rest: in_callback and hook(*rest))
        fit(model := Model(), strategy, "a.ckpt", max_epochs=2, callbacks=[callback], enable_checkpointing=False)
        assert type(model.scale) is torch.Tensor
        return weights(model) | {"scale": model.scale}

    def main(_=None):
        return {name: resumed(meet) for name, meet in MEETINGS.items()}

    assert_same(run(2, main), [main()] * 2, 1e-5)


def test_keeping_the_models_own_tensor_for_a_key(state):
    def hook(self, checkpoint):
        for key, own in self.state_dict().items():
            if checkpoint["state_dict"][key].shape != own.shape:
                checkpoint["state_dict"][key] = own
        checkpoint["state_dict"]["blocks.0.up.weight"] = self.blocks[1].up.weight * 2

    own = weights(Net(seed=1, vocab=16))
    expected = state | {key: own[key] for key in ("embed.weight", "head.weight")}
    for result in loaded(hook, vocab=16):
        assert_same(result, expected | {"blocks.0.up.weight": own["blocks.1.up.weight"] * 2})


def test_renamed_keys_take_their_optimizer_state_along():
    fit(truth := Net(), max_epochs=2)
    run(2, lambda _: fit(SelfSharding(), max_epochs=1, save="a.ckpt"))
    old = saved("a.ckpt")
    old["state_dict"] = {f"old.{key}": value for key, value in old["state_dict"].items()}
    names = old["lightning_tp_ckpt"]["optimizer_param_names"][0]
    names[:] = [f"old.{name}" for name in names]
    torch.save(old, "a.ckpt")

    class Model(SelfSharding):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["state_dict"] = {key[4:]: value for key, value in checkpoint["state_dict"].items()}

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 3), "interval": "step"}]

    run(2, lambda _: fit(Model(seed=1), None, "a.ckpt", "b.ckpt", max_epochs=2))
    assert_same(saved("b.ckpt")["state_dict"], weights(truth), 1e-5)


def test_editing_optimizer_state(state):
    class Model(SelfSharding):
        def on_load_checkpoint(self, checkpoint):
            checkpoint["optimizer_states"][0]["state"][0]["exp_avg"].fill_(0.5)
            checkpoint["optimizer_states"][0]["param_groups"][0]["weight_decay"] = 0.25

    run(2, lambda _: fit(Model(), None, "a.ckpt", "b.ckpt", max_epochs=1))
    optimizer = saved("b.ckpt")["optimizer_states"][0]
    assert_same(optimizer["state"][0]["exp_avg"], torch.full((13, 8), 0.5))
    assert optimizer["param_groups"][0]["weight_decay"] == 0.25


def test_a_tensor_that_a_hook_keeps_has_its_values_after_the_file_is_closed(state):
    class Model(SelfSharding):
        def on_load_checkpoint(self, checkpoint):
            self.kept = [checkpoint["state_dict"]["head.weight"], copy.deepcopy(checkpoint["state_dict"])]

    def main(_):
        fit(model := Model(), ckpt_path="a.ckpt", max_epochs=2)
        assert type(model.kept[0]) is torch.Tensor
        return model.kept

    for kept in run(2, main):
        assert_same(kept, [state["head.weight"], state])


@pytest.mark.parametrize("culprit", [0, 1, 3])
def test_a_hook_that_raises_on_one_rank_raises_on_all(state, culprit):
    def hook(self, *args):
        if torch.distributed.get_rank() == culprit:
            raise KeyError("no such adapter")

    def main(_):
        texts = []
        for name in ("on_load_checkpoint", "on_save_checkpoint"):
            model = type("Model", (SelfSharding,), {name: hook})()
            texts.append(failure(fit, model, ckpt_path="a.ckpt", max_epochs=1, save="b.ckpt"))
        callback = type("Broken", (L.Callback,), {"on_load_checkpoint": hook})()
        return [*texts, failure(fit, SelfSharding(), ckpt_path="a.ckpt", callbacks=[callback])]

    assert all("KeyError: 'no such adapter'" in text for text in run(4, main, deadline=40)[0])


def test_dtensors_anywhere_are_saved_whole_and_load_back_into_a_sharded_copy():
    class Teacher(L.Callback):
        def on_train_start(self, _, module):
            self.copy = copy.deepcopy(module.blocks)

        def on_save_checkpoint(self, _, module, checkpoint):
            checkpoint["teacher"] = {"nested": [self.copy.state_dict()]}
            module.keys = list(checkpoint["state_dict"]), list(checkpoint["optimizer_states"][0]["state"])

        def on_load_checkpoint(self, _, module, checkpoint):
            module.blocks.load_state_dict(checkpoint["teacher"]["nested"][0])

    def main(_):
        fit(model := SelfSharding(), callbacks=[Teacher()], max_epochs=1, save="a.ckpt")
        assert isinstance(model.blocks[0].up.weight, DTensor)
        fit(again := SelfSharding(seed=1), ckpt_path="a.ckpt", callbacks=[Teacher()], max_epochs=1)
        return model.keys, weights(again.blocks)

    first, second = run(2, main)
    assert first[0] == second[0] and first[0][0] == list(Net().state_dict())
    assert_same(saved("a.ckpt")["teacher"]["nested"][0], weights(Net().blocks))
    assert_same(second[1], weights(Net().blocks))


@pytest.mark.parametrize(
    "averaging", [WeightAveraging, pytest.param(lambda: EMAWeightAveraging(decay=0.7), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("kind", "strategy"), [(SelfSharding, {}), (Net, {"tp_plan": PLAN})])
def test_weight_averaging_to_and_from_one_device(averaging, kind, strategy):
    def go(model, epochs):
        last = L.pytorch.callbacks.ModelCheckpoint(".", filename=str(epochs))
        resume = f"{epochs - 1}.ckpt" if epochs > 1 else None
        return fit(model, strategy, resume, max_epochs=epochs, callbacks=[averaging(), last])

    fit(unbroken := Net(), max_epochs=3, callbacks=[averaging()])
    go(Net(), 1)
    run(2, lambda _: go(kind(seed=1), 2))
    go(resumed := Net(seed=2), 3)
    assert_same(weights(resumed), weights(unbroken), 1e-5)


def test_weight_averaging_starts_from_initial_weights_on_a_meta_model():
    torch.save(start := weights(Net(seed=4)), "w.pt")

    def main(_):
        callback = EMAWeightAveraging(update_starting_at_step=100)
        run = trainer({"tp_plan": PLAN, "initial_weights": "w.pt"}, callbacks=[callback], max_epochs=1)
        with run.init_module(empty_init=True):
            model = Net()
        run.fit(model)  # ends by taking the average, which was never updated
        return weights(model)

    assert_same(run(2, main)[1], start)
