//! The Tofino controller's ports.yaml.

use marked_yaml::{LoadError, LoaderOptions, Node, Span};
use swml_wire::MacAddr;
use yaml_rust2::parser::{Event, Parser};

use crate::{ConfigError, Source, UnicastMac, error::unknown_key};

/// What the Tofino sets on its links. Here they belong to the NIC.
const LINK_KEYS: [&str; 3] = ["speed", "fec", "autoneg"];
const MAX_DEPTH: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PortsFile {
    /// Each front-panel port's name and the MAC behind it, in the file's order. A spare port has none.
    pub ports: Vec<(String, Option<MacAddr>)>,
    pub has_link_settings: bool,
}

impl PortsFile {
    pub fn from_yaml(source: &Source) -> Result<Self, ConfigError> {
        check_depth(source)?;
        let options = LoaderOptions::default().error_on_duplicate_keys(true);
        let document = marked_yaml::parse_yaml_with_options(0, &source.text, options)
            .map_err(|error| syntax_error(source, &error))?;

        let top = document.as_mapping().into_iter().flat_map(|top| top.iter());
        let mut ports = None;
        for (key, value) in top {
            if !key.eq_ignore_ascii_case("ports") {
                return Err(source.error(line(key.span()), unknown_key(key, ["ports"])));
            }
            ports = value.as_mapping();
        }
        let ports = ports.ok_or_else(|| {
            source.error(None, "it lists no ports: under `ports:`, write `1/0: {mac: MAC}`")
        })?;

        let mut file = Self::default();
        for (name, entry) in ports.iter() {
            if entry.as_mapping().is_none() && !is_empty(entry) {
                let name = name.as_str();
                let message = format!("port {name:?} has no keys: write `{name}: {{mac: MAC}}`");
                return Err(source.error(line(entry.span()), message));
            }
            let mac = file.read_entry(source, entry)?;
            file.ports.push((name.to_string(), mac));
        }
        Ok(file)
    }

    fn read_entry(
        &mut self,
        source: &Source,
        entry: &Node,
    ) -> Result<Option<MacAddr>, ConfigError> {
        let mut mac = None;
        for (key, value) in entry.as_mapping().into_iter().flat_map(|entry| entry.iter()) {
            let refuse = |message| source.error(line(key.span()), message);
            match key.to_lowercase().as_str() {
                "mac" if is_empty(value) => {}
                "mac" => {
                    let text = value.as_scalar().ok_or_else(|| {
                        refuse("`mac` takes one address: give others with --static-mac".into())
                    })?;
                    mac = Some(text.parse::<UnicastMac>().map_err(refuse)?.0);
                }
                key if LINK_KEYS.contains(&key) => self.has_link_settings = true,
                _ => return Err(refuse(unknown_key(key, LINK_KEYS.into_iter().chain(["mac"])))),
            }
        }
        Ok(mac)
    }
}

/// The loader recurses without a limit, but its parser alone does not.
fn check_depth(source: &Source) -> Result<(), ConfigError> {
    let (mut parser, mut depth) = (Parser::new_from_str(&source.text), 0);
    while let Ok((event, at)) = parser.next_token() {
        match event {
            Event::SequenceStart(..) | Event::MappingStart(..) if depth == MAX_DEPTH => {
                let message = format!(
                    "it is nested over {MAX_DEPTH} levels deep: under `ports:`, write `1/0: {{mac: MAC}}`"
                );
                return Err(source.error(Some(at.line()), message));
            }
            Event::SequenceStart(..) | Event::MappingStart(..) => depth += 1,
            Event::SequenceEnd | Event::MappingEnd => depth -= 1,
            Event::StreamEnd => break,
            _ => {}
        }
    }
    Ok(())
}

/// An empty string, or one of YAML's ways to write null.
fn is_empty(node: &Node) -> bool {
    node.as_scalar().is_some_and(|text| matches!(text.trim(), "" | "~" | "null" | "Null" | "NULL"))
}

fn line(span: &Span) -> Option<usize> {
    span.start().map(|start| start.line())
}

fn syntax_error(source: &Source, error: &LoadError) -> ConfigError {
    match error {
        LoadError::DuplicateKey(keys) => source.error(
            line(keys.key.span()),
            format!("{:?} is set twice: keep one", keys.key.as_str()),
        ),
        LoadError::ScanError(at, cause) => source.syntax_error(Some(at.line()), cause.info()),
        LoadError::UnexpectedAnchor(at) | LoadError::UnexpectedTag(at) => {
            source.error(Some(at.line()), "anchors and tags are not read: write the values out")
        }
        LoadError::TopLevelMustBeMapping(at)
        | LoadError::TopLevelMustBeSequence(at)
        | LoadError::MappingKeyMustBeScalar(at) => {
            source.error(Some(at.line()), "expected `ports:` and then lines like `1/0: {mac: MAC}`")
        }
    }
}
