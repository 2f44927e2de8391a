# Lines that get the blame, and are not the cause.

- id: job-stopped
  title: The job was stopped from outside
  explanation: A person, a scheduler or a time limit sent it a signal. If it was hanging, the reason is not in this log.
  role: last-resort
  signatures:
    - Main process received SIG(INT|TERM), exiting
    - '[Kk]eyboard ?[Ii]nterrupt(ion)?(, attempting|\. Exiting| received| detected)'
    - '^Terminated\s*$|\]Terminated\s*$|line \d+: +\d+ Terminated  .{0,60}(python|torchrun)'
    - Received (2|15|Signals\.SIG(INT|TERM)) death signal
    - 'got signal: (2|15)\b'
    - 'failed \(exitcode: -15\)'
    - \*\*\* (JOB|STEP) \S+ ON \S+ CANCELLED AT
    - \bKeyboardInterrupt\s*$
    - 'job killed: walltime|TERM_RUNLIMIT|Job was active longer than specified deadline'
  in_warnings: true
  maybe:
    - {cause: pool-swallows-exception, when: [KeyboardInterrupt, 'futures.process\.py']}
  fixes:
    - text: Check the scheduler's record of the job. If it ran into its time limit, ask for more time, or resume from a checkpoint.
    - text: To see why a job hangs, rerun it under `diagdist run`.
      checks: [log.*]
  examples:
    - '[INFO] [launch.py:324:sigkill_handler] Main process received SIGINT, exiting'
    - Detected KeyboardInterrupt, attempting graceful shutdown ...
    - Terminated
    - '=>> PBS: job killed: walltime 3620 exceeded limit 3600'
    - Received 15 death signal, shutting down workers
    - 'SignalException: Process 7 got signal: 15'
    - 'failed (exitcode: -15) local_rank: 0 (pid: 7)'
    - 'slurmstepd: error: *** JOB 7 ON gpu3 CANCELLED AT 2026-01-01 DUE TO TIME LIMIT ***'
    - KeyboardInterrupt

- id: noise-child-failed-wrapper
  title: The launcher says that a worker failed, and the worker's own error is not here
  explanation: >-
    What the launcher calls the "Root Cause" is only the first exit that it noticed. That can be a rank
    that failed because another one had.
  catch_all: true
  role: follows
  signatures:
    - ChildFailedError(:|\s*$)
    - 'To enable traceback see: '
    - 'failed \(exitcode: -?\d+\)'
    - 'exitcode *: ([3-9]|[1-9]\d|1[01]\d) \(pid'
    - Root Cause \(first observed failure\)
    - 'ProcessExitedException: '
    - 'ProcessRaisedException:'
    - exits with return code = -?[1-9]
    - 'CalledProcessError: Command .{0,2000}(python[\d.]*'',|torchrun|distributed\.(run|launch)|--local.rank|accelerate)'
    - 'task \d+: Exited with exit code'
    - 'tasks [\d,-]+: Exited with exit code'
    - (mpirun|prterun|mpiexec) detected that one or more processes exited
    - Child process with PID \d+ terminated with code [1-9]
    - MPI_ABORT was invoked|MPI_ERRORS_ARE_FATAL
    - Rank \d+ crashed with exit code -?[1-9]
  fixes:
    - text: Look above the launcher's summary for the worker's traceback.
    - text: If there is none, pass torchrun `--log-dir DIR --tee 3` and explain that folder.
    - text: Or rerun under `diagdist run`, which records how each rank ends.
      checks: [log.*]
  examples:
    - ERROR:composer.cli.launcher:Rank 2 crashed with exit code 1.
    - MPI_ABORT was invoked on rank 1 in communicator MPI_COMM_WORLD
    - 'srun: error: gpu3: tasks 0-3: Exited with exit code 1'
    - mpirun detected that one or more processes exited with non-zero status, thus causing
    - Child process with PID 7 terminated with code 1.
    - 'torch.distributed.elastic.multiprocessing.errors.ChildFailedError:'
    - '  traceback : To enable traceback see: https://pytorch.org/docs/stable/elastic/errors.html'
    - 'failed (exitcode: 1) local_rank: 0 (pid: 7)'
    - '  exitcode  : 7 (pid: 7)'
    - 'Root Cause (first observed failure):'
    - 'ProcessExitedException: process 1 terminated with exit code 1'
    - 'torch.multiprocessing.spawn.ProcessRaisedException:'
    - "[ERROR] ['python', 'train.py'] exits with return code = 1"
    - "CalledProcessError: Command '['torchrun', 'train.py']' returned non-zero exit status 1."
    - 'srun: error: gpu3: task 1: Exited with exit code 1'

