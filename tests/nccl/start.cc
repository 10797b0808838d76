// Starts as NCCL does: it loads the environment plugin, then the networks, and then asks the tuner.
//
// usage: start PLUGIN ENV_VERSION [RANKS:NODES:BYTES:RING_COST:CHAIN_COST...]
//
// It prints the settings that it ends up with. With a version of 0 there is no environment plugin.
// Each further argument is an allreduce, on the communicator that has those ranks and nodes.
// The variable MINOR has NCCL's minor version.
#include <array>
#include <map>
#include <memory>
#include <sstream>

#include "plugin.h"

namespace nccl {
namespace {

constexpr int ALLREDUCE = 4, ALGORITHMS = 7, PROTOCOLS = 3, RING = 1, CHAIN = 3, SIMPLE = 2;

using GetEnv = const char* (*)(const char*);

std::string read(GetEnv get_env, const std::string& name) {
    const char* value = get_env(name.c_str());
    if (value != nullptr) say(name + "=" + value);
    return value != nullptr ? value : "";
}

// Returns the first of the list that loads and starts.
std::unique_ptr<Plugin> choose_network(GetEnv get_env) {
    std::istringstream list(read(get_env, "NCCL_NET_PLUGIN"));
    for (std::string path; std::getline(list, path, ',');) {
        if (path.find("swml.so") == std::string::npos) {
            // Any other file stands for a plugin that works.
            if (std::filesystem::exists(path)) return nullptr;
            continue;
        }
        auto plugin = std::make_unique<Plugin>(path);
        if (plugin->table<Net<10>>("ncclNetPlugin", 10).init(log, nullptr) == success)
            return plugin;
    }
    return nullptr;
}

void ask(const Tuner& tuner, const std::vector<std::string>& calls) {
    std::map<std::pair<size_t, size_t>, void*> contexts;
    for (const std::string& call : calls) {
        std::array<float, size_t{ALGORITHMS} * PROTOCOLS> costs{};
        costs.fill(-1);
        size_t ranks = 0;
        size_t nodes = 0;
        size_t bytes = 0;
        char colon = 0;
        std::istringstream(call) >> ranks >> colon >> nodes >> colon >> bytes >> colon >>
            costs[RING * PROTOCOLS + SIMPLE] >> colon >> costs[CHAIN * PROTOCOLS + SIMPLE];
        void*& context = contexts[{ranks, nodes}];
        if (context == nullptr) check(tuner.init(ranks, nodes, log, &context), "tuner.init");
        const auto before = costs;
        int channels = 0;
        check(tuner.get_coll_info(context, ALLREDUCE, bytes, 1, costs.data(), ALGORITHMS, PROTOCOLS,
                                  0, &channels),
              "getCollInfo");
        require(costs == before && channels == 0, "NCCL's own tuning");
    }
    for (const auto& context : contexts) check(tuner.destroy(context.second), "tuner.destroy");
}

void start(const std::string& path, int env_version, const std::vector<std::string>& calls) {
    const Plugin env_plugin(path);
    GetEnv get_env = [](const char* name) -> const char* { return std::getenv(name); };
    if (env_version != 0) {
        const auto& env = env_plugin.table<Env>("ncclEnvPlugin", env_version);
        const char* minor = std::getenv("MINOR");
        check(env.init(2, minor != nullptr ? std::stoi(minor) : 30, 0, "", log), "env.init");
        get_env = env.get_env;
    }
    for (const char* name : {"NCCL_COLLNET_ENABLE", "NCCL_NET_PLUGIN_REF_COUNT", "NCCL_DEBUG"})
        read(get_env, name);
    const auto network = choose_network(get_env);
    say(network ? "network swml" : "network other");
    read(get_env, "NCCL_ALGO");
    if (network) ask(network->table<Tuner>("ncclTunerPlugin", 4), calls);
}

} // namespace
} // namespace nccl

int main(int count, char** arguments) try {
    nccl::require(count > 2, "PLUGIN ENV_VERSION [ALLREDUCE...]");
    nccl::start(arguments[1], std::stoi(arguments[2]), {arguments + 3, arguments + count});
} catch (const std::exception& error) {
    nccl::fail(error.what());
}
