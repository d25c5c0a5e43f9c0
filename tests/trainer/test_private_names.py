"""Lists every private name of another project that the package relies on, and checks that it still exists.

A failure says which name a new release has moved. The rest of the suite says whether a name still means the same.

Each table maps an owner to its names. An owner is one of `live_objects`, or can be imported. A name has its leading
parameters where the package passes or receives them by position. Under "text of" an owner are the names that exist
only in some states, which are looked for in its source.
"""

import functools
import inspect
import pkgutil
import re

import lightning as L
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.loops import fetchers
from lightning.pytorch.overrides.distributed import UnrepeatedDistributedSamplerWrapper
from lightning.pytorch.trainer.connectors.logger_connector import result
from lightning.pytorch.utilities import CombinedLoader
from support.models.plain import Net, fit, sharded_net
from support.private_names import private_uses
from support.ranks import run
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric
from transformers import GPT2Config, GPT2Model

LIGHTNING = {
    "trainer": """
        _checkpoint_connector._ckpt_path _checkpoint_connector._loaded_checkpoint _checkpoint_connector._user_managed
        _data_connector._requires_distributed_sampler(dataloader) _logger_connector._callback_metrics
        _signal_connector._slurm_sigusr_handler_fn(signum) _signal_connector._original_handlers
        _val_check_time_interval _last_val_time __class__._active_loop __class__._evaluation_loop
        precision_plugin._after_closure(model,optimizer) predict_loop._predict_step
        fit_loop._data_source.dataloader test_loop._data_source.dataloader predict_loop._data_source.dataloader""",
    "fit_loop": """
        _combined_loader._iterator _data_fetcher _should_reload_train_dl _last_train_dl_reload_epoch
        _load_combined_loader_states on_iteration_done""",
    "epoch_loop": """
        _is_training_done _should_accumulate _num_ready_batches_reached _accumulated_batches_reached _results
        _batches_that_stepped _broadcast_sigterm_tensor _get_monitor_value val_loop._evaluation_step""",
    "module": "_trainer _device_mesh _current_fx_name _LightningModule__to_tensor(value,name)",
    "combined_loader": "_flattened _iterator._idx _iterator._consumed",
    "fetcher": "_batch",
    "logged_value": "_computed _forward_cache",
    "wrapped_sampler": "dataset._sampler dataset._sampler_list dataset.reset",
    "checkpointer": """
        _last_checkpoint_saved _monitor_candidates _link_checkpoint(trainer,filepath,linkpath)
        _ModelCheckpoint__resolve_ckpt_dir(trainer)""",
    "averager": "_average_model",
    "swa": "_average_model",
    "strategy": """
        _timeout _launcher _layer_sync _device_mesh _data_parallel_size _tensor_parallel_size
        _save_distributed_checkpoint _configure_launcher _setup_distributed""",
    "fabric_strategy": """
        _timeout _device_mesh _data_parallel_size _tensor_parallel_size _configure_launcher _setup_distributed
        _backward_sync_control.no_backward_sync(module,enabled) _convert_stateful_objects_in_state(state,filter)""",
    "lightning.fabric.utilities.optimizer": "_optimizer_to_device(optimizer,device)",
    "lightning.fabric.wrappers": "_unwrap_compiled(obj)",
    "lightning.pytorch.callbacks": "EarlyStopping._run_early_stopping_check",
    "lightning.pytorch.loops.fetchers": "_PrefetchDataFetcher _DataLoaderIterDataFetcher",
    "lightning.pytorch.strategies.launchers.subprocess_script": """
        _SubprocessScriptLauncher(cluster_environment,num_processes,num_nodes)""",
    "lightning.pytorch.trainer.call": """
        _call_callback_hooks(trainer,hook_name) _call_lightning_module_hook(trainer,hook_name)""",
    "lightning.pytorch.trainer.connectors.checkpoint_connector:_CheckpointConnector": """
        _select_ckpt_path(self,state_fn,ckpt_path,model_provided,model_connected)
        _parse_ckpt_path(self,state_fn,ckpt_path) _hpc_resume_path _CheckpointConnector__max_ckpt_version_in_folder
        _restore_modules_and_callbacks(self,checkpoint_path,weights_only)
        resume_start(self,checkpoint_path,weights_only) dump_checkpoint(self,weights_only)""",
    "lightning.pytorch.trainer.connectors.data_connector": "_parse_num_batches(stage,length,limit_batches)",
    "lightning.pytorch.trainer.connectors.logger_connector.result": "_Metadata(fx,name) _ResultMetric",
    "lightning.pytorch.utilities.exceptions": "_TunerExitException",
}
TORCH = {
    "module": """
        _parameters _buffers _modules _non_persistent_buffers_set _forward_hooks _forward_pre_hooks
        _load_state_dict_pre_hooks _load_state_dict_post_hooks _load_from_state_dict
        _backward_hooks _backward_pre_hooks _call_impl _compiled_call_impl _wrapped_call_impl""",
    "state_dict": "_metadata",
    "optimizer": """
        _optimizer_load_state_dict_pre_hooks _optimizer_load_state_dict_post_hooks _optimizer_step_pre_hooks
        _optimizer_step_post_hooks""",
    "scheduler": "_last_lr",
    "loader": "_iterator",
    "dtensor": "_local_tensor _spec.mesh _spec.placements _spec.shard_order _spec.mesh._mesh_dim_names",
    "storage": "_untyped_storage._cdata",
    "group": "_device_types _get_backend",
    "backend": "options._timeout options._devices",
    "torch": """
        _foreach_clamp_max_ _foreach_clamp_min_ _foreach_copy_ _foreach_max _foreach_mul_
        autograd._get_sequence_nr
        _foreach_norm _ops.OpOverload _guards.tracing _guards.TracingContext.try_get _dynamo.eval_frame._stance.stance
        _tensor._rebuild_from_type_v2(func,new_type,args,state) _weights_only_unpickler.Unpickler(file,encoding)""",
    "torch:Tensor": """
        _indices _is_zerotensor _make_subclass _make_wrapper_subclass _neg_view _nnz _post_accumulate_grad_hooks
        _values _version _backward_hooks _is_all_true _is_any_true _typed_storage""",
    "torch:_C": """
        _current_autograd_node _current_graph_task_id _disabled_torch_function_impl _set_conj _set_neg
        _set_throw_on_mutable_data_ptr TensorBase._make_subclass DisableTorchFunctionSubclass
        _DisableFuncTorch _are_functorch_transforms_active _is_alias_of _is_fwd_grad_enabled
        _dispatch_keys DispatchKeySet.raw_repr""",
    "torch:_utils": """
        _rebuild_parameter(data,requires_grad,backward_hooks) _validate_loaded_sparse_tensors
        _rebuild_tensor_v2(storage,storage_offset,size,stride,requires_grad,backward_hooks)
        _rebuild_tensor_v3(storage,storage_offset,size,stride,requires_grad,backward_hooks,dtype)
        _rebuild_wrapper_subclass(cls,dtype,size,stride,storage_offset,layout,device)""",
    "torch:ops.aten": """
        _to_copy _unsafe_view.default._schema _fused_adagrad _fused_adam _fused_adamw _fused_sgd
        _local_scalar_dense.default._opname""",
    "torch:ops": "_c10d_functional.all_reduce",
    "torch._dynamo.utils": "_disable_side_effect_safety_checks_for_current_subtracer(fn)",
    "torch._subclasses.fake_tensor": "is_fake",
    "torch._functorch._aot_autograd.runtime_wrappers": "",
    "torch.autograd": "Variable._execution_engine.queue_callback",
    "torch.autograd.forward_ad": "_current_level",
    "torch.distributed._functional_collectives": "AsyncCollectiveTensor _are_we_tracing",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo(relative_path,offset,length)",
    "torch.distributed.device_mesh": "DeviceMesh._get_root_mesh(self) DeviceMesh._unflatten(self,dim,mesh_sizes)",
    "torch.distributed.fsdp": "FSDPModule._get_fsdp_state",
    "torch.distributed.fsdp._fully_shard._fsdp_param:FSDPParam": """
        _init_sharded_param(self,param) _setattr_on_modules init_unsharded_param""",
    "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup": "pre_backward",
    "torch.distributed.fsdp._fully_shard._fsdp_state:FSDPState": """
        _lazy_init _pre_forward(self,module,args,kwargs) _post_forward _register_root_post_backward_final_callback
        _root_post_backward_final_callback""",
    "torch.distributed.tensor._api": "_FromTorchTensor _ToTorchTensor",
    "torch.distributed.tensor._dtensor_spec": "DTensorSpec TensorMeta",
    "torch.distributed.tensor._redistribute": "Redistribute",
    "torch.distributed.distributed_c10d": "_get_default_store _resolve_process_group _world.pg_names",
    "torch.distributed.tensor._random": "_rng_tracker OffsetBasedRNGTracker._distribute_region(self,spec)",
    "torch.distributed.tensor.parallel": "ParallelStyle._apply(self,module,device_mesh)",
    "torch.distributed.tensor.placement_types": "_StridedShard",
    "torch.nn": "Module._apply(self,fn) Module._named_members MultiheadAttention._reset_parameters",
    "torch.nn.modules.module": "_has_any_global_hook",
    "torch.optim": "Adam._init_group",
    "torch.optim.optimizer": "_foreach_supported_types",
    "torch.utils._foreach_utils": "_foreach_supported_types",
    "torch.serialization": "_serialization_tls.map_location",
    "torch.storage": "_dtype_to_storage_type_map",
    "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes is_traceable_wrapper_subclass",
    "torch.utils._pytree": "tree_leaves(tree) tree_map(func,tree)",
    "torch.utils.data": "_DatasetKind.create_fetcher(kind,dataset)",
    "text of torch._dynamo.eval_frame": "_orig_mod",
    "text of torch.distributed._composable.contract": "__composable_api",
    "text of torch.distributed.algorithms._checkpoint.checkpoint_wrapper": "_checkpoint_wrapped_module",
    "text of torch.distributed.device_mesh": "_hash",
    "text of torch.distributed.fsdp._common_utils": "_fsdp_wrapped_module",
    "text of torch.distributed.fsdp._fully_shard._fully_shard": "_is_fsdp_managed_module",
    "text of torch.distributed.fsdp._fully_shard._fsdp_param": """
        _module_info _unsharded_param _sharded_post_forward_param
        _sharded_param_data""",
    "text of torch.distributed.fsdp._fully_shard._fsdp_param_group": "_reduce_dtype",
    "text of torch.distributed.fsdp._fully_shard._fsdp_state": """
        _mp_policy _post_forward_hook_handle _pre_forward_hook_handle _state_ctx _training_state""",
    "text of torch.nn.modules.module": "_extra_state _global _forward_ _global_forward_",
    "text of torch.nn.parallel.distributed": "_ddp_params_and_buffers_to_ignore",
    "text of torch.nn.parameter": "_is_param",
    "text of torch.storage": "_internal",
}
TRANSFORMERS = {
    "transformers_model": """
        _tp_plan _init_weights(module) _is_hf_initialized _keys_to_ignore_on_load_missing _keep_in_fp32_modules
        _keys_to_ignore_on_load_unexpected _keep_in_fp32_modules_strict _from_config(config) _hf_peft_config_loaded
        _keys_to_ignore_on_save all_tied_weights_keys config._attn_implementation""",
    "transformers.generation:GenerationMixin": "_get_static_cache_init_shape",
    "transformers.conversion_mapping": "get_model_conversion_mapping(model)",
    "transformers.core_model_loading": """
        WeightConverter.add_tensor WeightConverter.convert dot_natural_key rename_source_key
        revert_weight_conversion""",
    "transformers.modeling_layers:GradientCheckpointingLayer": "_can_checkpoint_with_cache",
    "transformers.utils.output_capturing": "_active_collector.get",
    "transformers.pytorch_utils": "Conv1D",
    "text of transformers.core_model_loading": "_weight_conversions",
}
# None has an underscore, but peft does not document them, and the package knows its classes by name.
PEFT = {
    "peft": "PeftConfig PeftMixedModel PeftModel PrefixEncoder",
    "peft.tuners.ia3.layer": "Linear IA3Layer.reset_ia3_parameters(self,adapter_name)",
    "peft.tuners.lora.dora": "DoraLinearLayer.get_weight_norm",
    "peft.tuners.lora.layer": """
        Embedding Linear ParamWrapper LoraLayer.orthogonal_init
        LoraLayer.reset_lora_parameters(self,adapter_name,init_lora_weights)""",
    "peft.tuners.trainable_tokens.layer": "TrainableTokensLayer",
    "peft.tuners.tuners_utils": "BaseTuner BaseTunerLayer",
    "peft.utils.other": "AuxiliaryTrainingWrapper ModulesToSaveWrapper TrainableTokensWrapper",
}
OTHERS = {
    "metric": "_computed _defaults _persistent _reductions _update_count",
    "copyreg": "_reconstructor",
    "multiprocessing": "Process._start_method",
    "numpy.random": "mtrand._rand",
    "os": "_exit",
    "random": "_inst",
    "sys": "_current_frames _getframe",
    "fsspec": "AbstractFileSystem._open AbstractFileSystem._strip_protocol(path)",
    "text of multiprocessing.process": "_popen",
    "text of torchdata.stateful_dataloader.stateful_dataloader": "_initial_iter_for_state_dict _last_yielded_worker_id",
}
TABLES = (LIGHTNING, TORCH, TRANSFORMERS, PEFT, OTHERS)

