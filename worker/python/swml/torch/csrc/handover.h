// Passes a call from a CUDA stream to the worker and back, through pinned memory.
//
//   stream:  copies down, sets `is_down` ─┐            ┌─ waits for `is_done`, copies up
//   job:                                  └─ the call ─┘
//
// The caller puts all of the stream's steps into it at once, and does not wait. Our threads make no
// CUDA call, since that could wait behind the stream that waits for them.
#pragma once

#include <atomic>
#include <cstring>
#include <memory>
#include <mutex>

#include "sharded.h"
#include "staging.h"

namespace swml {

// The driver's calls by which a stream sets a word of host memory, or waits for one.
class StreamWords {
public:
    static const StreamWords& get() {
        static const StreamWords words;
        return words;
    }

    bool are_supported() const { return map_ && write_ && wait_; }
    void set(c10::Stream stream, void* word) const { enqueue(write_, stream, word); }
    void wait_for(c10::Stream stream, void* word) const { enqueue(wait_, stream, word); }

private:
    using Map = int (*)(uint64_t* on_device, void* on_host, unsigned flags);
    using Step = int (*)(void* stream, uint64_t word, uint32_t value, unsigned flags);

    void enqueue(Step step, c10::Stream stream, void* word) const {
        uint64_t on_device = 0;
        int status = map_(&on_device, word, 0);
        if (status == 0) status = step(native_handle(stream), on_device, 1, 0);
        TORCH_CHECK(status == 0, "swml: a stream's memory operation has failed with CUDA's error ",
                    status);
    }

    template <typename Function> Function find(const char* name) const {
        return driver_ ? reinterpret_cast<Function>(dlsym(driver_, name)) : nullptr;
    }

    void* driver_ = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    Map map_ = find<Map>("cuMemHostGetDevicePointer_v2");
    Step write_ = find<Step>("cuStreamWriteValue32_v2");
    Step wait_ = find<Step>("cuStreamWaitValue32_v2");
};

// The first failure among a job's calls, which no caller waits for.
class Failure {
public:
    void keep(const std::exception_ptr& failure) noexcept {
        const std::lock_guard lock(mutex_);
        if (first_) return;
        try {
            std::rethrow_exception(first_ = failure);
        } catch (const std::exception& cause) {
            LOG(ERROR) << "swml: a call on CUDA tensors has failed, and its results are NaN: "
                       << cause.what();
        }
    }

    std::exception_ptr get() const {
        const std::lock_guard lock(mutex_);
        return first_;
    }

    void raise() const {
        if (const auto failure = get()) std::rethrow_exception(failure);
    }

private:
    mutable std::mutex mutex_;
    std::exception_ptr first_;
};

// The job's side. Its maker keeps the memory until the stream is done with it.
class Handover final : public Staging {
public:
    struct Words {
        std::atomic<uint32_t> is_down = 0, is_done = 0;
    };

    Handover(Words& words, Request request, size_t output_bytes, std::shared_ptr<Failure> failure)
        : words_(words), request_(request), output_bytes_(output_bytes),
          failure_(std::move(failure)) {}

    bool is_input_ready() const override { return words_.is_down != 0; }
    Request fetch(int64_t, const at::Tensor&) override { return request_; }

    void end(const std::exception_ptr& failure) noexcept override {
        if (failure) {
            // The stream must go on, and these bits are NaN in the usual types of floats.
            std::memset(request_.output, 0xff, output_bytes_);
            failure_->keep(failure);
        }
        words_.is_done = 1;
    }

private:
    Words& words_;
    const Request request_;
    const size_t output_bytes_;
    const std::shared_ptr<Failure> failure_;
};

} // namespace swml
