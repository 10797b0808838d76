// Chooses swml or a wrapped back end for each call, and keeps calls in order across them.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#ifdef HAS_FlightRecorderHook
#include <torch/csrc/distributed/c10d/hooks/FlightRecorderHook.hpp>
#endif

#include <memory>
#include <string>
#include <vector>

#include "allreduce_staging.h"
#include "gloo_calls.h"
#include "job.h"
#include "rail.h"
#include "sharded_staging.h"
#include "traffic.h"

namespace swml {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;
using BackendPtr = c10::intrusive_ptr<c10d::Backend>;
using GroupPtr = c10::intrusive_ptr<c10d::ProcessGroup>;

struct Settings {
    // The profiler's names for our calls, one for each `Kind`.
    std::vector<std::string> titles;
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
        // No call is dispatched to the inner group, so the hook sees only our own.
        recorder_ = c10d::FlightRecorderHook::attach(inner_);
#endif
    }

    const GroupPtr& inner() const { return inner_; }
    const Settings& settings() const { return settings_; }
    const Traffic& traffic() const { return traffic_; }
    Job& job() { return job_; }
    // It is null unless the group has NCCL and several hosts.
    Rail* rail() const { return rail_.get(); }

    // This comes before any call.
    void add_rail(BackendPtr host, std::string ip) {
        rail_ = std::make_unique<Rail>(*inner_, std::move(host), std::move(ip));
    }

    void close(python::Occasion occasion, bool is_exit = false) {
        job_.close(occasion, is_exit);
        if (rail_) rail_->job().close(occasion, is_exit);
    }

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

