// How a group's ranks pass their cards around, so that they can join a job.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include <functional>
#include <string>
#include <vector>

#include "waiting.h"

namespace swml {

using Bytes = std::vector<uint8_t>;

class Meeting {
public:
    // Gloo reports a rank that dies before it joins, so the store is only for groups without it.
    Meeting(c10::intrusive_ptr<c10d::Backend> gloo, c10::intrusive_ptr<c10d::Store> store, int rank,
            int size)
        : gloo_(std::move(gloo)), store_(std::move(store)), rank_(rank), size_(size) {}

    int rank() const { return rank_; }
    int size() const { return size_; }

    // Returns all cards in rank order. It calls `on_posted` once Gloo may be given other calls.
    Bytes all_gather(const Bytes& card, milliseconds timeout, const std::atomic<bool>& is_cancelled,
                     const std::function<void()>& on_posted) const {
        const auto deadline = Clock::now() + timeout;
        const auto stalled = [&] {
            return error(SWML_ERROR_TIMEOUT,
                         "not all ranks made the group's first call within " +
                             std::to_string(timeout.count()) + " ms");
        };
        const auto wait_for = [&](const std::function<bool()>& is_ready) {
            poll(is_cancelled, milliseconds(20), [&] {
                if (Clock::now() > deadline) throw stalled();
                return is_ready();
            });
        };
        try {
            if (gloo_) return through_gloo(card, on_posted, wait_for);
            on_posted();
            return through_store(card, wait_for);
        } catch (const python::Exception&) {
            throw;
        } catch (const std::exception& cause) {
            if (Clock::now() > deadline) throw stalled();
            const std::string text = "a rank left before the group's first call: ";
            throw error(SWML_ERROR_JOB_ENDED, text + cause.what());
        }
    }

private:
    using WaitFor = std::function<void(const std::function<bool()>&)>;

    Bytes through_gloo(const Bytes& card, const std::function<void()>& on_posted,
                       const WaitFor& wait_for) const {
        // Each rank has zeros for the others' cards, so the sum has them all.
        std::vector<at::Tensor> all{
            at::zeros({size_ * static_cast<int64_t>(card.size())}, at::kByte)};
        auto* const bytes = static_cast<uint8_t*>(all[0].data_ptr());
        std::copy(card.begin(), card.end(), bytes + rank_ * card.size());
        const auto work = gloo_->allreduce(all);
        on_posted();
        wait_for([&] { return work->isCompleted(); });
        work->wait();
        return {bytes, bytes + all[0].numel()};
    }

    Bytes through_store(const Bytes& card, const WaitFor& wait_for) const {
        // The program's thread may be waiting for a key, and holds the store's connection
        // meanwhile.
        const auto store = store_->clone();
        const auto key_of = [](int rank) { return "card/" + std::to_string(rank); };
        store->set(key_of(rank_), card);
        if (store->add("posted", 1) == size_) {
            std::vector<std::string> keys(size_);
            for (int rank = 0; rank < size_; ++rank) keys[rank] = key_of(rank);
            Bytes all;
            for (const Bytes& its : store->multiGet(keys))
                all.insert(all.end(), its.begin(), its.end());
            store->set("cards", all);
        }
        wait_for([&] { return store->check({"cards"}); });
        return store->get("cards");
    }

    c10::intrusive_ptr<c10d::Backend> gloo_;
    c10::intrusive_ptr<c10d::Store> store_;
    int rank_, size_;
};

} // namespace swml
