// One node of a job that uses the plugin's CollNet as NCCL does, and checks every result.
//
// usage: collnet PLUGIN VERSION DIRECTORY RANK RANKS STEP...
//
// The nodes meet in DIRECTORY. `Node::steps` has the steps, whose numbers follow after colons.
#include <unistd.h>

#include <array>
#include <csignal>
#include <future>
#include <map>
#include <optional>
#include <sstream>

#include "proxy.h"

namespace nccl {
namespace {

using Clock = std::chrono::steady_clock;
using Numbers = std::vector<size_t>;
using std::to_string;

// NCCL has a service thread and a progress thread, and neither is the one that ran `init`.
template <typename Work> auto on_other_thread(Work work) {
    return std::async(std::launch::async, work);
}

// The plugin's CollNet once it has started, in any version.
struct Started {
    const CollNetCalls* calls;
    std::function<Result(void* handle, void** listener)> listen;
    std::function<void()> finalize;
};

template <int VERSION> Started start(const Plugin& plugin) {
    const auto* net = &plugin.table<Net<VERSION>>("ncclNetPlugin", VERSION);
    const auto* own = &plugin.table<CollNet<VERSION>>("ncclCollNetPlugin", VERSION);
    Started started{&own->calls, {}, [] {}};
    if constexpr (VERSION == 10) {
        check(net->init(log, nullptr), "net.init");
        check(own->init(log), "init");
        started.listen = [=](void* handle, void** listener) {
            return own->listen(0, handle, listener);
        };
    } else {
        Config config;
        void* net_context = nullptr;
        void* context = nullptr;
        check(net->init(&net_context, 1, &config, log, nullptr), "net.init");
        check(own->init(&context, 1, log), "init");
        started.listen = [=](void* handle, void** listener) {
            return own->listen(context, 0, handle, listener);
        };
        started.finalize = [=] {
            check(net->finalize(net_context), "net.finalize");
            check(own->finalize(context), "finalize");
        };
    }
    int devices = 0;
    check(own->devices(&devices), "devices");
    require(devices == 1, "one device on every node");
    Properties<VERSION> of_net{};
    Properties<VERSION> properties{};
    check(net->get_properties(0, &of_net), "net.getProperties");
    check(own->get_properties(0, &properties), "getProperties");
    require(std::string(properties.name) == of_net.name, "the network's device");
    require(properties.memory_kinds == host_memory && properties.max_collective_bytes >= 4 << 20,
            "room for requests in host memory");
    return started;
}

class Node {
public:
    Node(std::string path, int version, Bootstrap bootstrap)
        : path_(std::move(path)), plugin_(path_), bootstrap_(std::move(bootstrap)),
          start_(std::array{start<10>, start<11>, start<12>}.at(version - 10)),
          started_(start_(*plugin_)) {}

    void take(const std::string& step) {
        std::istringstream words(step);
        std::string name;
        Numbers numbers;
        std::getline(words, name, ':');
        for (std::string word; std::getline(words, word, ':');) numbers.push_back(std::stoul(word));
        steps(numbers).at(name)();
    }

private:
    std::map<std::string, std::function<void()>> steps(const Numbers& numbers) {
        return {
            // It makes a communicator with that many channels, which later steps use.
            {"connect", [&] { connect(numbers.empty() ? 2 : numbers[0]); }},
            {"trace", [&] { replay_trace(); }},
            {"types", [&] { reduce_every_type(); }},
            // The numbers are the bytes of f32, and how many times.
            {"sum", [&] { time_sums(numbers.at(0), numbers.at(1)); }},
            // It goes on until the file "enough" is in DIRECTORY, and then once more.
            {"sum-until-told", [&] { sum_until_told(numbers.at(0)); }},
            {"sum-on-all", [&] { sum_on_all(numbers.at(0)); }},
            // It leaves all slots outstanding.
            {"post", [&] { proxies_.back().post(tensor(1 << 20, f32, sum), 0); }},
            {"sum-and-register", [&] { sum_and_register(); }},
            {"close", [&] { close([] {}); }},
            // The other nodes go on, while this one is between freeing its memory and closing.
            {"close-slowly", [&] { close([&] { bootstrap_.barrier(), bootstrap_.barrier(); }); }},
            {"reload", [&] { reload(); }},
            {"barrier", [&] { bootstrap_.barrier(); }},
            {"sleep",
             [&] { std::this_thread::sleep_for(std::chrono::milliseconds(numbers.at(0))); }},
            {"idle", [] { say("idle"), pause(); }},
            {"stop", [] { (void)std::raise(SIGSTOP); }},
        };
    }

    void connect(size_t channels) {
        void* comm = on_other_thread([&] { return listen_and_connect(); }).get();
        if (comm != nullptr) proxies_.emplace_back(*started_.calls, comm, channels);
        say(comm != nullptr ? "connected" : "ring");
    }

