# Mistakes in a job's own code or command line.

- id: env-rank-missing
  title: The script expects a launcher, and was started without one
  explanation: env:// reads RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT, which torchrun sets.
  action: fix-code
  signatures:
    - environment variable \w+ expected, but not set
    - "KeyError: '(RANK|LOCAL_RANK|WORLD_SIZE)'"
  fixes:
    - text: Start it with `torchrun --nproc-per-node N SCRIPT`. Setting the variables by hand usually turns the error into a hang.
  examples:
    - 'ValueError: environment variable MASTER_ADDR expected, but not set'
    - "KeyError: 'LOCAL_RANK'"

- id: local-rank-arg-mismatch
  title: The script does not accept the --local-rank that the launcher adds
  explanation: torch.distributed.launch passes --local_rank before torch 2.0, and --local-rank since.
  action: fix-code
  signatures:
    - 'unrecognized arguments: .{0,300}--local[-_]rank'
    - are not used by the HfArgumentParser.{0,10}--local[-_]rank
  fixes:
    - text: Use torchrun and read os.environ["LOCAL_RANK"], or declare both spellings of the option.
  examples:
    - 'a.py: error: unrecognized arguments: --local_rank=1'
    - "ValueError: Some specified arguments are not used by the HfArgumentParser: ['--local-rank=1']"

- id: process-group-not-initialized
  title: Code that needs a process group ran without one
  explanation: >-
    SyncBatchNorm, DistributedSampler and get_rank() all need a group. They fail when the script runs as
    a single process, or after the group was destroyed.
  action: fix-code
  signatures:
    - Default process group (has not been|is not) initialized
  fixes:
    - text: Call init_process_group first, or guard the code with torch.distributed.is_initialized().
  examples:
    - 'ValueError: Default process group has not been initialized'

- id: test-leaked-process-group
  title: A process group already exists
  explanation: Earlier code, often another test, made the default group and left it alive.
  action: fix-code
  signatures:
    - trying to initialize the default process group twice
  fixes:
    - text: Call destroy_process_group() where the first group was made, or give each test new processes with @pytest.mark.distributed.
  examples:
    - 'ValueError: trying to initialize the default process group twice!'

- id: test-sys-exit-skip
  title: A test skips by exiting
  explanation: torch's test helpers signal a skip with an exit code. Outside their own harness it ends the run, fails, or hides that nothing was tested.
  action: fix-code
  signatures:
    - 'SystemExit: (7[2-9]|8[0-8])\b'
    - ' not available, skipping tests'
  fixes:
    - text: Skip before any rank starts, with pytest.skip or @pytest.mark.requires_gpus.
  examples:
    - 'E   SystemExit: 75'
    - c10d not available, skipping tests

- id: spawn-no-main-guard
  title: The script starts processes while it is being imported
  explanation: A spawned child imports the main script again, and so tries to start children of its own.
  action: fix-code
  signatures:
    - An attempt has been made to start a new process before
    - current process has finished its bootstrapping phase
  fixes:
    - text: Put the launch under `if __name__ == "__main__":`. freeze_support() is not needed.
  examples:
    - |-
      RuntimeError:
         An attempt has been made to start a new process before the
    - |-
      RuntimeError:
         current process has finished its bootstrapping phase.

- id: spawn-unpicklable
  title: What is handed to a new process cannot be pickled
  explanation: A spawned child must be able to import its function and arguments. Lambdas, local classes and notebook definitions cannot be imported.
  action: fix-code
  signatures:
    - Can't pickle (local object|<function|<class)
    - Can't get local object
    - Can't get attribute '\w+' on <module '__(mp_)?main__'
  frames: multiprocessing|spawn|futures
  fixes:
    - text: Define it at the top level of an importable module, or launch a script with torchrun.
  examples:
    - "_pickle.PicklingError: Can't pickle <function <lambda>>"
    - "AttributeError: Can't get local object 'main.<locals>.work'"
    - "AttributeError: Can't get attribute 'work' on <module '__main__' (built-in)>"

- id: cuda-reinit-in-fork
  title: The accelerator was used before the workers started
  explanation: A forked child cannot use its parent's CUDA context. An import or an availability check is enough to create one.
  action: fix-code
  signatures:
    - Cannot re-initialize CUDA in forked subprocess
    - Do not use the XLA device before calling xmp
  fixes:
    - text: Touch the device only in the workers, or use the spawn start method (in vLLM, VLLM_WORKER_MULTIPROC_METHOD=spawn).
  examples:
    - 'RuntimeError: Cannot re-initialize CUDA in forked subprocess.'
    - 'RuntimeError: Runtime is already initialized. Do not use the XLA device before calling xmp.spawn.'