# Strings that need not exist as names: parts of names, keys in files, and operators that only some versions have.
ONLY_TEXT = """
    _blocks _epoch _foreach_ _foreach_mm _foreach_powsum _hooks _implementation _input _local _mod _nested
    _output _a_ _as _CHECKPOINT_METADATA _diffusers_version _forward_module _fsdp_param_groups _fused
    _inputs _like _norm _optimizer_step_ _packed _scale _scales _states _step _v _w _wrap"""
# Ours, on an object other than `self`. `_asdict`, `_make` and `_replace` are a NamedTuple's, and public.
OURS = """
    _agreed _connect _foreign _heartbeat _holders _inside _lane _make _replace _routing
    _watchers _whole_shape _absorb _asdict _calls _combine _gathered _overridden _passed_within _units"""
# FSDP2 needs this set in torch 2.13, and ignores it in 2.16.
OF_OLDER_VERSIONS = ["_orig_dtype"]
# Lightning's names that are also data: the key of a loop's state in a checkpoint.
IN_CHECKPOINTS = {("_batches_that_stepped", "_checkpoint/upgrade.py")}


def names_in(*tables):
    entries = " ".join(f"{owner} {names}" for table in tables for owner, names in table.items())
    return set(re.findall(r"\w+", re.sub(r"\(.*?\)", "", entries)))


