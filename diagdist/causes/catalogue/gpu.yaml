# GPUs, their links and their network, as a job meets them.

- id: gpu-memory-fault
  title: A GPU's memory has failed
  explanation: >-
    The GPU reported an error that its error correction could not repair. The job's code cannot cause that.
  action: replace-node
  in_warnings: true
  signatures:
    - uncorrectable ECC error|cudaErrorECCUncorrectable
    - 'NVRM: Xid \(.{1,30}\): (48|64|95|140|171|172),'
  fixes:
    - text: >-
        Take that node out, and restart from a checkpoint on others. `nvidia-smi -q -d ECC,ROW_REMAPPER`
        there shows whether the GPU needs a reset or must be replaced, and `dcgmi diag` tests it.
  examples:
    - 'RuntimeError: CUDA error: uncorrectable ECC error encountered'
    - 'NVRM: Xid (PCI:0000:9b:00): 48, pid=7, An uncorrectable double bit error (DBE) has been detected'

- id: nvlink-fault
  title: A link between GPUs has failed
  explanation: >-
    An NVLink or NVSwitch reported an error that it could not correct. Every GPU on that link may report it.
  action: replace-node
  in_warnings: true
  signatures:
    - uncorrectable NVLink error|cudaErrorNvlinkUncorrectable
    - Invalid access of peer GPU memory over nvlink or a hardware error
    - 'NVRM: Xid \(.{1,30}\): (74|155|14[4-9]|150),(?!.*Non-?fatal)'
    - 'SXid \(.{1,30}\): \d+, Fatal'
  fixes:
    - text: >-
        Take that node out, and restart from a checkpoint on others. Give its administrator the Xid and SXid
        lines from `dmesg`, and `nvidia-smi nvlink -e`.
  examples:
    - 'RuntimeError: CUDA error: uncorrectable NVLink error detected during the execution'
    - 'RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error'
    - 'NVRM: Xid (PCI:0000:9b:00): 74, pid=7, NVLink: fatal error detected on link 4'
    - 'nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 30 LTSSM Fault Up'

- id: gpu-lost
  title: A GPU has stopped answering its driver
  explanation: It has fallen off the bus, its firmware hangs, or its driver asks for a reset. Jobs on it hang or fail until it is reset.
  action: replace-node
  in_warnings: true
  signatures:
    - has fallen off the bus
    - 'NVRM: Xid \(.{1,30}\): (46|54|61|62|79|109|110|119|120|136|143|151|156|158),'
    - 'GPU recovery action changed from .{1,40} to \w+ \((?!None)'
    - GPU is lost|GPU requires reset
    - Unable to determine the device handle for GPU
    - HW Exception by GPU node.{0,100}GPU Hang
  fixes:
    - text: >-
        Take that node out, and restart from a checkpoint on others. It needs a reset or a reboot; if the
        fault comes back, have its power, cooling and GPU checked.
  examples:
    - 'NVRM: Xid (PCI:0000:9b:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)'
    - 'NVRM: GPU 0000:9b:00.0: GPU has fallen off the bus.'
    - 'NVRM: Xid (PCI:0000:9b:00): 119, pid=7, Timeout after 6s of waiting for RPC response from GPU4 GSP!'
    - 'Unable to determine the device handle for GPU 0000:9B:00.0: GPU is lost.'
    - 'Unable to determine the device handle for GPU0000:9B:00.0: Unknown Error'
    - 'HW Exception by GPU node-2 (Agent handle: 0x1) reason :GPU Hang'

- id: gpu-context-lost
  title: A GPU has ended a job's work, and can go on
  explanation: NVIDIA's action for this Xid is to restart the application. Other work on that GPU is not affected.
  action: retry
  in_warnings: true
  signatures:
    - 'NVRM: Xid \(.{1,30}\): (8|11|25|32|39|4[01]|60|6[89]|7[0-25-7]|8[02-689]|9[46-9]|10[0-5]|12[6-9]|13[0-59]),'
  fixes:
    - text: Restart from a checkpoint. If the same GPU does it again, have it tested with `dcgmi diag`.
  examples:
    - 'NVRM: Xid (PCI:0000:9b:00): 94, pid=7, Contained: SM (0x1). RST: No, D-RST: No'