- id: ddp-unused-parameters
  title: Some parameters got no gradient under DDP
  explanation: >-
    DDP waits for a gradient for every parameter. It notices that some never came only when the next
    step begins, so the error appears one step after its cause.
  action: fix-code
  signatures:
    - Expected to have finished reduction in the prior iteration
    - which did not receive grad for rank
    - has parameters that were not used in producing the loss
  fixes:
    - text: Freeze or remove them, or pass find_unused_parameters=True. TORCH_DISTRIBUTED_DEBUG=DETAIL prints their names.
  examples:
    - 'RuntimeError: Expected to have finished reduction in the prior iteration before starting a new one.'
    - 'Parameter indices which did not receive grad for rank 0: 4 5'
    - 'RuntimeError: It looks like your LightningModule has parameters that were not used in producing the loss'

- id: ddp-marked-ready-twice
  title: DDP saw a parameter's gradient twice in one step
  explanation: Re-entrant activation checkpointing, or a parameter used outside forward(), fires its hook again.
  action: fix-code
  signatures:
    - Expected to mark a variable ready only once
    - has been marked as ready twice
  fixes:
    - text: Checkpoint with use_reentrant=False, or give DDP static_graph=True.
  examples:
    - 'RuntimeError: Expected to mark a variable ready only once.'
    - Parameter at index 3 has been marked as ready twice.

- id: ddp-model-mismatch
  title: The ranks built different models
  explanation: DDP needs the same parameters, shapes and strides on every rank.
  action: fix-code
  signatures:
    - appears not to match (sizes|strides) of the same param
    - DDP expects same model across all ranks, but Rank \d+ has [1-9]\d* params, while rank \d+ has inconsistent [1-9]\d{0,5} params
  fixes:
    - text: Build the model from the same settings, vocabulary and seed on every rank.
  examples:
    - 'RuntimeError: params[1] appears not to match strides of the same param in process 0'
    - 'RuntimeError: DDP expects same model across all ranks, but Rank 0 has 4 params, while rank 1 has inconsistent 6 params.'

- id: collective-shape-mismatch
  title: The ranks passed different sizes to one collective
  explanation: >-
    Every rank must pass tensors of the same size to a collective. When they differ, gloo aborts the
    process, and NCCL usually waits for data that never comes, with no error until its timeout.
  action: fix-code
  signatures:
    - op\.preamble\.length <= op\.nbytes
    - Received data size doesn't match expected size
    - 'message truncated : receiving \d+ bytes'
    - 'Detected mismatch between collectives on ranks.{0,1500}differ in the following aspects:\s*Tensor '
    - 'Detected mismatch between collectives on ranks.{0,200}?OpType=(\w+), TensorShape.{0,800}?OpType=\1\b(?!.{0,800}Sequence number)'
    - 'Message truncated : received \d+ bytes'
  fixes:
    - text: Exchange the sizes and pad, or use all_gather_object.
  examples:
    - 'a:1:2 [0] NCCL WARN Message truncated : received 256 bytes instead of 4'
    - '  what():  op.preamble.length <= op.nbytes. 36000 vs 16'
    - "RuntimeError: Received data size doesn't match expected size. Is there a distributed collective mismatch in your code?"
    - 'NCCL WARN NET/Socket : message truncated : receiving 4096 bytes instead of 1024'
    - 'RuntimeError: Detected mismatch between collectives on ranks. Collectives differ in the following aspects:   Tensor Tensor shapes: 8vs 7'
    - 'RuntimeError: Detected mismatch between collectives on ranks. Rank 0 is running collective: CollectiveFingerPrint(OpType=ALLGATHER, TensorShape=[8]), but Rank 1 is running collective: CollectiveFingerPrint(OpType=ALLGATHER, TensorShape=[7]).'

