// Brings an allreduce's values into flat host memory, and its results back into the tensors.
#pragma once

#include <memory>
#include <optional>

#include "layout.h"
#include "reduction.h"
#include "staging.h"

namespace swml {

// Host values are one chunk. A GPU's come down in several, so that while one is on the network,
// others cross PCIe in both directions.
//
// The switch compares the lengths of chunks, not of whole calls. So a chunk of exactly CHUNK_BYTES
// is never a call's last, on any device, and calls of different lengths differ in a chunk.
class AllreduceStaging final : public Staging {
public:
    // The plan refers to both arguments.
    static Plan plan(const Tensors& tensors, const Reduction& reduction) {
        Plan plan{{}, [&](Gpus& gpus) {
                      return std::make_unique<AllreduceStaging>(tensors, reduction, gpus);
                  }};
        if (needs_no_staging(tensors, reduction)) plan.direct = request(tensors[0], reduction);
        return plan;
    }

    // It notes the caller's stream.
    AllreduceStaging(const Tensors& tensors, const Reduction& reduction, Gpus& gpus)
        : reduction_(reduction), is_packed_(!is_flat(tensors, reduction)),
          is_in_place_(needs_no_staging(tensors, reduction)), gpus_(gpus),
          layout_(Layout{tensors}.aliased()), count_(layout_.count()) {
        if (const at::Device device = tensors[0].device(); device.is_cuda()) {
            streams_ = gpus.prepare(device);
            input_ready_.emplace(at::kCUDA).record(cuda().getStream(device));
        }
    }

    // Up to PyTorch 2.14, destroying an event makes a context on the thread's device. That is still
    // device 0 on the finisher, if the group's first chunk has failed.
    ~AllreduceStaging() override {
        if (!streams_) return;
        try {
            const c10::DeviceGuard guard(streams_->up.device());
            input_ready_.reset();
        } catch (const c10::Error& failure) {
            TORCH_WARN(failure.what_without_backtrace());
        }
    }

    bool is_in_place() const override { return is_in_place_; }
    std::optional<Gpus::Streams> streams() const override { return streams_; }
    bool is_input_ready() const override { return !input_ready_ || input_ready_->query(); }

    void pack() override {
        if (is_in_place_) return;
        const c10::InferenceMode mode;
        flat_ = is_packed_ ? layout_.packed(reduction_.dtype) : layout_.tensors[0].view(-1);
    }

    int64_t chunks() const override {
        return streams_ ? count_ / chunk_length() + 1 : 1 + (count_ == chunk_length());
    }

    at::Tensor reserve(int64_t chunk) override {
        if (is_in_place_) return layout_.tensors[0];
        const at::Tensor values = values_of(chunk);
        return streams_ ? gpus_.take_buffer(reduction_.dtype, values.numel()) : values;
    }

    Request fetch(int64_t chunk, const at::Tensor& on_host) override {
        if (streams_) copy(values_of(chunk), on_host, streams_->down);
        return request(on_host, reduction_);
    }

    void store(int64_t chunk, const at::Tensor& on_host) override {
        const c10::InferenceMode mode;
        if (reduction_.divisor != 1) on_host.div_(reduction_.divisor, "trunc");
        if (streams_) copy(on_host, values_of(chunk), streams_->up);
    }

    void release() override {
        if (streams_) gpus_.return_oldest_buffer();
    }

    // Afterwards any stream can read the results, and the allocator can reuse the memory.
    void unpack() override {
        if (!is_packed_) return;
        layout_.unpack(flat_);
        if (streams_) synchronize(streams_->up);
    }

private:
    static bool is_flat(const Tensors& tensors, const Reduction& reduction) {
        return tensors.size() == 1 && Layout::is_flat(tensors[0], reduction.dtype);
    }

    static bool needs_no_staging(const Tensors& tensors, const Reduction& reduction) {
        return tensors[0].is_cpu() && is_flat(tensors, reduction) && reduction.divisor == 1 &&
               tensors[0].nbytes() != CHUNK_BYTES;
    }

    static Request request(const at::Tensor& on_host, const Reduction& reduction) {
        void* const values = on_host.data_ptr();
        return {Kind::allreduce, values, values, on_host.numel(), reduction.type, reduction.op};
    }

    int64_t chunk_length() const {
        return CHUNK_BYTES / static_cast<int64_t>(at::elementSize(reduction_.dtype));
    }

    at::Tensor values_of(int64_t chunk) const {
        const int64_t length = streams_ ? chunk_length() : count_;
        return flat_.slice(0, chunk * length, (chunk + 1) * length);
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
    const Layout layout_;
    const int64_t count_;
    at::Tensor flat_;
    std::optional<Gpus::Streams> streams_;
    std::optional<c10::Event> input_ready_;
};

} // namespace swml
