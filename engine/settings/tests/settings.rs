//! Flags, settings files and `ports.yaml`: what they mean, and how mistakes in them are reported.

use std::{fs, path::Path, time::Duration};

use clap::{CommandFactory, Parser};
use swml_config::{ConfigError, PortsFile, ReorderSafety, ServeArgs, Settings, Source};
use swml_limits::Backend;
use swml_wire::MacAddr;

#[derive(Parser)]
struct Serve {
    #[command(flatten)]
    args: ServeArgs,
}

fn flags(line: &str) -> Result<Settings, String> {
    let words = ["serve"].into_iter().chain(line.split_whitespace());
    let serve = Serve::try_parse_from(words).map_err(|error| error.to_string())?;
    serve.args.resolve().map_err(|error| error.to_string())
}

fn toml(bytes: impl AsRef<[u8]>) -> Result<Settings, ConfigError> {
    ServeArgs::from_toml(&Source::decode(Path::new("a.toml"), bytes.as_ref()))?.into_settings()
}

fn yaml(text: &str) -> Result<PortsFile, ConfigError> {
    PortsFile::from_yaml(&Source::decode(Path::new("p.yaml"), text.as_bytes()))
}

#[test]
fn defaults_are_the_documented_ones() {
    let settings = flags("--interface eth0 --switch-ip 10.0.0.254").unwrap();
    assert_eq!(settings.ip, Some("10.0.0.254/24".parse().unwrap()));
    assert_eq!(settings.listen, ["[::]:50099".parse().unwrap()]);
    assert_eq!(
        (settings.backend, settings.ring_size, settings.stripe),
        (Backend::AfXdp, 4096, 128)
    );
    assert_eq!(settings.idle_sleep, Duration::from_millis(100));
    assert_eq!(settings.job_expiry, Some(Duration::from_secs(3600)));
    assert!(settings.check_icrc && settings.allow.is_none() && settings.notes.is_empty());
    assert_eq!(flags("--interface eth0 --job-expiry 0").unwrap().job_expiry, None);
}

/// Every flag of release 0.1.0, with the values that its sample file has.
const FIRST_FLAGS: &str = concat!(
    "interface=a ip=10.0.0.9/16 mac=02-00-00-00-00-FE backend=dpdk ring-size=512 \
     eal=--no-pci host-port=tap9 static-mac=02:00:00:00:01:01=a mac-ageing=7 cores=2,4-6 \
     idle-sleep=0.5 stripe=4 listen=127.0.0.1:7 allow=10.1.0.0/16 no-icrc-check reorder-safe \
     resend-holdoff=3 job-expiry=9 admin-socket=/s stall-after=0.25 events=/e event-interval=5 \
     plugin=/p.so metrics=127.0.0.1:8 log-level=WARNING log-format=json enable-folded-pipe ports=",
    env!("CARGO_MANIFEST_DIR"),
    "/../../tests/formats/ports-0.1.0.yaml"
);

#[test]
fn the_first_releases_file_still_means_what_its_flags_do() {
    let from_file = flags("--config ../../tests/formats/settings-0.1.0.toml").unwrap();
    assert_eq!(from_file, flags(&format!("--{}", FIRST_FLAGS.replace(' ', " --"))).unwrap());
    assert!(from_file.static_macs.contains(&(MacAddr::from_u64(0x0200_0000_0001), 0)));
}

#[test]
fn the_file_can_say_everything_that_the_flags_can() {
    // Append a new flag to `all`. `FIRST_FLAGS` never changes.
    let token = tempfile::NamedTempFile::new().unwrap();
    fs::write(&token, "secret").unwrap();
    let all =
        format!("{FIRST_FLAGS} no-stale-filter drain=30 token-file={}", token.path().display());
    // That leaves `config`, and `no-reorder-safe`, which contradicts one of these.
    assert_eq!(all.split(' ').count(), Serve::command().get_arguments().count() - 2);

    let as_key = |setting: &str| match setting.split_once('=') {
        Some((key, value)) => format!("{key} = {value:?}\n"),
        None => format!("{setting} = true\n"),
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, all.split(' ').map(as_key).collect::<String>()).unwrap();
    let from_flags = flags(&format!("--{}", all.replace(' ', " --"))).unwrap();
    assert_eq!(flags(&format!("--config {}", file.path().display())).unwrap(), from_flags);
    assert_eq!(from_flags.cores, Some(vec![2, 4, 5, 6]));
    assert_eq!(from_flags.idle_sleep, Duration::from_micros(500));
    assert_eq!(from_flags.log_level, tracing::Level::WARN);
}

