// Streams, and the thread that plays the device.
//
// Work runs as late as CUDA allows: only once the host waits for it or asks about it. With seed 0
// the device then runs nothing but that work and what it depends on. With any other seed it picks
// each step at random from all the streams that could run.
#include "stand_in.h"

#include <condition_variable>
#include <map>
#include <thread>

using namespace stand_in;

namespace {

// A real stream does not queue without bound either.
constexpr uint64_t MAX_QUEUED = 4096;

auto &handles = *new std::map<CUstream, std::shared_ptr<Stream>>;
auto &legacy_streams = *new std::map<int, std::shared_ptr<Stream>>;
// The streams that have work, in the order in which they got it.
auto &busy = *new std::vector<std::shared_ptr<Stream>>;
auto &work_wanted = *new std::condition_variable_any;
auto &work_done = *new std::condition_variable_any;

const Point *first_obstacle(const Stream &stream) {
    for (const Point &point : stream.queue.front().after)
        if (!point.reached())
            return &point;
    return nullptr;
}

// The stream that must run next for `stream` to advance, or null if a test holds it.
std::shared_ptr<Stream> next_towards(std::shared_ptr<Stream> stream) {
    while (const Point *obstacle = first_obstacle(*stream))
        stream = obstacle->stream;
    return stream->held || settings.hold ? nullptr : stream;
}

std::shared_ptr<Stream> choose_stream() {
    std::shared_ptr<Stream> needed;
    for (auto &stream : busy)
        if (!needed && stream->wanted > stream->done)
            needed = next_towards(stream);
    if (!needed || !settings.seed)
        return needed;
    std::vector<std::shared_ptr<Stream>> ready;
    for (auto &stream : busy)
        if (!stream->held && !first_obstacle(*stream))
            ready.push_back(stream);
    return ready[generator() % ready.size()];
}

[[noreturn]] void run_device() {
    pthread_setname_np(pthread_self(), "cuda-stand-in");
    lock.lock();
    for (;;) {
        std::shared_ptr<Stream> stream;
        work_wanted.wait(lock, [&] { return bool(stream = choose_stream()); });
        try {
            if (Task &task = stream->queue.front().task; task && !fault)
                task();
        } catch (CUresult error) {
            fault = error;
        }
        stream->queue.pop_front();
        if (++stream->done == stream->queued)
            std::erase(busy, stream);
        if (stream->done <= stream->wanted)
            work_done.notify_all();
    }
}

Point end_of(const std::shared_ptr<Stream> &stream) { return {stream, stream->queued}; }

// The work of other streams that the legacy default stream's rules put before this one's next.
std::vector<Point> implicit_waits(const Stream &stream) {
    if (stream.legacy)
        check_legacy_stream(stream.device);
    std::vector<Point> points;
    for (auto &other : busy)
        if (other->device == stream.device &&
            ((stream.legacy && other->blocking) || (stream.blocking && other->legacy)))
            points.push_back(end_of(other));
    return points;
}

// What the host must see reached for a stream to count as idle.
std::vector<Point> pending_work(CUstream handle) {
    auto stream = find_stream(handle);
    if (stream->capture)
        break_capture(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    check_unsafe_call();
    auto points = stream->legacy ? implicit_waits(*stream) : std::vector<Point>{};
    points.push_back(end_of(stream));
    return points;
}

void create_stream(CUstream *handle, unsigned flags, int priority) {
    static uintptr_t last_handle = 0x51000000;
    auto stream = std::make_shared<Stream>();
    stream->device = current_device();
    stream->priority = priority;
    stream->blocking = !(flags & CU_STREAM_NON_BLOCKING);
    handles[ *handle = CUstream(last_handle += 16)] = stream;
}

} // namespace

bool Point::reached() const { return !stream || stream->done >= position; }

std::shared_ptr<Stream> stand_in::find_stream(CUstream handle) {
    if (handle && handle != CU_STREAM_LEGACY) {
        auto found = handles.find(handle);
        require(found != handles.end(), CUDA_ERROR_INVALID_HANDLE);
        return found->second;
    }
    auto &stream = legacy_streams[current_device()];
    if (!stream) {
        stream = std::make_shared<Stream>();
        stream->device = current_device();
        stream->legacy = true;
    }
    return stream;
}

Point stand_in::enqueue(const std::shared_ptr<Stream> &stream, Task task,
                        std::vector<Point> after) {
    if (stream->capture) {
        require(!stream->capture->invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        if (task)
            stream->capture->tasks.push_back(std::move(task));
        return {};
    }
    for (Point &point : implicit_waits(*stream))
        after.push_back(point);
    if (stream->queue.empty())
        busy.push_back(stream);
    stream->queue.push_back({std::move(after), std::move(task)});
    if (++stream->queued > MAX_QUEUED)
        poll({stream, stream->queued - MAX_QUEUED});
    return end_of(stream);
}

void stand_in::wake_device() { work_wanted.notify_one(); }

bool stand_in::poll(const Point &point) {
    static std::once_flag started;
    if (point.reached())
        return true;
    std::call_once(started, [] { std::thread(run_device).detach(); });
    point.stream->wanted = std::max(point.stream->wanted, point.position);
    wake_device();
    return false;
}

void stand_in::wait(const Point &point) {
    if (poll(point))
        return;
    // Kernels that are written in Python need the GIL, which some of torch's callers hold.
    bool has_gil = Py_IsInitialized && Py_IsInitialized() && PyGILState_Check();
    void *python = has_gil ? PyEval_SaveThread() : nullptr;
    work_done.wait(lock, [&] { return point.reached(); });
    if (python) {
        lock.unlock();
        PyEval_RestoreThread(python);
        lock.lock();
    }
    require(!fault, fault);
}

void stand_in::wait_for_device(int device) {
    std::vector<Point> ends;
    for (auto &stream : busy)
        if (stream->device == device)
            ends.push_back(end_of(stream));
    // The newest work goes first, as that is the order that a missing fence does not expect.
    while (!ends.empty()) {
        wait(ends.back());
        ends.pop_back();
    }
}

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    return call(__func__, [&] { create_stream(handle, flags, 0); });
}

CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int priority) {
    return call(__func__, [&] { create_stream(handle, flags, priority); });
}

CUresult cuStreamDestroy(CUstream handle) {
    return call(__func__, [&] { require(handles.erase(handle), CUDA_ERROR_INVALID_HANDLE); });
}

CUresult cuStreamGetPriority(CUstream handle, int *priority) {
    return call(__func__, [&] { *priority = find_stream(handle)->priority; });
}

CUresult cuStreamQuery(CUstream handle) {
    return call(__func__, [&] {
        for (Point &point : pending_work(handle))
            require(poll(point), CUDA_ERROR_NOT_READY);
    });
}

CUresult cuStreamSynchronize(CUstream handle) {
    return call(__func__, [&] {
        for (Point &point : pending_work(handle))
            wait(point);
    });
}

CUresult cuCtxSynchronize() {
    return call(__func__, [&] {
        check_device_wait(current_device());
        wait_for_device(current_device());
    });
}

CUresult cuLaunchHostFunc(CUstream handle, CUhostFn function, void *data) {
    return call(__func__, [&] {
        enqueue(find_stream(handle), [=] {
            lock.unlock();
            function(data);
            lock.lock();
        });
    });
}

extern "C" CUresult stand_in_hold(CUstream handle, bool held) {
    return call(__func__, [&] {
        find_stream(handle)->held = held;
        wake_device();
    });
}
