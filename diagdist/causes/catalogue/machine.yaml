# What can be wrong with an installation or a machine.
# Specific causes come before general ones: the first signature that matches wins.
# An entry without signatures is assigned by a check. CONTRIBUTING.md explains the fields.

- id: torch-shadowed
  title: Something else is imported in place of torch
  explanation: >-
    A file or folder named torch comes before the real package on the module path, or an interrupted
    uninstall left an empty torch folder.
  action: fix-environment
  signatures:
    - is not the real torch package
    - "'torch' is not a package"
    - Failed to load PyTorch C extensions
    - partially initialized module 'torch' (from '[^']*(?<!__init__)\.py' )?has no attribute '(tensor|Tensor|randn?|cuda)'
  fixes:
    - text: Rename or remove the file or folder in the error, or run from another folder.
  examples:
    - 'AssertionError: /job/torch.py is not the real torch package'
    - "ModuleNotFoundError: No module named 'torch.nn'; 'torch' is not a package"
    - 'ImportError: Failed to load PyTorch C extensions:'
    - "AttributeError: partially initialized module 'torch' has no attribute 'rand' (most likely due to a circular import)"

- id: torch-missing
  title: torch is not installed in this interpreter
  explanation: The interpreter that was diagnosed cannot find torch. The job may use another one.
  action: fix-environment
  signatures:
    - No module named 'torch'
  generic: true
  fixes:
    - text: Name the job's interpreter with `diagdist doctor --python PATH`, or install torch in this one.
  examples:
    - "ModuleNotFoundError: No module named 'torch'"

- id: windows-dll-missing
  title: A DLL that torch needs is missing
  explanation: >-
    Windows names the DLL that it could not load, not the dependency that is absent. The torch 2.4.0
    wheel needs libomp140.x86_64.dll for fbgemm.dll and does not include it.
  action: fix-environment
  signatures:
    - WinError 126\b.{0,400}\.dll
  frames: 'torch.__init__\.py'
  fixes:
    - text: If this is torch 2.4.0, install 2.4.1 or later. Otherwise install Microsoft's Visual C++ Redistributable.
  link: https://github.com/pytorch/pytorch/issues/131662
  examples:
    - 'OSError: [WinError 126] Modul nicht gefunden. Error loading "fbgemm.dll"'

- id: nccl-library-symbol-mismatch
  title: torch loaded an older NCCL than it was built for
  explanation: >-
    Another libnccl is found first: a second nvidia-nccl wheel, or a copy on LD_LIBRARY_PATH or
    LD_PRELOAD.
  action: fix-environment
  signatures:
    - 'undefined symbol: nccl\w+'
    - Invalid config blocking attribute value
  fixes:
    - text: Uninstall every nvidia-nccl-* package, then reinstall torch so that it brings its own.
  link: https://github.com/pytorch/pytorch/issues/119932
  examples:
    - a:1:2 [0] NCCL WARN Invalid config blocking attribute value -2147483648
    - 'ImportError: libtorch_cuda.so: undefined symbol: ncclCommSplit'

- id: mkl-threading-layer-conflict
  title: MKL and torch chose different OpenMP libraries
  explanation: numpy's MKL selects Intel threading after torch has loaded GNU OpenMP. Child processes then exit.
  action: fix-environment
  signatures:
    - MKL_THREADING_LAYER=INTEL is incompatible
  variables: [MKL_THREADING_LAYER]
  fixes:
    - text: MKL_THREADING_LAYER=GNU
      variables: {MKL_THREADING_LAYER: GNU}
  link: https://github.com/pytorch/pytorch/issues/37377
  examples:
    - 'Error: MKL_THREADING_LAYER=INTEL is incompatible with libgomp.so.1'

- id: distributed-not-built
  title: This torch was built without torch.distributed
  explanation: Some Jetson and ROCm wheels, and builds with USE_DISTRIBUTED=0, leave it out.
  action: fix-environment
  signatures:
    - torch\.distributed\.is_available\(\) is False
    - this torch has no distributed backend
    - cannot import name '(ReduceOp|ProcessGroup|Store|Backend)' from 'torch\.distributed'
    - No module named 'torch\._C\._distributed_c10d'
    - module 'torch\.distributed' has no attribute '(is_initialized|init_process_group|ReduceOp|get_rank|group)'
  fixes:
    - text: Install a torch build that includes distributed, or build with USE_DISTRIBUTED=1.
  examples:
    - 'AssertionError: torch.distributed.is_available() is False'
    - 'AssertionError: this torch has no distributed backend'
    - "ImportError: cannot import name 'ReduceOp' from 'torch.distributed'"
    - "ModuleNotFoundError: No module named 'torch._C._distributed_c10d'"
    - "AttributeError: module 'torch.distributed' has no attribute 'is_initialized'"

- id: windows-signal-missing
  title: Code names a signal that this system lacks
  explanation: >-
    Windows has no SIGKILL, SIGHUP or SIGUSR1. torch 1.13.0 names SIGKILL while its launcher is
    imported, which breaks torchrun and every library that imports it.
  action: fix-environment
  signatures:
    - module 'signal' has no attribute 'SIG\w+'
  fixes:
    - text: If this is torch 1.13.0, install 1.13.1 or later. In other code, fall back to SIGTERM where a signal is missing.
  link: https://github.com/pytorch/pytorch/issues/85427
  examples:
    - "AttributeError: module 'signal' has no attribute 'SIGKILL'"

