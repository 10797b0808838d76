//! Events reach a file and the sample plugin, and a failing sink holds nothing up.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
    time::Duration,
};

use serde_json::{Value, json};
use swml_events::{Event, JobLabel, Publisher, Reading, SinkError, Sinks, Trap};
use tempfile::{TempDir, tempdir};

const SAMPLE: &str = include_str!("../plugin/sample.c");

/// Builds the sample, writing to `directory/out`, with one piece of its source replaced.
fn sample_with(directory: &TempDir, old: &str, new: &str) -> PathBuf {
    assert!(SAMPLE.contains(old));
    let [source, library, out] = ["p.c", "p.so", "out"].map(|name| directory.path().join(name));
    let text = SAMPLE.replace("getenv(\"SWML_SAMPLE_OUT\")", &format!("{out:?}"));
    fs::write(&source, text.replacen(old, new, 1)).unwrap();
    let flags = ["-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-Iplugin", "-o"];
    assert!(Command::new("cc").args(flags).args([&library, &source]).status().unwrap().success());
    library
}

fn received(rx_packets: u64) -> Event {
    let changes = vec![("rx_packets", rx_packets)];
    Event::PortData(Reading { port: "eth\"0".into(), interval_ns: 5, changes })
}

fn start(file: Option<&Path>, plugins: &[PathBuf]) -> Result<Publisher, SinkError> {
    Sinks::open(file, plugins)?.start()
}

fn refusal(file: Option<&Path>, plugins: &[PathBuf]) -> String {
    start(file, plugins).err().unwrap().to_string()
}

#[test]
fn a_file_and_a_plugin_get_the_same_events() {
    let directory = tempdir().unwrap();
    let file = directory.path().join("events");
    fs::write(&file, "{}\n").unwrap();
    let mut publisher = start(Some(&file), &[sample_with(&directory, "", "")]).unwrap();
    let replaced = Trap::JobReplaced { job: JobLabel::unnamed(7) };
    for event in [received(3), Event::Trap(replaced), received(4)] {
        publisher.publish(event);
    }
    drop(publisher);

    let text = fs::read_to_string(file).unwrap();
    let lines: Vec<&str> = text.lines().collect();
    let [earlier, data, trap] = [0, 1, 2].map(|n| lines[n].parse::<Value>().unwrap());
    assert_eq!(earlier, json!({}));
    assert_eq!([&data["event"], &data["port"]], ["port_data", "eth\"0"]);
    assert_eq!([&data["rx_packets"], &data["interval_ns"], &trap["sequence"]], [3, 5, 1]);
    assert_eq!([&trap["event"], &trap["trap"]], ["trap", "job_replaced"]);
    assert_eq!((&trap["job"], trap.get("job_name")), (&json!(7), None));
    humantime::parse_rfc3339(trap["time"].as_str().unwrap()).unwrap();
    assert_eq!(
        fs::read_to_string(directory.path().join("out")).unwrap(),
        format!("{}\n3 events, 7 packets received\n", lines[2])
    );
}

#[test]
fn a_sink_that_cannot_start_is_refused_by_name() {
    let directory = tempdir().unwrap();
    for (old, new, complaint) in [
        ("= SWML_PLUGIN_VERSION", "= 99", "version 99, but this swml has version 1"),
        ("void swml_plugin_delete", "void other", "swml_plugin_delete"),
        ("return 0;", "return 42;", "returned 42"),
    ] {
        let message = refusal(None, &[sample_with(&directory, old, new)]);
        assert!(message.contains("p.so") && message.contains(complaint), "{message}");
    }
    assert!(refusal(None, &["libc.so.6".into()]).contains("No such file"));
    assert!(refusal(Some(directory.path()), &[]).contains("Is a directory"));
}

#[test]
fn a_stuck_sink_loses_events_and_holds_up_nothing() {
    let directory = tempdir().unwrap();
    let stuck = sample_with(&directory, "sample->events++;", "int pause(void); pause();");
    let pipe = directory.path().join("pipe");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let mut publisher = start(Some(&pipe), &[stuck]).unwrap();
    (0..10_000).for_each(|count| publisher.publish(received(count)));
    // Each queue holds 4096, and the pipe some hundreds more.
    assert!((10_000..=2 * (10_000 - 4096)).contains(&publisher.lost()));
}

#[test]
fn a_full_disk_loses_events_and_counts_them() {
    let mut publisher = start(Some(Path::new("/dev/full")), &[]).unwrap();
    (0..3).for_each(|count| publisher.publish(received(count)));
    let counted = (0..3000).any(|_| {
        thread::sleep(Duration::from_millis(10));
        publisher.lost() == 3
    });
    assert!(counted);
}