- id: nccl-abort-wrong-device
  title: NCCL failed during shutdown, after the job's work
  explanation: >-
    While it destroyed the group, torch took a global rank for the number of a GPU. It does not mean that there are
    too few GPUs, and only the ranks beyond the first node report it.
  refines: invalid-device-ordinal
  when: ['ProcessGroup abort: CUDA error: invalid device ordinal']
  fixes:
    - text: Pass device_id to init_process_group(), or upgrade torch. What the job wrote before is not affected.
  examples:
    - 'DistBackendError: Exception thrown when waiting for future ProcessGroup abort: CUDA error: invalid device ordinal'

- id: rccl-no-pcie-atomics
  title: RCCL cannot run its kernels, most likely for want of PCIe atomics
  explanation: RCCL needs PCIe atomics between the processor and each GPU. A chipset's slots and some virtual machines lack them.
  action: fix-environment
  in_warnings: true
  signatures:
    - HIP failure.{0,3}the operation cannot be performed in the present state
  fixes:
    - text: Look for "PCIe atomic" in `dmesg`. Use slots that are wired to the processor, or have the hypervisor pass atomics on.
  examples:
    - "n:1:1 [0] NCCL WARN HIP failure 'the operation cannot be performed in the present state'"

- id: cuda-on-mac
  title: The code asks for CUDA on a Mac
  explanation: macOS has neither CUDA nor NCCL.
  action: fix-code
  refines: nccl-no-gpus
  when: ['/Users/\w[^"\\]*/(site-packages|lib)/|/Library/(Developer|Frameworks)/|/opt/homebrew/']
  fixes:
    - text: Leave out torch.cuda.set_device(), use the device cpu or mps, and the backend gloo.
  examples:
    - |-
      File "/Users/a/venv/lib/python3.12/site-packages/torch/cuda/__init__.py", line 9, in _lazy_init
      AssertionError: Torch not compiled with CUDA enabled

- id: cuda-kernel-fault
  title: A kernel read or wrote where it must not
  explanation: >-
    An index was out of range, or a kernel has a bug. CUDA reports that later, so the traceback usually
    shows an innocent line.
  action: fix-code
  signatures:
    - illegal memory access was encountered
    - '(CUDA|HIP) error: (misaligned address|an illegal instruction was encountered)'
    - Memory access fault by GPU node
    - 'NVRM: Xid \(.{1,30}\): (13|31),'
  fixes:
    - text: >-
        Rerun with CUDA_LAUNCH_BLOCKING=1, so that the traceback shows the kernel at fault. Suspect custom
        and fused kernels, and tensors of more than 2**31 elements.
      variables: {CUDA_LAUNCH_BLOCKING: "1"}
    - text: >-
        If it comes at random steps and always on the same GPU, suspect that GPU, and read its node's kernel
        log for an Xid.
  examples:
    - 'RuntimeError: CUDA error: an illegal memory access was encountered'
    - 'RuntimeError: CUDA error: misaligned address'
    - 'Memory access fault by GPU node-2 (Agent handle: 0x1) on address 0x7f. Reason: Unknown.'
    - 'NVRM: Xid (PCI:0000:9b:00): 31, pid=7, name=python, Ch 00000008, MMU Fault'