#[test]
fn one_flag_or_key_turns_both_filters_off() {
    let of = |settings: Settings| (settings.reorder_safety, settings.filters_stale);
    for (names, expected) in [
        (&[][..], (ReorderSafety::ByNumbering, true)),
        (&["no-stale-filter"], (ReorderSafety::ByNumbering, false)),
        (&["reorder-safe"], (ReorderSafety::Always, true)),
        (&["reorder-safe", "no-stale-filter"], (ReorderSafety::Always, false)),
        (&["no-reorder-safe"], (ReorderSafety::Never, false)),
    ] {
        let line: String = names.iter().map(|name| format!(" --{name}")).collect();
        let file: String = names.iter().map(|name| format!("{name} = true\n")).collect();
        assert_eq!(of(flags(&format!("--interface a{line}")).unwrap()), expected);
        assert_eq!(of(toml(file).unwrap()), expected);
    }
    let both = flags("--config ../../tests/formats/settings-0.1.0.toml --no-reorder-safe");
    assert!(both.unwrap_err().to_string().contains("contradict each other: keep at most one"));
}

#[test]
fn flags_win_and_a_list_is_replaced_whole() {
    let settings =
        flags("--config ../../config/many-ports.toml --listen 127.0.0.1:9 --cores 0").unwrap();
    assert_eq!(settings.listen, ["127.0.0.1:9".parse().unwrap()]);
    assert_eq!(settings.cores, Some(vec![0]));
    assert_eq!(settings.interfaces.len(), 4);
}

#[test]
fn the_examples_load_with_their_commented_keys_too() {
    assert_eq!(flags("--config ../../config/swml.toml").unwrap().interfaces, ["eth1"]);
    assert_eq!(
        flags("--config ../../config/dpdk.toml").unwrap().eal_args,
        ["-a", "0000:3b:00.0", "--in-memory"]
    );
    let many = flags("--config ../../config/many-ports.toml").unwrap();
    assert_eq!(many.static_macs.len(), 5);
    assert!(many.static_macs.contains(&(MacAddr::from_u64(0x0200_0000_0003), 2)));
    assert!(many.notes[0].contains("ethtool"));

    let example = fs::read_to_string("../../config/swml.toml").unwrap();
    let keys = example.lines().filter(|line| line.contains(" = "));
    let keys: Vec<_> = keys.map(|line| line.trim_start_matches("# ")).collect();
    let token = tempfile::NamedTempFile::new().unwrap();
    fs::write(&token, "secret").unwrap();
    let text = keys.join("\n").replace("/etc/swml/token", token.path().to_str().unwrap());
    assert!(toml(text).unwrap().metrics.is_some());
}

#[test]
fn files_load_as_people_save_them() {
    let plain =
        "interface = [\"a\"]\nmac = \"02:00:00:0a:bc:fe\"\nring-size = 64\ncores = \"1-2\"\n";
    let typed = "\u{feff}interface = \"a\"\r\nswitch_mac = \"02-00-00-0A-BC-FE\"\r\n\
                 ring_size\u{a0}= \"64\"\r\ncores = [1, 2]";
    let utf16: Vec<u8> = typed.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let expected = toml(plain).unwrap();
    assert_eq!(toml(typed).unwrap(), expected);
    assert_eq!(toml(utf16).unwrap(), expected);

    let ports = yaml("\u{feff}ports:\r\n  1/0 : {MAC: 02-00-00-0A-BC-FE}\r\n").unwrap().ports;
    assert_eq!(ports, [("1/0".to_owned(), expected.mac)]);
}

/// The settings of a TOML file that names the token file beside it.
fn with_token(bytes: impl AsRef<[u8]>) -> Result<Settings, String> {
    let directory = tempfile::tempdir().unwrap();
    let config = directory.path().join("swml.toml");
    fs::write(&config, "interface = 'a'\ntoken-file = 'token'").unwrap();
    fs::write(directory.path().join("token"), bytes).unwrap();
    flags(&format!("--config {}", config.display()))
}

#[test]
fn a_token_loads_as_people_save_it_and_is_never_shown() {
    let saved = "\u{feff} open sesame \r\n\r\n";
    let utf16: Vec<u8> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [&b"open sesame"[..], b"open sesame\n", saved.as_bytes(), &utf16] {
        let settings = with_token(bytes).unwrap();
        let shown = format!("{settings:?} {:?}", settings.summary());
        assert!(shown.contains("token-file") && !shown.contains("sesame"), "{shown}");
        assert_eq!(settings.token.unwrap().secret(), "open sesame");
    }
    assert_eq!(flags("--interface a").unwrap().token, None);
}

#[test]
fn a_file_that_holds_no_token_is_refused_with_its_fix() {
    assert!(with_token([b'x'; 4096]).is_ok());
    for (bytes, complaint) in [
        (&b" \r\n"[..], "is empty"),
        (b"sesame\nsesame", "has more than one line"),
        (b"sesame\xff", "is not UTF-8 text"),
        (b"sesame\0", "is not UTF-8 text"),
        (&[b'x'; 4097], "has over 4096 bytes"),
    ] {
        let message = with_token(bytes).unwrap_err();
        let expected = format!("/token: the token file {complaint}: write one line");
        assert!(message.contains(&expected) && !message.contains("sesame"), "{message}");
    }
    let message = flags("--interface a --token-file absent").unwrap_err();
    assert!(message.starts_with("absent: the token file cannot be read (No such"), "{message}");
}