- id: rank-conditional-collective
  title: The ranks make different collective calls
  explanation: >-
    Every rank must make the same collectives in the same order. Many calls hide one, such as saving a
    sharded checkpoint, syncing a metric or running a sharded module.
  action: fix-code
  signatures:
    - Detected mismatch between collectives on ranks
  check: Look for a collective under a test of the rank.
  fixes:
    - text: Make the same calls on every rank, in the same order, outside any test that the ranks can answer differently.
    - text: >-
        Call the Trainer's train(), evaluate(), predict() and save_model() on every rank. Test
        is_world_process_zero() only around what prints or writes their results.
      checks: [topic.trainer]
    - text: >-
        Call self.log(sync_dist=True), all_gather(), save_checkpoint() and validate() on every rank, with the same
        names in the same order. To log on one rank, pass rank_zero_only=True.
      checks: [topic.lightning]
    - text: >-
        Call gather(), wait_for_everyone() and save_state() on every rank. Test is_main_process only around
        what prints or writes their results.
      checks: [topic.accelerate]
    - text: >-
        Call the checkpointer's save() and load() on every rank, as often as on the others. For one rank alone,
        pass no_dist=True.
      checks: [topic.checkpointer]
    - text: Call the metric's compute() on every rank, or make it with sync_on_compute=False.
      checks: [topic.torchmetrics]
    - text: Call the engine's save_checkpoint(), backward() and step() on every rank.
      checks: [topic.deepspeed]
  examples:
    - 'RuntimeError: Detected mismatch between collectives on ranks.'

- id: slow-rank-timeout
  title: One rank works for a long time while the others wait
  explanation: >-
    That rank is still working, for example on preprocessing, a download or an evaluation, while the
    others wait in a collective. If the wait times out, the ranks that
    report it are not at fault.
  action: fix-code
  check: See whether one rank's output goes on while the others are silent.
  fixes:
    - text: If that work should end, do it before the job or raise the timeout of init_process_group. If not, look for an endless loop in that rank's stack.
    - text: Save with torch.distributed.checkpoint.async_save(), or raise the timeout of init_process_group above the time that saving takes.
      checks: [topic.saving]

- id: uneven-inputs
  title: The ranks run different numbers of steps or backward passes
  explanation: >-
    DDP synchronises the ranks in every backward pass. A rank that has more batches waits there for
    ranks that have already left the loop, or that skipped a pass.
  action: fix-code
  check: Count the batches on each rank.
  fixes:
    - text: Give every rank the same number of batches, or train inside `with model.join():`. To skip a batch, skip it on all ranks.
    - text: >-
        Set trainer.should_stop on all ranks at once, as with trainer.strategy.reduce_boolean_decision(stop,
        all=False). Give every rank as many batches, and do not return None from training_step() on some only.
      checks: [topic.lightning]
    - text: Give every rank as many batches, or set max_steps. A callback must set should_training_stop on all ranks at once.
      checks: [topic.trainer]
    - text: Give every rank as many batches, or use join_uneven_inputs(). To leave the loop early, use set_trigger() and check_trigger().
      checks: [topic.accelerate]

- id: gloo-op-unsupported
  title: This gloo lacks an operation that the code uses
  explanation: The code was probably written for NCCL. What gloo supports grows with each torch release.
  action: fix-code
  signatures:
    - ProcessGroupGloo does not support
    - Backend gloo does not support
    - not supported for the selected backend gloo
    - Cannot use ReduceOp\.\w+ with Gloo
    - no support for \w+ in Gloo process group
  fixes:
    - text: Upgrade torch, or build the operation from all_reduce. `diagdist doctor --only collectives.support` lists what works.
  examples:
    - 'RuntimeError: ProcessGroupGloo does not support reduce_scatter'
    - 'RuntimeError: Backend gloo does not support alltoall'
    - 'RuntimeError: This operation is not supported for the selected backend gloo'
    - 'RuntimeError: Cannot use ReduceOp.AVG with Gloo'
    - 'RuntimeError: no support for _allgather_base in Gloo process group'

- id: cpu-tensor-on-nccl
  title: A CPU tensor was passed to a group that has only NCCL
  explanation: >-
    NCCL works only on GPU tensors. The tensor that was left on the CPU is typically a metric or a
    length.
  action: fix-code
  signatures:
    - No backend type associated with device type cpu
    - Tensors must be CUDA and dense
  fixes:
    - text: Move it to the GPU, or use the backend "cpu:gloo,cuda:nccl".
  examples:
    - 'RuntimeError: No backend type associated with device type cpu'
    - 'RuntimeError: Tensors must be CUDA and dense'