- id: cuda-assertion
  title: An assertion failed in a GPU kernel
  explanation: >-
    Most often a token id, label or position is larger than the table that it indexes. CUDA reports that
    later, so the traceback usually shows an innocent line.
  action: fix-code
  signatures:
    - device-side assert triggered
    - 'thread: \[[\d,]+\] Assertion `'
  fixes:
    - text: >-
        Compare the largest id and label with the sizes of the embedding and the classifier.
        CUDA_LAUNCH_BLOCKING=1, or one batch on the CPU, shows the line.
      variables: {CUDA_LAUNCH_BLOCKING: "1"}
  examples:
    - 'RuntimeError: CUDA error: device-side assert triggered'
    - 'Indexing.cu:1289: indexSelectLargeIndex: block: [1,0,0], thread: [3,0,0] Assertion `srcIndex < srcSelectDimSize` failed.'

- id: cuda-launch-failure
  title: A GPU failed while it ran a kernel
  explanation: >-
    CUDA does not say why. After hours of healthy steps it is usually the hardware. If it comes at the same
    step in every run, it is a kernel's bug.
  action: retry
  signatures:
    - unspecified launch failure
    - the launch timed out and was terminated
  fixes:
    - text: >-
        Read that host's kernel log (`dmesg | grep Xid`), and restart from a checkpoint. If the same GPU
        fails again, take the node out.
    - text: If it moves with the data and not with the GPU, find the kernel with CUDA_LAUNCH_BLOCKING=1.
  examples:
    - 'RuntimeError: CUDA error: unspecified launch failure'
    - 'RuntimeError: CUDA error: the launch timed out and was terminated'

- id: cuda-unknown-error
  title: The GPU or its driver has failed
  explanation: >-
    CUDA gives this error when the driver has lost the device. It also comes after a suspend, and from NCCL
    under WSL2.
  action: replace-node
  signatures:
    - 'CUDA error: unknown error|CUDA unknown error'
    - Cuda failure (999|'unknown error')
  fixes:
    - text: >-
        Read that host's kernel log (`dmesg | grep Xid`) and `nvidia-smi`. Reboot the node, and take it out
        if the fault comes back.
    - text: Under WSL2, try NCCL_CUMEM_HOST_ENABLE=0 and a newer NCCL.
  examples:
    - 'RuntimeError: CUDA error: unknown error'
    - a:1:2 [0] NCCL WARN Cuda failure 999 'unknown error'

- id: gpu-out-of-memory
  title: The job needs more memory than the GPU has
  explanation: >-
    Plain data parallelism keeps the whole model, its gradients and the optimizer's state on every GPU, so
    adding GPUs does not help.
  action: fix-code
  survivable: true
  signatures:
    - (CUDA|HIP|XPU|MPS backend) out of memory
    - '(CUDA|HIP) error: out of memory'
    - CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED
    - 'Triton Error \[CUDA\]: out of memory'
  fixes:
    - text: >-
        Lower the batch size or the sequence length, and use gradient accumulation and activation
        checkpointing.
    - text: >-
        If the model itself is too big, shard or offload it (FSDP, ZeRO-3, tensor parallelism), or quantize
        it.
    - text: >-
        If only GPU 0 fills up, load checkpoints with map_location="cpu", and call
        torch.cuda.set_device(LOCAL_RANK) first.
  examples:
    - 'torch.OutOfMemoryError: CUDA out of memory.'
    - 'RuntimeError: CUDA error: out of memory'
    - 'RuntimeError: CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`'
    - 'RuntimeError: Triton Error [CUDA]: out of memory'

- id: gpu-memory-fragmented
  title: The GPU's memory is fragmented
  explanation: >-
    torch's cache held more unused memory than was asked for, but in pieces that were too small. Batches of
    changing size cause that.
  action: fix-environment
  fixes:
    - text: PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True
      variables: {PYTORCH_CUDA_ALLOC_CONF: "expandable_segments:True"}
    - text: If that is not enough, pad batches to a few fixed sizes, or make them smaller.

