// Reduce-scatter and all-gather of CUDA tensors: NCCL within each host, and swml between hosts.
//
// A *rail* is the ranks that have the same place on their hosts, and has a job of its own. A
// reduce-scatter first has NCCL give each GPU the host's sums for its rail's segments, and an
// all-gather does the reverse. So each value crosses PCIe and the host's link once.
#pragma once

#include <torch/csrc/distributed/c10d/PrefixStore.hpp>

#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "job.h"
#include "renamed.h"
#include "stream_work.h"

namespace swml {

class Rail {
public:
    // `host` is NCCL's back end for this host's ranks. Without it, all ranks form one rail.
    Rail(const c10d::ProcessGroup& group, c10::intrusive_ptr<c10d::Backend> host, std::string ip)
        : host_(std::move(host)), rails_(host_ ? host_->getSize() : 1),
          members_(group.getSize() / rails_),
          job_(Meeting({}, store_of(group, group.getRank() % rails_), group.getRank() / rails_,
                       members_),
               std::move(ip), false) {}

    Job& job() { return job_; }

    // Whether swml puts clearly fewer bytes on a host's link than NCCL's ring, and can be used.
    bool gains(const Sharded& call) const {
        const int ranks = rails_ * members_;
        const double ring = 1 - 1.0 / ranks, ours = 1 - 1.0 / members_;
        const bool has_fewer_bytes =
            call.reduction.is_lossy() || (embeds_ && ring >= MIN_GAIN * ours);
        // An average of integers would be rounded twice.
        return has_fewer_bytes && ranks * call.segment_bytes() >= MIN_BYTES &&
               call.reduction.divisor == 1 && StreamWords::get().are_supported();
    }

    // A blocking call goes into the current stream, and another into ours, behind that.
    c10::intrusive_ptr<c10d::Work> submit(const Label& label, const Sharded& call,
                                          const Footprint& footprint, milliseconds timeout,
                                          bool is_async) {
        const python::WithoutGil without_gil;
        const std::lock_guard lock(mutex_);
        try {
            const at::Device device = call.part.tensors[0].device();
            auto work = c10::make_intrusive<StreamWork>(label, call.output().tensors, failure_);
            make_room();
            const c10::Stream stream = is_async ? branch_off(call) : cuda().getStream(device);
            const c10::StreamGuard guard(stream);
            const auto end = std::make_shared<c10::Event>(at::kCUDA);
            flights_.push_back({is_async ? footprint : Footprint(), {}, {}, end});
            try {
                enqueue(call, timeout);
            } catch (...) {
                // The stream may already have steps that use the pinned memory.
                end->record(stream);
                throw;
            }
            end->record(stream);
            work->set_end(end);
            return work;
        } catch (...) {
            // The other ranks would take this rank's next call for this one.
            job_.cancel();
            throw;
        }
    }

    // Puts the current stream behind the asynchronous calls that `is_awaited` picks by their
    // footprints. It throws the error of any earlier call.
    template <typename Predicate> void follow(Predicate is_awaited) {
        failure_->raise();
        const python::WithoutGil without_gil;
        const std::lock_guard lock(mutex_);
        for (const Flight& flight : flights_) {
            const auto gpu = flight.footprint.gpu();
            // A captured stream cannot wait for an event from outside its graph.
            if (gpu && is_awaited(flight.footprint) && !is_capturing(*gpu))
                flight.end->block(cuda().getStream(*gpu));
        }
    }

    // Waits for the network. It throws an error only once, since the program may have other groups.
    void synchronize() {
        if (has_reported_) return;
        try {
            job_.wait_for_calls([](const Footprint&) { return true; });
        } catch (const python::Exception&) {
            // The first failure says more than the last.
        }
        has_reported_ = failure_->get() != nullptr;
        failure_->raise();
    }

    void abort() {
        job_.cancel();
        if (host_) host_->abort();
    }

    void shutdown() {
        if (host_) host_->shutdown();
        const std::lock_guard lock(mutex_);
        // The allocator keeps pinned memory until the copies that use it are done.
        flights_.clear();
    }

private:
    // A smaller gain would not pay for the copies, and smaller calls are bound by latency.
    static constexpr double MIN_GAIN = 1.2;
    static constexpr int64_t MIN_BYTES = 1 << 20;
    // Each call holds pinned memory, so the CPU may get only this far ahead of the network.
    static constexpr size_t MAX_FLIGHTS = 8;
    static constexpr int64_t WORDS_BYTES = 64;

    // A call that the GPU may not have finished.
    struct Flight {
        // It is empty if the call is in the program's own stream.
        Footprint footprint;
        at::Tensor pinned;
        c10::intrusive_ptr<Call> call;
        std::shared_ptr<c10::Event> end;
    };

    static c10::intrusive_ptr<c10d::Store> store_of(const c10d::ProcessGroup& group, int rail) {
        const std::string prefix = "rail/" + std::to_string(rail);
        return c10::make_intrusive<c10d::PrefixStore>(prefix, group.getStore());
    }

