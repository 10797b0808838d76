// Stages a reduce-scatter or an all-gather of host tensors. It copies only a side that is not flat.
#pragma once

#include <memory>
#include <optional>

#include "sharded.h"
#include "staging.h"

namespace swml {

class ShardedStaging final : public Staging {
public:
    // The plan refers to `call`.
    static Plan plan(const Sharded& call, int rank) {
        const Addresses own = addresses_of(call, rank);
        Plan plan{{}, [&call, own](Gpus&) { return std::make_unique<ShardedStaging>(call, own); }};
        if (own.input && own.output) plan.direct = call.request(*own.input, *own.output);
        return plan;
    }

    // Those of the sides that the worker can use as they are.
    struct Addresses {
        std::optional<char*> input, output;
    };

    ShardedStaging(const Sharded& call, Addresses own)
        : call_{call.kind, call.part.aliased(), call.whole.aliased(), call.reduction, call.length},
          own_(own) {}

    bool is_in_place() const override { return own_.input && own_.output; }

    void pack() override {
        if (!own_.input) input_ = call_.input().packed(call_.reduction.dtype);
        const c10::InferenceMode mode;
        if (!own_.output) output_ = call_.output().new_array(call_.reduction.dtype);
    }

    Request fetch(int64_t, const at::Tensor&) override {
        return call_.request(own_.input ? *own_.input : input_.data_ptr(),
                             own_.output ? *own_.output : output_.data_ptr());
    }

    void unpack() override {
        if (own_.output) return;
        const c10::InferenceMode mode;
        if (call_.reduction.divisor != 1) output_.div_(call_.reduction.divisor, "trunc");
        call_.output().unpack(output_);
    }

private:
    static Addresses addresses_of(const Sharded& call, int rank) {
        const auto dtype = call.reduction.dtype;
        Addresses own{call.input().address(dtype), call.output().address(dtype)};
        if (call.reduction.divisor != 1) own.output.reset();
        if (!own.input || !own.output) return own;

        // The part may be this rank's segment of the whole, but may overlap it in no other way.
        const bool gathers = call.kind == Kind::allgather;
        const auto part = reinterpret_cast<intptr_t>(gathers ? *own.input : *own.output);
        const auto whole = reinterpret_cast<intptr_t>(gathers ? *own.output : *own.input);
        const int64_t offset = part - whole, bytes = call.segment_bytes();
        const int64_t all = call.whole.count() * static_cast<int64_t>(at::elementSize(dtype));
        if (offset != rank * bytes && -bytes < offset && offset < all)
            (gathers ? own.input : own.output).reset();
        return own;
    }

    const Sharded call_;
    const Addresses own_;
    at::Tensor input_, output_;
};

} // namespace swml