- id: nccl-out-of-memory
  title: NCCL found no free memory on the GPU
  explanation: >-
    NCCL allocates its buffers outside torch's cache, when a group is first used. By then the cache, or
    another process, may hold all the memory.
  action: fix-code
  signatures:
    - (Cuda|HIP) failure (2 )?'out of memory'
    - Failed to CUDA (host alloc|calloc|malloc)
  fixes:
    - text: Leave more memory free, and check with `nvidia-smi` that no other process is on the GPU.
    - text: >-
        Create the communicators early, by passing device_id to init_process_group, or call
        torch.cuda.empty_cache() before a group's first collective.
  examples:
    - a:1:2 [0] NCCL WARN Cuda failure 2 'out of memory'
    - a:1:2 [0] NCCL WARN Failed to CUDA calloc 10485760 bytes

- id: gpu-unavailable
  title: A GPU refuses this process
  explanation: >-
    It is in exclusive mode and another process has it, or it is waiting for a reset. Ranks that all touch
    GPU 0 meet this too.
  action: retry
  signatures:
    - devices?(\(s\))? (is/)?are busy or unavailable
  fixes:
    - text: >-
        See in `nvidia-smi` who uses the GPU and in which compute mode, and call
        torch.cuda.set_device(LOCAL_RANK) before anything else.
  examples:
    - 'RuntimeError: CUDA error: CUDA-capable device(s) is/are busy or unavailable'

- id: gpu-not-supported
  title: This build has no code for this GPU
  explanation: torch's wheels and compiled extensions hold kernels for some generations of GPU only.
  action: fix-environment
  signatures:
    - no kernel image is available
    - '(CUDA|HIP) error: invalid device function'
    - PTX was compiled with an unsupported toolchain
  fixes:
    - text: >-
        Compare torch.cuda.get_arch_list() with torch.cuda.get_device_capability(), and install a torch
        built for this GPU.
    - text: >-
        If torch lists this GPU, rebuild the extension in the traceback with TORCH_CUDA_ARCH_LIST set to it.
  examples:
    - 'RuntimeError: CUDA error: no kernel image is available for execution on the device'
    - 'RuntimeError: HIP error: invalid device function'
    - 'RuntimeError: CUDA error: the provided PTX was compiled with an unsupported toolchain.'

- id: fabric-manager-down
  title: NVIDIA's Fabric Manager is not running, or does not match the driver
  explanation: >-
    On a machine with NVSwitch, CUDA cannot start until that service has set the switches up, although
    nvidia-smi lists the GPUs.
  action: fix-environment
  in_warnings: true
  signatures:
    - system not yet initialized
  fixes:
    - text: >-
        On the host, run `systemctl status nvidia-fabricmanager`. Install the version that equals the
        driver's, and start it.
  examples:
    - 'RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized'

- id: gpu-driver-broken
  title: The NVIDIA driver does not work
  explanation: >-
    The machine has a GPU, and its kernel module is not loaded or does not answer. That is common after an
    upgrade of the kernel.
  action: fix-environment
  generic: true
  signatures:
    - couldn't communicate with the NVIDIA driver
    - CUDA driver initialization failed
  fixes:
    - text: Read `dmesg | grep NVRM`, reinstall the driver for the running kernel, and reboot.
  examples:
    - NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.
    - 'RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu.'

- id: container-lost-gpus
  title: The container has lost its GPUs
  explanation: >-
    When systemd reloads on the host, it can take a running container's right to the devices away. A broken
    driver gives the same error.
  action: fix-environment
  signatures:
    - 'Failed to initialize NVML: Unknown Error'
    - nvmlInit_v2\(\) failed
  fixes:
    - text: >-
        Restart the container. To prevent it, give it the GPUs through CDI, or name each /dev/nvidia* device
        when it is started.
    - text: If `nvidia-smi` fails on the host too, repair the driver there.
  examples:
    - 'Failed to initialize NVML: Unknown Error'
    - 'a:1:2 [0] NCCL WARN nvmlInit_v2() failed: Unknown Error'