#[test]
fn a_spare_port_keeps_its_place() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let line = "--interface a --interface b --ip 10.0.0.254 --ports";
    for spare in [
        "{mac: \"\"}",
        "{mac: ' '}",
        "{mac: null}",
        "{mac: ~}",
        "\n    mac:",
        "{fec: rs}",
        "{}",
        "",
    ] {
        fs::write(&file, format!("ports:\n  1/0: {spare}\n  2/0: {{mac: 02:00:00:00:00:02}}\n"))
            .unwrap();
        let settings = flags(&format!("{line} {}", file.path().display())).unwrap();
        assert_eq!(settings.static_macs, [(MacAddr::from_u64(0x0200_0000_0002), 1)], "{spare}");
    }
}

#[test]
fn an_error_gives_the_file_the_line_and_the_nearest_key() {
    let message = |text| toml(text).unwrap_err().to_string();
    assert_eq!(
        message("ip = \"10.0.0.1\"\r\n\r\ninterfce = \"a\""),
        "a.toml, line 3: unknown key \"interfce\"; the nearest valid key is \"interface\""
    );
    assert!(message("\nstripe = 3").starts_with("a.toml, line 2: \"3\" is not a power of two"));
    assert!(message("allow = [\n\"10.0.0.0/8\",\n\"x\"]").starts_with("a.toml, line 3: \"x\""));
    assert!(message("```toml").ends_with(", in \"```toml\""));
    assert!(message("interface = ''").contains("line 1: the value is empty"));
    assert!(message("\n\nip = ").starts_with("a.toml, line 3: "));
    assert!(
        message("ip = '1.1.1.1'\nswitch-ip = '1.1.1.2'").contains("line 2: \"ip\" is set twice")
    );

    let message = |text| yaml(text).unwrap_err().to_string();
    assert_eq!(
        message("ports:\n  1/0:\n    sped: 100G\n"),
        "p.yaml, line 3: unknown key \"sped\"; the nearest valid key is \"speed\""
    );
    assert_eq!(
        message("ports:\n  1/0: 02:00:00:00:00:01"),
        "p.yaml, line 2: port \"1/0\" has no keys: write `1/0: {mac: MAC}`"
    );
    assert!(message("ports:\n  1/0: {mac: [a, b]}").contains("line 2: `mac` takes one address"));
    assert!(message("ports:\n  1/0: {mac: none}").contains("line 2: \"none\" is not a"));
    assert!(
        message("ports:\n  1/0: {}\n  1/0: {}").starts_with("p.yaml, line 3: \"1/0\" is set twice")
    );
    assert!(message("").contains("no ports"));
}

#[test]
fn settings_that_cannot_work_are_refused_with_their_fix() {
    let jobs: String = (1..=17).map(|port| format!(" --listen [::]:{port}")).collect();
    let ports: String = (0..64).map(|port| format!(" --interface e{port}")).collect();
    for (line, complaint) in [
        ("--interface b", "add `--ip A/LEN`"),
        ("--interface a --ip 10.0.0.1", "listed twice"),
        ("--listen [::]:7 --listen 127.0.0.1:7", "port 7 twice"),
        ("--listen 50099", "not an address and a port"),
        (&jobs, "the limit is 16"),
        (&ports, "the limit is 64"),
        ("--ip 0.0.0.0", "cannot send to"),
        ("--mac 01:00:00:00:00:01", "not a unicast MAC"),
        ("--cores 3-1", "not a list of cores"),
        ("--cores 1,0-2", "core 1 is listed twice"),
        ("--cores 0-99999999999", "does not exist"),
        ("--ring-size 1000", "power of two"),
        ("--idle-sleep nan", "milliseconds"),
        ("--event-interval 0", "too short"),
        ("--static-mac 02:00:00:00:00:01=b", "not an --interface"),
        ("--config missing.toml", "missing.toml: cannot read it"),
    ] {
        let message = flags(&format!("--interface a {line}")).unwrap_err();
        assert!(message.contains(complaint), "{line}: {message}");
    }
    assert!(flags("").unwrap_err().contains("--interface"));
}

#[test]
fn what_no_host_could_serve_is_refused_as_it_is_read() {
    for (settings, fix) in [
        ("ring-size = 524288", "to 262144"),
        ("ip = '10.0.0.1'\nhost-port = 'lab+h'", "letters, digits"),
        ("ip = '10.0.0.1'\nhost-port = '..'", "cannot name an interface"),
        ("backend = 'dpdk'", "--ip"),
        ("ip = '10.0.0.1'\nbackend = 'udp'\ninterface = ['a', 'b']", "one --interface"),
    ] {
        let message = toml(settings).unwrap_err().to_string();
        assert!(message.contains(fix), "{message}");
    }
}

#[test]
fn deep_nesting_is_refused() {
    for opening in ["- ", "[", "{a: ", "? "] {
        let error = yaml(&format!("ports:\n {}x\n", opening.repeat(100_000))).unwrap_err();
        assert!(error.line == Some(2) && error.message.len() < 200, "{error}");
    }
    for text in ["a = ".to_owned() + &"[".repeat(100_000), "a.".repeat(100_000) + "a = 1"] {
        assert!(toml(text).unwrap_err().message.contains("recurs"));
    }
}
