# What only `diagdist audit` can see. Most of these jobs exit with 0.

- id: replicas-diverged
  title: Parameters that should be equal on the ranks differ
  explanation: >-
    Replicas stay equal only if they start equal and take the same steps with the same gradients. Nothing checks
    that, so each rank goes on training a model of its own, and a checkpoint holds only one of them.
  action: fix-code
  fixes:
    - text: Between backward() and step(), do the same on every rank. Decide whether to skip, scale or clip from a value that has been all-reduced.
    - text: Add and unfreeze parameters before you wrap the model, or wrap it again afterwards.
      checks: [topic.late]
    - text: Make the model from the same seed on every rank, or broadcast it from one.
      checks: [topic.start]
    - text: Load or change the parameters before you wrap the model, or do the same on every rank.
      checks: [topic.load]
    - text: Step the scheduler on every rank, and give it only values that have been all-reduced.
      checks: [topic.rate]
    - text: Make the optimizer with the same settings on every rank, and load its state on all of them.
      checks: [topic.state]
    - text: Call the DDP wrapper itself in the forward pass that the loss comes from.
      checks: [topic.bypass]
    - text: Run the last forward and backward pass before each step outside no_sync(), also at the end of an epoch.
      checks: [topic.no-sync]
    - text: Wrap the model in DistributedDataParallel and call the wrapper, or all-reduce every gradient before each step.
      checks: [topic.no-ddp]

- id: same-batches
  title: Data-parallel ranks train on the same batches
  explanation: They all compute the same gradient, so the batch is no larger and the epoch no shorter than on one rank.
  action: fix-code
  fixes:
    - text: Give the loader a DistributedSampler, or split an iterable dataset by rank, or add the rank to the seed that draws the data.

- id: tensor-parallel-inputs-differ
  title: The ranks of one tensor-parallel group get different inputs
  explanation: Each holds a part of one layer, and their results are added up as if they came of one input.
  action: fix-code
  fixes:
    - text: Split and seed the data by the rank in the data-parallel dimension, not by the global rank.

- id: sampler-epoch-not-set
  title: The data is never reshuffled
  explanation: A DistributedSampler shuffles by its epoch, so each rank sees the same share in the same order until that is set.
  action: fix-code
  fixes:
    - text: Call sampler.set_epoch(epoch) before each epoch.

- id: non-finite-origin
  title: A NaN or an infinity begins here
  explanation: The reduction of the gradients takes it to every rank, so the rank that notices it is seldom the one that made it.
  action: fix-code
  fixes:
    - text: Look at that rank's batch at that step, and for a division, a root or a logarithm that can meet zero. If it begins on all ranks, lower the learning rate.

- id: collectives-crossed
  title: The ranks make the same collectives in a different order
  explanation: Collectives are matched only by their order. When the shapes agree, nothing fails, and each result mixes two different values.
  action: fix-code
  fixes:
    - text: Make them in one order on every rank. Loop over sorted(keys), since the order of a set differs between processes, and that of a dict follows its filling.

- id: nothing-audited
  title: The audit had nothing to compare
  explanation: It takes two ranks that step an optimizer from torch.optim. This says nothing about the job.
  action: fix-environment
  fixes:
    - text: Start at least two ranks, as with `torchrun --nproc-per-node 2`, and let the job train. Put diagdist inside any container.

- id: on-cpu-limit
  title: diagdist cannot run this part of the job on the CPU
  explanation: This is a limit of --on-cpu, and no sign of a bug in the job.
  action: fix-environment
  fixes:
    - text: Switch that feature off with the job's own flags, or audit on GPUs, without --on-cpu.
