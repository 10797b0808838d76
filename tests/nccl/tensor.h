// The values that each rank reduces, and the right result. All are small whole numbers, which every
// type holds exactly.
#pragma once

#include <algorithm>
#include <cstring>
#include <string>

#include "abi.h"

namespace nccl {

template <typename T> std::string bytes_of(T value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
}

inline std::string encode(Type type, int value) {
    const auto single = static_cast<float>(value);
    uint32_t bits = 0;
    std::memcpy(&bits, &single, sizeof bits);
    const uint32_t half = (bits >> 16 & 0x8000) | ((bits & 0x7fffffff) - (112U << 23)) >> 13;
    switch (type) {
    case i32: return bytes_of<int32_t>(value);
    case i64: return bytes_of<int64_t>(value);
    case f16: return bytes_of<uint16_t>(value == 0 ? 0 : half);
    case bf16: return bytes_of<uint16_t>(bits >> 16);
    case f64: return bytes_of<double>(value);
    default: return bytes_of(single);
    }
}

class Tensor {
public:
    // Tensors with different seeds have different values.
    Tensor(size_t count, Type type, Op op, int rank, int ranks, int seed)
        : type_(type), op_(op), element_bytes_(encode(type, 0).size()),
          bytes_(count * element_bytes_) {
        for (int index = 0; index < PERIOD; index++) {
            const auto value = [&](int of) {
                return (index + seed) * (of + 3) * 37 % 101 % 15 - 7;
            };
            int result = value(0);
            for (int other = 1; other < ranks; other++) {
                const int its = value(other);
                result = op == sum   ? result + its
                         : op == max ? std::max(result, its)
                                     : std::min(result, its);
            }
            own_ += encode(type, value(rank));
            results_ += encode(type, result);
        }
    }

    Type type() const { return type_; }
    Op op() const { return op_; }
    size_t element_bytes() const { return element_bytes_; }
    size_t bytes() const { return bytes_; }

    // Both go no further than the tensor's end.
    void copy_to(char* slot, size_t offset, size_t bytes) const {
        for_pieces(offset, bytes, [&](size_t done, size_t from, size_t length) {
            std::memcpy(slot + done, &own_[from], length);
        });
    }

    bool is_result(const char* slot, size_t offset, size_t bytes) const {
        bool is_right = true;
        for_pieces(offset, bytes, [&](size_t done, size_t from, size_t length) {
            is_right &= std::memcmp(slot + done, &results_[from], length) == 0;
        });
        return is_right;
    }

private:
    // It is prime, so that a block in the wrong place shows.
    static constexpr int PERIOD = 1021;

    template <typename Visit> void for_pieces(size_t offset, size_t bytes, Visit visit) const {
        bytes = std::min(bytes, bytes_ - offset);
        for (size_t done = 0, length = 0; done < bytes; done += length) {
            const size_t from = (offset + done) % own_.size();
            length = std::min(bytes - done, own_.size() - from);
            visit(done, from, length);
        }
    }

    Type type_;
    Op op_;
    size_t element_bytes_, bytes_;
    std::string own_, results_;
};

} // namespace nccl
