# Ranks that cannot reach each other. Most of these errors have more than one possible cause.

- id: gloo-advertises-loopback
  title: Gloo tells the other nodes to connect to a loopback address
  explanation: It advertises whatever this machine's name resolves to. If that is 127.0.1.1, remote ranks dial themselves.
  role: vague
  signatures:
    - 'Connection refused, remote=\[127\.'
    - 'connect \[127\.[\d.]+\]:\d+: Connection refused'
    - connectFullMesh failed with .{0,200}\] no error
  maybe:
    - {cause: restart-stale-store, when: ['(will restart|Restarting) worker group|max[-_]restarts']}
  check: Run `diagdist doctor` on every node with the job's torchrun flags, and read cluster.addresses.
  fixes:
    - text: Set GLOO_SOCKET_IFNAME on each node to the interface that the others can reach.
  link: https://github.com/pytorch/gloo/issues/223

- id: world-size-mismatch
  title: Fewer or more ranks came than the world size says
  explanation: The nodes' flags disagree, or a rank died or could not connect before it joined.
  role: vague
  signatures:
    - waiting for (clients|workers)\. \d+/\d+ (clients|workers) joined
    - Timed out initializing process group in store based barrier
    - Waiting in store based barrier
  in_warnings: true
  maybe:
    - {cause: filestore-stale-file, when: [in store based barrier]}
    - {cause: slurm-task-count-mismatch, when: ['srun: |slurmstepd|MEMBER: ']}
    - {cause: master-unreachable}
  check: Run `diagdist doctor` on every node with the job's torchrun flags, and read cluster.join.
  fixes:
    - text: Give every node the same --nnodes, and make nodes times processes equal the world size.

- id: c10d-host-not-detected
  title: No node takes itself for the host of the rendezvous
  explanation: >-
    Each launcher compares the endpoint with its own name and what that resolves to. With an alias or a
    second interface none matches, and all wait as clients.
  refines: master-unreachable
  when: [The connection to the C10d store has failed]
  maybe:
    - {cause: master-unreachable}
  check: Run `diagdist doctor` on every node with the job's torchrun flags, and read cluster.launcher.
  fixes:
    - text: Pass --rdzv-conf is_host=1 on the node that has the endpoint's address.
    - text: Use that node's own host name as the endpoint, or static rendezvous.
  link: https://github.com/pytorch/pytorch/issues/79388

- id: rendezvous-nodes-disjoint
  title: The nodes wait in different rendezvous
  explanation: They have different endpoints or --rdzv-id values, use --standalone, or one never started.
  role: vague
  signatures:
    - RendezvousTimeoutError
  maybe:
    - {cause: world-size-mismatch}
  check: Run `diagdist doctor` on every node with the job's torchrun flags, and read cluster.join.
  fixes:
    - text: Drop --standalone, and give every node the same --rdzv-endpoint and --rdzv-id.

- id: nccl-roce-unreachable
  title: RDMA packets do not arrive
  explanation: Set-up over TCP worked, but InfiniBand or RoCE timed out. The GID index, the adapter or the switch is wrong.
  signatures:
    - 'Got completion .{0,200}(error |status=)(12\b|IBV_WC_RETRY_EXC_ERR)'
  role: vague  # a peer that has died gives the same
  fixes:
    - text: Test the link with perftest, then set NCCL_IB_GID_INDEX and NCCL_IB_HCA to match.
  link: https://github.com/NVIDIA/nccl/issues/426

- id: nccl-peer-unreachable
  title: NCCL cannot open its own connections between nodes
  explanation: It uses other ports than the store, and may have chosen an interface that its peers cannot reach.
  role: vague
  signatures:
    - '[Cc]onnect to [\w.:%]+<\d+> failed'
    - 'socketPollConnect: [Cc]onnect.{0,80} returned'
  maybe:
    - {cause: peer-exited}
  check: Run `diagdist doctor` on every node with the job's torchrun flags, and read cluster.links.
  fixes:
    - text: Set NCCL_SOCKET_IFNAME to an interface that all nodes share, and allow every TCP port between them.