- id: mps-collectives-unsupported
  title: Collectives do not work on MPS tensors
  explanation: PYTORCH_ENABLE_MPS_FALLBACK=1, which the error suggests, can make them return wrong values instead.
  action: fix-code
  signatures:
    - c10d::\w+' is not currently (implemented for|supported on) the MPS
    - No backend type associated with device type mps
    - 'ProcessGroupGloo::\w+: unsupported device type mps'
  in_warnings: true
  fixes:
    - text: Move tensors to the CPU for each collective, or train on the CPU.
  link: https://github.com/pytorch/pytorch/issues/173808
  examples:
    - "NotImplementedError: The operator 'c10d::allreduce_' is not currently implemented for the MPS device"
    - 'RuntimeError: No backend type associated with device type mps'
    - 'RuntimeError: ProcessGroupGloo::allgather: unsupported device type mps'

- id: slurm-task-count-mismatch
  title: Slurm and the framework disagree about who starts the ranks
  explanation: Lightning wants one srun task for each GPU, and torchrun one for each node.
  action: fix-environment
  signatures:
    - the number of (tasks per node|nodes) configured in SLURM
    - in your SLURM bash script, but this variable is not supported
  check: Run `srun diagdist doctor --cluster` in the same allocation.
  fixes:
    - text: Set --nodes and --ntasks-per-node to what the framework expects, and start it with srun.
  examples:
    - 'ValueError: the number of nodes configured in SLURM `--nodes=1` does not match'
    - 'RuntimeError: You set `--ntasks=8` in your SLURM bash script, but this variable is not supported.'

- id: slurm-gpu-isolation
  title: Slurm shows each task only its own GPU
  explanation: With --gpus-per-task or GPU binding every task's GPU is number 0, so set_device(LOCAL_RANK) and NCCL's peer access fail.
  action: fix-environment
  check: Run `srun diagdist doctor --only gpu.count` in the same allocation.
  fixes:
    - text: Ask for GPUs with --gpus-per-node in place of --gpus-per-task, or add --gpu-bind=none.

- id: sighup-nohup
  title: The terminal closed, and torchrun obeyed its SIGHUP
  explanation: torchrun installs a handler for SIGHUP, which undoes nohup.
  action: fix-environment
  signatures:
    - Received (1|Signals\.SIGHUP) death signal
    - closing signal SIGHUP
    - 'got signal: (1|Signals\.SIGHUP)\b'
  in_warnings: true
  fixes:
    - text: Start the job in tmux or screen, or with `setsid`.
  examples:
    - WARNING:agent:Received Signals.SIGHUP death signal, shutting down workers
    - WARNING:api:Sending process 7 closing signal SIGHUP
    - 'SignalException: Process 7 got signal: 1'

- id: ci-port-race
  title: Tests compete for a port
  explanation: Parallel tests share a fixed port, or lose one between finding it free and binding it.
  action: fix-code
  check: See whether the test passes when it runs alone.
  fixes:
    - text: Meet through a new file:// store, as @pytest.mark.distributed does, or let the store bind port 0.

- id: ci-macos-hostname
  title: This machine's .local name resolves slowly or not at all
  explanation: >-
    Such a name goes to multicast DNS, which on GitHub's hosted Macs fails after about 35 s. Gloo and
    the launcher each look it up several times, so jobs stall and tests run into their time limit.
    A hosts entry for the .local name does not help.
  action: fix-environment
  check: Run `diagdist doctor --only host.hostname` on the runner.
  fixes:
    - text: GLOO_SOCKET_IFNAME=lo0 (for jobs on one machine)
      variables: {GLOO_SOCKET_IFNAME: lo0}
      checks: [log.*, job.*]
    - text: >-
        Give the machine a name without .local (on a Mac, `sudo scutil --set HostName NAME`), and add
        `127.0.0.1 NAME` to /etc/hosts. diagdist's action and workflow do so on hosted Macs.

- id: filestore-stale-file
  title: The file of a file:// store is left over from an earlier run
  explanation: >-
    The file still holds that run's keys, so the new ranks read addresses and counters that are out of
    date.
  action: fix-environment
  check: See whether the file exists before the job starts.
  fixes:
    - text: Use a new path for every group.

