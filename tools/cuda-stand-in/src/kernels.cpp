// Kernels. PTX is compiled for the host when its module is loaded, and runs one thread at a time.
// Torch's and Triton's kernels are Python functions, which are queued like any other work.
#include "kernel_abi.h"
#include "stand_in.h"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <numeric>

using namespace stand_in;

struct CUmod_st {
    void *library;
    int device;
    bool loaded = true;
};

struct CUfunc_st {
    CUmodule module;
    const ptx_kernel *kernel;
};

namespace {

using Dimensions = std::array<uint32_t, 3>;

// The state of the kernel that is running. Only the device's thread uses it.
Range recent[2]; // the ranges of its last read and its last write
uintptr_t last_written;

int check_access(uint64_t address, unsigned size, int write) {
    if (address % size)
        return CUDA_ERROR_MISALIGNED_ADDRESS;
    Range &range = recent[write];
    if (address < range.begin || address + size > range.end) {
        range = locate(address, 1);
        if (address + size > range.end) {
            violation("a kernel touched " + hex(address) +
                      ", which is not device or pinned memory");
            return CUDA_ERROR_ILLEGAL_ADDRESS;
        }
    }
    if (write)
        last_written = address;
    return 0;
}

size_t volume(Dimensions size) { return size_t{size[0]} * size[1] * size[2]; }

void set_position(uint32_t *position, uint32_t *extent, size_t index, Dimensions size) {
    for (int axis = 0; axis < 3; index /= size[axis++]) {
        position[axis] = index % size[axis];
        extent[axis] = size[axis];
    }
}

void run_grid(const ptx_kernel &kernel, Dimensions grid, Dimensions block,
              std::vector<std::string> values) {
    std::vector<void *> parameters;
    for (std::string &value : values)
        parameters.push_back(value.data());
    std::vector<size_t> order(volume(grid));
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), generator);
    recent[0] = recent[1] = {};
    last_written = 0;
    ptx_thread thread{};
    thread.check = check_access;
    for (size_t block_index : order) {
        set_position(thread.ctaid, thread.nctaid, block_index, grid);
        for (size_t thread_index = 0; thread_index < volume(block); thread_index++) {
            set_position(thread.tid, thread.ntid, thread_index, block);
            int error = kernel.run(&thread, parameters.data());
            require(!error, CUresult(error));
        }
    }
}

// Compiled modules are kept beside this library, each under a hash of its text.
void *compile(std::string_view text) {
    Dl_info self;
    dladdr((void *)compile, &self);
    std::string folder = std::filesystem::path(self.dli_fname).parent_path();
    std::string path = folder + "/ptx-" + hex(std::hash<std::string_view>{}(text)) + ".so";
    if (access(path.c_str(), R_OK) != 0) {
        std::string command = "'" + folder + "/python' -I '" + folder + "/ptx.py' '" + path + "'";
        FILE *compiler = popen(command.c_str(), "we");
        require(compiler, CUDA_ERROR_JIT_COMPILER_NOT_FOUND);
        fwrite(text.data(), 1, text.size(), compiler);
        pclose(compiler);
    }
    void *library = dlopen(path.c_str(), RTLD_NOW);
    require(library, CUDA_ERROR_INVALID_PTX);
    return library;
}

} // namespace

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    return call(__func__, [&] {
        int device = current_device();
        check_unsafe_call();
        *module = new CUmod_st{compile((const char *)image), device};
    });
}

// The module's memory is kept, so that a later use of it is an error and not a crash.
CUresult cuModuleUnload(CUmodule module) {
    return call(__func__, [&] {
        require(module && module->loaded, CUDA_ERROR_INVALID_HANDLE);
        current_device();
        check_unsafe_call();
        module->loaded = false;
    });
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return call(__func__, [&] {
        require(module && module->loaded, CUDA_ERROR_INVALID_HANDLE);
        void *kernel = dlsym(module->library, (std::string("ptx_") + name).c_str());
        require(kernel, CUDA_ERROR_NOT_FOUND);
        *function = new CUfunc_st{module, (const ptx_kernel *)kernel};
    });
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned,
                        CUstream handle, void **parameters, void **extra) {
    return call(__func__, [&] {
        auto stream = find_stream(handle);
        require(function && function->module->loaded &&
                    function->module->device == current_device() &&
                    stream->device == current_device(),
                CUDA_ERROR_INVALID_HANDLE);
        const ptx_kernel *kernel = function->kernel;
        Dimensions grid{grid_x, grid_y, grid_z}, block{block_x, block_y, block_z};
        require(volume(grid) && grid_x <= INT32_MAX && grid_y <= 65535 && grid_z <= 65535);
        require(volume(block) && volume(block) <= kernel->max_threads && block_z <= 64);
        require(!extra, CUDA_ERROR_NOT_SUPPORTED);
        std::vector<std::string> values;
        for (const unsigned *size = kernel->parameter_sizes; *size; size++) {
            require(parameters);
            values.emplace_back((const char *)parameters[values.size()], *size);
        }
        Task run = [=, damage = damage()] {
            if (!function->module->loaded)
                violation("a module was unloaded before its kernel ran");
            require(function->module->loaded && damage != Damage::fault, CUDA_ERROR_LAUNCH_FAILED);
            run_grid(*kernel, grid, block, values);
            if (damage == Damage::corrupt && last_written)
                ++*(char *)last_written;
        };
        enqueue(stream, settings.move_bytes ? run : nullptr);
    });
}

CUresult stand_in::launch_python_kernel(CUstream handle, PythonKernel run, uint64_t number) {
    return call("python_kernels", [&] {
        auto stream = find_stream(handle);
        enqueue(stream, [=, compute = settings.move_bytes, keep = bool(stream->capture)] {
            if (!Py_IsInitialized())
                return; // the process is ending
            lock.unlock();
            bool succeeded = run(number, compute, keep);
            lock.lock();
            if (!succeeded)
                violation("a kernel of torch or Triton failed");
            require(succeeded, CUDA_ERROR_LAUNCH_FAILED);
        });
    });
}
