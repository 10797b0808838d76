#include <cinttypes>
#include <cstdio>

#include "switchml/context.h"

namespace switchml {

void Stats::LogStats() {
    std::lock_guard lock(mutex_);
    std::fprintf(stderr,
                 "switchml: %" PRIu64 " jobs, %" PRIu64 " elements, %" PRIu64 " packets, %" PRIu64
                 " retransmissions\n",
                 total_.jobs - at_reset_.jobs, total_.elements - at_reset_.elements,
                 total_.packets - at_reset_.packets,
                 total_.retransmissions - at_reset_.retransmissions);
}

void Stats::ResetStats() {
    std::lock_guard lock(mutex_);
    at_reset_ = total_;
}

void Stats::Add(uint64_t elements, uint64_t total_packets, uint64_t total_retransmissions) {
    std::lock_guard lock(mutex_);
    total_ = {total_.jobs + 1, total_.elements + elements, total_packets, total_retransmissions};
}

}  // namespace switchml
