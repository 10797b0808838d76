// Chooses swml or a wrapped back end for each call, and keeps calls in order across them.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#ifdef HAS_FlightRecorderHook
#include <torch/csrc/distributed/c10d/hooks/FlightRecorderHook.hpp>
#endif

#include <memory>
#include <string>
#include <vector>

#include "gloo_calls.h"
#include "job.h"
#include "traffic.h"

namespace swml {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

struct Settings {
    // The profiler's name for our calls.
    std::string title;
    // Where the ranks meet without a daemon. Only rank 0 has one, and may lack it too.
    std::string ip;
    // Whether PyTorch has made the group for the wrapped back ends.
    bool is_adopted;
    // Whether sums cross a network.
    bool spans_hosts;
    // Whether this is the rank that says what swml does.
    bool speaks;
};

class Router {
public:
    Router(GroupPtr inner, Settings settings)
        : inner_(std::move(inner)), settings_(std::move(settings)), host_(inner_backend(at::kCPU)),
          gpu_(inner_backend(at::kCUDA)), has_nccl_(gpu_ && gpu_->getBackendName() != "gloo"),
          job_(Meeting(host_, inner_->getStore(), inner_->getRank(), inner_->getSize()),
               settings_.ip, settings_.speaks) {
#ifdef HAS_FlightRecorderHook
        // No call is dispatched to the inner group, so the hook sees only those of `reduce`.
        recorder_ = c10d::FlightRecorderHook::attach(inner_);
#endif
    }

    const GroupPtr& inner() const { return inner_; }
    const Settings& settings() const { return settings_; }
    const Traffic& traffic() const { return traffic_; }
    Job& job() { return job_; }

    // The back end for calls on that kind of device, or else the only one.
    c10d::Backend& backend(bool is_cuda) const {
        return (is_cuda && gpu_) || !host_ ? *gpu_ : *host_;
    }

    void set_coalescing(bool is_coalescing) { is_coalescing_ = is_coalescing; }

    // The next call through swml may take that much longer.
    void extend_timeout(milliseconds extension) { extension_ms_ += extension.count(); }

    void join() { submit_marker({}, timeout_of(c10d::kUnsetTimeout, false), false); }

    // Returns null if the allreduce is for a wrapped back end.
    WorkPtr reduce(const Tensors& tensors, const c10d::AllreduceOptions& options,
                   c10d::OpType type) {
        const auto reduction = Reduction::of(tensors, options.reduceOp, inner_->getSize());
        const Footprint footprint(tensors);
        if (!reduction || (footprint.is_cuda() && !is_worth_staging(footprint))) return {};
        // Gloo goes on working after its group is destroyed, and in the last handlers at exit.
        if (job_.is_closed()) return {};

        count(through_swml, footprint);
        const auto call =
            c10::make_intrusive<Call>(inner_->getRank(), type, settings_.title.c_str(), tensors,
                                      traffic_.calls(through_swml));
#ifdef HAS_FlightRecorderHook
        const auto name = c10d::HookOpName::ALLREDUCE;
        const int64_t entry = inner_->firePreHook(name, options.asyncOp, -1, tensors, tensors);
#endif
        const auto timeout = timeout_of(options.timeout, footprint.is_cuda());
        job_.submit(call, reduction, prerequisites(footprint), timeout, options.asyncOp);
#ifdef HAS_FlightRecorderHook
        inner_->firePostHook(name, options.asyncOp, entry, call);
#endif
        return call;
    }

    // Makes a collective call on a wrapped back end. Its last argument is its options.
    template <typename Method, typename... Arguments>
    WorkPtr forward(Method method, Arguments&&... arguments) {
        Footprint footprint(arguments...);
        WorkPtr work = (admit(footprint).*method)(arguments...);
        if (way_of(footprint) == through_nccl) {
            has_nccl_calls_ = true;
        } else if (std::get<sizeof...(arguments) - 1>(std::tie(arguments...)).asyncOp) {
            gloo_calls_.add(std::move(footprint), *work);
        }
        return work;
    }

    // Messages have no place in a group's order, so a later call does not wait for them.
    template <typename Method, typename... Arguments>
    WorkPtr forward_message(Method method, Tensors& tensors, Arguments... arguments) {
        return (admit(Footprint(tensors)).*method)(tensors, arguments...);
    }