- id: gpu-count-disagrees
  title: CUDA and NVML count the GPUs differently
  explanation: >-
    torch counted the GPUs before CUDA started, and CUDA then found fewer. That happens with MIG, and when
    CUDA_VISIBLE_DEVICES is changed after torch has been imported.
  action: fix-environment
  signatures:
    - device >= 0 && device < num_gpus
  fixes:
    - text: Set CUDA_VISIBLE_DEVICES before Python starts. With MIG, name one instance for each process.
  examples:
    - 'RuntimeError: device >= 0 && device < num_gpus INTERNAL ASSERT FAILED'

- id: cuda-library-mismatch
  title: CUDA libraries of different versions are mixed
  explanation: >-
    LD_LIBRARY_PATH, conda or another package has put its own cuDNN, cuBLAS or nvJitLink before the one that
    torch was built with.
  action: fix-environment
  signatures:
    - 'undefined symbol: _*(nvJitLink|cublas|cudnn|cusparse|cudaGetDriverEntryPoint)'
    - cuDNN version incompatibility|CUDNN_STATUS_SUBLIBRARY_(VERSION_MISMATCH|LOADING_FAILED)
    - Could not load library libcudnn\w+
  fixes:
    - text: >-
        Take other CUDA installations out of LD_LIBRARY_PATH, and reinstall torch with its own nvidia-*
        packages.
  examples:
    - 'ImportError: libcusparse.so.12: undefined symbol: __nvJitLinkAddData_12_1, version libnvJitLink.so.12'
    - 'RuntimeError: cuDNN version incompatibility: PyTorch was compiled against (9, 1, 0)'
    - 'Could not load library libcudnn_cnn_train.so.8. Error: undefined symbol'

- id: cuda-library-failed
  title: cuBLAS or cuDNN failed, and does not say why
  explanation: >-
    It is often only the first call to notice an earlier fault: an index out of range, a full GPU, or mixed
    libraries.
  action: fix-code
  role: vague
  maybe:
    - {cause: cuda-assertion}
    - {cause: gpu-out-of-memory}
    - {cause: cuda-library-mismatch}
  signatures:
    - CUBLAS_STATUS_(NOT_INITIALIZED|EXECUTION_FAILED|INTERNAL_ERROR)
    - CUDNN_STATUS_(NOT_INITIALIZED|EXECUTION_FAILED|INTERNAL_ERROR)|(GET|FIND) was unable to find an engine
  fixes:
    - text: Rerun with CUDA_LAUNCH_BLOCKING=1 and a smaller batch, and with no other CUDA in LD_LIBRARY_PATH.
  examples:
    - 'RuntimeError: CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasGemmEx(handle)`'
    - 'RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR'

- id: nccl-nvls-failed
  title: NCCL cannot use NVLink SHARP
  explanation: >-
    The NVSwitches refused NCCL's multicast memory. Fabric Manager has usually been restarted without a
    reset of the GPUs.
  action: fix-environment
  signatures:
    - Failed to bind NVLink SHARP
    - nvls\.cc:\d+( \(\w+\))? NCCL WARN Cuda failure (?!2 )
  fixes:
    - text: NCCL_NVLS_ENABLE=0
      variables: {NCCL_NVLS_ENABLE: "0"}
    - text: Have the node's GPUs reset and Fabric Manager restarted.
  examples:
    - 'a:1:2 [0] NCCL WARN Failed to bind NVLink SHARP (NVLS) Multicast memory of size 2097152 : CUDA error 1'
    - a:1:2 [0] transport/nvls.cc:157 NCCL WARN Cuda failure 1 'invalid argument'