    void make_room() {
        for (; !flights_.empty(); flights_.pop_front()) {
            const Flight& oldest = flights_.front();
            if (flights_.size() < MAX_FLIGHTS && !oldest.end->query()) return;
            if (oldest.call) oldest.call->wait_for_end();
        }
    }

    // Returns our stream, once that is behind the current one and has its claim on the tensors.
    c10::Stream branch_off(const Sharded& call) {
        const at::Device device = call.part.tensors[0].device();
        if (!stream_ || stream_->device() != device) stream_ = new_stream(device);
        const c10::Stream stream = *stream_;
        c10::Event ready(at::kCUDA);
        ready.record(cuda().getStream(device));
        ready.block(stream);
        for (const Layout* side : {&call.part, &call.whole})
            for (const at::Tensor& tensor : side->tensors)
                cuda().recordDataPtrOnStream(tensor.storage().data_ptr(), stream);
        return stream;
    }

    void enqueue(const Sharded& call, milliseconds timeout) {
        const c10::InferenceMode mode;
        const auto dtype = call.reduction.dtype;
        const Layout input = call.input().aliased(), output = call.output().aliased();
        const auto own_input = input.view(dtype), own_output = output.view(dtype);
        const at::Tensor from = own_input ? *own_input : input.packed(dtype);
        const at::Tensor to = own_output ? *own_output : output.new_array(dtype);
        if (!host_) {
            cross(call, from, to, timeout);
        } else if (call.kind == Kind::reduce_scatter) {
            cross(call, sum_on_host(call, from), to, timeout);
        } else {
            const at::Tensor of_rail = at::empty({members_ * call.length}, to.options());
            cross(call, from, of_rail, timeout);
            gather_on_host(of_rail, to);
        }
        if (!own_output) output.unpack(to);
    }

    // Returns the host's results for the segments of this rail's ranks.
    at::Tensor sum_on_host(const Sharded& call, const at::Tensor& whole) const {
        at::Tensor by_rail = at::empty_like(whole);
        by_rail.view({rails_, members_, -1}).copy_(by_rails(whole));
        at::Tensor of_rail = at::empty({members_ * call.length}, whole.options());
        c10d::ReduceScatterOptions options;
        // All hosts have as many ranks, so the average of their averages is that of all.
        options.reduceOp = call.reduction.pytorchs_op();
        options.asyncOp = false;
        if (const auto work = host_->reduce_scatter_single(of_rail, by_rail, options)) work->wait();
        return of_rail;
    }

    void gather_on_host(const at::Tensor& of_rail, const at::Tensor& whole) const {
        const at::Tensor by_rail = at::empty_like(whole);
        // NCCL lacks some types.
        at::Tensor from = of_rail.view(at::kByte), to = by_rail.view(at::kByte);
        c10d::AllgatherOptions options;
        options.asyncOp = false;
        if (const auto work = host_->all_gather_single(to, from, options)) work->wait();
        by_rails(whole).copy_(by_rail.view({rails_, members_, -1}));
    }

    // The segments are in the order of the ranks, which is host by host.
    at::Tensor by_rails(const at::Tensor& whole) const {
        return whole.view({members_, rails_, -1}).transpose(0, 1);
    }

    // Puts the rail's own call into the current stream.
    void cross(const Sharded& call, const at::Tensor& from, const at::Tensor& to,
               milliseconds timeout) {
        Flight& flight = flights_.back();
        const auto sent = static_cast<int64_t>(from.nbytes());
        const auto got = static_cast<int64_t>(to.nbytes());
        const auto options = at::TensorOptions(at::kByte).pinned_memory(true);
        flight.pinned = at::empty({WORDS_BYTES + sent + got}, options);
        auto& words = *new (flight.pinned.data_ptr()) Handover::Words();
        const at::Tensor down = flight.pinned.narrow(0, WORDS_BYTES, sent);
        const at::Tensor up = flight.pinned.narrow(0, WORDS_BYTES + sent, got);

        const c10::Stream stream = cuda().getStream(from.device());
        down.copy_(from.view(at::kByte), /*non_blocking=*/true);
        StreamWords::get().set(stream, &words.is_down);
        // The job has the call before the stream waits for it, since any CUDA call may then block.
        const Request request = call.request(down.data_ptr(), up.data_ptr());
        const auto stage = [&](Gpus&) {
            return std::make_unique<Handover>(words, request, got, failure_);
        };
        auto crossing = c10::make_intrusive<Call>(Label(), Tensors());
        job_.submit(crossing, {{}, stage}, {}, timeout, true);
        flight.call = std::move(crossing);
        StreamWords::get().wait_for(stream, &words.is_done);
        to.view(at::kByte).copy_(up, /*non_blocking=*/true);
    }

    const c10::intrusive_ptr<c10d::Backend> host_;
    const int rails_, members_;
    // Through daemons alone, a host sends or receives the whole tensor, which is more than a ring.
    const bool embeds_ = variable(SWML_VARIABLE_EMBED, 1) != 0;
    const std::shared_ptr<Failure> failure_ = std::make_shared<Failure>();
    std::atomic<bool> has_reported_ = false;
    Job job_;

    std::mutex mutex_;
    std::optional<c10::Stream> stream_;
    std::deque<Flight> flights_;
};

} // namespace swml
