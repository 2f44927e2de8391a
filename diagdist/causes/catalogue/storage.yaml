# Disks, shared file systems, caches and compiled extensions.

- id: disk-full
  title: A disk or a quota is full
  explanation: >-
    Checkpoints, caches and temporary files are the usual reasons. The full disk need not be the one that
    holds the job's output.
  action: fix-environment
  survivable: true
  signatures:
    - No space left on device
    - Disk quota exceeded
    - not enough space on the disk|Not enough disk space
    - PytorchStreamWriter failed writing file|unexpected pos \d+ vs \d+
    - 'low on resource: ephemeral-storage|ephemeral local storage usage exceeds'
    - Usage of EmptyDir volume
  fixes:
    - text: >-
        On that rank's node, run `df -h` and `df -i` for the output folder, /tmp, /dev/shm and ~/.cache.
        Free space, or move TMPDIR, HF_HOME and the checkpoints to a larger disk.
  examples:
    - Usage of EmptyDir volume "cache" exceeds the limit "1Gi".
    - 'OSError: [Errno 28] No space left on device'
    - 'OSError: [Errno 122] Disk quota exceeded'
    - 'OSError: [WinError 112] There is not enough space on the disk'
    - 'RuntimeError: [enforce fail at inline_container.cc:603] . unexpected pos 704 vs 598'
    - 'The node was low on resource: ephemeral-storage.'

- id: file-system-failed
  title: The file system failed to answer
  explanation: >-
    A shared file system or a disk returned an error for a file that should be there. A stale handle also
    comes when another node replaces a file that is open here.
  action: retry
  survivable: true
  signatures:
    - Stale (NFS )?file handle
    - (Errno 5\]|os error 5\)?|what\(\):.{0,80}) ?Input/output error
    - 'Errno 10[78]\] (Transport endpoint is not connected|Cannot send after transport endpoint shutdown): '
    - Errno 121\] Remote I/O error
    - 'nfs: server \S+ not responding|LustreError: .{0,200}was evicted'
  fixes:
    - text: Check that mount and the kernel log on that rank's node, and restart from a checkpoint.
    - text: Keep caches that every rank writes (TRITON_CACHE_DIR, TORCH_EXTENSIONS_DIR) on a local disk.
  examples:
    - 'OSError: [Errno 116] Stale file handle'
    - 'OSError: [Errno 5] Input/output error'
    - "OSError: [Errno 107] Transport endpoint is not connected: '/data/a'"
    - 'OSError: [Errno 121] Remote I/O error'
    - 'nfs: server store1 not responding, timed out'

- id: file-locks-unsupported
  title: The file system has no locks
  explanation: Libraries lock their caches, and some NFS and Lustre mounts do not support that.
  action: fix-environment
  survivable: true
  signatures:
    - No locks available|does not appear to support flock
  fixes:
    - text: >-
        Put the cache in the traceback (HF_HOME, for example) on a local disk, or have the file system
        mounted with locks.
  examples:
    - 'OSError: [Errno 37] No locks available'

- id: compile-cache-race
  title: The ranks race on a compiler's cache
  explanation: >-
    Triton and Inductor write their kernels to one folder. On a shared file system, one rank reads a file
    that another is still writing or has just replaced.
  action: fix-environment
  signatures:
    - '(FileNotFoundError|FileExistsError|OSError|ImportError): .{0,200}(triton_cache|\.triton[/\\]|torchinductor_|triton[/\\]cache|torch_compile_cache)'
  fixes:
    - text: >-
        Delete that cache, and set TRITON_CACHE_DIR and TORCHINDUCTOR_CACHE_DIR to a folder on a local disk,
        one for each rank.
  examples:
    - "FileNotFoundError: [Errno 2] No such file or directory: '/home/u/.triton/cache/ab/kernel.cubin'"

- id: file-race
  title: The ranks race to make or remove one file
  explanation: >-
    Every rank runs the same code, so all but the first find the folder already there, or already gone. A
    single process can meet this too, in what an earlier run left.
  action: fix-code
  survivable: true
  signatures:
    - 'FileExistsError: \[(Errno 17|WinError 183)\]'
    - \[Errno 39\] Directory not empty
    - 'No such file or directory: .{0,300}(tmp-checkpoint-|\.incomplete\b)'
    - No module named 'transformers_modules\.|module 'transformers_modules\.\S+ has no attribute
  fixes:
    - text: >-
        Let one rank do it and the others wait in a barrier, or make it safe to repeat (exist_ok=True).
        Download and prepare data before the job.
  examples:
    - "FileExistsError: [Errno 17] File exists: 'runs/a'"
    - "OSError: [Errno 39] Directory not empty: 'checkpoint-5'"
    - "FileNotFoundError: [Errno 2] No such file or directory: 'out/tmp-checkpoint-5' -> 'out/checkpoint-5'"
    - "ModuleNotFoundError: No module named 'transformers_modules.model'"

