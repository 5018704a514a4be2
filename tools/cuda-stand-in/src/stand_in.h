// What the parts of the stand-in driver share. One lock guards all state, and `call` takes it.
#pragma once

#include <cuda.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <string_view>
#include <vector>

// These are null unless the program is Python.
extern "C" {
__attribute__((weak)) int Py_IsInitialized();
__attribute__((weak)) int PyGILState_Check();
__attribute__((weak)) void *PyEval_SaveThread();
__attribute__((weak)) void PyEval_RestoreThread(void *);
}

namespace stand_in {

// ---- calls.cpp: settings, counts, injected failures and violations ----

struct Settings {
    uint64_t seed = 0;
    int devices = 2;
    size_t memory_bytes = size_t{80} << 30;
    size_t page_table_bytes = 2 << 20; // on a device, for each GiB of registered memory
    int driver_version = 13000;
    bool host_pointers = true; // registered memory has the same addresses on the device
    bool move_bytes = true;
    bool hold = false;
};

extern std::mutex lock;
extern Settings settings;
extern std::mt19937_64 generator;
// Once the device has faulted, every call returns this error, as on a real GPU.
extern CUresult fault;
// CUDA does not work in a child that was forked after its parent had initialised it.
extern bool initialised, forked;

// Inside `call`, and inside work that runs on the device, errors are thrown as a CUresult.
inline void require(bool condition, CUresult error = CUDA_ERROR_INVALID_VALUE) {
    if (!condition)
        throw error;
}

// Runs the body of an API function under the lock, and counts it under `name`.
CUresult call(std::string_view name, const std::function<void()> &body);
void count(std::string_view name, uint64_t amount);

// What a test has asked to go wrong, later, with the work that the current call queues.
enum class Damage { none, corrupt, fault };
Damage damage();

// Records a mistake that a real driver would not report, or would report only sometimes.
void violation(const std::string &what);
std::string hex(uintptr_t address);

// ---- devices.cpp ----

// The device of the calling thread's context. Throws if the thread has none.
int current_device();
bool has_context(int device);
// For the runtime: the thread's device, or 0 if it has no context.
int peek_device();
// For the runtime: gives the thread a context if it has none.
void bind_context();

// ---- streams.cpp ----

struct Stream;
struct Capture;
using Task = std::function<void()>;

// A place in a stream, which is reached once `position` pieces of its work have run.
struct Point {
    std::shared_ptr<Stream> stream;
    uint64_t position = 0;
    bool reached() const;
};

struct Work {
    std::vector<Point> after;
    Task task;
};

struct Stream {
    int device = 0;
    int priority = 0;
    bool blocking = false; // whether it is ordered with the legacy default stream
    bool legacy = false;
    bool held = false;
    std::deque<Work> queue;
    uint64_t queued = 0, done = 0;
    uint64_t wanted = 0; // the host has asked about the work up to here
    std::shared_ptr<Capture> capture;
};

std::shared_ptr<Stream> find_stream(CUstream handle);
// Queues a task, or adds it to the graph that the stream is capturing.
Point enqueue(const std::shared_ptr<Stream> &stream, Task task, std::vector<Point> after = {});
// Whether the point is reached. If it is not, the device starts to work towards it.
bool poll(const Point &point);
void wait(const Point &point);
void wait_for_device(int device);
void wake_device();

// ---- capture.cpp ----

struct Capture {
    uint64_t id = 0;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
    int thread = 0;
    bool invalid = false;
    std::vector<std::shared_ptr<Stream>> streams; // the first one began it; empty once it has ended
    std::vector<Task> tasks;
};

// Invalidates the capture, and throws the error.
[[noreturn]] void break_capture(Capture &capture, CUresult error);
// Each of these breaks the captures that forbid the current call.
void check_unsafe_call();
void check_device_wait(int device);
void check_legacy_stream(int device);

// ---- memory.cpp ----

enum class Memory { pageable, pinned, device };

struct Range {
    uintptr_t begin = 0, end = 0;
    Memory kind = Memory::pageable;
    int device = 0;
    bool registered = false;   // pinned by cuMemHostRegister, and not by an allocation
    uintptr_t reservation = 0; // a copy may span the adjacent mappings of one reservation
    size_t page_tables = 0;    // what a registration takes on each device that can reach it
    bool portable = false;     // whether every device with a context can
};

// The allocation or registration that holds the first of these bytes, or else a pageable range.
// Throws `error` if the bytes run past its end, even into the next one, as an H100's driver does.
Range locate(uintptr_t address, size_t size, CUresult error = CUDA_ERROR_INVALID_VALUE);

// ---- kernels.cpp ----

// Runs the kernel with this number if `compute` is set, and returns whether it succeeded.
// `keep` says that a graph may run it again.
using PythonKernel = bool (*)(uint64_t number, bool compute, bool keep);
CUresult launch_python_kernel(CUstream handle, PythonKernel run, uint64_t number);

} // namespace stand_in

// Records that a program needed something that the stand-in lacks.
extern "C" int stand_in_missing(const char *what);
