// Where the values of some tensors lie in the one array that the worker takes.
#pragma once

#include <c10/core/InferenceMode.h>

#include <optional>

#include "footprint.h"

namespace swml {

// Each tensor's values are cut into `rows` equal runs. The array has the first run of each tensor,
// then the second of each, and so on.
struct Layout {
    Tensors tensors;
    int64_t rows = 1;

    int64_t count() const {
        int64_t all = 0;
        for (const at::Tensor& tensor : tensors) all += tensor.numel();
        return all;
    }

    // These aliases are outside autograd, to which Gloo's writes are invisible too. They also have
    // no Python object, for which our threads would need the GIL.
    Layout aliased() const {
        Layout aliases{{}, rows};
        for (const at::Tensor& tensor : tensors) aliases.tensors.push_back(tensor.variable_data());
        return aliases;
    }

    // Returns the array, if the tensors are that already, as the chunks of a larger one are.
    std::optional<char*> address(at::ScalarType dtype) const {
        if (rows > 1 && tensors.size() > 1) return {};
        auto* const first = static_cast<char*>(tensors[0].data_ptr());
        const char* next = first;
        for (const at::Tensor& tensor : tensors) {
            if (!is_flat(tensor, dtype) || tensor.const_data_ptr() != next) return {};
            next += tensor.nbytes();
        }
        return first;
    }

    // Returns the array as a view, if it is one tensor.
    std::optional<at::Tensor> view(at::ScalarType dtype) const {
        if (tensors.size() > 1 || !is_flat(tensors[0], dtype)) return {};
        return tensors[0].view(-1);
    }

    at::Tensor new_array(at::ScalarType dtype) const {
        return at::empty({count()}, tensors[0].options().dtype(dtype));
    }

    at::Tensor packed(at::ScalarType dtype) const {
        const c10::InferenceMode mode;
        at::Tensor array = new_array(dtype);
        for_each(array, [](const at::Tensor& tensor, const at::Tensor& runs) {
            runs.copy_(tensor.reshape(runs.sizes()));
        });
        return array;
    }

    void unpack(const at::Tensor& array) const {
        const c10::InferenceMode mode;
        for_each(array, [](const at::Tensor& tensor, const at::Tensor& runs) {
            if (tensor.is_contiguous()) {
                tensor.view(runs.sizes()).copy_(runs);
            } else {
                tensor.copy_(runs.reshape(tensor.sizes()));
            }
        });
    }

    // Whether the values lie in memory as the worker takes them: aligned, and in their order.
    static bool is_flat(const at::Tensor& tensor, at::ScalarType dtype) {
        return tensor.scalar_type() == dtype && tensor.is_contiguous() && !tensor.is_neg() &&
               !tensor.is_conj() &&
               reinterpret_cast<intptr_t>(tensor.const_data_ptr()) % tensor.element_size() == 0;
    }

private:
    // A tensor's runs have its own shape where they can, which spares strided ones a second copy.
    template <typename Action> void for_each(const at::Tensor& array, Action action) const {
        const at::Tensor table = array.view({rows, array.numel() / rows});
        int64_t start = 0;
        for (const at::Tensor& tensor : tensors) {
            const at::Tensor runs = table.narrow(1, start, tensor.numel() / rows);
            action(tensor, runs.is_contiguous() ? runs.view(tensor.sizes()) : runs);
            start += runs.size(1);
        }
    }
};

} // namespace swml