- id: file-not-on-this-node
  title: Another rank makes that file or folder, and this rank cannot see it
  explanation: It is on that rank's own disk, or it was not there yet.
  action: fix-code
  fixes:
    - text: Use an absolute path on storage that all nodes share, and pass a barrier after making it.

- id: checkpoint-damaged
  title: A checkpoint is incomplete
  explanation: >-
    Its writer or its download was stopped, the disk was full, several ranks wrote the same file, or a rank
    read it before it was finished.
  action: fix-code
  survivable: true
  frames: serialization|safetensors|checkpoint|load
  signatures:
    - PytorchStreamReader failed (reading|locating)
    - Error while deserializing header
    - pickle data was truncated
  fixes:
    - text: >-
        Fetch the file again, or use an earlier checkpoint. Save from one rank, under a temporary name that
        is then renamed, and pass a barrier before any rank loads it.
  examples:
    - 'RuntimeError: PytorchStreamReader failed reading zip archive: failed finding central directory'
    - 'safetensors_rust.SafetensorError: Error while deserializing header: MetadataIncompleteBuffer'
    - '_pickle.UnpicklingError: pickle data was truncated'

- id: extension-build-failed
  title: An extension that is compiled at run time failed to build
  explanation: >-
    Only one rank runs the compiler. The others wait for it, and then report that the library is missing.
  action: fix-environment
  survivable: true
  signatures:
    - Error building extension
    - 'torch_extensions\S{0,200}\.so: cannot open shared object file'
    - object has no attribute 'ds_opt_adam'
    - Ninja is required to load C\+\+ extensions
    - CUDA_HOME (does not exist|environment variable is not set)
    - (Installed|detected) CUDA version \(?[\d.]+\)? (does not match|mismatches)(?!.*accepting this)
    - 'Python\.h: No such file|Failed to find C compiler'
    - 'Failed to compile the C\+\+ dataset helper|ld: cannot find -lcuda'
  fixes:
    - text: >-
        Delete ~/.cache/torch_extensions, and run one process to see the compiler's first error. It needs
        ninja, a C++ compiler, Python's headers, and an nvcc that matches torch.version.cuda.
  examples:
    - '/usr/bin/ld: cannot find -lcuda'
    - "RuntimeError: Error building extension 'fused_adam'"
    - 'ImportError: /home/u/.cache/torch_extensions/py311/utils/utils.so: cannot open shared object file'
    - "AttributeError: 'DeepSpeedCPUAdam' object has no attribute 'ds_opt_adam'"
    - 'RuntimeError: Ninja is required to load C++ extensions'
    - 'OSError: CUDA_HOME environment variable is not set.'
    - 'Exception: Installed CUDA version 11.8 does not match the version torch was compiled with 12.1'
    - 'main.c:5:10: fatal error: Python.h: No such file or directory'

- id: extension-abi-mismatch
  title: A compiled extension was built for another torch
  explanation: >-
    Packages such as flash-attn, apex, torchvision and vLLM work only with the torch release and the CUDA
    that they were built for.
  action: fix-environment
  survivable: true
  signatures:
    - 'undefined symbol: _ZNK?(2at|3c10|4c10d|5torch)'
    - operator torchvision::nms does not exist
    - 'ImportError: libcudart\.so\.[\d.]+: cannot open'
    - No module named '(amp_C|fused_layer_norm_cuda|fused_weight_gradient_mlp_cuda)'
    - fused_weight_gradient_mlp_cuda module is not found|CUDA Setup failed despite GPU being available
  fixes:
    - text: >-
        Reinstall that package for this torch: take a wheel that names this torch and CUDA, or build it with
        `pip install --no-build-isolation --no-cache-dir`. apex needs its C++ and CUDA extensions.
  examples:
    - 'RuntimeError: the custom CUDA extension fused_weight_gradient_mlp_cuda module is not found.'
    - 'ImportError: flash_attn_2_cuda.so: undefined symbol: _ZN3c104cuda9SetDeviceEi'
    - 'RuntimeError: operator torchvision::nms does not exist'
    - 'ImportError: libcudart.so.11.0: cannot open shared object file: No such file or directory'
    - "ModuleNotFoundError: No module named 'amp_C'"
