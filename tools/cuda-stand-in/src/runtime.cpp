// libcudart: the runtime API, as a layer over the stand-in driver.
//
// The two APIs number their errors, flags and attributes alike, and share streams and events.
#include "stand_in.h"

#include <cuda_runtime_api.h>

#include <cstring>
#include <map>
#include <utility>

using namespace stand_in;

namespace {

struct Launch {
    dim3 grid, block;
    size_t shared_bytes;
    void *stream;
};

thread_local cudaError_t last_error;
thread_local Launch next_launch;
// The names of the kernels that are compiled into the program, by their host function.
auto &kernel_names = *new std::map<const void *, const char *>;

cudaError_t report(int result) {
    if (result && result != CUDA_ERROR_NOT_READY)
        last_error = cudaError_t(result);
    return cudaError_t(result);
}

// Calls the driver, in the context that the runtime gives every thread.
template <class... Parameters, class... Arguments>
cudaError_t forward(CUresult (*function)(Parameters...), Arguments... arguments) {
    bind_context();
    return report(function((Parameters)arguments...));
}

int attribute(CUdevice_attribute name, int device) {
    int value = 0;
    cuDeviceGetAttribute(&value, name, device);
    return value;
}

// Machine code for a GPU cannot run here. The kernel of torch.cuda._sleep has no effect to lose.
cudaError_t launch_compiled(const void *function) {
    std::string name;
    {
        std::lock_guard guard(lock);
        name = kernel_names.contains(function) ? kernel_names[function] : "?";
    }
    if (name.find("spin_kernel") != name.npos)
        return cudaSuccess;
    return report(stand_in_missing(("the compiled kernel " + name).c_str()));
}

} // namespace

extern "C" {

// ---- What nvcc's generated code calls ----

void **__cudaRegisterFatBinary(void *) { return new void *; }
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **handle) { delete handle; }
void __cudaRegisterVar() {}
char __cudaInitModule(void **) { return 1; }

void __cudaRegisterFunction(void **, const void *function, char *, const char *name) {
    std::lock_guard guard(lock);
    kernel_names[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void *stream) {
    next_launch = {grid, block, shared_bytes, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    std::tie(*grid, *block, *shared, *stream) =
        std::tie(next_launch.grid, next_launch.block, next_launch.shared_bytes, next_launch.stream);
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void *kernel) { return launch_compiled(kernel); }

cudaError_t cudaLaunchKernel(const void *function, dim3, dim3, void **, size_t, cudaStream_t) {
    return launch_compiled(function);
}

cudaError_t stand_in_launch_kernel(cudaStream_t stream, PythonKernel run, uint64_t number) {
    return forward(launch_python_kernel, stream, run, number);
}

// ---- Errors, versions and devices ----

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char *cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

const char *cudaGetErrorName(cudaError_t error) {
    const char *name;
    return cuGetErrorName(CUresult(error), &name) ? "unrecognized error code" : name;
}

cudaError_t cudaDriverGetVersion(int *version) { return report(cuDriverGetVersion(version)); }

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult *status) {
    return report(
        cuGetProcAddress(name, function, version, flags, (CUdriverProcAddressQueryResult *)status));
}

cudaError_t cudaGetDeviceCount(int *number) {
    CUresult result = cuInit(0);
    return report(result ? result : cuDeviceGetCount(number));
}

cudaError_t cudaGetDevice(int *device) {
    *device = peek_device();
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    CUcontext context;
    cuInit(0);
    if (CUresult result = cuDevicePrimaryCtxRetain(&context, device))
        return report(result);
    cuCtxSetCurrent(context);
    return forward(cuDevicePrimaryCtxRelease, device); // `forward` takes the runtime's reference
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr name, int device) {
    cuInit(0);
    return report(cuDeviceGetAttribute(value, CUdevice_attribute(name), device));
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    cuInit(0);
    *properties = {};
    cuDeviceTotalMem(&properties->totalGlobalMem, device);
    properties->uuid.bytes[0] = 1 + device;
#define SET(field, name) properties->field = attribute(CU_DEVICE_ATTRIBUTE_##name, device)
    SET(major, COMPUTE_CAPABILITY_MAJOR);
    SET(minor, COMPUTE_CAPABILITY_MINOR);
    SET(multiProcessorCount, MULTIPROCESSOR_COUNT);
    SET(warpSize, WARP_SIZE);
    SET(maxThreadsPerBlock, MAX_THREADS_PER_BLOCK);
    SET(maxThreadsPerMultiProcessor, MAX_THREADS_PER_MULTIPROCESSOR);
    SET(maxBlocksPerMultiProcessor, MAX_BLOCKS_PER_MULTIPROCESSOR);
    SET(maxGridSize[0], MAX_GRID_DIM_X);
    SET(maxGridSize[1], MAX_GRID_DIM_Y);
    SET(maxGridSize[2], MAX_GRID_DIM_Z);
    SET(sharedMemPerBlock, MAX_SHARED_MEMORY_PER_BLOCK);
    SET(sharedMemPerBlockOptin, MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
    SET(unifiedAddressing, UNIFIED_ADDRESSING);
    return report(cuDeviceGetName(properties->name, sizeof properties->name, device));
}

cudaError_t cudaDeviceCanAccessPeer(int *possible, int, int) {
    *possible = 0;
    return cudaSuccess;
}

// ---- Calls that differ from the driver's ----

cudaError_t cudaMalloc(void **address, size_t size) {
    *address = nullptr;
    return size ? forward(cuMemAlloc, address, size) : cudaSuccess;
}

cudaError_t cudaFree(void *address) {
    bind_context();
    return address ? forward(cuMemFree, address) : cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *attributes, const void *address) {
    std::lock_guard guard(lock);
    Range range = locate(uintptr_t(address), 1);
    *attributes = {};
    attributes->type = range.kind == Memory::device   ? cudaMemoryTypeDevice
                       : range.kind == Memory::pinned ? cudaMemoryTypeHost
                                                      : cudaMemoryTypeUnregistered;
    attributes->device = range.device;
    attributes->devicePointer = range.kind == Memory::pageable ? nullptr : (void *)address;
    attributes->hostPointer = range.kind == Memory::device ? nullptr : (void *)address;
    return cudaSuccess;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, cudaMemcpyKind) {
    return forward(cuMemcpy, target, source, size);
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
    return forward(cuMemcpyAsync, target, source, size, stream);
}

cudaError_t cudaMemcpyPeerAsync(void *target, int, const void *source, int, size_t size,
                                cudaStream_t stream) {
    return forward(cuMemcpyAsync, target, source, size, stream);
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return forward(cuEventCreate, event, 0); }
cudaError_t cudaStreamCreate(cudaStream_t *stream) { return forward(cuStreamCreate, stream, 0); }

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return forward(cuEventRecord, event, stream);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    cuInit(0);
    return report(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode));
}

