// A CUDA driver, runtime, cuBLAS and NVML that compute nothing, for torch's real CUDA build.
//
// Memory is counted and given addresses that nothing backs. Kernels are counted and never run, so
// every read from the device gives zeros. A function that is not here only returns success: see
// `build`. A CUDA graph counts as one launch, and what a real card forbids during a capture fails.
// STAND_IN_SM (80 or 90) chooses the card, and STAND_IN_MIB its memory.

#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define GRANULE (2 * MIB)
#define CONTEXT_BYTES (600 * MIB)  // what CUDA itself holds
#define MOST_BLOCKS 65536
#define VERSION 13000
#define THE_ONLY(type) ((type)8)  // a handle that is never dereferenced

// card.py reads these.
atomic_long stand_in_launches, stand_in_waits, stand_in_fp32_products, stand_in_captures;

static void *new_handle(void) { return malloc(8); }

// ---- The card ----

static int setting(const char *name, int otherwise) {
  const char *value = getenv(name);
  return value ? atoi(value) : otherwise;
}

static int architecture(void) { return setting("STAND_IN_SM", 80); }
static int is_h100(void) { return architecture() == 90; }
static size_t total_bytes(void) { return setting("STAND_IN_MIB", 81079) * MIB; }

// The driver and the runtime number their attributes alike.
static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return UINT16_MAX;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMultiProcessorCount: return is_h100() ? 132 : 108;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return is_h100() ? 232448 : 166912;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return is_h100() ? 233472 : 167936;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 * MIB;
    case cudaDevAttrComputeCapabilityMajor: return architecture() / 10;
    case cudaDevAttrComputeCapabilityMinor: return architecture() % 10;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
  *card = (struct cudaDeviceProp){
      .totalGlobalMem = total_bytes(),
      .major = attribute(cudaDevAttrComputeCapabilityMajor),
      .minor = attribute(cudaDevAttrComputeCapabilityMinor),
      .warpSize = attribute(cudaDevAttrWarpSize),
      .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
      .maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor),
      .regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock),
      .regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor),
      .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
      .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
      .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
      .unifiedAddressing = 1,
  };
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  strcpy(card->name, is_h100() ? "NVIDIA H100 80GB HBM3" : "NVIDIA A100-SXM4-80GB");
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
  *value = attribute(which);
  return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  *value = attribute(which);
  return CUDA_SUCCESS;
}

// Defines a function whose only work is to store `value` through its parameter `out`.
#define GIVES(value, declaration) \
  declaration {                   \
    *out = value;                 \
    return 0;                     \
  }

GIVES(1, cudaError_t cudaGetDeviceCount(int *out))
GIVES(0, cudaError_t cudaGetDevice(int *out))
GIVES(0, CUresult cuDeviceGet(CUdevice *out, int ordinal))
GIVES(0, CUresult cuCtxGetDevice(CUdevice *out))
GIVES(VERSION, cudaError_t cudaDriverGetVersion(int *out))
GIVES(VERSION, cudaError_t cudaRuntimeGetVersion(int *out))
GIVES(VERSION, CUresult cuDriverGetVersion(int *out))
GIVES(THE_ONLY(CUcontext), CUresult cuCtxGetCurrent(CUcontext *out))
GIVES(THE_ONLY(CUcontext), CUresult cuDevicePrimaryCtxRetain(CUcontext *out, CUdevice device))

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return CUDA_SUCCESS;
}

static int succeed(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
  void *found = dlsym(RTLD_DEFAULT, name);
  *function = found ? found : succeed;
  if (status) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

// ---- Errors ----

static __thread cudaError_t last_error;

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    default: return "an error of the stand-in GPU";
  }
}

const char *cudaGetErrorName(cudaError_t error) { return "standInError"; }

GIVES(cudaGetErrorString((cudaError_t)error),
      CUresult cuGetErrorString(CUresult error, const char **out))

// ---- Graphs. A capture belongs to its thread, as in the mode `thread_local`. ----

static __thread struct {
  cudaStream_t stream;
  enum cudaStreamCaptureStatus status;
  unsigned long long id;
  size_t *nodes;  // a graph is its count of nodes
} capture;
static __thread enum cudaStreamCaptureMode capture_mode;

static cudaError_t unless_capturing(void) {
  if (capture.status == cudaStreamCaptureStatusNone) return cudaSuccess;
  capture.status = cudaStreamCaptureStatusInvalidated;
  return last_error = cudaErrorStreamCaptureUnsupported;
}

