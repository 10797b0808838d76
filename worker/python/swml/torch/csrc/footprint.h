// The memory that a call's arguments take, which decides the calls that it must wait for.
#pragma once

#include <ATen/ATen.h>

#include <optional>
#include <utility>
#include <vector>

namespace swml {

using Tensors = std::vector<at::Tensor>;

// A subclass that does its own dispatch, such as DTensor, may only wrap other tensors.
inline bool has_memory(const at::Tensor& tensor) {
    return tensor.layout() == at::kStrided && (tensor.is_cpu() || tensor.is_cuda()) &&
           !tensor.is_nested() && !tensor.key_set().has(c10::DispatchKey::Python);
}

class Footprint {
public:
    template <typename... Arguments> explicit Footprint(const Arguments&... arguments) {
        (add(arguments), ...);
    }

    int64_t bytes() const { return bytes_; }
    std::optional<at::Device> gpu() const { return gpu_; }
    bool is_cuda() const { return gpu_.has_value(); }

    bool overlaps(const Footprint& other) const {
        for (const auto& [start, end] : spans_)
            for (const auto& [its_start, its_end] : other.spans_)
                if (start < its_end && its_start < end) return true;
        return false;
    }

private:
    template <typename Other> void add(const Other&) {}

    template <typename Item> void add(const std::vector<Item>& items) {
        for (const Item& item : items) add(item);
    }

    void add(const at::Tensor& tensor) {
        if (tensor.is_cuda()) gpu_ = tensor.device();
        if (tensor.is_sparse()) {
            bytes_ += static_cast<int64_t>(tensor._values().nbytes() + tensor._indices().nbytes());
        } else if (has_memory(tensor) && tensor.numel() > 0) {
            int64_t extent = 1;
            for (int64_t dim = 0; dim < tensor.dim(); ++dim)
                extent += (tensor.size(dim) - 1) * tensor.stride(dim);
            const auto start = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
            spans_.emplace_back(start, start + extent * tensor.element_size());
            bytes_ += tensor.numel() * tensor.element_size();
        }
    }

    // Each reaches from a tensor's first value to its last.
    c10::SmallVector<std::pair<intptr_t, intptr_t>, 2> spans_;
    int64_t bytes_ = 0;
    std::optional<at::Device> gpu_;
};

} // namespace swml
