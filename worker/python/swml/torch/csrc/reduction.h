// Which types and operators swml takes, and as what.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include <algorithm>
#include <optional>

#include "footprint.h"
#include "swml.h"

namespace swml {

// How floats travel in a reduction. Python knows these numbers.
enum class Wire { exact = 0, bf16 = 1, mxfp8 = 2 };

// Python sets it around a call, which has no argument to spare.
inline thread_local Wire wire = Wire::exact;

struct Reduction {
    swml_type type;
    swml_op op;
    // The values' type in the worker's memory, which may be wider than the tensors'.
    at::ScalarType dtype;
    // The worker averages only floats, so sums of integers are divided afterwards.
    int64_t divisor;

    // All ranks must get the same answer, so this looks at neither strides nor addresses.
    static std::optional<Reduction> of(const Tensors& tensors, const c10d::ReduceOp& op,
                                       int ranks) {
        if (!are_alike(tensors)) return {};
        auto dtype = tensors[0].scalar_type();
        const bool divides = op == c10d::ReduceOp::AVG && at::isIntegralType(dtype, false);
        // The sum must not wrap where the average would fit.
        if (divides) dtype = at::kLong;
        const auto our_type = type_of(dtype);
        const auto our_op = divides ? SWML_SUM : op_of(op);
        if (!our_type || !our_op) return {};
        return Reduction{on_wire(*our_type, *our_op), *our_op, dtype, divides ? ranks : 1};
    }

    // An all-gather takes any type, and is never rounded.
    static std::optional<Reduction> copy_of(const Tensors& tensors) {
        if (!are_alike(tensors)) return {};
        const auto dtype = tensors[0].scalar_type();
        return Reduction{type_of(dtype).value_or(SWML_BYTE), SWML_SUM, dtype, 1};
    }

    bool is_lossy() const { return type != type_of(dtype).value_or(SWML_BYTE); }

    c10d::ReduceOp pytorchs_op() const {
        switch (op) {
        case SWML_AVG: return c10d::ReduceOp::AVG;
        case SWML_MIN: return c10d::ReduceOp::MIN;
        case SWML_MAX: return c10d::ReduceOp::MAX;
        default: return c10d::ReduceOp::SUM;
        }
    }

private:
    static bool are_alike(const Tensors& tensors) {
        const auto is_like_first = [&](const at::Tensor& tensor) {
            return has_memory(tensor) && !tensor.is_quantized() &&
                   tensor.dtype() == tensors[0].dtype() && tensor.device() == tensors[0].device();
        };
        return !tensors.empty() && std::all_of(tensors.begin(), tensors.end(), is_like_first);
    }

    static swml_type on_wire(swml_type type, swml_op op) {
        if (wire == Wire::bf16 && type == SWML_F32) return SWML_F32_AS_BF16;
        if (wire != Wire::mxfp8 || (op != SWML_SUM && op != SWML_AVG)) return type;
        if (type == SWML_F32) return SWML_F32_AS_MXFP8;
        return type == SWML_BF16 ? SWML_BF16_AS_MXFP8 : type;
    }

    static std::optional<swml_type> type_of(at::ScalarType dtype) {
        switch (dtype) {
        case at::kInt: return SWML_I32;
        case at::kLong: return SWML_I64;
        case at::kHalf: return SWML_F16;
        case at::kBFloat16: return SWML_BF16;
        case at::kFloat: return SWML_F32;
        case at::kDouble: return SWML_F64;
        default: return {};
        }
    }

    static std::optional<swml_op> op_of(const c10d::ReduceOp& op) {
        switch (op) {
        case c10d::ReduceOp::SUM: return SWML_SUM;
        case c10d::ReduceOp::AVG: return SWML_AVG;
        case c10d::ReduceOp::MIN: return SWML_MIN;
        case c10d::ReduceOp::MAX: return SWML_MAX;
        default: return {};
        }
    }
};

} // namespace swml