// torch's allocator relaxes the mode around the calls that take memory.
static cudaError_t unless_capturing_strictly(void) {
  return capture_mode == cudaStreamCaptureModeRelaxed ? cudaSuccess : unless_capturing();
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
  enum cudaStreamCaptureMode before = capture_mode;
  capture_mode = *mode;
  *mode = before;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  if (!stream || capture.status) return last_error = cudaErrorStreamCaptureUnsupported;
  capture.stream = stream;
  capture.status = cudaStreamCaptureStatusActive;
  capture.id = ++stand_in_captures;
  capture.nodes = calloc(1, sizeof *capture.nodes);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  int valid = capture.status == cudaStreamCaptureStatusActive;
  capture.status = cudaStreamCaptureStatusNone;
  *graph = valid ? (cudaGraph_t)capture.nodes : NULL;
  return valid ? cudaSuccess : (last_error = cudaErrorStreamCaptureInvalidated);
}

GIVES(stream == capture.stream ? capture.status : cudaStreamCaptureStatusNone,
      cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *out))

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  if (id) *id = capture.id;
  if (graph) *graph = (cudaGraph_t)capture.nodes;
  if (count) *count = 0;
  return cudaStreamIsCapturing(stream, status);
}

GIVES(*(size_t *)graph,
      cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *out))
GIVES(new_handle(), cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *out, cudaGraph_t graph,
                                                              unsigned long long flags))

// During a capture a kernel becomes a node, whichever stream it names.
static int launch(void) {
  if (capture.status)
    ++*capture.nodes;
  else
    stand_in_launches++;
  return 0;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { return launch(); }

// ---- Memory ----

typedef struct {
  char *start;
  size_t size;
} Block;

static Block device_blocks[MOST_BLOCKS], pinned_blocks[MOST_BLOCKS];
static atomic_int device_count, pinned_count;
static atomic_size_t used_bytes;

static size_t free_bytes(void) {
  size_t held = CONTEXT_BYTES + used_bytes, total = total_bytes();
  return held < total ? total - held : 0;
}

static int take(size_t size) {
  if (size > free_bytes()) return 0;
  used_bytes += size;
  return 1;
}

static char *map(size_t size, int protection) {
  return mmap(NULL, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static char *round_up(char *address, size_t unit) {
  return (char *)(((uintptr_t)address + unit - 1) / unit * unit);
}

// Host code that touches these addresses crashes, as it would with a real card's.
static char *device_addresses(size_t size) {
  return round_up(map(size + GRANULE, PROT_NONE), GRANULE);
}

// torch's allocator holds a lock around this and `cudaFree`.
cudaError_t cudaMalloc(void **start, size_t size) {
  if (unless_capturing_strictly()) return last_error;
  if (!take(size)) return last_error = cudaErrorMemoryAllocation;
  int place = 0;
  while (place < device_count && device_blocks[place].start) place++;
  if (place == device_count) device_count++;
  *start = device_addresses(size);
  device_blocks[place] = (Block){*start, size};
  return cudaSuccess;
}

cudaError_t cudaFree(void *start) {
  if (unless_capturing_strictly()) return last_error;
  for (Block *block = device_blocks; start && block < device_blocks + device_count; block++) {
    if (block->start != start) continue;
    used_bytes -= block->size;
    munmap(block->start, block->size);
    block->start = NULL;
  }
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  *free = free_bytes();
  *total = total_bytes();
  return cudaSuccess;
}

// Expandable segments reserve addresses first, and memory as they grow. A handle is its size.
GIVES((CUdeviceptr)device_addresses(size),
      CUresult cuMemAddressReserve(CUdeviceptr *out, size_t size, size_t alignment,
                                   CUdeviceptr wanted, unsigned long long flags))
GIVES(GRANULE, CUresult cuMemGetAllocationGranularity(size_t *out, const CUmemAllocationProp *kind,
                                                      CUmemAllocationGranularity_flags flags))

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *kind, unsigned long long flags) {
  *handle = size;
  return take(size) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  used_bytes -= handle;
  return CUDA_SUCCESS;
}

cudaError_t cudaHostAlloc(void **start, size_t size, unsigned flags) {
  *start = map(size, PROT_READ | PROT_WRITE);
  pinned_blocks[pinned_count++] = (Block){*start, size};
  return cudaSuccess;
}

// torch asks this whether a host tensor is pinned.
cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
  const char *address = pointer;
  *found = (struct cudaPointerAttributes){0};
  for (Block *block = pinned_blocks; block < pinned_blocks + pinned_count; block++)
    if (block->start <= address && address < block->start + block->size)
      found->type = cudaMemoryTypeHost;
  return cudaSuccess;
}

// Triton asks these whether a kernel's arguments are on the device.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER)
    *(CUdeviceptr *)value = pointer;
  else
    *(int *)value = which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE ? CU_MEMORYTYPE_DEVICE : 0;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **values,
                                CUdeviceptr pointer) {
  for (unsigned n = 0; n < count; n++) cuPointerGetAttribute(values[n], which[n], pointer);
  return CUDA_SUCCESS;
}

