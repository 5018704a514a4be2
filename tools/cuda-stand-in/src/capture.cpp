// Graph capture, and the calls that it forbids. A graph replays its work in the order of capture.
#include "stand_in.h"

#include <unistd.h>

#include <utility>

using namespace stand_in;

struct CUgraph_st {
    std::vector<Task> tasks;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

auto &captures = *new std::vector<std::shared_ptr<Capture>>;
thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

void break_captures(CUresult error, const std::function<bool(const Capture &)> &forbids) {
    bool broken = false;
    for (auto &capture : captures)
        if (forbids(*capture))
            broken = capture->invalid = true;
    require(!broken, error);
}

CUstreamCaptureStatus status_of(const Stream &stream) {
    if (!stream.capture)
        return CU_STREAM_CAPTURE_STATUS_NONE;
    return stream.capture->invalid ? CU_STREAM_CAPTURE_STATUS_INVALIDATED
                                   : CU_STREAM_CAPTURE_STATUS_ACTIVE;
}

} // namespace

void stand_in::break_capture(Capture &capture, CUresult error) {
    capture.invalid = true;
    throw error;
}

// This is the rule that NVIDIA documents under cuThreadExchangeStreamCaptureMode.
void stand_in::check_unsafe_call() {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return;
    break_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, [](const Capture &capture) {
        if (capture.thread == gettid())
            return capture.mode != CU_STREAM_CAPTURE_MODE_RELAXED;
        return capture.mode == CU_STREAM_CAPTURE_MODE_GLOBAL &&
               thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
    });
}

// Waiting for a whole device includes its capturing streams, so no mode allows it.
void stand_in::check_device_wait(int device) {
    break_captures(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED,
                   [&](const Capture &capture) { return capture.streams[0]->device == device; });
}

void stand_in::check_legacy_stream(int device) {
    break_captures(CUDA_ERROR_STREAM_CAPTURE_IMPLICIT, [&](const Capture &capture) {
        return capture.streams[0]->device == device && capture.streams[0]->blocking;
    });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    return call(__func__, [&] {
        require(*mode <= CU_STREAM_CAPTURE_MODE_RELAXED);
        std::swap(*mode, thread_mode);
    });
}

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
    static uint64_t last_id;
    return call(__func__, [&] {
        auto stream = find_stream(handle);
        require(!stream->legacy, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
        require(!stream->capture, CUDA_ERROR_ILLEGAL_STATE);
        Capture capture{++last_id, mode, gettid(), false, {stream}, {}};
        captures.push_back(stream->capture = std::make_shared<Capture>(capture));
    });
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
    return call(__func__, [&] {
        auto stream = find_stream(handle);
        auto capture = stream->capture;
        *graph = nullptr;
        require(bool(capture), CUDA_ERROR_ILLEGAL_STATE);
        require(capture->streams[0] == stream, CUDA_ERROR_STREAM_CAPTURE_UNMATCHED);
        require(capture->thread == gettid() || capture->mode == CU_STREAM_CAPTURE_MODE_RELAXED,
                CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
        for (auto &member : std::exchange(capture->streams, {}))
            member->capture = nullptr;
        std::erase(captures, capture);
        require(!capture->invalid, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
        *graph = new CUgraph_st{std::move(capture->tasks)};
    });
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
    return call(__func__, [&] { *status = status_of(*find_stream(handle)); });
}

CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id,
                                CUgraph *graph, const CUgraphNode **, const CUgraphEdgeData **,
                                size_t *dependencies) {
    return call(__func__, [&] {
        auto stream = find_stream(handle);
        *status = status_of(*stream);
        if (id && stream->capture)
            *id = stream->capture->id;
        if (graph)
            *graph = nullptr;
        if (dependencies)
            *dependencies = 0;
    });
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *nodes, size_t *number) {
    return call(__func__, [&] {
        require(graph && !nodes);
        *number = graph->tasks.size();
    });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec *executable, CUgraph graph, unsigned long long) {
    return call(__func__, [&] {
        require(graph);
        *executable = new CUgraphExec_st{*graph};
    });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
    return call(__func__, [&] {
        require(executable);
        for (const Task &task : executable->tasks)
            enqueue(find_stream(handle), task);
    });
}

CUresult cuGraphDestroy(CUgraph graph) {
    return call(__func__, [&] { delete graph; });
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    return call(__func__, [&] { delete executable; });
}
