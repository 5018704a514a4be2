// Events, which are the only way in which one non-blocking stream is ordered after another.
#include "stand_in.h"

#include <map>

using namespace stand_in;

namespace {

using Clock = std::chrono::steady_clock;

struct Event {
    int device;
    bool timed;
    Point point{};
    std::shared_ptr<Capture> capture{}; // set if it was last recorded during a capture
    std::shared_ptr<Clock::time_point> time{};
};

auto &events = *new std::map<CUevent, Event>;

Event &find_event(CUevent handle) {
    auto found = events.find(handle);
    require(found != events.end(), CUDA_ERROR_INVALID_HANDLE);
    return found->second;
}

Point point_for_host(CUevent handle) {
    Event &event = find_event(handle);
    if (event.capture)
        break_capture(*event.capture, CUDA_ERROR_CAPTURED_EVENT);
    check_unsafe_call();
    return event.point;
}

void join_capture(const std::shared_ptr<Stream> &stream, const std::shared_ptr<Capture> &capture) {
    require(!capture->streams.empty());
    if (stream->legacy)
        break_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
    if (stream->capture && stream->capture != capture)
        break_capture(*capture, CUDA_ERROR_STREAM_CAPTURE_MERGE);
    if (!stream->capture)
        capture->streams.push_back(stream);
    stream->capture = capture;
}

} // namespace

CUresult cuEventCreate(CUevent *handle, unsigned flags) {
    static uintptr_t last_handle = 0xe1000000;
    return call(__func__, [&] {
        Event event{current_device(), !(flags & CU_EVENT_DISABLE_TIMING)};
        events.emplace(*handle = CUevent(last_handle += 16), event);
    });
}

CUresult cuEventDestroy(CUevent handle) {
    return call(__func__, [&] { require(events.erase(handle), CUDA_ERROR_INVALID_HANDLE); });
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
    return call(__func__, [&] {
        Event &event = find_event(handle);
        auto stream = find_stream(stream_handle);
        require(event.device == stream->device, CUDA_ERROR_INVALID_HANDLE);
        auto time = std::make_shared<Clock::time_point>();
        event.point = enqueue(stream, [=] { *time = Clock::now(); });
        event.capture = stream->capture;
        event.time = time;
    });
}

CUresult cuEventQuery(CUevent handle) {
    return call(__func__, [&] { require(poll(point_for_host(handle)), CUDA_ERROR_NOT_READY); });
}

CUresult cuEventSynchronize(CUevent handle) {
    return call(__func__, [&] { wait(point_for_host(handle)); });
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start_handle, CUevent end_handle) {
    return call(__func__, [&] {
        Event &start = find_event(start_handle), &end = find_event(end_handle);
        require(start.timed && end.timed && start.time && end.time, CUDA_ERROR_INVALID_HANDLE);
        require(poll(start.point) && poll(end.point), CUDA_ERROR_NOT_READY);
        *milliseconds = std::chrono::duration<float, std::milli>(*end.time - *start.time).count();
    });
}

CUresult cuStreamWaitEvent(CUstream stream_handle, CUevent handle, unsigned) {
    return call(__func__, [&] {
        Event &event = find_event(handle);
        auto stream = find_stream(stream_handle);
        if (event.capture)
            return join_capture(stream, event.capture);
        if (stream->capture && !event.point.reached())
            break_capture(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_ISOLATION);
        enqueue(stream, nullptr, {event.point});
    });
}