- id: worker-exception
  title: The program raised an exception
  explanation: >-
    This is not a known cause. It is the earliest error that its process was not seen to outlive.
  action: fix-code
  maybe:
    - {cause: torchrun-wrong-interpreter, says: No module named, when: ['of binary: ']}
    - {cause: file-not-on-this-node, says: No such file, when: ['FileNotFoundError: .{0,400}(checkpoint|ckpt|output)']}
  fixes:
    - text: Fix the error at the innermost frame shown.

- id: worker-exited
  title: A rank exited without an exception
  explanation: It called sys.exit or os._exit, or something that Python cannot see ended it.
  action: fix-code
  fixes:
    - text: Read that rank's last output, and look for an exit in the code that it was running.

- id: collective-stalled
  title: The job hangs, and every rank that can be seen waits in a collective
  explanation: They may wait for a rank that cannot be seen, may have passed different sizes or groups, or the network or a GPU link may have stalled.
  role: vague
  fixes:
    - text: Look at the ranks that are not shown, if there are any. Otherwise compare the arguments of the calls, and run `diagdist doctor` with the job's flags.

- id: rendezvous-stalled
  title: The job hangs while its ranks look for each other
  explanation: A rank or node never started, the world size is too large, or the master's address or port cannot be reached.
  role: vague
  fixes:
    - text: Put `diagdist doctor` in the place of torchrun, with the same flags, on every node.

- id: collective-dtype-mismatch
  title: The ranks passed different dtypes to one collective
  explanation: >-
    Every rank must pass the same dtype. A tensor that is made from a Python number takes that number's type,
    so a rank that has the int 0 where the others have a float passes int64.
  action: fix-code
  fixes:
    - text: Give the tensor its dtype where it is made, as in torch.tensor(value, dtype=torch.float32).

- id: process-group-mismatch
  title: The ranks disagree about a process group
  explanation: >-
    A collective ends only when every member has called it on the same group. torch tells groups apart by the
    order of their creation, so every rank must call new_group() for every group, even one that it is not in.
  action: fix-code
  fixes:
    - text: Create all groups on all ranks in the same order, and have every rank choose its group by the same rule.

- id: p2p-deadlock
  title: A send or a receive lacks its other half
  explanation: >-
    recv() returns only when the peer has sent, and send() may return only when the peer receives. Ranks that
    all receive first, or that disagree on the number of messages, wait for each other for ever.
  action: fix-code
  fixes:
    - text: Make each send match one receive on its peer. For an exchange, use batch_isend_irecv(), or let even ranks send first.
    - text: Give every stage the same schedule and n_microbatches, and call step() as often on each.
      checks: [topic.pipelining]

- id: dataloader-stalled
  title: A rank waits for a batch that does not come
  explanation: >-
    Its data loader neither computes nor reads, and the other ranks wait for it in a collective. Storage may
    have stopped answering, or a forked worker may have inherited a lock that is never released.
  fixes:
    - text: Look at the stack that is in the dataset's code, and give that read a timeout. DataLoader(timeout=SECONDS) turns such a hang into an error.
    - text: If the worker waits for a lock, start the workers with multiprocessing_context="spawn".

- id: straggler
  title: One rank made the others wait for much of the job
  explanation: Every step ends in a collective, so the job runs at the speed of its slowest rank.
  fixes:
    - text: Spread that work evenly over the ranks. If every rank does the same work there, check that rank's device and its share of the processors.
    - text: >-
        Save less often, or asynchronously: with torch.distributed.checkpoint.async_save(), or by copying the state
        to the CPU and writing it from a thread.
      checks: [topic.saving]

- id: stack-unchanged
  title: A rank is at full speed, and its stack does not change
  explanation: >-
    It is in one long native call, or it spins while it waits. CUDA spins on whatever line first needs a
    result from the GPU, so this is also how a rank looks that waits for an NCCL collective.
  fixes:
    - text: Look again in a minute. If it is still on that line, treat it as hung.

- id: link-stalled
  title: Every rank has issued the same collective, and it does not end
  explanation: >-
    The calls agree in kind, size and dtype, so the job's order of calls is not at fault. That leaves the
    network or a link between GPUs, or an argument that was not recorded, such as split sizes.
  fixes:
    - text: Check that the ranks pass the same source, destination or split sizes.
    - text: Put `diagdist doctor` in the place of torchrun, with the same flags, and read the kernel log of each node.

- id: device-stalled
  title: A rank's device has stopped working through its queue
  explanation: >-
    The other members of the group got past a collective that never ended on this rank. A kernel there has
    failed or does not end, or the GPU itself has.
  fixes:
    - text: Read that rank's log for a CUDA error, and its node's kernel log for an Xid. If the same GPU fails again, take the node out.

