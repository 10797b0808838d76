// The c10d::Backend: each of PyTorch's methods, and where it leads.
#pragma once

#include <memory>
#include <vector>

#include "renamed.h"
#include "router.h"

namespace swml {

// Python code gets the wrapped back ends themselves (see `_patches.py`), so this has only the
// methods that a ProcessGroup calls.
class Backend final : public c10d::Backend {
    using Base = c10d::Backend;
    using Lists = std::vector<Tensors>;
    using Sizes = std::vector<int64_t>;
    using Tensor = at::Tensor;
    using OpType = c10d::OpType;

public:
    explicit Backend(const std::shared_ptr<Router>& router)
        : Base(router->inner()->getRank(), router->inner()->getSize()), router_(router) {}

    ~Backend() override {
        // A forked child leaks the job, whose locks may be held by threads that it lacks.
        if (router_->job().is_inherited()) new (std::nothrow) std::shared_ptr<Router>(router_);
        try {
            router_->close(python::Occasion::ordinary);
        } catch (const std::exception& cause) {
            LOG(WARNING) << "swml: a group did not close: " << cause.what();
        }
    }

    Router& router() const { return *router_; }

    // NOLINTNEXTLINE(readability-const-return-type): PyTorch declares it so.
    const std::string getBackendName() const override { return "swml"; }

    WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
        // Several tensors here are several addends from this rank, which only Gloo does.
        WorkPtr work;
        if (tensors.size() == 1) work = router_->reduce(tensors, options, OpType::ALLREDUCE);
        return work ? work : router_->forward(&Base::allreduce, tensors, options);
    }

    WorkPtr allreduce_coalesced(Tensors& tensors,
                                const c10d::AllreduceCoalescedOptions& options) override {
        WorkPtr work = router_->reduce(tensors, options, OpType::ALLREDUCE_COALESCED);
        return work ? work : router_->forward(&Base::allreduce_coalesced, tensors, options);
    }

    WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
        return router_->forward(&Base::allreduce_sparse, tensors, options);
    }

    WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
        return router_->forward(&Base::broadcast, tensors, options);
    }

    WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
        return router_->forward(&Base::reduce, tensors, options);
    }

    WorkPtr allgather(Lists& to, Tensors& from, const c10d::AllgatherOptions& options) override {
        const auto call = one_for_each_rank(from, to, {});
        if (WorkPtr work = router_->shard(call, options, OpType::ALLGATHER)) return work;
        return router_->forward(&Base::allgather, to, from, options);
    }

    WorkPtr allgather_coalesced(Lists& to, Tensors& from,
                                const c10d::AllgatherOptions& options) override {
        const auto call = Sharded::listed(from, to, {}, size_);
        if (WorkPtr work = router_->shard(call, options, OpType::ALLGATHER_COALESCED)) return work;
        return router_->forward(&Base::allgather_coalesced, to, from, options);
    }

    WorkPtr all_gather_single(Tensor& to, Tensor& from,
                              const c10d::AllgatherOptions& options) override {
        const auto call = Sharded::joined({from}, {to}, {}, size_);
        if (WorkPtr work = router_->shard(call, options, OpType::_ALLGATHER_BASE)) return work;
        Tensor whole = shaped_for_gloo(to, from);
        return router_->forward(&Base::all_gather_single, whole, from, options);
    }

    WorkPtr all_gather_single_coalesced(Tensors& to, Tensors& from,
                                        const c10d::AllgatherOptions& options) override {
        const auto call = Sharded::joined(from, to, {}, size_);
        if (WorkPtr work = router_->shard(call, options, OpType::COALESCED)) return work;
        return router_->forward(&Base::all_gather_single_coalesced, to, from, options);
    }

    WorkPtr gather(Lists& to, Tensors& from, const c10d::GatherOptions& options) override {
        return router_->forward(&Base::gather, to, from, options);
    }

#ifdef HAS_gather_single
    WorkPtr gather_single(Tensor& to, Tensor& from, const c10d::GatherOptions& options) override {
        return router_->forward(&Base::gather_single, to, from, options);
    }