def live_objects(fitted):
    return {
        "trainer": fitted,
        "fit_loop": fitted.fit_loop,
        "epoch_loop": fitted.fit_loop.epoch_loop,
        "module": fitted.lightning_module,
        "optimizer": fitted.optimizers[0],
        "scheduler": fitted.lr_scheduler_configs[0].scheduler,
        "strategy": L.pytorch.strategies.ModelParallelStrategy(),
        "fabric_strategy": L.fabric.strategies.ModelParallelStrategy(None),
        "checkpointer": ModelCheckpoint(),
        "averager": WeightAveraging(),
        "swa": StochasticWeightAveraging(0.1),
        "combined_loader": iter(CombinedLoader([[1]], "max_size_cycle")),
        "fetcher": fetchers._DataLoaderIterDataFetcher(),
        "logged_value": result._ResultMetric(result._Metadata("", ""), True),
        "wrapped_sampler": UnrepeatedDistributedSamplerWrapper([1]),
        "state_dict": Net().state_dict(),
        "loader": DataLoader([1]),
        "dtensor": sharded_net().head.weight,
        "storage": torch.storage.TypedStorage(wrap_storage=torch.UntypedStorage(1), dtype=torch.uint8),
        "group": dist.group.WORLD,
        "backend": dist.group.WORLD._get_backend(torch.device("cpu")),
        "metric": MeanMetric(),
        "transformers_model": GPT2Model(GPT2Config(vocab_size=2, n_embd=2, n_head=1, n_layer=1)),
    }