    // Gloo's barrier and NCCL's end after all earlier calls, and programs rely on that.
    WorkPtr barrier(const c10d::BarrierOptions& options) {
        // Older versions do not say which device they have dispatched on: a GPU, if they know one.
        const bool knows_gpu = !options.device_ids.empty() || inner_->getBoundDeviceId();
        const bool is_cuda = !host_ || (options.device ? options.device->is_cuda() : knows_gpu);
        count(is_cuda && has_nccl_ ? through_nccl : through_gloo, Footprint());
        if (!options.asyncOp) job_.wait_for_calls([](const Footprint&) { return true; });
        WorkPtr work = backend(is_cuda).barrier(options);
        if (!options.asyncOp || job_.is_idle()) return work;
        return submit_marker({completion_of(work)}, timeout_of(options.timeout, is_cuda), true);
    }

private:
    // NCCL keeps the CPU from waiting for the GPU, which is worth more than a small call's time.
    static constexpr int64_t MIN_STAGED_BYTES = 64 << 10;
    // Only by then has a run left its first broadcasts behind.
    static constexpr int64_t CALLS_BETWEEN_CHECKS = 4096;

    BackendPtr inner_backend(at::DeviceType type) const {
        for (const at::Device device : inner_->getDeviceTypes())
            if (device.type() == type) return inner_->getBackend(type);
        return {};
    }

    // A marker reduces nothing. It ends after joining, its prerequisites and all earlier calls.
    WorkPtr submit_marker(Prerequisites prerequisites, milliseconds timeout, bool is_async) {
        auto call = c10::make_intrusive<Call>(0, c10d::OpType::BARRIER, nullptr, Tensors(), 0);
        job_.submit(call, {}, std::move(prerequisites), timeout, is_async);
        return call;
    }

    bool is_worth_staging(const Footprint& footprint) const {
        const bool is_faster = settings_.spans_hosts && footprint.bytes() >= MIN_STAGED_BYTES;
        // Only NCCL's calls can be part of its batches, or of a CUDA graph.
        return (is_faster || !has_nccl_) && !is_coalescing_ && !is_capturing(*footprint.gpu());
    }

    Way way_of(const Footprint& footprint) const {
        return footprint.is_cuda() && has_nccl_ ? through_nccl : through_gloo;
    }

    // The group's timeout is kept only in the wrapped back end, where PyTorch also changes it.
    milliseconds timeout_of(milliseconds own, bool is_cuda) {
        const auto timeout = own > kNoTimeout ? own : backend(is_cuda).getBackendOptions()->timeout;
        const milliseconds longest(SWML_MAX_TIMEOUT_MS), extension(extension_ms_.exchange(0));
        return timeout > kNoTimeout ? std::min(timeout + extension, longest) : longest;
    }

    void count(Way way, const Footprint& footprint) {
        traffic_.count(way, footprint.bytes());
        traffic_of_process.count(way, footprint.bytes());
        if (settings_.speaks && traffic_of_process.calls(way) % CALLS_BETWEEN_CHECKS == 0)
            traffic_of_process.tell(library->warn_of_bypass);
    }

    // Returns the back end for a call that swml does not do, once our calls have left its memory.
    c10d::Backend& admit(const Footprint& footprint) {
        job_.wait_for_calls([&](const Footprint& ours) { return ours.overlaps(footprint); });
        count(way_of(footprint), footprint);
        return backend(footprint.is_cuda());
    }

    Prerequisites prerequisites(const Footprint& footprint) {
        if (way_of(footprint) == through_gloo) return gloo_calls_.overlapping(footprint);
        // NCCL orders its calls on a stream that we cannot see, and keeping a handle would keep its
        // tensors. So one more call on that stream shows when the earlier ones are done.
        if (!has_nccl_calls_.exchange(false)) return {};
        Tensors fence{at::empty({1}, at::TensorOptions(*footprint.gpu()).dtype(at::kByte))};
        return {completion_of(gpu_->allreduce(fence))};
    }

    static std::function<bool()> completion_of(const WorkPtr& work) {
        return [work] { return work->isCompleted() && work->wait(); };
    }

    const GroupPtr inner_;
    const Settings settings_;
    const BackendPtr host_, gpu_;
    const bool has_nccl_;
    Job job_;
    Traffic traffic_;
    std::shared_ptr<void> recorder_;
    std::atomic<bool> is_coalescing_ = false, has_nccl_calls_ = false;
    std::atomic<int64_t> extension_ms_ = 0;
    GlooCalls gloo_calls_;
};

} // namespace swml
