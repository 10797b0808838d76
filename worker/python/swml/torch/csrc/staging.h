// Brings a call's values into flat host memory, and its results back into the tensors.
#pragma once

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <optional>

#include "gpu.h"
#include "reduction.h"

namespace swml {

// Whether the values lie in memory as the worker takes them: in one aligned array, in their order.
inline bool is_flat(const Tensors& tensors, const Reduction& reduction) {
    const at::Tensor& first = tensors[0];
    return tensors.size() == 1 && first.scalar_type() == reduction.dtype && first.is_contiguous() &&
           !first.is_neg() &&
           reinterpret_cast<intptr_t>(first.const_data_ptr()) % first.element_size() == 0;
}

// Whether one call of the worker's, on the tensor's own memory, is all that it takes.
inline bool needs_no_staging(const Tensors& tensors, const Reduction& reduction) {
    return tensors[0].is_cpu() && is_flat(tensors, reduction) && reduction.divisor == 1 &&
           tensors[0].nbytes() != CHUNK_BYTES;
}

// Each chunk is a call of the worker's. Host values are one chunk. A GPU's come down in several, so
// that while one is on the network, others cross PCIe in both directions.
//
// The switch compares the lengths of chunks, not of whole calls. So a chunk of exactly CHUNK_BYTES
// is never a call's last, on any device, and calls of different lengths differ in a chunk.
class Staging {
public:
    // It runs on the caller's thread, whose stream it notes, and copies nothing yet.
    Staging(const Tensors& tensors, const Reduction& reduction, Gpus& gpus)
        : reduction_(reduction), is_packed_(!is_flat(tensors, reduction)),
          is_in_place_(needs_no_staging(tensors, reduction)), gpus_(gpus) {
        // These aliases are outside autograd, to which Gloo's writes are invisible too. They also
        // have no Python object, for which our threads would need the GIL.
        for (const at::Tensor& tensor : tensors) {
            tensors_.push_back(tensor.variable_data());
            count_ += tensor.numel();
        }
        if (const at::Device device = tensors[0].device(); device.is_cuda()) {
            streams_ = gpus.prepare(device);
            input_ready_.emplace(at::kCUDA).record(cuda().getStream(device));
        }
    }

    // Up to PyTorch 2.14, destroying an event makes a context on the thread's device. That is still
    // device 0 on the finisher, if the group's first chunk has failed.
    ~Staging() {
        if (!streams_) return;
        try {
            const c10::DeviceGuard guard(streams_->up.device());
            input_ready_.reset();
        } catch (const c10::Error& failure) {
            TORCH_WARN(failure.what_without_backtrace());
        }
    }

    const Reduction& reduction() const { return reduction_; }
    bool is_in_place() const { return is_in_place_; }
    const std::optional<Gpus::Streams>& streams() const { return streams_; }

    // The starter thread asks this, and then packs and fetches each chunk.
    bool is_input_ready() const { return !input_ready_ || input_ready_->query(); }

    void pack() {
        if (is_in_place_) return;
        const c10::InferenceMode mode;
        if (!is_packed_) {
            flat_ = tensors_[0].view(-1);
            return;
        }
        flat_ = at::empty({count_}, tensors_[0].options().dtype(reduction_.dtype));
        for_each_part([](const at::Tensor& tensor, const at::Tensor& part) { part.copy_(tensor); });
    }

    int64_t chunks() const {
        return streams_ ? count_ / chunk_length() + 1 : 1 + (count_ == chunk_length());
    }

    // Returns host memory for a chunk. Unless this throws, `release` must follow.
    at::Tensor reserve(int64_t chunk) {
        if (is_in_place_) return tensors_[0];
        const at::Tensor values = values_of(chunk);
        return streams_ ? gpus_.take_buffer(reduction_.dtype, values.numel()) : values;
    }

    void fetch(int64_t chunk, const at::Tensor& on_host) {
        if (streams_) copy(values_of(chunk), on_host, streams_->down);
    }

    // The finisher thread stores and releases each chunk, and then unpacks.
    void store(int64_t chunk, const at::Tensor& on_host) {
        const c10::InferenceMode mode;
        if (reduction_.divisor != 1) on_host.div_(reduction_.divisor, "trunc");
        if (streams_) copy(on_host, values_of(chunk), streams_->up);
    }

    void release() {
        if (streams_) gpus_.return_oldest_buffer();
    }

    // Afterwards any stream can read the results, and the allocator can reuse the memory.
    void unpack() {
        if (!is_packed_) return;
        const c10::InferenceMode mode;
        for_each_part([](const at::Tensor& tensor, const at::Tensor& part) { tensor.copy_(part); });
        if (streams_) synchronize(streams_->up);
    }

private:
    int64_t chunk_length() const {
        return CHUNK_BYTES / static_cast<int64_t>(at::elementSize(reduction_.dtype));
    }

    at::Tensor values_of(int64_t chunk) const {
        const int64_t length = streams_ ? chunk_length() : count_;
        return flat_.slice(0, chunk * length, (chunk + 1) * length);
    }

    template <typename Action> void for_each_part(Action action) const {
        int64_t start = 0;
        for (const at::Tensor& tensor : tensors_) {
            action(tensor, flat_.narrow(0, start, tensor.numel()).view(tensor.sizes()));
            start += tensor.numel();
        }
    }

    static void copy(const at::Tensor& from, const at::Tensor& to, c10::Stream stream) {
        const c10::InferenceMode mode;
        use_stream(stream);
        to.copy_(from, /*non_blocking=*/true);
        synchronize(stream);
    }

    const Reduction reduction_;
    const bool is_packed_, is_in_place_;
    Gpus& gpus_;
    Tensors tensors_;
    int64_t count_ = 0;
    at::Tensor flat_;
    std::optional<Gpus::Streams> streams_;
    std::optional<c10::Event> input_ready_;
};

} // namespace swml
