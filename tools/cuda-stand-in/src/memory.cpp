// Device memory, pinned memory and registrations. Device memory is anonymous host memory.
#include "stand_in.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <map>

using namespace stand_in;

namespace {

constexpr size_t GRANULARITY = 2 << 20, PAGE = 4096;

auto &ranges = *new std::map<uintptr_t, Range>;    // by their first address
auto &reserved = *new std::map<uintptr_t, size_t>; // address ranges for cuMemMap
// The handles of cuMemCreate, each with whether it has been mapped.
auto &physical = *new std::map<CUmemGenericAllocationHandle, bool>;
std::atomic<int> registrations;

// The first range that ends after `address`.
auto first_after(uintptr_t address) {
    auto next = ranges.upper_bound(address);
    return next != ranges.begin() && std::prev(next)->second.end > address ? std::prev(next) : next;
}

bool overlaps(uintptr_t address, size_t size) {
    auto found = first_after(address);
    return found != ranges.end() && found->first < address + size;
}

// The page tables of registered memory grow by whole granules.
size_t free_bytes(int device = current_device()) {
    size_t used = 0, tables = 0;
    for (auto &[begin, range] : ranges) {
        if (range.kind == Memory::device && range.device == device)
            used += range.end - begin;
        if (range.device == device || (range.portable && has_context(device)))
            tables += range.page_tables;
    }
    used += (tables + GRANULARITY - 1) & -GRANULARITY;
    return settings.memory_bytes - std::min(used, settings.memory_bytes);
}

void unmap(uintptr_t address, size_t size) { syscall(SYS_munmap, address, size); }

uintptr_t map(uintptr_t address, size_t size, int protection) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0);
    void *result = mmap((void *)address, size, protection, flags, -1, 0);
    require(result != MAP_FAILED, CUDA_ERROR_OUT_OF_MEMORY);
    return uintptr_t(result);
}

uintptr_t map_aligned(size_t size, int protection) {
    size = (size + PAGE - 1) & -PAGE;
    uintptr_t mapped = map(0, size + GRANULARITY, protection);
    uintptr_t aligned = (mapped + GRANULARITY - 1) & -GRANULARITY;
    unmap(mapped, aligned - mapped);
    unmap(aligned + size, mapped + GRANULARITY - aligned);
    return aligned;
}

uintptr_t allocate(size_t size, Memory kind) {
    int device = current_device();
    check_unsafe_call();
    require(size);
    require(kind != Memory::device || size <= free_bytes(), CUDA_ERROR_OUT_OF_MEMORY);
    uintptr_t begin = map_aligned(size, PROT_READ | PROT_WRITE);
    ranges[begin] = {begin, begin + size, kind, device};
    return begin;
}

// Freeing waits for the device, which torch's allocator relies on.
void release(uintptr_t address, Memory kind) {
    check_unsafe_call();
    wait_for_device(current_device());
    auto found = ranges.find(address);
    require(found != ranges.end());
    Range range = found->second;
    require(range.kind == kind && !range.registered && !range.reservation);
    unmap(address, range.end - address);
    ranges.erase(found);
}

} // namespace

Range stand_in::locate(uintptr_t address, size_t size, CUresult error) {
    auto found = first_after(address);
    if (found == ranges.end() || found->first > address)
        return {};
    Range range = found->second;
    while (range.reservation && range.end < address + size && ++found != ranges.end() &&
           found->first == range.end && found->second.reservation == range.reservation)
        range.end = found->second.end;
    require(address + size <= range.end, error);
    return range;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t size) {
    return call(__func__, [&] { *address = allocate(size, Memory::device); });
}

CUresult cuMemFree(CUdeviceptr address) {
    return call(__func__, [&] { release(address, Memory::device); });
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned) {
    return call(__func__, [&] { *address = (void *)allocate(size, Memory::pinned); });
}

CUresult cuMemFreeHost(void *address) {
    return call(__func__, [&] { release(uintptr_t(address), Memory::pinned); });
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    return call(__func__, [&] {
        *free = free_bytes();
        *total = settings.memory_bytes;
    });
}