// ---- Calls that take the same arguments as the driver's ----

#define SAME(runtime, driver, parameters, ...)                                                     \
    cudaError_t runtime parameters { return forward(driver __VA_OPT__(, ) __VA_ARGS__); }

// clang-format off
SAME(cudaDeviceSynchronize, cuCtxSynchronize, ())
SAME(cudaDeviceGetStreamPriorityRange, cuCtxGetStreamPriorityRange, (int *a, int *b), a, b)
SAME(cudaMemGetInfo, cuMemGetInfo, (size_t *a, size_t *b), a, b)
SAME(cudaHostAlloc, cuMemHostAlloc, (void **a, size_t b, unsigned c), a, b, c)
SAME(cudaFreeHost, cuMemFreeHost, (void *a), a)
SAME(cudaHostRegister, cuMemHostRegister, (void *a, size_t b, unsigned c), a, b, c)
SAME(cudaHostUnregister, cuMemHostUnregister, (void *a), a)
SAME(cudaHostGetDevicePointer, cuMemHostGetDevicePointer, (void **a, void *b, unsigned c), a, b, c)
SAME(cudaMemsetAsync, cuMemsetD8Async, (void *a, int b, size_t c, cudaStream_t d), a, b, c, d)
SAME(cudaStreamCreateWithFlags, cuStreamCreate, (cudaStream_t *a, unsigned b), a, b)
SAME(cudaStreamCreateWithPriority, cuStreamCreateWithPriority,
     (cudaStream_t *a, unsigned b, int c), a, b, c)
SAME(cudaStreamDestroy, cuStreamDestroy, (cudaStream_t a), a)
SAME(cudaStreamGetPriority, cuStreamGetPriority, (cudaStream_t a, int *b), a, b)
SAME(cudaStreamQuery, cuStreamQuery, (cudaStream_t a), a)
SAME(cudaStreamSynchronize, cuStreamSynchronize, (cudaStream_t a), a)
SAME(cudaStreamWaitEvent, cuStreamWaitEvent, (cudaStream_t a, cudaEvent_t b, unsigned c), a, b, c)
SAME(cudaLaunchHostFunc, cuLaunchHostFunc, (cudaStream_t a, cudaHostFn_t b, void *c), a, b, c)
SAME(cudaEventCreateWithFlags, cuEventCreate, (cudaEvent_t *a, unsigned b), a, b)
SAME(cudaEventDestroy, cuEventDestroy, (cudaEvent_t a), a)
SAME(cudaEventRecord, cuEventRecord, (cudaEvent_t a, cudaStream_t b), a, b)
SAME(cudaEventQuery, cuEventQuery, (cudaEvent_t a), a)
SAME(cudaEventSynchronize, cuEventSynchronize, (cudaEvent_t a), a)
SAME(cudaEventElapsedTime, cuEventElapsedTime, (float *a, cudaEvent_t b, cudaEvent_t c), a, b, c)
SAME(cudaStreamBeginCapture, cuStreamBeginCapture, (cudaStream_t a, cudaStreamCaptureMode b), a, b)
SAME(cudaStreamEndCapture, cuStreamEndCapture, (cudaStream_t a, cudaGraph_t *b), a, b)
SAME(cudaStreamIsCapturing, cuStreamIsCapturing, (cudaStream_t a, cudaStreamCaptureStatus *b), a, b)
SAME(cudaStreamGetCaptureInfo, cuStreamGetCaptureInfo,
     (cudaStream_t a, cudaStreamCaptureStatus *b, unsigned long long *c, cudaGraph_t *d,
      const cudaGraphNode_t **e, const cudaGraphEdgeData **f, size_t *g), a, b, c, d, e, f, g)
SAME(cudaGraphGetNodes, cuGraphGetNodes, (cudaGraph_t a, cudaGraphNode_t *b, size_t *c), a, b, c)
SAME(cudaGraphInstantiateWithFlags, cuGraphInstantiateWithFlags,
     (cudaGraphExec_t *a, cudaGraph_t b, unsigned long long c), a, b, c)
SAME(cudaGraphLaunch, cuGraphLaunch, (cudaGraphExec_t a, cudaStream_t b), a, b)
SAME(cudaGraphDestroy, cuGraphDestroy, (cudaGraph_t a), a)
SAME(cudaGraphExecDestroy, cuGraphExecDestroy, (cudaGraphExec_t a), a)
// clang-format on
}