- id: noise-redirects-note
  title: The note about redirects
  explanation: torch prints it on Windows and macOS whenever its launcher is imported.
  role: noise
  signatures:
    - Redirects are currently not supported in Windows or MacOs
  examples:
    - 'NOTE: Redirects are currently not supported in Windows or MacOs.'

- id: noise-windows-10049
  title: One connection attempt failed with error 10049
  explanation: Windows tries IPv6 before IPv4. The name shown is only a reverse look-up. If it repeats without end, rank 0 is missing.
  role: noise
  signatures:
    - 'system error: 100(49|51)\b'
  examples:
    - '[W] [c10d] The client socket has failed to connect to [pc]:1 (system error: 10049 - x).'

- id: noise-ipv6-errno-97
  title: IPv6 is turned off
  explanation: torch tries it first, and then uses IPv4.
  role: noise
  signatures:
    - 'socket cannot be initialized.{0,200}errno: 97\b'
    - 'cannot be retrieved \(gai error: -9\b'
  examples:
    - '[W] [c10d] The server socket cannot be initialized on [::]:29500 (errno: 97 - x).'
    - '[W] [c10d] The IPv6 network addresses of (box, 1) cannot be retrieved (gai error: -9 - x).'

- id: noise-reverse-lookup
  title: A peer's address has no name
  explanation: torch wanted the name only for its own logs.
  role: noise
  signatures:
    - The hostname of the client socket cannot be retrieved
  examples:
    - '[W] [c10d] The hostname of the client socket cannot be retrieved. err=-3'

- id: noise-destroy-warning
  title: destroy_process_group() was not called
  explanation: It is printed at any exit without that call, crashes included.
  role: noise
  signatures:
    - process group has NOT been destroyed before
    - destroy_process_group\(\) was not called before
  examples:
    - '[W] Warning: process group has NOT been destroyed before we destruct ProcessGroupNCCL.'
    - '[W] Warning: destroy_process_group() was not called before program exit'

- id: noise-omp-threads
  title: torchrun set OMP_NUM_THREADS to 1
  explanation: It does so whenever it starts several workers.
  role: noise
  signatures:
    - Setting OMP_NUM_THREADS environment variable for each process
  examples:
    - Setting OMP_NUM_THREADS environment variable for each process to be 1 in default

- id: fatal-message
  title: The job says that it has failed
  explanation: No exception or known cause goes with it.
  role: follows
  catch_all: true
  survivable: true
  signatures:
    - (^|[ \[|])FATAL[\]:| ]
    - (crashed|failed|exited|died|terminated) with (exit|return|error) (code|status):? ?[1-9]
  fixes:
    - text: Read that line and the ones before it.
  examples:
    - ERROR:launcher:The trainer failed with exit code 1.
    - 2026-01-02 03:04:05 FATAL the licence server refused the job

- id: traceback-cut-off
  title: The log ends inside a traceback
  explanation: A process was printing an exception, and the line that names it is missing.
  role: follows
  catch_all: true
  fixes:
    - text: Get the rest of the log, or the logs of the other ranks.

- id: noise-xid
  title: An Xid that needs no action
  explanation: NVIDIA's action for it is to ignore it. If a job has failed, look for another error.
  role: noise
  signatures:
    - 'NVRM: Xid \(.{1,30}\): ((14|37|38|43|44|45|63|66|67|92|93|10[678]|121|137|141|152|153|157|160|161),|(14[4-9]|150),.*Non-?fatal)'
  examples:
    - 'NVRM: Xid (PCI:0000:04:00): 145, RLW_CTRL Nonfatal XC0 i0 Link 00'
    - 'NVRM: Xid (PCI:0000:04:00): 38, pid=7'