        follow_rail(footprint);
        const Label label = begin(Kind::allreduce, type, tensors, footprint);
        return recorded(Kind::allreduce, label, tensors, options.asyncOp, [&] {
            return submit(label, tensors, AllreduceStaging::plan(tensors, *reduction), footprint,
                          options);
        });
    }

    // Returns null if the reduce-scatter or all-gather is for a wrapped back end.
    template <typename Options>
    WorkPtr shard(std::optional<Sharded> call, const Options& options, c10d::OpType type) {
        if (!call || job_.is_closed()) return {};
        // A program may go on to send or reuse the input, which Gloo has copied or only reads.
        if (options.asyncOp && has_final_input(*call)) call->copy_input();
        const Tensors &inputs = call->input().tensors, &outputs = call->output().tensors;
        const Footprint footprint(inputs, outputs);
        if (footprint.is_cuda() && !(rail_ && rail_->gains(*call) && can_leave_nccl(footprint)))
            return {};

        if (footprint.is_cuda()) order_stream(footprint);
        const Label label = begin(call->kind, type, inputs, footprint);
        return recorded(call->kind, label, outputs, options.asyncOp, [&] {
            if (footprint.is_cuda())
                return rail_->submit(label, *call, footprint, timeout_of(options.timeout, true),
                                     options.asyncOp);
            const Plan plan = ShardedStaging::plan(*call, inner_->getRank());
            return submit(label, outputs, plan, footprint, options);
        });
    }

    // Makes a collective call on a wrapped back end. Its last argument is its options.
    template <typename Method, typename... Arguments>
    WorkPtr forward(Method method, Arguments&&... arguments) {
        Footprint footprint(arguments...);
        WorkPtr work = (admit(footprint).*method)(arguments...);
        if (way_of(footprint) == through_nccl) {
            is_staging_behind_nccl_ = is_rail_behind_nccl_ = true;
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
        const auto all = [](const Footprint&) { return true; };
        if (!options.asyncOp) job_.wait_for_calls(all);
        if (rail_ && is_cuda) rail_->follow(all);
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

    Label begin(Kind kind, c10d::OpType type, const Tensors& inputs, const Footprint& footprint) {
        count(through_swml, footprint);
        const char* title = settings_.titles.at(static_cast<size_t>(kind)).c_str();
        const auto number = static_cast<uint64_t>(traffic_.calls(through_swml));
        return {inner_->getRank(), type, title, inputs, number};
    }

    // Shows the flight recorder the call that `make` makes.
    template <typename Make>
    WorkPtr recorded([[maybe_unused]] Kind kind, [[maybe_unused]] const Label& label,
                     [[maybe_unused]] const Tensors& outputs, [[maybe_unused]] bool is_async,
                     Make make) {
#ifdef HAS_FlightRecorderHook
        const auto name = kind == Kind::allreduce   ? c10d::HookOpName::ALLREDUCE
                          : kind == Kind::allgather ? c10d::HookOpName::ALLGATHER
                                                    : c10d::HookOpName::REDUCE_SCATTER;
        const int64_t entry = inner_->firePreHook(name, is_async, -1, label.inputs, outputs);
        WorkPtr work = make();
        inner_->firePostHook(name, is_async, entry, work);
        return work;
#else
        return make();
#endif
    }

    template <typename Options>
    WorkPtr submit(const Label& label, const Tensors& outputs, const Plan& plan,
                   const Footprint& footprint, const Options& options) {
        auto call = c10::make_intrusive<Call>(label, outputs);
        const auto timeout = timeout_of(options.timeout, footprint.is_cuda());
        job_.submit(call, plan, prerequisites(footprint), timeout, options.asyncOp);
        return call;
    }

    // A marker reduces nothing. It ends after joining, its prerequisites and all earlier calls.
    WorkPtr submit_marker(Prerequisites prerequisites, milliseconds timeout, bool is_async) {
        auto call = c10::make_intrusive<Call>(Label(), Tensors());
        job_.submit(call, {}, std::move(prerequisites), timeout, is_async);
        return call;
    }

    // Whether the input is in host memory, and neither this call nor an earlier one will write it.
    bool has_final_input(const Sharded& call) {
        const Footprint input(call.input().tensors);
        return !input.is_cuda() && !input.overlaps(Footprint(call.output().tensors)) &&
               !job_.has_call_on(input) && gloo_calls_.overlapping(input).empty();
    }

    bool is_worth_staging(const Footprint& footprint) const {
        const bool is_faster = settings_.spans_hosts && footprint.bytes() >= MIN_STAGED_BYTES;
        return (is_faster || !has_nccl_) && can_leave_nccl(footprint);
    }

    // Only NCCL's calls can be part of its batches, or of a CUDA graph.
    bool can_leave_nccl(const Footprint& footprint) const {
        return !is_coalescing_ && !is_capturing(*footprint.gpu());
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
        follow_rail(footprint);
        count(way_of(footprint), footprint);
        return backend(footprint.is_cuda());
    }

    void follow_rail(const Footprint& footprint) {
        if (!rail_ || !footprint.is_cuda()) return;
        rail_->follow([&](const Footprint& its) { return its.overlaps(footprint); });
    }

    // Puts the current stream behind every earlier call that may use the same memory.
    void order_stream(const Footprint& footprint) {
        job_.wait_for_calls([&](const Footprint& ours) { return ours.overlaps(footprint); });
        follow_rail(footprint);
        if (is_rail_behind_nccl_.exchange(false)) fence(footprint)->wait();
    }

    // NCCL orders its calls on a stream that we cannot see, and keeping a handle would keep its
    // tensors. So one more call on that stream shows when the earlier ones are done.
    WorkPtr fence(const Footprint& footprint) const {
        Tensors byte{at::empty({1}, at::TensorOptions(*footprint.gpu()).dtype(at::kByte))};
        return gpu_->allreduce(byte);
    }

    Prerequisites prerequisites(const Footprint& footprint) {
        if (way_of(footprint) == through_gloo) return gloo_calls_.overlapping(footprint);
        if (!is_staging_behind_nccl_.exchange(false)) return {};
        return {completion_of(fence(footprint))};
    }

    static std::function<bool()> completion_of(const WorkPtr& work) {
        return [work] { return work->isCompleted() && work->wait(); };
    }

    const GroupPtr inner_;
    const Settings settings_;
    const BackendPtr host_, gpu_;
    const bool has_nccl_;
    Job job_;
    std::unique_ptr<Rail> rail_;
    Traffic traffic_;
    std::shared_ptr<void> recorder_;
    std::atomic<bool> is_coalescing_ = false;
    // Whether NCCL has had a call since the last fence of each.
    std::atomic<bool> is_staging_behind_nccl_ = false, is_rail_behind_nccl_ = false;
    std::atomic<int64_t> extension_ms_ = 0;
    GlooCalls gloo_calls_;
};

} // namespace swml
