// Which reduce-scatters and all-gathers swml can do, and how their tensors make up segments.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "layout.h"
#include "reduction.h"
#include "request.h"

namespace swml {

// The *part* is this rank's segment, and the *whole* has a segment for each rank.
//
// All ranks must choose alike, so nothing here looks at shapes, strides or addresses. A call whose
// lengths do not fit is left to the wrapped back end, which may take it or say what is wrong.
struct Sharded {
    Kind kind;
    Layout part, whole;
    Reduction reduction;
    // The values in a segment.
    int64_t length;

    using Operator = std::optional<c10d::ReduceOp>;

    // Each of `wholes` has every rank's values of one of `parts`. An all-gather has no operator.
    static std::optional<Sharded> joined(const Tensors& parts, const Tensors& wholes,
                                         const Operator& op, int ranks) {
        if (parts.size() != wholes.size()) return {};
        for (size_t it = 0; it < parts.size(); ++it)
            if (wholes[it].numel() != ranks * parts[it].numel()) return {};
        return of({parts}, {wholes, ranks}, op, ranks);
    }

    // Each of `lists` is one rank's `parts`.
    static std::optional<Sharded> listed(const Tensors& parts, const std::vector<Tensors>& lists,
                                         const Operator& op, int ranks) {
        if (lists.size() != static_cast<size_t>(ranks)) return {};
        Tensors all;
        for (const Tensors& list : lists) {
            if (list.size() != parts.size()) return {};
            for (size_t it = 0; it < parts.size(); ++it)
                if (list[it].numel() != parts[it].numel()) return {};
            all.insert(all.end(), list.begin(), list.end());
        }
        return of({parts}, {std::move(all)}, op, ranks);
    }

    const Layout& input() const { return kind == Kind::allgather ? part : whole; }
    const Layout& output() const { return kind == Kind::allgather ? whole : part; }

    void copy_input() {
        for (at::Tensor& tensor : (kind == Kind::allgather ? part : whole).tensors)
            tensor = tensor.variable_data().clone(at::MemoryFormat::Contiguous);
    }

    int64_t segment_bytes() const {
        return length * static_cast<int64_t>(at::elementSize(reduction.dtype));
    }

    Request request(const void* from, void* to) const {
        const int64_t count = reduction.type == SWML_BYTE ? segment_bytes() : length;
        return {kind, from, to, count, reduction.type, reduction.op};
    }

private:
    static std::optional<Sharded> of(Layout part, Layout whole, const Operator& op, int ranks) {
        Tensors all = part.tensors;
        all.insert(all.end(), whole.tensors.begin(), whole.tensors.end());
        const auto reduction = op ? Reduction::of(all, *op, ranks) : Reduction::copy_of(all);
        if (!reduction) return {};
        const int64_t length = part.count();
        const Kind kind = op ? Kind::reduce_scatter : Kind::allgather;
        return Sharded{kind, std::move(part), std::move(whole), *reduction, length};
    }
};

} // namespace swml