CUresult cuMemHostRegister(void *address, size_t size, unsigned flags) {
    return call(__func__, [&] {
        uintptr_t begin = uintptr_t(address), page = begin & -PAGE;
        int device = current_device();
        check_unsafe_call();
        require(size && msync((void *)page, begin + size - page, MS_ASYNC) == 0); // it is mapped
        require(!overlaps(begin, size), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
        size_t tables = size / PAGE * settings.page_table_bytes / ((1 << 30) / PAGE);
        require(tables <= free_bytes(), CUDA_ERROR_OUT_OF_MEMORY);
        bool portable = flags & CU_MEMHOSTREGISTER_PORTABLE;
        ranges[begin] = {begin, begin + size, Memory::pinned, device, true, 0, tables, portable};
        registrations++;
        count("registered_bytes", size);
    });
}

// CUDA does not promise that this waits for copies, so it does not, and those copies fault.
CUresult cuMemHostUnregister(void *address) {
    return call(__func__, [&] {
        current_device();
        check_unsafe_call();
        auto found = ranges.find(uintptr_t(address));
        require(found != ranges.end() && found->second.registered,
                CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED);
        ranges.erase(found);
        registrations--;
    });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *result, void *address, unsigned flags) {
    return call(__func__, [&] {
        current_device();
        require(!flags && locate(uintptr_t(address), 1).kind == Memory::pinned);
        *result = CUdeviceptr(address);
    });
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *,
                                       CUmemAllocationGranularity_flags) {
    return call(__func__, [&] { *granularity = GRANULARITY; });
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t size, size_t, CUdeviceptr,
                             unsigned long long) {
    return call(__func__, [&] {
        require(size && size % GRANULARITY == 0);
        reserved[ *address = map_aligned(size, PROT_NONE)] = size;
    });
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t size) {
    return call(__func__, [&] {
        require(!overlaps(address, size) && reserved.erase(address));
        unmap(address, size);
    });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *,
                     unsigned long long) {
    static CUmemGenericAllocationHandle last_handle;
    return call(__func__, [&] {
        require(size && size % GRANULARITY == 0);
        require(size <= free_bytes(), CUDA_ERROR_OUT_OF_MEMORY);
        physical[ *handle = ++last_handle] = false;
    });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    return call(__func__, [&] { require(physical.erase(handle)); });
}

CUresult cuMemMap(CUdeviceptr address, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long) {
    return call(__func__, [&] {
        auto next = reserved.upper_bound(address);
        require(next != reserved.begin() && !offset && physical.contains(handle));
        auto [reservation, reserved_size] = *std::prev(next);
        require(address + size <= reservation + reserved_size && !overlaps(address, size));
        if (physical[handle])
            violation("mapping one allocation twice is not implemented");
        physical[handle] = true;
        map(address, size, PROT_READ | PROT_WRITE);
        ranges[address] = {address,          address + size, Memory::device,
                           current_device(), false,          reservation};
    });
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t size, const CUmemAccessDesc *, size_t) {
    return call(__func__, [&] { require(locate(address, size).reservation); });
}

CUresult cuMemUnmap(CUdeviceptr address, size_t size) {
    return call(__func__, [&] {
        require(locate(address, size).reservation);
        map(address, size, PROT_NONE);
        ranges.erase(ranges.lower_bound(address), ranges.lower_bound(address + size));
    });
}

// As much of NVML as it takes to learn a device's free memory, which needs no context.
extern "C" {
int nvmlInit_v2() { return 0; }

int nvmlShutdown() { return 0; }

int nvmlDeviceGetHandleByUUID(const char *uuid, uintptr_t *handle) {
    constexpr int NOT_FOUND = 6;
    return sscanf(uuid, "GPU-%2lx", handle) == 1 ? 0 : NOT_FOUND; // the device's number plus one
}

int nvmlDeviceGetMemoryInfo(uintptr_t handle, uint64_t total_free_used[3]) {
    std::lock_guard guard(lock);
    total_free_used[0] = settings.memory_bytes;
    total_free_used[1] = free_bytes(int(handle) - 1);
    total_free_used[2] = total_free_used[0] - total_free_used[1];
    return 0;
}
}

// This replaces the C library's munmap, since the library is preloaded.
extern "C" int munmap(void *address, size_t size) noexcept {
    // A Python process that is ending may unmap what it likes, since it maps nothing after that.
    if (registrations && !forked && !(Py_IsInitialized && !Py_IsInitialized())) {
        std::lock_guard guard(lock);
        uintptr_t begin = uintptr_t(address);
        auto found = first_after(begin);
        while (found != ranges.end() && found->first < begin + size) {
            if (!found->second.registered) {
                ++found;
                continue;
            }
            violation("memory at " + hex(found->first) + " was unmapped while it was registered");
            found = ranges.erase(found);
            registrations--;
        }
    }
    return syscall(SYS_munmap, address, size);
}