- id: rank-left-early
  title: A rank exited while the others still needed it
  explanation: >-
    It ended normally, with exit code 0, and the other ranks went on to a collective that it never joined.
    Usually it left the training loop on a condition that only it saw, such as early stopping.
  action: fix-code
  fixes:
    - text: Let all ranks take the decision together, for example by all-reducing a stop flag at every step.
    - text: If only the last call raced with the exit, call dist.barrier() before destroy_process_group().

- id: rank-stalled
  title: The job hangs, because a rank does not reach the collective
  explanation: >-
    The other ranks wait for it in a collective that it has not issued.
  action: fix-code
  fixes:
    - text: Look at that rank's stack or its last output. It sleeps, is deadlocked, waits for input or data, or is stuck in native code.

- id: job-idle
  title: The job does nothing
  explanation: >-
    No process computes, reads or writes, and no rank waits for another in a collective. The ranks sleep, poll or
    wait for something that has not come, so more time will probably not help.
  action: fix-code
  fixes:
    - text: See what that line waits for and who should provide it, and give the wait a timeout.

- id: exit-stalled
  title: A process has finished its work, and cannot exit
  explanation: >-
    At exit, Python waits for every thread that is not a daemon, for its child processes, and until all that was
    put into a multiprocessing queue has been taken out.
  action: fix-code
  fixes:
    - text: Tell that thread or child to stop and join it, or start it with daemon=True. Empty a queue, or call its cancel_join_thread().

- id: process-stopped
  title: A process has been stopped by a signal
  explanation: >-
    SIGSTOP or Ctrl-Z pauses a process until it gets SIGCONT. So does reading the terminal from the background.
    It makes no calls meanwhile, and the other ranks wait for it.
  fixes:
    - text: Let it go on with `kill -CONT PID`, and find out what stopped it, such as a profiler, a debugger or the scheduler.

- id: disk-stalled
  title: A process is stuck in the kernel, waiting for a disk
  explanation: >-
    It is in an uninterruptible wait (state D), and nothing has woken it. A file system or a device's driver has
    stopped answering.
  action: retry
  fixes:
    - text: Check the mounts that this line uses and the kernel log of that node, and restart from a checkpoint.

- id: lock-deadlock
  title: A rank waits while it holds a lock that others need
  explanation: The other ranks cannot go on without the lock, and its holder does not go on without them.
  action: fix-code
  fixes:
    - text: Release the lock before any collective or other wait, and take several locks in the same order on every rank.

- id: build-lock-stale
  title: The ranks wait for a build lock that none of them holds
  explanation: >-
    torch marks an extension that is being built with a file named `lock`. A job that is killed during the build
    leaves it behind, and every later job waits for it to go.
  action: fix-environment
  fixes:
    - text: Delete that file, unless another job is building there now. A TORCH_EXTENSIONS_DIR of its own for each job avoids this.

- id: store-key-missing
  title: Ranks wait for a key that no rank sets
  explanation: The store's get() and wait() return only once the key is set, and every rank that could set it waits or has ended.
  action: fix-code
  fixes:
    - text: Compare that key with the one that is set, letter for letter and with any prefix. Set it before the next collective.

- id: rank-never-joined
  title: A rank has never joined the process group
  explanation: >-
    init_process_group() returns only when world_size ranks have called rank 0. This one was never started, has
    another number, or cannot reach rank 0's address.
  fixes:
    - text: Make world_size the number of processes that are started, each with a rank of its own. If that rank runs on another node, read its log there.

- id: collective-root-mismatch
  title: The ranks name different sources or destinations for one collective
  explanation: Every rank must pass the same src to a broadcast or a scatter, and the same dst to a reduce or a gather. It is a global rank.
  action: fix-code
  fixes:
    - text: Pass the same src or dst on every rank of the group. For one on each node, make a group for each node.

- id: collectives-from-threads
  title: Two threads use one process group
  explanation: >-
    A group pairs its members' calls by their order. When two threads make them, that order differs from rank to
    rank by chance, so no rank is at fault.
  action: fix-code
  fixes:
    - text: Give the thread a group of its own, made with new_group() on every rank, or make its calls from the main thread.
    - text: Pass async_save() a process_group of its own, made once on every rank with new_group(backend="gloo").
      checks: [topic.checkpointer]