def exists(owner, entry, live):
    path, *parameters = re.split("[(,]", entry.removesuffix(")"))
    try:
        if owner.startswith("text of "):
            return path in inspect.getsource(pkgutil.resolve_name(owner.removeprefix("text of ")))
        found = live[owner] if owner in live else pkgutil.resolve_name(owner)
        found = functools.reduce(getattr, path.split("."), found)
    except (AttributeError, ImportError):
        return False
    return not parameters or list(inspect.signature(found).parameters)[: len(parameters)] == parameters


def test_every_listed_name_exists():
    fitted = fit(Net(), max_steps=1, val_check_interval={"hours": 1})
    entries = [(owner, entry) for table in TABLES for owner, names in table.items() for entry in names.split()]

    def main(_):
        live = live_objects(fitted)
        return [f"{owner}: {entry}" for owner, entry in entries if not exists(owner, entry, live)]

    assert run(1, main) == [[]]


def test_torchs_wrapper_of_a_step_keeps_the_step_in_the_variable_that_is_swapped():
    assert "func" in torch.optim.SGD.profile_hook_step(print).__code__.co_freevars


def test_the_check_of_compiled_graphs_has_the_list_that_is_extended_or_needs_none():
    wrappers = pkgutil.resolve_name("torch._functorch._aot_autograd.runtime_wrappers")
    assert hasattr(wrappers, "HANDLED_TYPES") or torch.__version__ >= "2.14"