- id: libuv-not-built
  title: TCPStore wants libuv, which this torch was built without
  explanation: >-
    Since torch 2.4 the TCPStore server defaults to libuv, which the Windows wheels lack. env:// and
    tcp:// obey USE_LIBUV=0, but the stores that torchrun itself creates may ignore it.
  action: fix-environment
  signatures:
    - use_libuv was requested but PyTorch was buil[dt] without libuv support
  variables: [USE_LIBUV]
  fixes:
    - text: Use diagdist's start-up hook, which passes use_libuv=False to every TCPStore.
      hook: no-libuv
      checks: [store.tcp, rendezvous.*, launch.*, failure.*, signals.*, gpu.*]
    - text: USE_LIBUV=0
      variables: {USE_LIBUV: "0"}
      checks: [store.tcp, rendezvous.*, launch.*, gpu.*]
    - text: Without torchrun, use a file:// init method.
      instead: rendezvous.file
      checks: [rendezvous.*]
    - text: Do not pass use_libuv=True on this build.
      checks: [store.tcp-libuv]
  link: https://github.com/pytorch/pytorch/issues/139990
  examples:
    - 'RuntimeError: use_libuv was requested but PyTorch was build without libuv support'

- id: gloo-unsupported-device
  title: Gloo has no working transport in this build
  explanation: >-
    The error names the host or interface, but neither is at fault. The Windows wheels of torch 2.8
    and 2.9 cannot create any gloo device.
  action: fix-environment
  signatures:
    - unsupported gloo device
  fixes:
    - text: Install another torch release. On Windows, gloo works in 2.7.1 and 2.14.1.
  examples:
    - 'RuntimeError: makeDeviceForInterface(): unsupported gloo device'

- id: gloo-ifname-invalid
  title: GLOO_SOCKET_IFNAME names an interface that cannot be used
  explanation: >-
    Gloo takes exact interface names, separated by commas, and each must have an address. It does not
    understand the prefixes or the ^ and = forms that NCCL_SOCKET_IFNAME allows.
  action: fix-environment
  signatures:
    - '(?<!rp != nullptr\. )Unable to find address for: '
  variables: [GLOO_SOCKET_IFNAME]
  fixes:
    - text: Unset GLOO_SOCKET_IFNAME.
      variables: {GLOO_SOCKET_IFNAME: null}
  examples:
    - 'RuntimeError: ifa != nullptr. Unable to find address for: eth9'

- id: fd-limit
  title: The limit on open files is too low
  explanation: >-
    Every socket, pipe and shared tensor takes a file descriptor. The errors seldom say so: libuv
    reports only that its loop failed to start.
  action: fix-environment
  signatures:
    - Too many open files
    - Failed to init uv loop
    - \bEMFILE\b
    - received 0 items of ancdata
  generic: true
  fixes:
    - text: Run `ulimit -n 65536` in the shell that starts the job. If that is refused, raise the hard limit (Docker's `--ulimit nofile=65536`, systemd's LimitNOFILE, or limits.conf).
  examples:
    - 'OSError: [Errno 24] Too many open files'
    - 'RuntimeError: Failed to init uv loop'
    - 'RuntimeError: failed to accept a connection, name: EMFILE'
    - 'RuntimeError: received 0 items of ancdata'

- id: memory-limit
  title: Too little memory is allowed or available
  explanation: >-
    torch maps far more address space than it uses, so `ulimit -v` and `ulimit -d` break it long
    before the machine's memory runs out. A container's memory limit can do the same.
  action: fix-environment
  signatures:
    - failed to map segment from shared object
    - cannot map zero-fill pages
    - \bMemoryError\b
    - std::bad_alloc
    - Memory allocation still failed
    - The paging file is too small
  generic: true
  fixes:
    - text: Run `ulimit -v unlimited` and `ulimit -d unlimited` in the shell that starts the job, or give the job more memory.
  examples:
    - 'ImportError: libtorch_cpu.so: failed to map segment from shared object'
    - 'ImportError: libtorch_cpu.so: cannot map zero-fill pages'
    - MemoryError
    - 'RuntimeError: std::bad_alloc'
    - 'OpenBLAS error: Memory allocation still failed after 10 retries, giving up.'
    - 'OSError: [WinError 1455] The paging file is too small for this operation to complete.'

- id: process-limit
  title: The limit on threads and processes is too low
  explanation: Each rank starts several threads, and `ulimit -u` and a container's pids limit count them all.
  action: fix-environment
  signatures:
    - can't start new thread
    - (pthread_create|[Tt]hread creation) failed
    - '(RuntimeError: |BlockingIOError: \[Errno \d+\] |what\(\): +)Resource temporarily unavailable'
  generic: true
  fixes:
    - text: Raise `ulimit -u` or the container's pids limit.
  examples:
    - "RuntimeError: can't start new thread"
    - 'libgomp: Thread creation failed: Resource temporarily unavailable'
    - 'BlockingIOError: [Errno 11] Resource temporarily unavailable'

