//! What is said of a stock worker's switchml.cfg.

use std::path::Path;

use swml_config::{Source, StockConfig};

const SAMPLE: &str = include_str!("../../../config/switchml.cfg");

fn source(text: &str) -> Source {
    Source::decode(Path::new("worker.conf"), text.as_bytes())
}

fn dangers(text: &str) -> Result<Vec<String>, String> {
    let config = StockConfig::parse(&source(text)).map_err(|error| error.to_string())?;
    Ok(config.advice().dangers)
}

#[test]
fn the_sample_is_safe_however_the_worker_lets_it_be_written() {
    let prefixed = SAMPLE.replace("[general]\nrank", "general.rank = 0\n[general]\n#");
    let commented = SAMPLE.replace(" = ", "\t=").replace('\n', " # why\r\n");
    for text in [SAMPLE, &prefixed, &commented, &SAMPLE.replace("1000000000", "1e9")] {
        assert!(StockConfig::recognises(&source(text)));
        assert_eq!(dangers(text), Ok(Vec::new()), "{text}");
    }
    assert!(!StockConfig::recognises(&source("backend = \"udp\"")));
}

#[test]
fn each_danger_is_named_alone_with_its_line() {
    for (old, new, danger) in [
        (
            "timeout = 1000000000",
            "timeout = 10000",
            "timeout = 10000 (line 15) can give wrong sums",
        ),
        ("timeout = 1000000000", "", "timeout = 10 (the default)"),
        ("backend = dpdk", "", "makes its sums up"),
        ("packet_numel = 256", "", "packet_numel = 1024 (the default) aborts"),
        ("rank = 0", "rank = 2", "not below num_workers"),
        ("num_workers = 2", "num_workers = 129", "limit of 128"),
        ("packets = 256", "packets = 0", "num_worker_threads = 1 (line 7) aborts"),
        ("packets = 256", "packets = 16385", "16384 slots"),
        ("cores = 0", "cores = 0-1", "one core for each"),
        ("worker_ip = 10.0.0.1", "", "its own address"),
        ("rank = 0", "instant_job_completion = Yes", "without summing"),
        ("rank = 0", "prepostprocessor = bypass", "neither sends"),
        ("# For", "\u{feff}# For", "byte-order mark"),
    ] {
        let found = dangers(&SAMPLE.replace(old, new)).unwrap();
        assert!(found.len() == 1 && found[0].contains(danger), "{new:?}: {found:?}");
    }
    let rdma = "[general]\nbackend = rdma\npacket_numel = 256\n[backend.rdma]\nmsg_numel = ";
    assert_eq!(dangers(&format!("{rdma}1024")), Ok(Vec::new()));
    assert!(dangers(&format!("{rdma}768")).unwrap()[0].contains("power of two"));
}

#[test]
fn what_the_worker_would_refuse_is_an_error() {
    for (new, complaint) in [
        (
            "rnak = 0",
            r#"line 5: unknown key "general.rnak"; the nearest valid key is "general.rank""#,
        ),
        ("rank = first", "general.rank takes a whole number"),
        ("rank = \"0\"", "quotes"),
        ("rank: 0", "expected `key = value`"),
        ("rank = 0\nrank = 1", "set on line 5 too"),
    ] {
        let message = dangers(&SAMPLE.replace("rank = 0", new)).unwrap_err();
        assert!(message.contains(complaint), "{message}");
    }
}
