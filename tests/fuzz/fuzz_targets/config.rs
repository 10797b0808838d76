//! Any bytes as a TOML file and as a `ports.yaml`. An error must name the file, in plain text.
#![no_main]

use std::path::Path;

use libfuzzer_sys::fuzz_target;
use swml_config::{ConfigError, PortsFile, ServeArgs, Source};

fn check(error: ConfigError) -> String {
    let message = error.to_string();
    assert!(!message.contains(|c: char| c.is_control() && c != '\n'), "{message:?}");
    message
}

fuzz_target!(|bytes: &[u8]| {
    let source = Source::decode(Path::new("input"), bytes);
    if let Err(error) = PortsFile::from_yaml(&source) {
        assert!(check(error).starts_with("input"));
    }
    match ServeArgs::from_toml(&source) {
        Err(error) => assert!(check(error).starts_with("input")),
        // Resolving would open whichever file the input names.
        Ok(arguments) if !format!("{arguments:?}").contains("ports: None") => {}
        Ok(arguments) if !format!("{arguments:?}").contains("token_file: None") => {}
        Ok(arguments) => drop(arguments.into_settings().map_err(check)),
    }
});
