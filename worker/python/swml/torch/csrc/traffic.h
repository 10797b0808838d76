// How many calls and bytes have gone each way, and what rank 0 says of that.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "worker.h"

namespace swml {

enum Way { through_swml, through_gloo, through_nccl, WAYS };

class Traffic {
public:
    void count(Way way, int64_t bytes) {
        ++calls_[way];
        bytes_[way] += bytes;
    }

    int64_t calls() const {
        return calls(through_swml) + calls(through_gloo) + calls(through_nccl);
    }
    int64_t calls(Way way) const { return calls_[way]; }
    int64_t bytes(Way way) const { return bytes_[way]; }

    // `say` is `swml_report` or `swml_warn_of_bypass`.
    void tell(decltype(&swml_report) say) const {
        const int64_t gloo = bytes_[through_gloo], nccl = bytes_[through_nccl];
        say(bytes_[through_swml], gloo + nccl,
            !nccl  ? "Gloo"
            : gloo ? "NCCL and Gloo"
                   : "NCCL",
            nccl ? "swml takes allreduce, but reduce-scatter and all-gather of CUDA tensors only "
                   "where it would send fewer bytes than NCCL"
                 : "only allreduce, reduce-scatter and all-gather go through swml");
    }

private:
    std::array<std::atomic<int64_t>, WAYS> calls_{}, bytes_{};
};

// That of all groups.
inline Traffic traffic_of_process;

} // namespace swml
