// The back end's one translation unit, and the operators by which Python reaches it.
//
// Operators need neither Python's headers nor pybind11's. A back end cannot be their argument, so
// it travels inside a ProcessGroup, as the one for the CPU.

#include <torch/library.h>

#include <memory>
#include <mutex>
#include <vector>

#include "backend.h"

namespace swml {
namespace {

constexpr auto CUSTOM = c10d::ProcessGroup::BackendType::CUSTOM;

// The routers of this process's groups. It is never destroyed, so that exit handlers can use it.
class Registry {
public:
    static Registry& get() {
        static auto* const registry = new Registry();
        return *registry;
    }

    void add(const std::shared_ptr<Router>& router) {
        const std::lock_guard lock(mutex_);
        const auto is_gone = [](const std::weak_ptr<Router>& it) { return it.expired(); };
        routers_.erase(std::remove_if(routers_.begin(), routers_.end(), is_gone), routers_.end());
        routers_.push_back(router);
    }

    std::vector<std::shared_ptr<Router>> routers() {
        std::vector<std::shared_ptr<Router>> alive;
        const std::lock_guard lock(mutex_);
        for (const auto& it : routers_)
            if (auto router = it.lock()) alive.push_back(std::move(router));
        return alive;
    }

private:
    std::mutex mutex_;
    std::vector<std::weak_ptr<Router>> routers_;
};

Backend* backend_in(const GroupPtr& carrier) {
    return dynamic_cast<Backend*>(carrier->getBackend(at::kCPU).get());
}

Router& router_in(const GroupPtr& carrier) {
    Backend* const backend = backend_in(carrier);
    TORCH_CHECK(backend, "the group has no back end of swml's");
    return backend->router();
}

void load(const std::string& path) {
    void* const handle = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    TORCH_CHECK(handle, dlerror());
    library.emplace(Library{handle});
    // This looks up what later waits need, while it does no harm to run Python code.
    if (python::take_interrupt()) throw python::KeyboardInterrupt();
}

GroupPtr wrap(const GroupPtr& inner, std::vector<std::string> titles, std::string ip,
              bool is_adopted, bool spans_hosts, bool speaks) {
    const auto router = std::make_shared<Router>(
        inner, Settings{std::move(titles), std::move(ip), is_adopted, spans_hosts, speaks});
    Registry::get().add(router);
    auto carrier = c10::make_intrusive<c10d::ProcessGroup>(inner->getRank(), inner->getSize());
    carrier->setBackend(at::kCPU, CUSTOM, BackendPtr(c10::make_intrusive<Backend>(router)));
    return carrier;
}

// `host` carries NCCL's back end for this host's ranks, if it has any.
void add_rail(const GroupPtr& carrier, const GroupPtr& host, std::string ip) {
    BackendPtr nccl = host->hasBackends() ? host->getBackend(at::kCUDA) : BackendPtr();
    router_in(carrier).add_rail(std::move(nccl), std::move(ip));
}

bool embeds() { return variable(SWML_VARIABLE_EMBED, 1) != 0; }

bool is_ours(const GroupPtr& carrier) { return backend_in(carrier) != nullptr; }

GroupPtr inner(const GroupPtr& carrier) { return router_in(carrier).inner(); }

void join(const GroupPtr& carrier) { router_in(carrier).join(); }

// Returns the job, then the counts of packets and of each way's calls and bytes, then the shares.
auto statistics(const GroupPtr& carrier) {
    Router& router = router_in(carrier);
    auto [job, shares, counts] = router.job().facts();
    if (Rail* rail = router.rail()) {
        const auto more = rail->job().facts().packets;
        std::transform(more.begin(), more.end(), counts.begin(), counts.begin(), std::plus());
    }
    for (const Way way : {through_swml, through_gloo, through_nccl})
        counts.insert(counts.end(), {router.traffic().calls(way), router.traffic().bytes(way)});
    std::vector<std::string> addresses;
    std::vector<int64_t> are_embedded;
    std::vector<double> fractions;
    for (const swml_share& share : shares) {
        addresses.emplace_back(share.address);
        are_embedded.push_back(share.is_embedded);
        fractions.push_back(share.fraction);
    }
    return std::tuple(job, counts, addresses, are_embedded, fractions);
}

// Waits for the end of `work` if it is ours, and on a GPU or `on_any_device`. It does not throw its
// error.
void settle(const WorkPtr& work, bool on_any_device) {
    auto* const call = dynamic_cast<Call*>(work.get());
    if (!call || !(on_any_device || call->footprint().is_cuda())) return;
    try {
        call->wait_for_end();
    } catch (const python::Exception&) {
        // The call's future has it.
    }
}

void wait_for_gpu_calls() {
    for (const auto& router : Registry::get().routers()) {
        router->job().wait_for_calls(
            [](const Footprint& footprint) { return footprint.is_cuda(); });
        if (Rail* rail = router->rail()) rail->synchronize();
    }
}

void close_all(bool reports) {
    const auto occasion = python::occasion();
    for (const auto& router : Registry::get().routers()) router->close(occasion, true);
    if (reports && traffic_of_process.calls() > 0) traffic_of_process.tell(library->report);
}

// For a view that is lazily negated, such as `z.conj().imag`, PyTorch would reduce a copy and lose
// the result. Our back end takes the view itself, and all others still get the copy.
void reduce_negated(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto arguments = stack->end() - static_cast<ptrdiff_t>(op.schema().arguments().size());
    Tensors tensors = arguments[0].toTensorVector();
    const auto group = arguments[1].toCustomClass<c10d::ProcessGroup>();
    const auto reduce_op = arguments[2].toCustomClass<c10d::ReduceOp>();
    if (!(tensors[0].is_cpu() && backend_in(group) && Reduction::of(tensors, *reduce_op, 1))) {
        for (at::Tensor& tensor : tensors) tensor = tensor.resolve_neg();
        arguments[0] = tensors;
    }
    const c10::DispatchKeySet later(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::Negative);
    op.redispatchBoxed(keys & later, stack);
}

} // namespace
} // namespace swml

// Sets this thread's `Wire`, and returns the previous one. It is no operator, so that no tracer
// records it, or leaves it out.
extern "C" int swml_torch_set_wire(int wire) {
    return static_cast<int>(std::exchange(swml::wire, static_cast<swml::Wire>(wire)));
}

// NOLINTNEXTLINE(cert-err58-cpp): It is how PyTorch registers operators.
TORCH_LIBRARY(swml, operators) {
    operators.def("load", swml::load);
    operators.def("wrap", swml::wrap);
    operators.def("add_rail", swml::add_rail);
    operators.def("embeds", swml::embeds);
    operators.def("is_ours", swml::is_ours);
    operators.def("inner", swml::inner);
    operators.def("join", swml::join);
    operators.def("statistics", swml::statistics);
    operators.def("settle", swml::settle);
    operators.def("wait_for_gpu_calls", swml::wait_for_gpu_calls);
    operators.def("close_all", swml::close_all);
}

// NOLINTNEXTLINE(cert-err58-cpp): As above.
TORCH_LIBRARY_IMPL(c10d, Negative, operators) {
    for (const char* name : {"allreduce_", "allreduce_coalesced_"})
        operators.impl(name, torch::CppFunction::makeFromBoxedFunction<swml::reduce_negated>());
}
