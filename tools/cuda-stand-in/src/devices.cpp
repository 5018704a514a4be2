// Devices, their primary contexts, and the driver's version, symbols and error names.
#include "stand_in.h"

#include <dlfcn.h>

#include <cstdio>
#include <cstring>
#include <map>
#include <utility>

using namespace stand_in;

struct CUctx_st {
    int references;
};

namespace {

constexpr int MAX_DEVICES = 8, MAX_DEPTH = 32;
CUctx_st contexts[MAX_DEVICES];
// The thread's stack of contexts. It has no destructor, so it is still usable at exit.
thread_local CUcontext stack[MAX_DEPTH];
thread_local int depth;

CUctx_st &primary(CUdevice device) {
    require(device >= 0 && device < std::min(settings.devices, MAX_DEVICES),
            CUDA_ERROR_INVALID_DEVICE);
    return contexts[device];
}

void push(CUcontext context) {
    require(context >= contexts && context < contexts + MAX_DEVICES && depth < MAX_DEPTH,
            CUDA_ERROR_INVALID_CONTEXT);
    stack[depth++] = context;
}

// These are an H100's. Every other attribute is 1, which for a capability means that it is there.
int attribute_value(CUdevice_attribute attribute) {
    static const auto &values = *new std::map<CUdevice_attribute, int>{
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, 9},
        {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, 0},
        {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
        {CU_DEVICE_ATTRIBUTE_WARP_SIZE, 32},
        {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK, 1024},
        {CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR, 2048},
        {CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR, 32},
        {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X, INT32_MAX},
        {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y, 65535},
        {CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z, 65535},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK, 48 << 10},
        {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 227 << 10},
        {CU_DEVICE_ATTRIBUTE_INTEGRATED, 0},
        {CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS, 0},
        {CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, 0},
    };
    if (attribute == CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM)
        return settings.host_pointers;
    auto found = values.find(attribute);
    return found == values.end() ? 1 : found->second;
}

} // namespace

int stand_in::current_device() {
    require(depth && stack[depth - 1]->references, CUDA_ERROR_INVALID_CONTEXT);
    return peek_device();
}

bool stand_in::has_context(int device) { return contexts[device].references; }

int stand_in::peek_device() { return depth ? stack[depth - 1] - contexts : 0; }

void stand_in::bind_context() {
    static bool retained[MAX_DEVICES];
    std::lock_guard guard(lock);
    initialised = true;
    if (!depth)
        push(contexts);
    if (!std::exchange(retained[peek_device()], true))
        stack[depth - 1]->references++;
}

CUresult cuInit(unsigned flags) {
    return call(__func__, [&] {
        require(flags == 0);
        require(settings.devices, CUDA_ERROR_NO_DEVICE);
        initialised = true;
    });
}

CUresult cuDriverGetVersion(int *version) {
    *version = settings.driver_version;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int *number) {
    return call(__func__, [&] { *number = settings.devices; });
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    return call(__func__, [&] { *device = &primary(ordinal) - contexts; });
}

CUresult cuDeviceGetName(char *name, int size, CUdevice device) {
    return call(__func__, [&] {
        primary(device);
        snprintf(name, size, "CUDA stand-in");
    });
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice) {
    return call(__func__, [&] { *bytes = settings.memory_bytes; });
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    return call(__func__, [&] {
        primary(device);
        *value = attribute_value(attribute);
    });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    return call(__func__, [&] { (*context = &primary(device))->references++; });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
    return call(__func__, [&] {
        require(primary(device).references, CUDA_ERROR_INVALID_CONTEXT);
        primary(device).references--;
    });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    std::lock_guard guard(lock); // not `call`, since torch asks this before every other call
    *flags = 0;
    *active = device >= 0 && device < MAX_DEVICES && contexts[device].references;
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    return call(__func__, [&] { push(context); });
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    return call(__func__, [&] {
        require(depth, CUDA_ERROR_INVALID_CONTEXT);
        depth--;
        if (context)
            *context = stack[depth];
    });
}

CUresult cuCtxSetCurrent(CUcontext context) {
    return call(__func__, [&] {
        depth -= depth > 0;
        if (context)
            push(context);
    });
}

CUresult cuCtxGetCurrent(CUcontext *context) {
    return call(__func__, [&] { *context = depth ? stack[depth - 1] : nullptr; });
}

CUresult cuCtxGetDevice(CUdevice *device) {
    return call(__func__, [&] { *device = current_device(); });
}

CUresult cuCtxGetStreamPriorityRange(int *least, int *greatest) {
    return call(__func__, [&] {
        current_device();
        if (least)
            *least = 0;
        if (greatest)
            *greatest = -5;
    });
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    switch (error) {
#define ERROR_NAME(code)                                                                           \
    case code:                                                                                     \
        *name = #code;                                                                             \
        return CUDA_SUCCESS;
#include "error_names.h" // build.sh makes it from cuda.h
    }
    *name = nullptr;
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }

CUresult cuLogsRegisterCallback(CUlogsCallback, void *, CUlogsCallbackHandle *) {
    return CUDA_ERROR_NOT_SUPPORTED; // torch asks, and does without
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult *status) {
    static void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    bool batch = !strcmp(name, "cuMemcpyBatchAsync");
    *function = nullptr;
    if (batch && std::min(version, settings.driver_version) >= 12080)
        *function = dlsym(self, version < 13000 ? "cuMemcpyBatchAsync" : "cuMemcpyBatchAsync_v2");
    for (const char *suffix : {"", "_v2", "_v3", "_v4"})
        if (!batch && !*function)
            *function = dlsym(self, (std::string(name) + suffix).c_str());
    if (status)
        *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