#endif

    WorkPtr scatter(Tensors& to, Lists& from, const c10d::ScatterOptions& options) override {
        return router_->forward(&Base::scatter, to, from, options);
    }

    WorkPtr reduce_scatter(Tensors& to, Lists& from,
                           const c10d::ReduceScatterOptions& options) override {
        const auto call = one_for_each_rank(to, from, options.reduceOp);
        if (WorkPtr work = router_->shard(call, options, OpType::REDUCE_SCATTER)) return work;
        return router_->forward(&Base::reduce_scatter, to, from, options);
    }

    WorkPtr reduce_scatter_single(Tensor& to, Tensor& from,
                                  const c10d::ReduceScatterOptions& options) override {
        const auto call = Sharded::joined({to}, {from}, options.reduceOp, size_);
        if (WorkPtr work = router_->shard(call, options, OpType::_REDUCE_SCATTER_BASE)) return work;
        Tensor whole = shaped_for_gloo(from, to);
        return router_->forward(&Base::reduce_scatter_single, to, whole, options);
    }

    WorkPtr reduce_scatter_single_coalesced(Tensors& to, Tensors& from,
                                            const c10d::ReduceScatterOptions& options) override {
        const auto call = Sharded::joined(to, from, options.reduceOp, size_);
        if (WorkPtr work = router_->shard(call, options, OpType::COALESCED)) return work;
        return router_->forward(&Base::reduce_scatter_single_coalesced, to, from, options);
    }

    WorkPtr all_to_all_single(Tensor& to, Tensor& from, Sizes& to_sizes, Sizes& from_sizes,
                              const c10d::AllToAllOptions& options) override {
        return router_->forward(&Base::all_to_all_single, to, from, to_sizes, from_sizes, options);
    }

    WorkPtr alltoall(Tensors& to, Tensors& from, const c10d::AllToAllOptions& options) override {
        return router_->forward(&Base::alltoall, to, from, options);
    }

    WorkPtr send(Tensors& tensors, int peer, int tag) override {
        return router_->forward_message(&Base::send, tensors, peer, tag);
    }

    WorkPtr recv(Tensors& tensors, int peer, int tag) override {
        return router_->forward_message(&Base::recv, tensors, peer, tag);
    }

    WorkPtr recvAnysource(Tensors& tensors, int tag) override {
        return router_->forward_message(&Base::recvAnysource, tensors, tag);
    }

    WorkPtr barrier(const c10d::BarrierOptions& options) override {
        return router_->barrier(options);
    }

    void monitoredBarrier(const c10d::BarrierOptions& options, bool wait_for_all) override {
        router_->backend(false).monitoredBarrier(options, wait_for_all);
    }

    void startCoalescing() override {
        main().startCoalescing();
        router_->set_coalescing(true);
    }

    WorkPtr endCoalescing() override {
        router_->set_coalescing(false);
        return main().endCoalescing();
    }

    c10::intrusive_ptr<Options> getBackendOptions() override { return main().getBackendOptions(); }

    void setSequenceNumberForGroup() override {}

    uint64_t getSequenceNumberForGroup() override { return router_->traffic().calls(); }

    void enableCollectivesTiming() override { main().enableCollectivesTiming(); }

    void setTimeout(milliseconds timeout) override { router_->inner()->setTimeout(timeout); }

#ifdef HAS_addEphemeralTimeout
    void addEphemeralTimeout(const milliseconds& extension) override {
        router_->extend_timeout(extension);
        if (!router_->settings().is_adopted) router_->inner()->addEphemeralTimeout(extension);
    }
#endif

    // A group that PyTorch made for Gloo or NCCL still has those, and ends them itself.
    void abort() override {
        router_->job().cancel();
        if (Rail* rail = router_->rail()) rail->abort();
        if (!router_->settings().is_adopted) router_->inner()->abort();
    }

    void shutdown() override {
        router_->close(python::occasion());
        if (Rail* rail = router_->rail()) rail->shutdown();
        if (!router_->settings().is_adopted) router_->inner()->shutdown();
    }

private:
    Base& main() const { return router_->backend(true); }

    // Several parts here would be from several devices of this rank, which only Gloo takes.
    std::optional<Sharded> one_for_each_rank(const Tensors& parts, const Lists& wholes,
                                             const Sharded::Operator& op) const {
        if (parts.size() != 1 || wholes.size() != 1) return {};
        Lists lists;
        for (const Tensor& segment : wholes[0]) lists.push_back({segment});
        return Sharded::listed(parts, lists, op, size_);
    }

    // Gloo wants the ranks' parts joined along the first dimension. A back end of another name is
    // given any shape, as by SyncBatchNorm, since NCCL takes any.
    Tensor shaped_for_gloo(const Tensor& whole, const Tensor& part) const {
        if (!has_memory(whole) || !whole.is_contiguous() || whole.numel() != size_ * part.numel())
            return whole;
        Sizes sizes = part.dim() > 0 ? part.sizes().vec() : Sizes{1};
        sizes[0] *= size_;
        return whole.sizes() == sizes ? whole : whole.view(sizes);
    }

    const std::shared_ptr<Router> router_;
};

} // namespace swml