- id: resource-limit
  title: A limit on stack size, file size or processor time is too tight
  explanation: The limit is inherited from the shell or the scheduler by the launcher and every rank.
  action: fix-environment
  signatures:
    - File too large
    - \bSIGX(CPU|FSZ)\b
  generic: true
  fixes:
    - text: Raise the limit in the shell that starts the job. `ulimit -a` lists them.
  examples:
    - 'OSError: [Errno 27] File too large'
    - 'traceback : Signal 24 (SIGXCPU) received by PID 7'

- id: tempdir-unusable
  title: The temporary folder cannot be written
  explanation: torchrun keeps its workers' error files there, and does not start without it.
  action: fix-environment
  signatures:
    - No usable temporary directory
  fixes:
    - text: Free some space, lift `ulimit -f`, or point TMPDIR (TEMP on Windows) at a writable folder.
  examples:
    - "FileNotFoundError: [Errno 2] No usable temporary directory found in ['/tmp']"

- id: loopback-down
  title: This machine cannot connect to itself
  explanation: >-
    Stores and ranks talk over TCP even on one machine. The loopback interface is down, as in a new
    network namespace, or a firewall blocks it.
  action: fix-environment
  fixes:
    - text: Run `ip link set lo up`, and let the firewall accept traffic on the loopback interface.

- id: ports-exhausted
  title: The machine has run out of ports for new connections
  explanation: >-
    Every connection needs a port from the kernel's ephemeral range. The range is too small, or another
    program holds it. A job that makes a new process group at every step uses it up too.
  action: fix-environment
  signatures:
    - 'Call to bind failed : Address already in use'
    - 'pair\.cc:\d+\] bind: Address already in use'
  fixes:
    - text: >-
        See with `ss -s` and `ss -tanp` who holds them, and end that program. Make each process group once,
        and reuse it.
    - text: Widen the range with `sudo sysctl -w net.ipv4.ip_local_port_range="32768 60999"`.
  examples:
    - 'RuntimeError: [gloo/transport/tcp/pair.cc:176] bind: Address already in use'
    - 'a:1:2 [0] NCCL WARN Call to bind failed : Address already in use'

- id: network-resource-exhausted
  title: The kernel has no room for another connection
  explanation: >-
    Its table of tracked connections, its memory for sockets or its table of open files is full. New
    connections then fail, or are dropped without a word.
  action: fix-environment
  survivable: true
  signatures:
    - 'nf_conntrack: table full'
    - '(Errno 105\]|WinError 10055\]|errno: 105 -) '
  fixes:
    - text: >-
        See with `ss -s` which program holds the sockets, or have the limit raised:
        net.netfilter.nf_conntrack_max, net.ipv4.tcp_mem or fs.file-max.
  examples:
    - 'nf_conntrack: table full, dropping packet'
    - 'OSError: [Errno 105] No buffer space available'

- id: port-in-use
  title: The rendezvous port cannot be listened on
  explanation: Usually another job, or a worker left over from one, still holds it.
  action: fix-environment
  signatures:
    - '[Aa]ddress already in use'
    - The server socket has failed to listen on any local
    - 'port: \d+ already in use'
    - \bEADDRINUSE\b
    - 'system error: 10048\b'
  maybe:
    - {cause: ci-port-race, when: ['pytest|unittest|common_distributed|on \S+, port: \d+ already in use']}
  check: Run `diagdist doctor --only host.port --master-port PORT`, which names the holder.
  generic: true
  fixes:
    - text: Stop the process that holds the port, or give torchrun another one with --master-port.
  examples:
    - 'RuntimeError: Address already in use'
    - 'RuntimeError: The server socket has failed to listen on any local network address.'
    - 'RuntimeError: on node1, port: 29500 already in use'
    - 'DistNetworkError: port: 29500, useIpv6: false, code: -98, name: EADDRINUSE'
    - 'RuntimeError: The server socket has failed to bind to [pc]:29500 (system error: 10048).'

