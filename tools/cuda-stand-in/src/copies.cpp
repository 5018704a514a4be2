// Copies and fills. Their addresses are checked when they are queued, and again when they run.
#include "stand_in.h"

#include <algorithm>
#include <cstring>

using namespace stand_in;

namespace {

struct Copy {
    uintptr_t target, source;
    size_t size;
    Memory target_kind, source_kind;
    std::shared_ptr<std::string> early{}; // the source's bytes, if they were read during the call

    Copy(uintptr_t target, uintptr_t source, size_t size)
        : target(target), source(source), size(size), target_kind(locate(target, size).kind),
          source_kind(locate(source, size).kind) {
        require(target && source);
        count("copied_bytes", size);
        if (pageable())
            count("pageable_copies", 1);
    }

    bool pageable() const {
        return target_kind == Memory::pageable || source_kind == Memory::pageable;
    }

    bool registered() const { return locate(target, 1).registered || locate(source, 1).registered; }

    void read_source_now() {
        if (settings.move_bytes)
            early = std::make_shared<std::string>((const char *)source, size);
    }
};

void require_unchanged(uintptr_t address, size_t size, Memory kind) {
    if (kind == Memory::pageable || locate(address, size, CUDA_ERROR_ILLEGAL_ADDRESS).kind == kind)
        return;
    violation("memory at " + hex(address) + " was freed or unregistered before its copy ran");
    throw CUDA_ERROR_ILLEGAL_ADDRESS;
}

Point enqueue_copies(CUstream handle, std::vector<Copy> copies, Damage damage) {
    auto stream = find_stream(handle);
    if (!settings.move_bytes)
        return enqueue(stream, nullptr);
    return enqueue(stream, [copies = std::move(copies), damage]() mutable {
        require(damage != Damage::fault, CUDA_ERROR_ILLEGAL_ADDRESS);
        std::shuffle(copies.begin(), copies.end(), generator);
        for (const Copy &copy : copies) {
            require_unchanged(copy.target, copy.size, copy.target_kind);
            if (!copy.early)
                require_unchanged(copy.source, copy.size, copy.source_kind);
            memmove((void *)copy.target, copy.early ? copy.early->data() : (void *)copy.source,
                    copy.size);
        }
        if (damage == Damage::corrupt)
            ((char *)copies[0].target)[copies[0].size - 1]++;
    });
}

// As in CUDA, a pageable source is read during the call, and a copy to pageable memory, or from
// host to host, has ended when the call returns.
void copy_async(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream handle) {
    current_device();
    if (!size)
        return;
    Copy copy(target, source, size);
    bool blocks = copy.target_kind == Memory::pageable ||
                  (copy.target_kind != Memory::device && copy.source_kind != Memory::device);
    if (copy.source_kind == Memory::pageable && !blocks)
        copy.read_source_now();
    Point end = enqueue_copies(handle, {copy}, damage());
    if (blocks)
        wait(end);
}

void copy_batch(int since_version, CUdeviceptr *targets, CUdeviceptr *sources, size_t *sizes,
                size_t number, CUmemcpyAttributes *attributes, size_t *starts, size_t sets,
                CUstream handle) {
    if (settings.driver_version < since_version) {
        violation("this form of cuMemcpyBatchAsync does not exist in driver " +
                  std::to_string(settings.driver_version));
        throw CUDA_ERROR_NOT_SUPPORTED;
    }
    current_device();
    auto stream = find_stream(handle);
    if (stream->capture)
        break_capture(*stream->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    require(!stream->legacy && number && sets && sets <= number && attributes && starts);
    require(starts[0] == 0 && std::is_sorted(starts, starts + sets) && starts[sets - 1] < number);
    std::vector<Copy> copies;
    copies.reserve(number);
    for (size_t i = 0, set = 0; i < number; i++) {
        set += set + 1 < sets && starts[set + 1] == i;
        CUmemcpySrcAccessOrder order = attributes[set].srcAccessOrder;
        require(sizes[i] && order >= CU_MEMCPY_SRC_ACCESS_ORDER_STREAM &&
                order <= CU_MEMCPY_SRC_ACCESS_ORDER_ANY);
        require(attributes[set].flags <= CU_MEMCPY_FLAG_PREFER_OVERLAP_WITH_COMPUTE);
        Copy &copy = copies.emplace_back(targets[i], sources[i], sizes[i]);
        // "Any order" lets the driver read early or late. Early is the worse for device memory,
        // which earlier work may still write, and late is the worse for the host's.
        if (order == CU_MEMCPY_SRC_ACCESS_ORDER_DURING_API_CALL ||
            (order == CU_MEMCPY_SRC_ACCESS_ORDER_ANY && copy.source_kind == Memory::device))
            copy.read_source_now();
    }
    count("batched_copies", number);
    bool blocks = std::ranges::any_of(copies, &Copy::pageable);
    // Unlike a plain copy, a batch gives the host's addresses to the device as they are.
    bool faults = !settings.host_pointers && std::ranges::any_of(copies, &Copy::registered);
    Point end = enqueue_copies(handle, std::move(copies), faults ? Damage::fault : damage());
    if (blocks)
        wait(end);
}

} // namespace

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t size, CUstream handle) {
    return call(__func__, [&] { copy_async(target, source, size, handle); });
}

CUresult cuMemcpy(CUdeviceptr target, CUdeviceptr source, size_t size) {
    return call(__func__, [&] {
        check_unsafe_call();
        copy_async(target, source, size, nullptr);
        wait(enqueue(find_stream(nullptr), nullptr));
    });
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t size, CUstream handle) {
    return call(__func__, [&] {
        Memory kind = locate(target, size).kind;
        require(!size || kind != Memory::pageable);
        Task fill = [=] {
            require_unchanged(target, size, kind);
            memset((void *)target, value, size);
        };
        enqueue(find_stream(handle), settings.move_bytes ? fill : nullptr);
    });
}

CUresult cuMemcpyBatchAsync_v2(CUdeviceptr *targets, CUdeviceptr *sources, size_t *sizes,
                               size_t number, CUmemcpyAttributes *attributes, size_t *starts,
                               size_t sets, CUstream handle) {
    return call(__func__, [&] {
        copy_batch(13000, targets, sources, sizes, number, attributes, starts, sets, handle);
    });
}

// CUDA 12.8's form, which has one more argument.
#undef cuMemcpyBatchAsync
extern "C" CUresult cuMemcpyBatchAsync(CUdeviceptr *targets, CUdeviceptr *sources, size_t *sizes,
                                       size_t number, CUmemcpyAttributes *attributes,
                                       size_t *starts, size_t sets, size_t *failed_index,
                                       CUstream handle) {
    return call(__func__, [&] {
        if (failed_index)
            *failed_index = SIZE_MAX;
        copy_batch(12080, targets, sources, sizes, number, attributes, starts, sets, handle);
    });
}