- id: collective-timeout
  title: A collective timed out
  explanation: The ranks that report it were waiting. The one that does not is the one to look at.
  role: vague
  signatures:
    - Watchdog caught collective operation timeout
    - Timed out waiting \S+ for (recv|send) operation to complete
    - is setting up NCCL communicator and retr[ei]+ving ncclUniqueId.{0,300}([Tt]ime(d )?out)
    - failed to pass monitoredBarrier
    - Application timeout caused pair closure
    - watchdog got stuck for
    - DDP expects same model across all ranks
  maybe:
    - {cause: slow-rank-timeout}
    - {cause: rank-conditional-collective}
    - {cause: uneven-inputs}
    - {cause: collective-shape-mismatch}
    - {cause: nccl-p2p-broken, when: ['WorkNCCL\((SeqNum=\d,|OpType)|DDP expects same model']}
    - {cause: ddp-model-mismatch, when: [DDP expects same model]}
  fixes:
    - text: Rerun under `diagdist run --hang-after 60 --`, which shows every rank's stack before the timeout.

- id: store-timeout
  title: A rank waited in vain for a key in the store
  explanation: The rank that should have set it is late, has died or never started.
  role: vague
  signatures:
    - (Error|what\(\)):\s+Socket Timeout
    - wait timeout after \d+ms, keys
  maybe:
    - {cause: slow-rank-timeout}
    - {cause: world-size-mismatch}
    - {cause: ci-macos-hostname, when: [/Users/runner/]}
  fixes:
    - text: Read the logs of the other ranks, or rerun under `diagdist run --hang-after 60 --`.

- id: peer-exited
  title: Another rank went away, and its own error is not here
  explanation: The survivors print what looks like a network fault. It is a consequence.
  role: follows
  signatures:
    - Connection closed by (remote )?peer
    - 'RuntimeError: Connection reset by peer'
    - '(Dist\w+Error|what\(\)|gloo|c10d|NCCL).{0,400}Connection reset by peer'
    - TCPStore server has shut down too early
    - failed to recv, got 0 bytes
    - Did the remote server shutdown or crash
    - (DistNetworkError|RuntimeError):.{0,200}Broken pipe
    - ncclRemoteError
    - remote process exit(ed|ing)
    - NCCL communicator was aborted
    - RendezvousClosedError
    - 'is killed by signal: (Terminated|Interrupt)'
    - has failed to (send a keep-alive heartbeat|shutdown the rendezvous)
  fixes:
    - text: Find the rank that stopped first, by giving `diagdist explain` every node's log, or by rerunning under `diagdist run`.
    - text: If that rank simply finished, add a barrier before destroy_process_group().

- id: communication-error
  title: torch.distributed reports an error without its reason
  explanation: These errors cover a peer that has gone as well as faults in the network, the driver or shared memory.
  role: vague
  signatures:
    - nccl(System|Internal|UnhandledCuda)Error
    - ncclInvalidUsage
    - Error while attaching to shared memory segment
    - Gloo connectFullMesh failed
    - 'pair\.cc:\d+\] (Read error|writev|Socket closed)'
    - 'NET/IB\w? ?: ?Got completion'
    - The connection to the C10d store has failed
    - 'Dist(Backend|Network|Store)Error: '
  maybe:
    - {cause: nccl-peer-unreachable, when: [ncclSystemError]}
    - {cause: nccl-shm-too-small, when: [ncclSystemError]}
    - {cause: nccl-ifname-not-found, when: [ncclInternalError]}
    - {cause: cuda-driver-mismatch, when: [ncclUnhandledCudaError]}
    - {cause: nccl-duplicate-gpu, when: [ncclInvalidUsage]}
    - {cause: gloo-advertises-loopback, when: [connectFullMesh]}
    - {cause: restart-stale-store, when: [connectFullMesh]}
    - {cause: c10d-host-not-detected, when: [The connection to the C10d store has failed]}
    - {cause: peer-exited}
  fixes:
    - text: Rerun with NCCL_DEBUG=WARN and TORCH_CPP_LOG_LEVEL=INFO, which print the reason, and run `diagdist doctor`.
