// Reads switchml.cfg: `[section]` lines, `key = value` lines, and comments that begin with `#`.
#include "switchml/config.h"

#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <fstream>
#include <iostream>
#include <limits>
#include <map>
#include <set>
#include <sstream>
#include <stdexcept>
#include <variant>
#include <vector>

namespace switchml {
namespace {

using Field =
    std::variant<std::string*, bool*, uint16_t*, uint32_t*, uint64_t*, float*, double*>;

std::map<std::string, Field> FieldsOf(Config& config) {
    auto& general = config.general_;
    auto& [dpdk, rdma, dummy] = config.backend_;
    return {
        {"general.rank", &general.rank},
        {"general.num_workers", &general.num_workers},
        {"general.controller_ip", &general.controller_ip_str},
        {"general.controller_port", &general.controller_port},
        {"general.backend", &general.backend},
        {"general.instant_job_completion", &general.instant_job_completion},
        {"general.num_worker_threads", &general.num_worker_threads},
        {"general.max_outstanding_packets", &general.max_outstanding_packets},
        {"general.packet_numel", &general.packet_numel},
        {"general.scheduler", &general.scheduler},
        {"general.prepostprocessor", &general.prepostprocessor},
        {"general.timeout", &general.timeout},
        {"general.timeout_threshold", &general.timeout_threshold},
        {"general.timeout_threshold_increment", &general.timeout_threshold_increment},
        {"backend.dpdk.worker_port", &dpdk.worker_port},
        {"backend.dpdk.worker_ip", &dpdk.worker_ip_str},
        {"backend.dpdk.cores", &dpdk.cores_str},
        {"backend.dpdk.extra_eal_options", &dpdk.extra_eal_options},
        {"backend.dpdk.port_id", &dpdk.port_id},
        {"backend.dpdk.pool_size", &dpdk.pool_size},
        {"backend.dpdk.pool_cache_size", &dpdk.pool_cache_size},
        {"backend.dpdk.burst_rx", &dpdk.burst_rx},
        {"backend.dpdk.burst_tx", &dpdk.burst_tx},
        {"backend.dpdk.bulk_drain_tx_us", &dpdk.bulk_drain_tx_us},
        {"backend.rdma.msg_numel", &rdma.msg_numel},
        {"backend.rdma.device_name", &rdma.device_name},
        {"backend.rdma.device_port_id", &rdma.device_port_id},
        {"backend.rdma.gid_index", &rdma.gid_index},
        {"backend.rdma.use_gdr", &rdma.use_gdr},
        {"backend.dummy.bandwidth", &dummy.bandwidth},
        {"backend.dummy.process_packets", &dummy.process_packets},
    };
}

// Each of these returns an empty text, or what the value should have been.
std::string Parse(const std::string& text, std::string* field) {
    *field = text;
    return "";
}

std::string Parse(const std::string& text, bool* field) {
    const char* const words[] = {"false", "true", "no", "yes", "off", "on", "0", "1"};
    for (size_t at = 0; at < std::size(words); at++) {
        *field = at % 2;
        if (strcasecmp(text.c_str(), words[at]) == 0) return "";
    }
    return "true or false";
}

template <typename Number>
std::string Parse(const std::string& text, Number* field) {
    std::istringstream stream(text);
    // The program may have chosen a locale, in which the file would mean something else.
    stream.imbue(std::locale::classic());
    if (text[0] != '-' && stream >> *field && stream.eof()) return "";
    if (std::is_floating_point_v<Number>) return "a number, such as 10 or 0.5";
    return "a whole number from 0 to " + std::to_string(std::numeric_limits<Number>::max());
}

std::string Trim(const std::string& text) {
    const char* blanks = " \t\r";
    size_t start = text.find_first_not_of(blanks);
    return start == text.npos ? "" : text.substr(start, text.find_last_not_of(blanks) + 1 - start);
}

void Read(std::istream& file, const std::string& path, Config& config) {
    const auto fields = FieldsOf(config);
    std::set<std::string> seen;
    std::string line, section;
    for (int number = 1; std::getline(file, line); number++) {
        auto fault = [&](const std::string& problem) {
            return std::invalid_argument(path + ":" + std::to_string(number) + ": " + problem);
        };
        if (line.find('\0') != line.npos) throw fault("this is not plain text: save it as UTF-8");
        if (number == 1 && line.rfind("\xEF\xBB\xBF", 0) == 0) line.erase(0, 3);
        if (Trim(line).find('\r') != line.npos) throw fault("end each line with LF or CRLF");
        line = Trim(line.substr(0, line.find('#')));
        if (std::any_of(line.begin(), line.end(), [](char byte) { return byte & 0x80; }))
            throw fault("a character here, perhaps an invisible one, is not ASCII: type it again");
        if (line.empty()) continue;
        if (line.front() == '[' && line.back() == ']') {
            section = Trim(line.substr(1, line.size() - 2)) + ".";
            continue;
        }

        size_t equals = line.find('=');
        if (equals == line.npos) throw fault("write `key = value`, `[section]` or `# comment`");
        std::string key = section + Trim(line.substr(0, equals));
        std::string value = Trim(line.substr(equals + 1));
        auto field = fields.find(key);
        if (field == fields.end())
            throw fault("there is no setting `" + key + "`: check its spelling and its section");
        if (!seen.insert(key).second) throw fault("`" + key + "` is set twice: remove one");
        auto expected = std::visit([&](auto* to) { return Parse(value, to); }, field->second);
        if (!expected.empty())
            throw fault("`" + key + "` must be " + expected + ", not `" + value + "`");
    }
    if (file.bad()) throw std::invalid_argument("cannot read " + path + ": it must be a file");
}

std::vector<std::string> DefaultPaths() {
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, HOST_NAME_MAX);
    return {"/etc/switchml.cfg", "switchml.cfg", std::string("switchml-") + host + ".cfg"};
}

}  // namespace

bool Config::LoadFromFile(std::string path) {
    std::string tried;
    for (const auto& candidate : path.empty() ? DefaultPaths() : std::vector{path}) {
        if (std::ifstream file{candidate}) {
            Config loaded;
            Read(file, candidate, loaded);
            *this = loaded;
            return true;
        }
        tried += (tried.empty() ? "" : " or ") + candidate;
    }
    std::cerr << "switchml: cannot open " << tried << "\n";
    return false;
}

void Config::Validate() const {
    auto require = [](bool holds, const std::string& problem) {
        if (!holds) throw std::invalid_argument("in the configuration's [general], " + problem);
    };
    require(general_.num_workers > 0, "set `num_workers` to the number of ranks");
    require(general_.rank < general_.num_workers, "`rank` must be below `num_workers`");
    require(general_.backend == "dpdk" || general_.backend == "rdma",
            "set `backend` to dpdk or rdma, not `" + general_.backend + "`");
    require(!general_.instant_job_completion,
            "`instant_job_completion` would skip the sums: set it to false");
}

void Config::PrintConfig() const {
    std::cerr << "switchml: rank " << general_.rank << " of " << general_.num_workers
              << ", controller " << general_.controller_ip_str << ":" << general_.controller_port
              << "\n";
}

}  // namespace switchml
