seed_everything: 0
trainer:
  accelerator: cpu
  devices: 2
  max_epochs: 2
  logger: false
  strategy:
    class_path: lightning_tp_ckpt.TensorParallelStrategy
    init_args:
      tensor_parallel_size: 2
      tp_plan:
        embed: embedding_rowwise
        blocks.*.qkv: packed_colwise:1,1,1
        blocks.*.out: rowwise
        blocks.*.up: colwise
        blocks.*.down: rowwise
        head: colwise_gather_output
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        dirpath: checkpoints
        save_last: true
