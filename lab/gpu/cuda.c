/* The CUDA runtime. Device memory is host memory, and kernels do nothing.
   Every function that torch imports and that is not defined here reports success.
   STAND_IN_ERROR is an error code for a broken driver, and STAND_IN_MAJOR the GPUs' generation. */
#include <dlfcn.h>
#include <string.h>

#include "driver_types.h" /* the wheel's own */
#include "stand_in.h"

#define CUDA_VERSION 13020
#define MEMORY_BYTES (80UL << 30)
#define MAX_QUEUED_KERNELS 1024

static __thread int current_device, last_error;
static long kernels_behind_nccl;

static int device_count(void) { return number_from_environment("STAND_IN_GPUS", 8); }
static int generation(void) { return number_from_environment("STAND_IN_MAJOR", 9); }
int device_in_use(void) { return current_device; }
static int succeed(void) { return cudaSuccess; }

static int synchronize(void) {
  queue_spin_until(queue_mark());
  return cudaSuccess;
}

/* A launch returns at once, until too many kernels are held up by an unfinished operation. */
static int launch_kernel(void) {
  if (generation() < 7) return last_error = cudaErrorNoKernelImageForDevice;
  if (queue_has_reached(queue_mark())) kernels_behind_nccl = 0;
  return ++kernels_behind_nccl > MAX_QUEUED_KERNELS ? synchronize() : cudaSuccess;
}

static int new_handle(void **handle) {
  *handle = aligned_alloc(64, 64);
  memset(*handle, 0, 64);
  return cudaSuccess;
}

static int answer(int *place, int value) {
  *place = value;
  return cudaSuccess;
}

int cudaGetDeviceCount(int *count) {
  int error = number_from_environment("STAND_IN_ERROR", cudaSuccess);
  *count = error ? 0 : device_count();
  return error;
}

int cudaGetLastError(void) {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}

int cudaGetDevice(int *device) { return answer(device, current_device); }
int cudaDriverGetVersion(int *version) { return answer(version, CUDA_VERSION); }
int cudaRuntimeGetVersion(int *version) { return answer(version, CUDA_VERSION); }

int cudaSetDevice(int device) {
  return device < device_count() ? answer(&current_device, device) : cudaErrorInvalidDevice;
}

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return answer(value, generation());
    case cudaDevAttrComputeCapabilityMinor: return answer(value, 0);
    default: return answer(value, 1024);
  }
}

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  return answer(greatest, -3);
}

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  memset(properties, 0, sizeof *properties);
  strcpy(properties->name, "Stand-in GPU");
  properties->uuid.bytes[0] = device + 1;
  properties->major = generation();
  properties->totalGlobalMem = MEMORY_BYTES;
  properties->warpSize = 32;
  properties->multiProcessorCount = 100;
  properties->maxThreadsPerBlock = 1024;
  properties->maxThreadsPerMultiProcessor = 2048;
  properties->sharedMemPerBlock = 48 << 10;
  properties->regsPerBlock = properties->regsPerMultiprocessor = 1 << 16;
  for (int axis = 0; axis < 3; axis++) {
    properties->maxThreadsDim[axis] = 1024;
    properties->maxGridSize[axis] = 65535;
  }
  return cudaSuccess;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *status) {
  void *found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  *function = found ? found : (void *)succeed;
  return status ? answer(status, 0) : cudaSuccess;
}

int cudaMalloc(void **memory, size_t bytes) {
  size_t rounded = (bytes / 512 + 1) * 512;
  *memory = aligned_alloc(512, rounded);
  if (!*memory) return cudaErrorMemoryAllocation;
  memset(*memory, 0, rounded);
  return cudaSuccess;
}

int cudaHostAlloc(void **memory, size_t bytes, unsigned flags) { return cudaMalloc(memory, bytes); }

int cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
  *free_bytes = *total_bytes = MEMORY_BYTES;
  return cudaSuccess;
}

int cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, void *stream) {
  if (kind == cudaMemcpyDeviceToHost) synchronize();
  memmove(to, from, bytes);
  return cudaSuccess;
}

int cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToHost, NULL);
}

int cudaStreamCreateWithFlags(void **stream) { return new_handle(stream); }
int cudaStreamCreateWithPriority(void **stream) { return new_handle(stream); }
int cudaStreamQuery(void *stream) { return queue_has_reached(queue_mark()) ? cudaSuccess : cudaErrorNotReady; }
int cudaStreamSynchronize(void *stream) { return synchronize(); }
int cudaDeviceSynchronize(void) { return synchronize(); }

/* One capture at a time, which takes in all streams of the thread that began it. As with the real driver, it is
   broken by a query of one of its own events, and by any query from a thread in the default mode. */
static __thread int capture_mode = cudaStreamCaptureModeGlobal, is_capturing;
static _Atomic long captures, open_capture, is_capture_broken;
static void *captured_graph;

int cudaThreadExchangeStreamCaptureMode(int *mode) {
  int before = capture_mode;
  capture_mode = *mode;
  return answer(mode, before);
}

int cudaStreamBeginCapture(void *stream, int mode) {
  captured_graph = graph_begin();
  is_capture_broken = 0;
  open_capture = ++captures;
  return answer(&is_capturing, 1);
}

int cudaStreamEndCapture(void *stream, void **graph) {
  graph_end();
  open_capture = is_capturing = 0;
  *graph = captured_graph;
  return is_capture_broken ? last_error = cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

int cudaStreamIsCapturing(void *stream, int *status) {
  return answer(status, is_capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone);
}

int cudaStreamGetCaptureInfo(void *stream, int *status, unsigned long long *id, void **graph) {
  if (id) *id = open_capture;
  if (graph) *graph = captured_graph;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void *graph, void **nodes, size_t *count) {
  *count = nodes ? 0 : 1;
  return cudaSuccess;
}

int cudaGraphInstantiate(void **executable, void *graph) {
  *executable = graph;
  return cudaSuccess;
}

int cudaGraphInstantiateWithFlags(void **executable, void *graph) { return cudaGraphInstantiate(executable, graph); }

int cudaGraphLaunch(void *executable) {
  graph_launch(executable);
  return cudaSuccess;
}

typedef struct { long mark, capture; } Event;

int cudaEventCreateWithFlags(void **event) { return new_handle(event); }

int cudaEventQuery(Event *event) {
  if (open_capture && (capture_mode == cudaStreamCaptureModeGlobal || event->capture == open_capture)) {
    is_capture_broken = 1;
    return cudaErrorStreamCaptureUnsupported;
  }
  return queue_has_reached(event->mark) ? cudaSuccess : cudaErrorNotReady;
}

int cudaEventRecord(Event *event) {
  *event = (Event){.mark = queue_mark(), .capture = is_capturing ? open_capture : 0};
  return cudaSuccess;
}

int cudaEventRecordWithFlags(Event *event) { return cudaEventRecord(event); }

int cudaEventSynchronize(Event *event) {
  queue_spin_until(event->mark);
  return cudaSuccess;
}

int cudaLaunchKernel(void) { return launch_kernel(); }
int cudaLaunchKernelExC(void) { return launch_kernel(); }
int __cudaLaunchKernel(void) { return launch_kernel(); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { return answer(blocks, 1); }

void **__cudaRegisterFatBinary(void *code) {
  static void *handle[8];
  return handle;
}

int cublasCreate_v2(void **handle) { return new_handle(handle); }
int cublasLtCreate(void **handle) { return new_handle(handle); }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
  return answer(found, 1);
}