- id: nccl-mnnvl-failed
  title: NVLink between nodes is present, and does not work
  explanation: NCCL needs the IMEX service and a channel in /dev/nvidia-caps-imex-channels for it.
  action: fix-environment
  signatures:
    - MNNVL .{0,60}is available but not (working|supported)
  fixes:
    - text: NCCL_MNNVL_ENABLE=0
      variables: {NCCL_MNNVL_ENABLE: "0"}
    - text: Have nvidia-imex and its channels set up, also inside the container.
  examples:
    - a:1:2 [0] NCCL WARN MNNVL (cliqueSize 8) is available but not working on this system. Check the IMEX channel configuration

- id: nccl-version-mismatch
  title: The ranks have loaded different versions of NCCL
  explanation: Each node takes NCCL from its own environment or LD_LIBRARY_PATH.
  action: fix-environment
  signatures:
    - Mismatched NCCL version detected
  fixes:
    - text: >-
        Use one environment or image on all nodes. NCCL_DEBUG=VERSION makes each print what it has loaded.
  examples:
    - 'a:1:2 [0] NCCL WARN Mismatched NCCL version detected : rank 8 version 22105 rank 0 version 22703'

- id: nccl-network-missing
  title: NCCL was told to use a network that is not there
  explanation: >-
    NCCL_NET or NCCL_NET_PLUGIN names a plugin that did not load, or that found no adapter. Cloud images
    often set them.
  action: fix-environment
  signatures:
    - Failed to initialize any NET plugin
    - 'Error: network \w[\w ]{0,30} not found'
  fixes:
    - text: Unset NCCL_NET and NCCL_NET_PLUGIN.
      variables: {NCCL_NET: null, NCCL_NET_PLUGIN: null}
    - text: Or install that plugin, and give the container the adapters.
  examples:
    - a:1:2 [0] NCCL WARN Failed to initialize any NET plugin
    - 'a:1:2 [0] NCCL WARN Error: network gIB not found.'

- id: nccl-topology-failed
  title: NCCL found no path from a GPU to a network adapter
  explanation: >-
    Its search of the machine's topology failed. Some releases do that on virtual machines, or when only
    some adapters are visible.
  action: fix-environment
  signatures:
    - Could not find NET with id
    - Could not find any local path from gpu
  fixes:
    - text: Upgrade NCCL, or the container that brings it.
    - text: Check NCCL_IB_HCA and NCCL_TOPO_FILE, and that the job sees all of the node's adapters.
  examples:
    - a:1:2 [0] NCCL WARN Could not find NET with id 0
    - a:1:2 [0] NCCL WARN Could not find any local path from gpu 0 to net

- id: nccl-rdma-setup-failed
  title: NCCL cannot set up its InfiniBand or RoCE connections
  explanation: >-
    The adapter refused a call. It is the wrong adapter or GID index, its port has no route to the peer, or
    GPUDirect's kernel module is missing.
  action: fix-environment
  signatures:
    - Call to ibv_(modify_qp|create_qp|create_cq|reg_mr|reg_dmabuf_mr|open_device|alloc_pd)\w* failed
    - 'NET/IB ?: .{0,120}(incompatible|different) link ?type|Remote \w+ device is incompatible with the local'
  fixes:
    - text: >-
        List the ports with `ibstat` and `show_gids`, and name the active ones in NCCL_IB_HCA. For RoCE,
        also check NCCL_IB_GID_INDEX.
    - text: NCCL_IB_DISABLE=1 (slower; it shows whether RDMA is the cause)
      variables: {NCCL_IB_DISABLE: "1"}
  examples:
    - a:1:2 [0] NCCL WARN Call to ibv_modify_qp failed with 110 Connection timed out
    - 'a:1:2 [0] NCCL WARN NET/IB : Remote RoCE device is incompatible with the local [0]mlx5_0:1/IB.'

