// Device memory, pinned memory, and the copies between them.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "standin.h"

namespace {
// The values are those of CUDA's memory types.
enum Kind { PAGEABLE, PINNED, DEVICE };

struct Block {
    Kind kind = PAGEABLE;
    int device = 0;
    size_t size = 0;
};

struct Attributes {
    Kind kind;
    int device;
    const void *device_pointer, *host_pointer;
};

std::mutex lock;
std::map<const char *, Block, std::greater<>> blocks;

Block find(const void *pointer) {
    const auto *byte = static_cast<const char *>(pointer);
    const std::lock_guard guard(lock);
    const auto found = blocks.lower_bound(byte);
    return found != blocks.end() && byte < found->first + found->second.size ? found->second
                                                                             : Block{};
}

std::string name_of(const Block &block) {
    return block.kind == DEVICE ? "device" : block.kind == PINNED ? "pinned" : "pageable";
}

// The CPU faults on a device pointer, and the bytes are in a second half behind it.
Status allocate(void **pointer, size_t size, Kind kind) {
    size = (size / 4096 + static_cast<size_t>(size % 4096 != 0 || size == 0)) * 4096;
    *pointer = mmap(nullptr, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (*pointer == MAP_FAILED || (kind == DEVICE && mprotect(*pointer, size, PROT_NONE) != 0))
        return INVALID_VALUE;
    const Block block{kind, make_context(), size};
    note("allocate " + name_of(block) + " " + std::to_string(size));
    const std::lock_guard guard(lock);
    blocks[static_cast<char *>(*pointer)] = block;
    return SUCCESS;
}

Status release(void *pointer) {
    cudaDeviceSynchronize();
    const Block block = find(pointer);
    if (block.kind == PAGEABLE)
        return pointer == nullptr ? SUCCESS : INVALID_VALUE;
    note("allocate " + name_of(block) + " -" + std::to_string(block.size));
    const std::lock_guard guard(lock);
    blocks.erase(static_cast<char *>(pointer));
    munmap(pointer, 2 * block.size);
    return SUCCESS;
}
}  // namespace

extern "C" {
char *standin_bytes(const void *pointer) {
    const Block block = find(pointer);
    return static_cast<char *>(const_cast<void *>(pointer)) +
           (block.kind == DEVICE ? block.size : 0);
}

Status cudaMalloc(void **pointer, size_t size) { return allocate(pointer, size, DEVICE); }
Status cudaHostAlloc(void **pointer, size_t size, unsigned) {
    return allocate(pointer, size, PINNED);
}
Status cudaFree(void *pointer) { return release(pointer); }
Status cudaFreeHost(void *pointer) { return release(pointer); }

Status cudaPointerGetAttributes(Attributes *attributes, const void *pointer) {
    const Block block = find(pointer);
    *attributes = {block.kind, block.device, pointer, block.kind == DEVICE ? nullptr : pointer};
    return SUCCESS;
}

// As in CUDA, pageable memory is read or written before the call returns.
Status cudaMemcpyAsync(void *target, const void *source, size_t size, int, Stream *stream) {
    const Block to = find(target), from = find(source);
    note("copy " + describe(stream) + " " + name_of(from) + " " + name_of(to) + " " +
         std::to_string(size));
    char *out = standin_bytes(target), *in = standin_bytes(source);
    Task task = [=] { std::memmove(out, in, size); };
    if (from.kind == PAGEABLE)
        task = [=, kept = std::vector(in, in + size)] { std::memmove(out, kept.data(), size); };
    const Mark mark = enqueue(stream, std::move(task));
    if (to.kind == PAGEABLE)
        wait_for(mark);
    return SUCCESS;
}

Status cudaMemsetAsync(void *target, int value, size_t size, Stream *stream) {
    enqueue(stream, [=] { std::memset(standin_bytes(target), value, size); });
    return SUCCESS;
}
}