- id: own-hostname-unresolvable
  title: This machine's own name does not lead to it
  explanation: >-
    c10d rendezvous, which `torchrun --standalone` uses, tells the workers to connect to this
    machine by name. They retry until their timeout, with warnings that wrongly point to IPv6.
  action: fix-environment
  signatures:
    - this machine's name '[^']*' (does not resolve|resolves to)
    - 'rp != nullptr\. Unable to find address for: '
    - 'network addresses of \([^)]{1,300}\) cannot be retrieved \(gai error: (-2|-3|-5|8|11001)\b'
  in_warnings: true
  maybe:
    - {cause: master-unreachable, when: [The client socket has timed out]}
  fixes:
    - text: PET_LOCAL_ADDR=127.0.0.1 (for jobs on one machine)
      variables: {PET_LOCAL_ADDR: 127.0.0.1}
    - text: Pass --local_addr=127.0.0.1 to torchrun (for jobs on one machine).
      flags: [--local_addr=127.0.0.1]
      checks: [launch.standalone, launch.c10d]
    - text: Use static rendezvous, `torchrun --master_addr=127.0.0.1 --master_port=PORT`.
      instead: launch.static
      checks: [launch.standalone, launch.c10d]
    - text: For a lasting fix, add the name with one of this machine's addresses to the hosts file.
  link: https://github.com/pytorch/pytorch/issues/150532
  examples:
    - "AssertionError: this machine's name 'box' does not resolve"
    - 'RuntimeError: rp != nullptr. Unable to find address for: box'
    - '[W] [c10d] The IPv6 network addresses of (box, 1) cannot be retrieved (gai error: -2 - x)'

- id: reverse-dns-slow
  title: Name look-ups are slow
  explanation: >-
    torch looks up names while it connects, partly just to label its logs. With a resolver that
    does not answer, every process of every job waits for the look-up to time out.
  action: fix-environment
  fixes:
    - text: Remove the dead name server from the resolver's settings, or add `::ffff:127.0.0.1 localhost` and this machine's name to the hosts file.
  link: https://github.com/pytorch/pytorch/issues/159007

- id: master-unreachable
  title: The configured master address leads nowhere
  explanation: >-
    Every rank looks for the store at this address, and waits until its timeout. The address is wrong,
    a firewall blocks the port, or the first node never started.
  action: fix-environment
  role: vague
  signatures:
    - The client socket has timed out after
    - connect\(\) timed out\.
    - The client socket has failed to connect to any network address
    - 'The client socket has failed to connect to .{0,200}errno: (113|110)\b'
  in_warnings: true
  maybe:
    - {cause: tcp-init-other-port, when: ['while trying to connect to \((127\.|localhost)']}
    - {cause: c10d-host-not-detected, when: ['timed out after 60(s|000ms)|timeout was 60000 ms']}
  check: Run `diagdist doctor` on every node with the job's torchrun flags, and read cluster.master-port.
  fixes:
    - text: Use an address of node 0 that every node can reach, without spaces or a scheme, and open its port. On one machine use 127.0.0.1.
  examples:
    - '[E] [c10d] The client socket has timed out after 900s while trying to connect to (node0, 29500).'
    - 'RuntimeError: connect() timed out. Original timeout was 1800000 ms.'
    - 'RuntimeError: The client socket has failed to connect to any network address of (node0, 29500).'
    - '[W] [c10d] The client socket has failed to connect to [a]:1 (errno: 113 - Kein Weg).'

- id: bad-variable
  title: An environment variable has a value that cannot work
  explanation: torch, its launcher, gloo and NCCL read many variables, and their errors often do not name them.
  action: fix-environment
  fixes:
    - text: Correct or remove it where it is set, such as a shell profile, job script or container image.

- id: torchrun-wrong-interpreter
  title: The torchrun on PATH does not run this interpreter
  explanation: >-
    Workers use the launcher's interpreter, so typing `torchrun` here gives them other packages than
    the ones that were diagnosed.
  action: fix-environment
  check: Run `diagdist doctor --only install.torchrun` with the interpreter that has the module.
  fixes:
    - text: Launch with this interpreter's `python -m torch.distributed.run`, or activate its environment first.
      instead: launch.static
  link: https://github.com/pytorch/pytorch/issues/92132

- id: tcp-init-agent-port
  title: tcp:// on the launcher's own port starts a second store
  explanation: In torch 1.9.0 rank 0 tries to serve the port on which the launcher already listens.
  action: fix-code
  refines: port-in-use
  when: [in _tcp_rendezvous_handler, 'RuntimeError: Address already in use', 'failed \(exitcode: ']
  fixes:
    - text: Use init_method="env://".
      instead: launch.static
    - text: Install torch 1.9.1 or later.
  link: https://github.com/pytorch/pytorch/pull/63910
  examples:
    - |-
      Traceback (most recent call last):
        File "rendezvous.py", line 142, in _tcp_rendezvous_handler
      RuntimeError: Address already in use
      ERROR:api:failed (exitcode: 1) local_rank: 0 (pid: 7)

- id: tcp-init-other-port
  title: Under torchrun, tcp:// on any other port hangs
  explanation: >-
    The launcher makes every rank a store client, so nobody serves that port. This affects only
    scripts that choose their own tcp:// port and are started by torchrun.
  action: fix-code
  refines: master-unreachable
  when: [in _tcp_rendezvous_handler, 'while trying to connect to \((127\.|localhost)', 'failed \(exitcode: ']
  check: Run `diagdist doctor --only launch.tcp-other-port`.
  fixes:
    - text: Use init_method="env://".
      instead: launch.static
    - text: Set os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False" in the worker, before init_process_group.
  link: https://github.com/pytorch/pytorch/pull/191989
  examples:
    - |-
      Traceback (most recent call last):
        File "rendezvous.py", line 142, in _tcp_rendezvous_handler
      TimeoutError: The client socket has timed out after 60s while trying to connect to (127.0.0.1, 23456).
      ERROR:api:failed (exitcode: 1) local_rank: 0 (pid: 7)

- id: restart-stale-store
  title: Restarted workers find the dead workers' keys in the store
  explanation: >-
    They may then dial addresses that no longer exist, and fail or hang. This affects only jobs that
    use --max-restarts.
  action: fix-environment
  signatures:
    - the store still holds a key from before the restart
  check: Run `diagdist doctor --only launch.restart-*`.
  fixes:
    - text: TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
      variables: {TORCH_DISABLE_SHARE_RDZV_TCP_STORE: "1"}
  link: https://github.com/pytorch/pytorch/issues/135712
  examples:
    - 'AssertionError: the store still holds a key from before the restart'

- id: pool-swallows-exception
  title: A process pool holds back a rank's exception
  explanation: >-
    The pool waits for every rank before it reports, while the other ranks wait for the one that
    failed. The job hangs and the error is never printed.
  action: fix-code
  check: See whether the ranks are started through a pool.
  fixes:
    - text: Launch with torch.multiprocessing.spawn, which stops the other ranks.
      instead: failure.spawn
    - text: Launch with torchrun.
      instead: failure.torchrun

- id: launcher-leaves-workers
  title: The launcher does not end its workers
  explanation: >-
    When a job fails or a scheduler stops it, workers stay behind and keep their GPUs and ports.
    The launcher of torch 1.9.0 does not pass SIGTERM on; with later ones, something in the workers
    may be ignoring it.
  action: fix-environment
  fixes:
    - text: Upgrade from torch 1.9.0, or look for a SIGTERM handler in start-up code. Meanwhile, stop such jobs by their whole cgroup or process tree.

- id: windows-launcher-cannot-kill
  title: On Windows, torchrun cannot stop a worker that waits in a collective
  explanation: >-
    Its only means there is a Ctrl-C event, which a rank blocked in gloo does not act on. This affects
    jobs in which a rank fails: the error is printed, but the job may then not exit.
  action: fix-environment
  signatures:
    - Unable to shutdown process \d+ via (0|Signals\.CTRL_C_EVENT),
  fixes:
    - text: Launch with torch.multiprocessing.spawn, which terminates the other ranks.
      instead: failure.spawn
    - text: End such a job with `taskkill /T /F /PID` and the launcher's process id.
  examples:
    - Unable to shutdown process 812 via Signals.CTRL_C_EVENT, forcefully exiting via Signals.CTRL_C_EVENT

- id: dataloader-shm-sigbus
  title: Shared memory is small, full or missing
  explanation: >-
    This affects jobs with DataLoader workers, which pass batches through /dev/shm and die with a bus
    error when it fills, and NCCL between GPUs. Docker's default is 64 MB.
  action: fix-environment
  signatures:
    - insufficient shared memory
    - workers are out of shared memory
    - unable to (write to file|allocate shared memory\(shm\) for file) </torch_
    - 'DataLoader worker \(pid \d+\) is killed by signal: Bus error'
  fixes:
    - text: Start the container with `--shm-size=8g` or `--ipc=host`. In Kubernetes, mount a memory-backed emptyDir on /dev/shm.
  link: https://github.com/pytorch/pytorch/issues/5040
  examples:
    - 'ERROR: Unexpected bus error encountered in worker. This might be caused by insufficient shared memory (shm).'
    - "RuntimeError: It is possible that dataloader's workers are out of shared memory."
    - 'RuntimeError: unable to write to file </torch_18_2_0>: No space left on device (28)'
    - 'RuntimeError: DataLoader worker (pid 91) is killed by signal: Bus error.'

- id: nccl-shm-too-small
  title: NCCL ran out of shared memory
  explanation: NCCL's buffers between GPUs on one machine live in /dev/shm, which is too small or full.
  action: fix-environment
  signatures:
    - Error while (creating|attaching to) shared memory segment(?!.{0,200}No such file)
    - Call to posix_fallocate failed
    - failed to extend /dev/shm/nccl
    - 'Caught signal 7 \(Bus error: nonexistent physical address'
  check: Run `diagdist doctor --only host.shared-memory`.
  fixes:
    - text: Start the container with `--shm-size=8g` or `--ipc=host`.
    - text: NCCL_SHM_DISABLE=1
      variables: {NCCL_SHM_DISABLE: "1"}
  link: https://github.com/NVIDIA/nccl/issues/342
  examples:
    - NCCL WARN Error while creating shared memory segment /dev/shm/nccl-a1 (size 9637888)
    - 'NCCL WARN Call to posix_fallocate failed : No space left on device'
    - 'NCCL WARN Error: failed to extend /dev/shm/nccl-a1 to 9637892 bytes'
    - 'Caught signal 7 (Bus error: nonexistent physical address)'

- id: nccl-ib-memlock
  title: The locked-memory limit is too low for InfiniBand
  explanation: This affects NCCL jobs over InfiniBand or RoCE, which must pin their buffers.
  action: fix-environment
  signatures:
    - Call to ibv_(reg_mr|create_cq|create_qp)\w* failed with error Cannot allocate memory
  fixes:
    - text: Set `ulimit -l unlimited` where the ranks start (Docker's `--ulimit memlock=-1`).
  examples:
    - NCCL WARN Call to ibv_reg_mr failed with error Cannot allocate memory

- id: nccl-not-built-in
  title: This torch has no NCCL
  explanation: Windows, macOS and CPU-only builds have none, so scripts that ask for the nccl backend fail.
  action: fix-environment
  signatures:
    - Distributed package doesn't have NCCL built in
  fixes:
    - text: Use the gloo backend, or a CUDA build of torch on Linux or WSL.
  examples:
    - "RuntimeError: Distributed package doesn't have NCCL built in"

- id: cuda-driver-mismatch
  title: The NVIDIA driver does not fit the libraries
  explanation: >-
    The driver is older than this torch's CUDA needs, or an upgrade replaced its libraries while the
    old kernel module is still loaded.
  action: fix-environment
  signatures:
    - CUDA driver version is insufficient
    - NVIDIA driver on your system is too old
    - Driver/library version mismatch
    - unsupported display driver / cuda driver combination
    - forward compatibility was attempted on non supported HW
  check: Run `diagdist doctor --only gpu.driver`.
  generic: true
  fixes:
    - text: After a driver upgrade, reboot. Otherwise upgrade the driver, or install a torch built for an older CUDA.
  examples:
    - NCCL WARN Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'
    - 'RuntimeError: The NVIDIA driver on your system is too old (found version 11040).'
    - 'Failed to initialize NVML: Driver/library version mismatch'
    - 'RuntimeError: Error 803: system has unsupported display driver / cuda driver combination'
    - 'RuntimeError: Error 804: forward compatibility was attempted on non supported HW'

- id: nccl-no-gpus
  title: torch can use no GPU
  explanation: None is attached, the build is CPU-only, or the container or CUDA_VISIBLE_DEVICES hides them.
  action: fix-environment
  signatures:
    - only supported with GPUs, no GPUs found
    - 'Error: (No (CUDA|HIP) GPUs are available|Found no NVIDIA driver|Torch not compiled with CUDA enabled)'
    - has no attribute '_cuda_setDevice'
  variables: [CUDA_VISIBLE_DEVICES]
  fixes:
    - text: Check that `nvidia-smi` lists the GPUs here, that CUDA_VISIBLE_DEVICES allows them, and that torch is a CUDA build.
  examples:
    - 'RuntimeError: No CUDA GPUs are available'
    - "AttributeError: module 'torch._C' has no attribute '_cuda_setDevice'"
    - 'ValueError: ProcessGroupNCCL is only supported with GPUs, no GPUs found!'

- id: invalid-device-ordinal
  title: There are fewer GPUs than ranks
  explanation: A GPU job needs one visible GPU for each rank on the machine.
  action: fix-environment
  signatures:
    - invalid device ordinal
  maybe:
    - {cause: slurm-gpu-isolation, when: ['srun: |slurmstepd|transport/p2p\.cc']}
  variables: [CUDA_VISIBLE_DEVICES]
  fixes:
    - text: Lower --nproc-per-node, or make more GPUs visible.
  examples:
    - 'RuntimeError: CUDA error: invalid device ordinal'

- id: gpu-busy
  title: Another process has filled the GPU
  explanation: Other processes hold the memory that this job needs. They may be another job, what is left of an earlier one, or this job's own ranks if they all use one GPU.
  action: retry
  signatures:
    - CUDA (error:? )?out of memory
    - Cuda failure (2 )?'out of memory'
    - devices?(\(s\))? (is/)?are busy or unavailable
  doctor_only: true  # in a job's log, the numbers in the message decide
  fixes:
    - text: Wait for the other job, or pick free GPUs with CUDA_VISIBLE_DEVICES. `nvidia-smi` shows who uses them.
  examples:
    - 'RuntimeError: CUDA error: out of memory'
    - NCCL WARN Cuda failure 2 'out of memory'
    - 'RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable'

- id: nccl-duplicate-gpu
  title: Two ranks share one GPU
  explanation: NCCL needs a GPU for each rank. MIG slices of one card count as the same GPU.
  action: fix-environment
  signatures:
    - Duplicate GPU detected
    - Multiple Ranks are using the same GPU
  check: Run `diagdist doctor --only gpu.count --nproc-per-node N`.
  fixes:
    - text: Run one rank for each whole GPU, and call torch.cuda.set_device(LOCAL_RANK) first.
  examples:
    - a:1:2 [0] NCCL WARN Multiple Ranks are using the same GPU/Partition.
    - |-
      DistBackendError: NCCL error
      ncclInvalidUsage: x
      Last error:
      Duplicate GPU detected : rank 1

- id: nccl-ifname-not-found
  title: NCCL_SOCKET_IFNAME matches no interface
  explanation: This affects every NCCL job, even on one machine. NCCL reports it as an internal error.
  action: fix-environment
  signatures:
    - '[Nn]o socket interface found'
    - connecting to address +with family \d+ is neither
  check: Run `diagdist doctor --only gpu.nccl-interface`.
  variables: [NCCL_SOCKET_IFNAME]
  fixes:
    - text: Unset NCCL_SOCKET_IFNAME.
      variables: {NCCL_SOCKET_IFNAME: null}
  examples:
    - 'NCCL WARN Bootstrap : no socket interface found'
    - 'NCCL WARN Net : connecting to address  with family 0 is neither AF_INET(2) nor AF_INET6(10)'

- id: nccl-p2p-broken
  title: NCCL hangs between GPUs, most often because peer access is broken
  explanation: >-
    The group forms but the first collective never ends. PCIe ACS, the IOMMU and some drivers
    advertise direct GPU-to-GPU access that does not work.
  action: fix-environment
  signatures:
    - doesn't support faster communication broadband via P2P
    - Cuda failure (217|'peer access is not supported)
  check: Run `diagdist doctor --only gpu.all-reduce`.
  fixes:
    - text: NCCL_P2P_DISABLE=1
      variables: {NCCL_P2P_DISABLE: "1"}
    - text: Update the driver, or have an administrator check the ACS and IOMMU settings.
  link: https://github.com/NVIDIA/nccl-tests/issues/117
  examples:
    - a:1:2 [0] NCCL WARN Cuda failure 217 'peer access is not supported between these two devices'
    - "NotImplementedError: Using RTX 4000 series doesn't support faster communication broadband via P2P or IB."

- id: torch-import-crash
  title: Importing torch crashes the interpreter
  explanation: >-
    The crash is in native code: a damaged install, a clashing library on the loader's path, or a
    build for another processor.
  action: fix-environment
  fixes:
    - text: Reinstall torch in a new environment. The stack shows which import crashed.

- id: torch-import-hang
  title: Importing torch never finishes
  explanation: The import waits for something, such as a stalled network file system, a lock or a GPU driver.
  action: fix-environment
  fixes:
    - text: Look at the top of the stack, which shows the module that is waiting.

- id: torch-import-error
  title: Importing torch raises an error
  explanation: torch is installed, but it or one of its dependencies is damaged or does not fit this interpreter.
  action: fix-environment
  fixes:
    - text: Run `python -m pip check`, and reinstall the package that the error names.

- id: intermittent-failure
  title: A check failed once, and not again
  explanation: A race or a timeout on a busy machine can do the same to a real job now and then.
  action: retry
  fixes:
    - text: Run the check a few more times with --only, also on an idle machine, and report it to PyTorch if it recurs.

- id: worker-killed
  title: A process was killed from outside
  explanation: >-
    The process got SIGKILL, which leaves no traceback. Most often the kernel sends it, when the machine
    or the container runs out of memory.
  action: fix-environment
  signatures:
    - 'failed \(exitcode: -9\)'
    - (killed by|terminated with signal) SIGKILL(?! by OOM killer)
    - 'exitcode *: -9 \(pid'
    - exits with return code = -9\b
    - Signal 9 \(SIGKILL\) received
    - 'died with <Signals\.SIGKILL'
    - 'is killed by signal: Killed'
    - Detected \d+ oom[-_]kill event
    - Child process with PID \d+ terminated with code -9
    - 'task \d+: (Killed|Out Of Memory)'
    - exited on signal 9\b
    - 'line \d+: +\d+ Killed  '
    - '[Oo]ut of memory: Kill(ed)? process \d+|oom-kill:constraint'
    - '\bOOMKilled\b(?!"?: ?[Ff]alse)'
    - ^(\S+ )?Killed\s*$|\]Killed\s*$
    - (exit code|Exit Code:|exit status|exited with code) +137\b
    - 'died, exit code: -9\b'
    - (Rank|[Pp]rocess) \d+ (crashed|exited) with exit code -9\b
  fixes:
    - text: Look for an out-of-memory kill in `dmesg` or the cgroup's memory.events, and give the job more memory. Fewer data loader workers, and loading the model on one rank only, need less.
    - text: Find out who sent the signal. Look at the logs of the scheduler and of any daemon that guards memory, such as earlyoom.
      checks: [topic.not-memory]
  examples:
    - ERROR:composer.cli.launcher:Rank 2 crashed with exit code -9.
    - '[812.4] Out of memory: Killed process 4121 (python) total-vm:9kB'
    - '      Reason:       OOMKilled'
    - Killed
    - 'Error: Process completed with exit code 137.'
    - 'ERROR 07-04 23:23:23 utils.py:120] Worker VllmWorkerProcess pid 7 died, exit code: -9'
    - 'failed (exitcode: -9) local_rank: 1 (pid: 7)'
    - 'ProcessExitedException: process 1 terminated with signal SIGKILL'
    - '  exitcode  : -9 (pid: 7)'
    - "[ERROR] ['python', 'train.py'] exits with return code = -9"
    - '  traceback : Signal 9 (SIGKILL) received by PID 7'
    - "CalledProcessError: Command 'python train.py' died with <Signals.SIGKILL: 9>."
    - 'RuntimeError: DataLoader worker (pid 91) is killed by signal: Killed.'
    - 'slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0.'
    - Child process with PID 7 terminated with code -9. Forcefully terminating all other processes
    - 'srun: error: gpu3: task 1: Out Of Memory'
    - mpirun noticed that process rank 3 with PID 0 on node a1 exited on signal 9 (Killed).
    - 'job.sh: line 4:    71 Killed                  python train.py'

- id: worker-crashed
  title: A process crashed in native code
  explanation: There is no Python exception, so only a stack can show which call it was in.
  signatures:
    - 'failed \(exitcode: -(4|6|7|8|11)\)'
    - (killed by|terminated with signal) SIG(SEGV|ABRT|BUS|ILL|FPE)
    - 'Fatal Python error: (Segmentation fault|Aborted|Bus error|Illegal instruction|Floating.point exception)'
    - crashed with status 0xC0
    - 'exitcode *: (-(4|6|7|8|11)|32212\d{5}) \(pid'
    - 'failed \(exitcode: 32212\d{5}\)'
    - Signal \d+ \(SIG(SEGV|ABRT|BUS|ILL|FPE)\) received
    - exits with return code = -(4|6|7|8|11)\b
    - 'Windows fatal exception: access violation'
    - Segmentation fault +\(core dumped\)
    - 'task \d+: Segmentation fault'
    - exited on signal (4|6|7|8|11)\b
    - 'is killed by signal: (Segmentation fault|Aborted|Illegal instruction)'
    - terminate called after throwing an instance
    - (Aborted|Bus error|Illegal instruction|Floating point exception) *\(core dumped\)
    - '(Segmentation fault|Abort trap): \d+|zsh: (segmentation fault|abort) |^Segmentation fault\s*$'
    - '\]: segfault at \w+ ip '
    - Caught signal (4|6|8|11) \(|\*\*\* SIG(SEGV|ABRT|BUS|ILL|FPE) received
    - died with <Signals\.SIG(SEGV|ABRT|BUS|ILL|FPE)
    - (terminated with code|died, exit code:) -(4|6|7|8|11)\b
    - '\bF\d{4} [\d:.]+ .{0,100}Check failed: '
    - 'task \d+: (Aborted|Bus error|Illegal instruction|Floating point exception)'
    - 'libc\+\+abi: terminating (due to|with) uncaught exception'
    - (Rank|[Pp]rocess) \d+ (crashed|exited) with exit code -(4|6|7|8|11)\b
  maybe:
    - {cause: collective-shape-mismatch, when: ['gloo::EnforceNotMet']}
  fixes:
    - text: If no stack is shown, rerun under `diagdist run`, which records it.
      checks: [log.*]
    - text: Try the newest release of the library that crashed, in a new environment, and report the stack if it still does.
  examples:
    - ERROR:composer.cli.launcher:Rank 2 crashed with exit code -11.
    - Aborted (core dumped)
    - 'Segmentation fault: 11'
    - 'python[7]: segfault at 7f79 ip 00007f7c sp 00007f7c error 4 in libnccl.so.2[7f7c+d3d3000]'
    - '[a:7:0:7] Caught signal 11 (Segmentation fault: address not mapped to object)'
    - "CalledProcessError: Command 'python train.py' died with <Signals.SIGSEGV: 11>."
    - Child process with PID 7 terminated with code -11.
    - 'F0101 10:00:00.1 7 a.cc:3] Check failed: size > 0'
    - 'srun: error: gpu3: task 1: Aborted'
    - 'libc++abi: terminating due to uncaught exception of type c10::Error'
    - 'failed (exitcode: -11) local_rank: 1 (pid: 7)'
    - 'ProcessExitedException: process 1 terminated with signal SIGSEGV'
    - 'Fatal Python error: Segmentation fault'
    - the process crashed with status 0xC0000005
    - '  exitcode  : -11 (pid: 7)'
    - 'failed (exitcode: 3221225477) local_rank: 0 (pid: 7)'
    - '  traceback : Signal 11 (SIGSEGV) received by PID 7'
    - "[ERROR] ['python', 'train.py'] exits with return code = -11"
    - 'Windows fatal exception: access violation'
    - 'job.sh: line 4:    71 Segmentation fault      (core dumped) python train.py'
    - 'srun: error: gpu3: task 1: Segmentation fault'
    - mpirun noticed that process rank 3 with PID 0 on node a1 exited on signal 11 (Segmentation fault).
    - 'RuntimeError: DataLoader worker (pid 91) is killed by signal: Segmentation fault.'
    - terminate called after throwing an instance of 'c10::Error'

- id: python312-c10d-segfault
  title: The launcher of torch 2.2 and 2.3 crashes on Python 3.12
  explanation: Its store bindings make Python objects without holding the GIL, in c10d rendezvous.
  action: fix-environment
  refines: worker-crashed
  # A Windows path does not name the Python version, so there the frame must be the one that crashes.
  when:
    - >-
      python3\.12/(site|dist)-packages/torch/distributed/elastic/rendezvous/c10d_rendezvous_backend|\\c10d_rendezvous_backend\.py", line \d+ in _call_store
  fixes:
    - text: Use static rendezvous, `torchrun --master_addr=127.0.0.1 --master_port=PORT`.
      instead: launch.static
    - text: Use Python 3.11, or torch 2.4 or later.
  link: https://github.com/pytorch/pytorch/issues/125990
  examples:
    - |-
      Fatal Python error: Segmentation fault

      Current thread 0x1 (most recent call first):
        File "/usr/lib/python3.12/site-packages/torch/distributed/elastic/rendezvous/c10d_rendezvous_backend.py", line 113 in _call_store
    - |-
      Windows fatal exception: access violation

      Current thread 0x1 (most recent call first):
        File "C:\venv\torch\distributed\elastic\rendezvous\c10d_rendezvous_backend.py", line 113 in _call_store