// Large reads get fresh pages, which are zero and cost the host nothing until they are written.
static void fill_with_zeros(char *start, size_t size) {
  size_t page = getpagesize();
  char *first = round_up(start, page), *end = start + size, *last = round_up(end - page + 1, page);
  if (size < MIB) {
    memset(start, 0, size);
    return;
  }
  memset(start, 0, first - start);
  mmap(first, last - first, PROT_READ | PROT_WRITE,
       MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  memset(last, 0, end - last);
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToHost) fill_with_zeros(target, size);
  return cudaSuccess;
}

// ---- Streams, events and waits ----

static int wait_for_device(void) {
  stand_in_waits++;
  return unless_capturing();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_device(); }
cudaError_t cudaDeviceSynchronize(void) { return wait_for_device(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return unless_capturing_strictly(); }

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
  cudaMemcpyAsync(target, source, size, kind, NULL);
  return wait_for_device();
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

GIVES(new_handle(), cudaError_t cudaStreamCreateWithFlags(cudaStream_t *out, unsigned flags))
GIVES(new_handle(),
      cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int priority))
GIVES(new_handle(), cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags))
// Inductor times its candidates until a budget is spent, so a long time ends that soon.
GIVES(10, cudaError_t cudaEventElapsedTime(float *out, cudaEvent_t start, cudaEvent_t end))

// ---- Kernels ----

void **__cudaRegisterFatBinary(void *binary) { return new_handle(); }
GIVES((void *)function, int __cudaGetKernel(void **out, const void *function))
GIVES(new_handle(), CUresult cuModuleLoad(CUmodule *out, const char *path))
GIVES(new_handle(), CUresult cuModuleLoadData(CUmodule *out, const void *image))
GIVES(new_handle(), CUresult cuModuleGetFunction(CUfunction *out, CUmodule module, const char *name))
GIVES(2, cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
             int *out, const void *function, int threads, size_t shared, unsigned flags))

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *function) {
  *found = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024,
      .numRegs = 32,
      .ptxVersion = architecture(),
      .binaryVersion = architecture(),
      .maxDynamicSharedSizeBytes = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
  };
  return cudaSuccess;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
  switch (which) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = 32; break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}

int __cudaLaunchKernel(void *kernel) { return launch(); }

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) {
  return launch();
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function,
                                void **arguments) {
  return launch();
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void **arguments, void **extra) {
  return grid_y > UINT16_MAX || grid_z > UINT16_MAX ? CUDA_ERROR_INVALID_VALUE : launch();
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **arguments,
                          void **extra) {
  return launch();
}

// ---- cuBLAS. Parameters that come after the last one in use are left out. ----

GIVES(new_handle(), int cublasCreate_v2(void **out))
GIVES(new_handle(), int cublasLtMatmulDescCreate(void **out))
GIVES(new_handle(), int cublasLtMatmulPreferenceCreate(void **out))
GIVES(new_handle(), int cublasLtMatrixLayoutCreate(void **out))
GIVES(0, int cublasGetMathMode(void *handle, int *out))
GIVES(0, int cublasGetPointerMode_v2(void *handle, int *out))
GIVES(1, int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c,
                                            void *d, void *preference, int wanted, void *results,
                                            int *out))
size_t cublasLtGetVersion(void) { return 130101; }

static int launch_in_fp32(void) {
  stand_in_fp32_products++;
  return launch();
}

int cublasGemmEx(void) { return launch(); }
int cublasGemmStridedBatchedEx(void) { return launch(); }
int cublasLtMatmul(void) { return launch(); }
int cublasSgemm_v2(void) { return launch_in_fp32(); }
int cublasSgemmStridedBatched(void) { return launch_in_fp32(); }

// ---- NVML, which torch asks for the count of cards, and its allocator about NVLink ----

enum { NVML_NOT_SUPPORTED = 3 };

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetGpuFabricInfoV(void) { return 0; }
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NVML_NOT_SUPPORTED; }
GIVES(1, int nvmlDeviceGetCount_v2(int *out))
GIVES(VERSION, int nvmlSystemGetCudaDriverVersion_v2(int *out))
GIVES(THE_ONLY(void *), int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **out))
GIVES(0, int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *out))
