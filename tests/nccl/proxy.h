// What NCCL's proxy does with one collComm for its CollNetChain algorithm, with one GPU on a node.
#pragma once

#include <sys/mman.h>

#include <deque>
#include <functional>

#include "plugin.h"
#include "tensor.h"

namespace nccl {

class Proxy {
public:
    // A group of up to 8 channels shares each request.
    Proxy(const CollNetCalls& calls, void* comm, size_t channels)
        : calls_(calls), comm_(comm), channels_(channels), slot_bytes_(channels * (512 << 10)),
          memory_(static_cast<char*>(mmap(nullptr, memory_bytes(), PROT_READ | PROT_WRITE,
                                          MAP_PRIVATE | MAP_ANONYMOUS, -1, 0))) {
        // The sending and the receiving side of each channel register all of it.
        for (size_t side = 0; side < 2 * channels; side++)
            regions_.push_back(register_memory(memory_, memory_bytes()));
        for (size_t slot = 0; slot < SLOTS; slot++) spoil(slot, slot_bytes_);
    }

    void set_verbose(bool is_verbose) { is_verbose_ = is_verbose; }

    // It returns the first error of `test`, with requests still outstanding.
    Result allreduce(const Tensor& tensor) {
        for (size_t offset = post(tensor, 0); !requests_.empty(); offset = post(tensor, offset)) {
            const auto [request, slot, start] = requests_.front();
            const size_t bytes = request_bytes(tensor);
            int is_done = 0;
            int size = 0;
            const Result result = calls_.test(request, &is_done, &size);
            if (result != success) return result;
            if (is_done == 0) {
                // NCCL spins, but here many nodes share few CPUs.
                std::this_thread::sleep_for(std::chrono::microseconds(200));
                continue;
            }
            require(static_cast<size_t>(size) == bytes, "the request's size from test");
            require(tensor.is_result(output(slot), start, bytes), "the right result");
            require(output(slot)[bytes] == STALE, "no write behind the request");
            spoil(slot, bytes);
            requests_.pop_front();
        }
        return success;
    }

    // Makes requests from `offset` on until all slots are in use, and returns how far it has got.
    size_t post(const Tensor& tensor, size_t offset) {
        const size_t bytes = request_bytes(tensor);
        const size_t count = bytes / tensor.element_bytes();
        for (; offset < tensor.bytes() && requests_.size() < SLOTS; offset += bytes) {
            const size_t slot = offset / bytes % SLOTS;
            tensor.copy_to(input(slot), offset, bytes);
            void* request = nullptr;
            check(calls_.iallreduce(comm_, input(slot), output(slot), count, tensor.type(),
                                    tensor.op(), regions_[1], regions_[0], &request),
                  "iallreduce");
            require(request != nullptr, "room for the request");
            requests_.push_back({request, slot, offset});
            if (is_verbose_)
                say("iallreduce " + std::to_string(input(slot) - memory_) + " " +
                    std::to_string(output(slot) - memory_) + " " + std::to_string(count));
        }
        return offset;
    }

    // As `ncclCommRegister` and `ncclCommDeregister` may at any time.
    void register_and_deregister_other_memory() {
        std::string other(4096, 0);
        check(calls_.dereg_mr(comm_, register_memory(other.data(), other.size())), "deregMr");
        void* region = nullptr;
        require(calls_.reg_mr(comm_, other.data(), other.size(), cuda_memory, &region) != success,
                "a refusal of GPU memory");
    }

    // An abort is the same as an orderly end. NCCL frees the memory after the first `deregMr`.
    void close(const std::function<void()>& after_freeing) {
        for (void* region : regions_) {
            check(calls_.dereg_mr(comm_, region), "deregMr");
            // The addresses stay taken, so that a late access faults.
            mprotect(memory_, memory_bytes(), PROT_NONE);
        }
        after_freeing();
        check(calls_.close_coll(comm_), "closeColl");
    }

private:
    static constexpr size_t SLOTS = 8;
    static constexpr char STALE = 0x55;

    struct Request {
        void* handle;
        size_t slot, offset;
    };

    size_t memory_bytes() const { return 2 * SLOTS * slot_bytes_; }
    char* input(size_t slot) const { return memory_ + slot * slot_bytes_; }
    char* output(size_t slot) const { return input(SLOTS + slot); }

    void* register_memory(char* start, size_t bytes) {
        void* region = nullptr;
        check(calls_.reg_mr(comm_, start, bytes, host_memory, &region), "regMr");
        require(region != nullptr, "a handle from regMr");
        return region;
    }

    // The tail of a later request holds these: in every type of float, NaNs and huge values.
    void spoil(size_t slot, size_t bytes) {
        for (size_t at = 0; at < bytes; at += 64)
            std::memset(input(slot) + at, at % 128 == 0 ? 0x7b : 0xff, 64);
        std::memset(output(slot), STALE, bytes);
    }

    // Chunks shrink for a tensor that would have few, and a tiny one takes a single channel.
    size_t request_bytes(const Tensor& tensor) const {
        const size_t channels = std::max<size_t>(std::min(tensor.bytes() >> 15, channels_), 1);
        size_t chunk = 256 << 10;
        for (const size_t enough : {64, 8, 1}) {
            if (tensor.bytes() >= enough * channels * chunk) break;
            chunk /= 2;
        }
        return channels * chunk;
    }

    const CollNetCalls& calls_;
    void* comm_;
    size_t channels_, slot_bytes_;
    char* memory_;
    std::vector<void*> regions_;
    std::deque<Request> requests_;
    bool is_verbose_ = false;
};

} // namespace nccl