- id: infiniband-port-down
  title: An InfiniBand port or adapter is down
  explanation: >-
    A cable, a transceiver, a switch port or the adapter itself has a fault. A link that flaps comes back,
    and fails again later.
  action: replace-node
  survivable: true
  signatures:
    - 'NET/IB ?: .{0,60}(async|non-fatal async|async fatal) event.{0,40}(port error|catastrophic error)'
  fixes:
    - text: >-
        Take that node out until `ibstat` and the port's error counters are clean. A higher NCCL_IB_TIMEOUT
        rides out a short flap.
    - text: If that port is unused by design, name the others in NCCL_IB_HCA.
  examples:
    - 'a:1:2 [0] NCCL WARN NET/IB : mlx5_2:1 Got async event : port error'

- id: efa-failed
  title: NCCL's plugin for AWS EFA failed
  explanation: >-
    The plugin, libfabric and NCCL must fit each other. NCCL 2.19 and later cannot register GPU memory with
    the libfabric of an EFA installer before 1.29.
  action: fix-environment
  signatures:
    - NET/OFI Unable to register memory
    - NET/OFI (Request (\S+ )?completed with error|Couldn.t (open|allocate|enable))
    - NET/OFI Unable to insert remote address
  fixes:
    - text: Upgrade the EFA installer and aws-ofi-nccl. Until then, try FI_EFA_SET_CUDA_SYNC_MEMOPS=0.
    - text: >-
        Check that `ulimit -l` is unlimited, and that the security group allows all traffic to and from
        itself.
  examples:
    - a:1:2 [0] NCCL WARN NET/OFI Unable to insert remote address into address vector for device 1
    - 'a:1:2 [0] NCCL WARN NET/OFI Unable to register memory (type = 2) for device 0. RC: -22, Error: Invalid argument'
    - 'a:1:2 [0] NCCL WARN NET/OFI Request 0x7f completed with error. RC: 5.'

- id: rccl-ipc-failed
  title: RCCL cannot share memory between the GPUs' processes
  explanation: The driver and ROCm disagree on how that is done, or the IOMMU is not in pass-through mode.
  action: fix-environment
  signatures:
    - hipIpc(Get|Open)MemHandle.{0,30}(failed|invalid)
  fixes:
    - text: Try HSA_ENABLE_IPC_MODE_LEGACY with 0 and with 1, and boot with iommu=pt.
    - text: NCCL_P2P_DISABLE=1
      variables: {NCCL_P2P_DISABLE: "1"}
  examples:
    - 'a:1:2 [0] NCCL WARN hipIpcGetMemHandle failed : invalid argument'

- id: nccl-start-unfinished
  title: The log ends inside NCCL's start-up
  explanation: >-
    If the job is stuck there, NCCL could not finish its first collective. On one machine that is most often
    broken peer access between GPUs, and between machines the wrong interface. A large machine can need a
    minute or two.
  action: fix-environment
  fixes:
    - text: On one machine, try NCCL_P2P_DISABLE=1. If that helps, have PCIe ACS and the IOMMU checked.
      variables: {NCCL_P2P_DISABLE: "1"}
    - text: Between machines, set NCCL_SOCKET_IFNAME. `diagdist doctor` with the job's flags tests both.

- id: nccl-start-stalled
  title: NCCL does not finish creating its communicator
  explanation: >-
    No data has moved between the GPUs yet. At this stage the ranks find each other over sockets, map shared
    memory and load NCCL's kernels.
  action: fix-environment
  fixes:
    - text: >-
        Rerun with NCCL_DEBUG=INFO, and read its last line. Check NCCL_SOCKET_IFNAME, the firewall on that
        interface, and /dev/shm.

- id: gpu-fails-in-pairs
  title: One GPU, or one link between GPUs, breaks the all-reduce
  explanation: Other pairs of GPUs on this machine work, so the software is not at fault.
  action: replace-node
  fixes:
    - text: >-
        Leave that GPU out with CUDA_VISIBLE_DEVICES, and give the machine's administrator `nvidia-smi topo
        -m` and the Xid lines of `dmesg`. `dcgmi diag -r 3` tests it under load.