def test_every_private_name_in_the_package_is_listed():
    listed = names_in(*TABLES).union(OURS.split(), OF_OLDER_VERSIONS)
    unlisted = [use for use in private_uses() if use.name not in listed]
    unlisted = [use for use in unlisted if not (use.how == "string" and use.name in ONLY_TEXT.split())]
    assert not unlisted, "\n".join(map(repr, unlisted))


def test_every_listed_private_name_is_used():
    entries = (entry.partition("(")[0] for table in TABLES for names in table.values() for entry in names.split())
    listed = {name for entry in entries if (name := entry.rpartition(".")[2]).startswith("_")}
    assert listed.union(OURS.split(), ONLY_TEXT.split()) - {use.name for use in private_uses()} == set()


def test_lightnings_names_are_used_only_in_compat_and_never_assigned():
    """An assignment to a name that Lightning has dropped would pass silently, and `patches.assign` does not."""
    names = names_in(LIGHTNING) - names_in(TORCH, TRANSFORMERS, PEFT, OTHERS)
    uses = [use for use in private_uses() if use.name in names and use.how != "inherited"]
    outside = [use for use in uses if not use.file.startswith("_trainer/compat/")]
    wrong = [use for use in outside if (use.name, use.file) not in IN_CHECKPOINTS]
    wrong += [use for use in private_uses() if use.how == "write" and use.file.startswith("_trainer/compat/")]
    assert not wrong, "\n".join(map(repr, wrong))
