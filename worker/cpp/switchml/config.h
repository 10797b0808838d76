// The settings of switchml.cfg. docs/reference/c.md says which of them have an effect.
//
// SPDX-License-Identifier: Apache-2.0
#pragma once

#include <cstdint>
#include <string>

namespace switchml {

struct GeneralConfig {
    uint16_t rank = 0;
    uint16_t num_workers = 0;  // It must be set, or a job could pass for one of a single rank.
    std::string controller_ip_str = "127.0.0.1";
    uint16_t controller_port = 50099;
    std::string backend = "dpdk";
    bool instant_job_completion = false;

    // The rest of this struct, and all of the next, are kept for programs that read or set them.
    uint16_t num_worker_threads = 4;
    uint32_t max_outstanding_packets = 256;
    uint64_t packet_numel = 1024;
    std::string scheduler = "fifo";
    std::string prepostprocessor = "cpu_exponent_quantizer";
    double timeout = 10;
    uint64_t timeout_threshold = 100;
    uint64_t timeout_threshold_increment = 100;
};

struct BackendConfig {
    struct {
        uint16_t worker_port = 0, port_id = 0;
        std::string worker_ip_str, cores_str, extra_eal_options;
        uint32_t pool_size = 0, pool_cache_size = 0;
        uint32_t burst_rx = 0, burst_tx = 0, bulk_drain_tx_us = 0;
    } dpdk;
    struct {
        uint32_t msg_numel = 0;
        std::string device_name;
        uint16_t device_port_id = 0, gid_index = 0;
        bool use_gdr = false;
    } rdma;
    struct {
        float bandwidth = 0;
        bool process_packets = false;
    } dummy;
};

class Config {
  public:
    // Reads `path`, or else the first there is of /etc/switchml.cfg, ./switchml.cfg and
    // ./switchml-HOSTNAME.cfg. It returns false if it finds no file, and throws
    // std::invalid_argument, which names the line, for one that is malformed.
    bool LoadFromFile(std::string path = "");

    // Throws std::invalid_argument if these settings cannot give true sums.
    void Validate() const;

    // Writes the settings that have an effect to standard error.
    void PrintConfig() const;

    GeneralConfig general_;
    BackendConfig backend_;
};

}  // namespace switchml