    void* listen_and_connect() {
        std::string handle(HANDLE_BYTES + 1, 0);
        void* listener = nullptr;
        check(started_.listen(handle.data(), &listener), "listen");
        require(handle.back() == 0, "a handle that fits");
        auto handles = bootstrap_.all_gather(handle);
        std::vector<void*> pointers(handles.size());
        for (size_t rank = 0; rank < handles.size(); rank++) pointers[rank] = handles[rank].data();
        void* comm = nullptr;
        const Result result = started_.calls->connect(pointers.data(), bootstrap_.ranks(),
                                                      bootstrap_.rank(), listener, &comm);
        // NCCL looks only at the pointer, and does not close the listener after a failure.
        require((result == success) == (comm != nullptr), "a collComm only on success");
        if (comm != nullptr) check(started_.calls->close_listen(listener), "closeListen");
        return comm;
    }

    Tensor tensor(size_t count, Type type, Op op) {
        return {count, type, op, bootstrap_.rank(), bootstrap_.ranks(), tensors_++};
    }

    bool allreduce(const Tensor& tensor) {
        const Result result =
            on_other_thread([&] { return proxies_.back().allreduce(tensor); }).get();
        if (result != success) say("test returned " + to_string(result));
        return result == success;
    }

    // These are the calls of a recorded run of PyTorch on NCCL 2.28.9.
    void replay_trace() {
        proxies_.back().set_verbose(true);
        if (allreduce(tensor(1, f32, sum)) && allreduce(tensor(300001, f32, sum)) &&
            allreduce(tensor(40000, bf16, sum)) && allreduce(tensor(3, i64, max)))
            say("replayed");
        proxies_.back().set_verbose(false);
    }

    void reduce_every_type() {
        std::string reduced = "reduced";
        for (int type = 0; type < types; type++)
            for (int op = 0; op < ops; op++) {
                int is_supported = -1;
                check(started_.calls->reduce_support(Type(type), Op(op), &is_supported), "support");
                if (is_supported != 0 && allreduce(tensor(20001, Type(type), Op(op))))
                    reduced += " " + to_string(type) + "/" + to_string(op);
            }
        say(reduced);
    }

    void time_sums(size_t bytes, size_t times) {
        const auto start = Clock::now();
        for (size_t time = 0; time < times; time++)
            if (!allreduce(tensor(bytes / sizeof(float), f32, sum))) return;
        say("summed in " + to_string(std::chrono::duration<double>(Clock::now() - start).count()));
    }

    void sum_until_told(size_t bytes) {
        for (bool is_told = false; !is_told;) {
            is_told = bootstrap_.all_gather(bootstrap_.has("enough") ? "yes" : "no")[0] == "yes";
            if (!allreduce(tensor(bytes / sizeof(float), f32, sum))) return;
        }
        say("summed");
    }

    // NCCL keeps no order between communicators, so each node starts another one first.
    void sum_on_all(size_t bytes) {
        std::vector<std::future<Result>> results;
        for (size_t index = 0; index < proxies_.size(); index++)
            results.push_back(on_other_thread([=, values = tensor(bytes / 4, f32, sum)] {
                const size_t place = (index + bootstrap_.rank()) % proxies_.size();
                std::this_thread::sleep_for(std::chrono::milliseconds(50 * place));
                return proxies_[index].allreduce(values);
            }));
        for (auto& result : results) check(result.get(), "test");
        say("summed on " + to_string(results.size()));
    }

    // The other nodes must wait at a barrier, so that this one's requests are outstanding.
    void sum_and_register() {
        auto summing = on_other_thread([&] { time_sums(4 << 20, 1); });
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
        proxies_.back().register_and_deregister_other_memory();
        bootstrap_.barrier();
    }

    void close(const std::function<void()>& after_freeing) {
        on_other_thread([&] { proxies_.back().close(after_freeing); }).get();
        proxies_.pop_back();
        say("closed");
    }

    // NCCL unloads the library after its last communicator.
    void reload() {
        started_.finalize();
        plugin_.reset();
        void* library = dlopen(path_.c_str(), RTLD_NOW | RTLD_NOLOAD);
        require(library != nullptr, "the library's code to stay for its threads");
        dlclose(library);
        started_ = start_(plugin_.emplace(path_));
    }

    std::string path_;
    std::optional<Plugin> plugin_;
    Bootstrap bootstrap_;
    Started (*start_)(const Plugin&);
    Started started_;
    std::deque<Proxy> proxies_;
    int tensors_ = 0;
};

} // namespace
} // namespace nccl

int main(int count, char** arguments) try {
    nccl::require(count > 6, "PLUGIN VERSION DIRECTORY RANK RANKS STEP...");
    const nccl::Bootstrap bootstrap(arguments[3], std::stoi(arguments[4]), std::stoi(arguments[5]));
    nccl::Node node(arguments[1], std::stoi(arguments[2]), bootstrap);
    for (int step = 6; step < count; step++) node.take(arguments[step]);
} catch (const std::exception& error) {
    nccl::fail(error.what());
}
