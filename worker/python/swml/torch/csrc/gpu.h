// A group's means to move values between GPUs and the host. It needs no CUDA headers.
#pragma once

#include <ATen/ATen.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <condition_variable>
#include <map>
#include <mutex>

namespace swml {

// The network waits only for a call's first chunk to come down, and the caller for the last to go
// up. A round size would often need an empty chunk behind it.
constexpr int64_t CHUNK_BYTES = (4 << 20) - 4096;

inline c10::impl::VirtualGuardImpl cuda() { return c10::impl::VirtualGuardImpl(at::kCUDA); }

inline void* c10_cuda() { return dlopen("libc10_cuda.so", RTLD_NOW | RTLD_NOLOAD); }

// Returns the stream's `cudaStream_t`.
inline void* native_handle(c10::Stream stream) {
    static const auto handle_of = reinterpret_cast<void* (*)(const c10::Stream*)>(
        dlsym(c10_cuda(), "_ZNK3c104cuda10CUDAStream6streamEv"));
    TORCH_CHECK(handle_of, "swml: this build of PyTorch does not give out its CUDA streams");
    return handle_of(&stream);
}

// PyTorch hands streams out of a pool for each priority, and programs use the lower ones.
inline c10::Stream new_stream(at::Device device) {
    constexpr int HIGHEST_PRIORITY = -3;
    return cuda().getNewStream(device, HIGHEST_PRIORITY);
}

// Whether a CUDA graph records the device's current stream.
inline bool is_capturing(at::Device device) {
    const c10::Stream stream = cuda().getStream(device);
#ifdef HAS_isStreamCapturing
    return cuda().isStreamCapturing(stream);
#else
    // This is the order in which the loader has resolved PyTorch's own calls.
    static void* const global = dlsym(RTLD_DEFAULT, "cudaStreamIsCapturing");
    static const auto ask = reinterpret_cast<int (*)(void*, int*)>(
        global ? global : dlsym(c10_cuda(), "cudaStreamIsCapturing"));
    const c10::DeviceGuard guard(device);
    int status = 0;
    // In doubt the call goes to NCCL, which is right either way.
    return !ask || ask(native_handle(stream), &status) != 0 || status != 0;
#endif
}

// Makes `stream` current on one of our threads. The thread stays on that device, since a return to
// device 0 could make a context there.
inline void use_stream(c10::Stream stream) {
    cuda().setDevice(stream.device());
    cuda().exchangeStream(stream);
}

inline void synchronize(c10::Stream stream) {
    c10::Event event(at::kCUDA);
    event.record(stream);
    event.synchronize();
}

// Streams for each device, and pinned buffers that are taken and given back in turn.
class Gpus {
public:
    struct Streams {
        c10::Stream down, up;
    };

    // It runs on the program's threads, one at a time.
    Streams prepare(at::Device device) {
        const c10::DeviceGuard guard(device);
        if (!pinned_.defined()) {
            const auto options = at::TensorOptions(at::kByte).pinned_memory(true);
            pinned_ = at::empty({BUFFERS, CHUNK_BYTES}, options);
        }
        auto known = streams_.find(device.index());
        if (known != streams_.end()) return known->second;
        const Streams made{new_stream(device), new_stream(device)};
        return streams_.emplace(device.index(), made).first->second;
    }

    // Waits for a buffer to be free.
    at::Tensor take_buffer(at::ScalarType dtype, int64_t count) {
        std::unique_lock lock(mutex_);
        has_room_.wait(lock, [&] { return taken_ - returned_ < BUFFERS; });
        return pinned_[taken_++ % BUFFERS].view(dtype).narrow(0, 0, count);
    }

    void return_oldest_buffer() {
        const std::lock_guard lock(mutex_);
        ++returned_;
        has_room_.notify_one();
    }

    // No buffer may be in use.
    void free_buffers() { pinned_.reset(); }

private:
    static constexpr int64_t BUFFERS = 8;

    std::map<c10::DeviceIndex, Streams> streams_;
    at::Tensor pinned_;
    std::mutex mutex_;
    std::condition_variable has_room_;
    int64_t taken_ = 0, returned_ = 0;
};

} // namespace swml
