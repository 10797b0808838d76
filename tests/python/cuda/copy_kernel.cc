// PyTorch's kernel for copies within a device, with any strides and types. It is not among those of
// standin.py, because the back end's threads must be able to copy without the GIL.
#include <dlfcn.h>

#include <cstdlib>
#include <memory>
#include <vector>

#include "standin.h"

struct Tensor;

// This is at::native::copy_, which needs no kernel between the host and a device.
Tensor *real_copy(Tensor *, Tensor *, bool) asm("_ZN2at6native5copy_ERNS_6TensorERKS1_b");

namespace {
constexpr int CPU = 0;
using Owned = std::shared_ptr<Tensor>;

// Calls a function of PyTorch's stable C interface, which is loaded only after this library.
template <typename... Arguments>
void call(const std::string &name, Arguments... arguments) {
    const auto function = reinterpret_cast<int (*)(Arguments...)>(
        dlsym(RTLD_DEFAULT, ("aoti_torch_" + name).c_str()));
    if (function == nullptr || function(arguments...) != 0)
        std::abort();
}

template <typename T, typename Of>
T get(const std::string &name, Of of) {
    T value{};
    call("get_" + name, of, &value);
    return value;
}

Owned own(Tensor *tensor) {
    return {tensor, [](Tensor *owned) { call("delete_tensor_object", owned); }};
}

// Like a real kernel's arguments, it does not keep the memory from being reused.
struct Layout {
    void *data;
    int type;
    std::vector<int64_t> sizes, strides;
};

Layout layout_of(Tensor *tensor) {
    const auto dimensions = get<int64_t>("dim", tensor);
    const auto *sizes = get<int64_t *>("sizes", tensor),
               *strides = get<int64_t *>("strides", tensor);
    return {standin_bytes(get<void *>("data_ptr", tensor)),
            get<int>("dtype", tensor),
            {sizes, sizes + dimensions},
            {strides, strides + dimensions}};
}

Owned on_host(const Layout &layout) {
    Tensor *tensor = nullptr;
    call("create_tensor_from_blob", layout.data, layout.sizes.size(), layout.sizes.data(),
         layout.strides.data(), int64_t{0}, layout.type, CPU, -1, &tensor);
    return own(tensor);
}

void copy_now(const Layout &to, const Layout &from) {
    call("copy_", on_host(to).get(), on_host(from).get(), 0);
}

void copy(Tensor **stack, uint64_t, uint64_t) {
    Tensor *target = stack[0];
    const Owned source = own(stack[1]);
    if (get<int>("device_type", target) == CPU || get<int>("device_type", source.get()) == CPU) {
        real_copy(target, source.get(), (reinterpret_cast<uintptr_t>(stack[2]) & 1) != 0);
        return;
    }
    const int device = get<int>("device_index", target);
    auto *stream = get<Stream *>("current_cuda_stream", device);
    enqueue(stream != nullptr ? stream : default_stream(device),
            [to = layout_of(target), from = layout_of(source.get())] { copy_now(to, from); });
}
}  // namespace

void convert(void *target, int target_type, void *source, int source_type, int64_t count) {
    copy_now({target, target_type, {count}, {1}}, {source, source_type, {count}, {1}});
}

extern "C" void standin_register_copy() {
    void *library = nullptr;
    call("library_init_impl", "aten", "CUDA", __FILE__, __LINE__, &library);
    call("library_impl", library, "copy_", copy);
}