- id: exception-hidden
  title: A rank has raised an exception, and waits in a collective while it cleans up
  explanation: The other ranks have no such exception, so they never make that call, and the traceback is never printed.
  action: fix-code
  fixes:
    - text: Mend that exception. Make no collective in a `finally` or an `except` that only some ranks may reach.

- id: server-idle
  title: The job waits for requests
  explanation: It runs a server, so having nothing to do may be as it should be. Such a job is never ended.
  fixes:
    - text: If it should be at work, see why no request reaches it, and look at its stacks with `diagdist status`.

- id: error-recurs
  title: The job catches the same error again and again, and goes on
  explanation: It has not ended the job. The samples or the work that it hit may be lost each time.
  fixes:
    - text: See whether that loss matters, and mend the error at the line shown.

- id: log-cut-short
  title: The file is cut short
  explanation: What is left of it shows no failure, but a job's error usually stands at the end.
  fixes:
    - text: Copy or download the file again.

- id: ranks-duplicated
  title: Several processes have the same rank
  explanation: Each node has numbered its processes as if it were the first, so the higher ranks never come.
  action: fix-environment
  fixes:
    - text: Under Slurm, start one task for each GPU, with --ntasks-per-node and srun. Elsewhere, give each node its own NODE_RANK.

- id: object-collective-garbage
  title: The ranks are out of step, and one has read another call's data as an object
  explanation: An object collective first exchanges a size. If another rank is in a different collective, that size is garbage.
  action: fix-code
  signatures:
    - Trying to create tensor with negative dimension -\d{9}
    - Tried to allocate more than 1EB memory
    - Storage size calculation overflowed with sizes=\[\d{10}
    - SymIntArrayRef expected to contain only concrete integers
  frames: _object(_list)?\b
  fixes:
    - text: Make the same collectives on every rank, in the same order.
    - text: Rerun it under `diagdist run`, which shows where the ranks diverge.
      checks: [log.*]
  examples:
    - 'RuntimeError: Trying to create tensor with negative dimension -4611686018427387904'
    - 'RuntimeError: Storage size calculation overflowed with sizes=[4611686018427387904]'
    - 'RuntimeError: SymIntArrayRef expected to contain only concrete integers'
    - 'RuntimeError: Tried to allocate more than 1EB memory.'

- id: zero3-modules-differ
  title: Under ZeRO-3, the ranks run different modules
  explanation: Each module's parameters are gathered just before it runs, so a module that only some ranks run puts them out of step.
  action: fix-code
  refines: collective-shape-mismatch
  when: ['Parameter Offload: Total persistent|zero/partition_parameters\.py']
  fixes:
    - text: Run the same modules on every rank, with a dummy input where a batch lacks one, or use ZeRO-2.
  examples:
    - |-
      Parameter Offload: Total persistent parameters: 100 in 2 params
        what():  op.preamble.length <= op.nbytes. 36000 vs 16

- id: group-larger-than-job
  title: A subgroup would be larger than the job
  explanation: new_subgroups(), and so FSDP's HYBRID_SHARD, assumes one rank for each visible GPU of a node.
  action: fix-code
  signatures:
    - "'group_size' .{0,20}must not exceed the world size"
  fixes:
    - text: Pass a device mesh or a group_size, show the job only the GPUs that it uses, or use FULL_SHARD.
  examples:
    - "ValueError: The arg 'group_size' (8) must not exceed the world size (2)"

- id: collective-on-dtensor
  title: A plain collective was called on a DTensor
  explanation: The calls of torch.distributed take ordinary tensors. Code that broadcasts parameters often meets sharded ones.
  action: fix-code
  signatures:
    - found no DeviceMesh from dtensor args for c10d
  fixes:
    - text: Pass its to_local() or full_tensor(), or leave the call out for sharded parameters.
  examples:
    - 'AssertionError: found no DeviceMesh from dtensor args for c10d.allreduce_.default!'

- id: xpu-backend-missing
  title: The process group has no backend for XPU tensors
  explanation: NCCL and gloo do not work on Intel GPUs.
  action: fix-code
  signatures:
    - No backend type associated with device type xpu
  fixes:
    - text: Use the backend "xccl", which torch has since 2.7, or "cpu:gloo,xpu:xccl".
  examples:
    - 'RuntimeError: No backend type associated with device type xpu'
