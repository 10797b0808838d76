// The steps by which a call's values reach flat host memory, and its results the tensors.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <optional>

#include "gpu.h"
#include "request.h"

namespace swml {

// The caller's thread makes it, and copies nothing. Each chunk is a call of the worker's.
class Staging {
public:
    Staging() = default;
    Staging(const Staging&) = delete;
    virtual ~Staging() = default;

    // Whether the worker gets the tensors' own memory, and so can keep calls on it in order.
    virtual bool is_in_place() const { return false; }
    // The streams on which our threads copy.
    virtual std::optional<Gpus::Streams> streams() const { return {}; }

    // The starter thread asks this, and then packs, and reserves and fetches each chunk.
    virtual bool is_input_ready() const { return true; }
    virtual void pack() {}
    virtual int64_t chunks() const { return 1; }
    // Returns host memory for a chunk that needs some. Unless this throws, `release` must follow.
    virtual at::Tensor reserve(int64_t /*chunk*/) { return {}; }
    virtual Request fetch(int64_t chunk, const at::Tensor& on_host) = 0;

    // The finisher thread stores and releases each chunk, and then unpacks.
    virtual void store(int64_t /*chunk*/, const at::Tensor& /*on_host*/) {}
    virtual void release() {}
    virtual void unpack() {}
    // This comes last, whatever has failed.
    virtual void end(const std::exception_ptr& /*failure*/) noexcept {}
};

// What a job needs to make a call. An empty plan moves no values.
struct Plan {
    // It is there if one call of the worker's, on the tensors' own memory, is all that it takes.
    std::optional<Request> direct;
    // The job calls it at most once, and before `submit` returns.
    std::function<std::unique_ptr<Staging>(Gpus&)> stage;
};

} // namespace swml
