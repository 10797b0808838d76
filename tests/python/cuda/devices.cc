// Devices and their contexts, and what PyTorch asks about the runtime and the driver.
#include <array>
#include <atomic>
#include <utility>

#include "standin.h"

namespace {
constexpr int VERSION = 13020;
constexpr size_t MEMORY = size_t{16} << 30;

thread_local int device_of_thread = 0;
thread_local Status last_error = SUCCESS;
std::array<std::atomic<bool>, DEVICES> has_context;

// CUDA 13's layout, with names for the fields that PyTorch needs.
struct Properties {
    std::array<char, 288> name{"Stand-in"};
    size_t memory = MEMORY;
    std::array<int, 3> unused1{};
    int warp_size = 32;
    std::array<int, 12> unused2{};
    int major = 9;
    std::array<int, 5> unused3{};
    int multiprocessors = 1;
    std::array<int, 54> unused4{};
    int threads_per_multiprocessor = 2048;
    std::array<int, 100> unused5{};
};
static_assert(sizeof(Properties) == 1008);

template <typename T>
Status answer(T *out, T value) {
    *out = value;
    return SUCCESS;
}

Status do_nothing() { return SUCCESS; }
}  // namespace

int make_context() {
    if (!has_context.at(device_of_thread).exchange(true))
        note("context " + std::to_string(device_of_thread));
    return device_of_thread;
}

extern "C" {
Status cudaGetDeviceCount(int *count) { return answer(count, DEVICES); }
Status cudaGetDevice(int *device) { return answer(device, device_of_thread); }
Status cudaDriverGetVersion(int *version) { return answer(version, VERSION); }
Status cudaGetDeviceProperties(Properties *properties, int) { return answer(properties, {}); }
Status cudaDeviceGetAttribute(int *value, int, int) { return answer(value, 0); }
Status cudaDeviceCanAccessPeer(int *can, int, int) { return answer(can, 0); }
Status cudaMemGetInfo(size_t *free, size_t *total) { return answer(free, *total = MEMORY); }

Status cudaSetDevice(int device) {
    if (device < 0 || device >= DEVICES)
        return INVALID_DEVICE;
    device_of_thread = device;
    make_context();
    return SUCCESS;
}

Status cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    return answer<int>(is_active, has_context.at(device));
}

// Every launch of a real kernel fails. Code that launches one with <<<>>> begins with the first.
Status push_configuration() asm("__cudaPushCallConfiguration");
Status push_configuration() { return last_error = NO_KERNEL; }
Status cudaLaunchKernel() { return last_error = NO_KERNEL; }
Status cudaGetLastError() { return std::exchange(last_error, SUCCESS); }

// PyTorch demands many functions of the driver that it never calls here.
Status cudaGetDriverEntryPointByVersion(const char *, Status (**function)(), unsigned, uint64_t,
                                        int *found) {
    *function = do_nothing;
    return answer(found, 0);
}
}
