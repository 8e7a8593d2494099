//! Masking free text, such as logs and messages, which no list of fields can vet. No I/O.
//!
//! What is masked is known beforehand: the values that people gave and the report withholds, and the few
//! credentials that have a standard form.

use std::collections::BTreeSet;
use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use gpu_driver_api::keys;
use percent_encoding::percent_decode_str;
use regex::Regex;
use serde_json::Value;

use super::fields::{WITHHELD, is_listed_variable};
use crate::Error;
use crate::fetch::{items, text};

/// Echoes of a shorter value cannot be told from other text.
const SHORTEST_ECHO: usize = 4;
/// A shorter value counts as echoed only where it is a whole word, and a shorter part of one not at all.
const SHORTEST_IN_WORD: usize = 8;
/// Each captures a credential.
const FORMS: [&str; 6] = [
    // A login in a URL, which people do not always escape
    r#"://([^\s/:"]*:[^\s"]*|[^\s/"]+)@"#,
    // What a program itself calls a credential, in quotes and to the end of the line
    r#"(?i)(?:passw(?:or)?d|token|api_?key)\\?["']?[ \t]*[=:][ \t]*\\?["']([^"'\n]+)"#,
    r#"(?i)(?:passw(?:or)?d|token|api_?key|authorization)[ \t]*[=:][ \t]*([^\s"'\\].*)"#,
    // A JSON Web Token, a key of NVIDIA's registry and a private key
    r"\b(eyJ[\w-]+\.[\w-]+\.[\w-]*)",
    r"\b(nvapi-[\w-]+)",
    r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY.*?(?:-----END [A-Z ]*-----|\z))",
];

#[derive(Clone)]
pub(super) struct Mask {
    values: BTreeSet<String>,
    forms: Vec<Regex>,
}

impl Mask {
    pub(super) fn new() -> Result<Self, Error> {
        let forms = FORMS.into_iter().map(Regex::new).collect::<Result<_, _>>();
        Ok(Self { values: BTreeSet::new(), forms: forms.map_err(|error| Error::Format(error.to_string()))? })
    }

    /// Adds a value, in the forms in which programs print it.
    pub(super) fn add(&mut self, value: &str) {
        let whole = value.trim();
        if whole.len() < SHORTEST_ECHO || ["true", "false"].contains(&whole) {
            return;
        }
        let quoted = Value::from(whole).to_string();
        self.values.extend([quoted[1..quoted.len() - 1].into(), STANDARD_NO_PAD.encode(value)]);
        // A program may take it apart, as it does options, a login or JSON.
        let parts = whole.split(|c: char| c.is_whitespace() || "=:@,\"'".contains(c));
        let parts = whole.lines().map(str::trim).chain(parts.filter(|part| !part.starts_with('-')));
        for part in parts.filter(|part| part.len() >= SHORTEST_IN_WORD).chain([whole]) {
            self.values.extend([part.into(), percent_decode_str(part).decode_utf8_lossy().into()]);
        }
    }

    /// Adds the variables and arguments that people have given in a resource, or that a DaemonSet remembers of one.
    pub(super) fn add_given_values(&mut self, object: &Value) {
        let is_resource = text(&object["apiVersion"]).starts_with("nvidia.com/");
        self.add_settings(match is_resource {
            true => object,
            false => &object["metadata"]["annotations"][keys::DAEMON_SET_MEMORY],
        });
    }

    /// The mask for one pod's logs. The pod may have variables that no resource shows: from a webhook, from an
    /// earlier spec, or from a resource that may not be read. Most are our own, which elsewhere would blot out names.
    pub(super) fn for_pod(&self, pod: &Value) -> Self {
        let mut mask = self.clone();
        let containers = ["initContainers", "containers"].map(|list| items(&pod["spec"][list]));
        for variable in containers.into_iter().flatten().flat_map(|container| items(&container["env"])) {
            if !is_listed_variable(text(&variable["name"])) {
                mask.add(text(&variable["value"]));
            }
        }
        mask
    }

    fn add_settings(&mut self, value: &Value) {
        if !value["name"].as_str().is_none_or(is_listed_variable) {
            self.add(text(&value["value"]));
        }
        let arguments = items(&value["args"]).iter().chain(items(&value["command"]).iter().skip(1));
        for argument in arguments.map(text).filter(|it| !it.starts_with('-') || it.contains('=')) {
            self.add(argument);
        }
        match value {
            Value::Object(members) => members.values().for_each(|member| self.add_settings(member)),
            Value::Array(items) => items.iter().for_each(|item| self.add_settings(item)),
            Value::String(json) if json.starts_with('{') => {
                self.add_settings(&serde_json::from_str(json).unwrap_or_default());
            }
            _ => {}
        }
    }

    pub(super) fn cover_object(&self, value: &mut Value) {
        match value {
            Value::Object(members) => members.values_mut().for_each(|member| self.cover_object(member)),
            Value::Array(items) => items.iter_mut().for_each(|item| self.cover_object(item)),
            Value::String(text) => *text = self.cover(text),
            _ => {}
        }
    }

    pub(super) fn cover(&self, text: &str) -> String {
        let by_form = self.forms.iter().flat_map(|form| form.captures_iter(text));
        let mut ranges: Vec<_> = by_form.filter_map(|found| Some(found.get(1)?.range())).collect();
        ranges.extend(self.values.iter().flat_map(|value| echoes(value, text)));
        ranges.sort_by_key(|range| range.start);
        let (mut masked, mut done) = (String::new(), 0);
        for range in ranges {
            if range.start > done || masked.is_empty() {
                masked.extend([&text[done..range.start], WITHHELD]);
            }
            done = done.max(range.end);
        }
        masked + &text[done..]
    }
}

fn echoes<'a>(value: &'a str, text: &'a str) -> impl Iterator<Item = Range<usize>> + 'a {
    let is_word = |range: &Range<usize>| {
        !text[..range.start].ends_with(char::is_alphanumeric)
            && !text[range.end..].starts_with(char::is_alphanumeric)
    };
    let all = text.match_indices(value).map(|(start, _)| start..start + value.len());
    all.filter(move |range| value.len() >= SHORTEST_IN_WORD || is_word(range))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn echoes_of_withheld_values_are_masked() {
        let holding = |value: &str| json!({"env": [{"name": "NGC_API_KEY", "value": value}]}).to_string();
        let mut mask = Mask::new().unwrap();
        mask.add_given_values(&json!({
            "apiVersion": "nvidia.com/v1",
            "metadata": {"annotations": {"kubectl.kubernetes.io/last-applied-configuration": holding("leak-applied")}},
            "spec": {
                "env": [
                    {"name": "REPO_PASSWORD", "value": "leak \"quoted\" and spaced"},
                    {"name": "HTTPS_PROXY", "value": "http://me:leak%40url/x@proxy.example:3128"},
                    {"name": "http_proxy", "value": "me:leak-bare@proxy.example:3128"},
                    {"name": "OPTIONS", "value": "--verbose --token=leak-option"},
                    {"name": "CONFIG", "value": r#"{"repo": {"client_secret": "leak-json"}}"#},
                    {"name": "INNOCENT", "value": "vers"},
                    {"name": "CONTAINERD_RUNTIME_CLASS", "value": "nvidia"},
                ],
                "command": ["nvidia-smi", "leak-command"],
                "args": ["--password", "leak-argument"],
            },
            "status": {"rollout": {"lastReady": {"pod": holding("leak-last-ready")}}},
        }));
        let memory = json!({"lastReady": {"pod": holding("leak-memory")}}).to_string();
        mask.add_given_values(&json!({"metadata": {"annotations": {keys::DAEMON_SET_MEMORY: memory}}}));
        mask.add("first leak-line\nsecond leak-line\n");
        for echo in [
            "leak-applied",
            "leak-memory",
            "leak-last-ready",
            "leak@url/x",
            "leak-bare",
            "leak-option",
            "leak-json",
            "leak-command",
            "leak-argument",
            "second leak-line",
            r#"leak \"quoted\" and spaced"#,
            "bGVhay1tZW1vcnk",
            "vers",
        ] {
            assert_eq!(mask.cover(&format!("ü {echo}.")), "ü [REDACTED].", "{echo}");
        }
        let ordinary = "nvidia-smi --verbose --password is the version of driver:580@sha256:0123abcd";
        assert_eq!(mask.cover(ordinary), ordinary);
    }

    #[test]
    fn a_pods_own_variables_are_masked_in_its_log() {
        let env =
            json!([{"name": "INJECTED", "value": "leak-pod"}, {"name": "COMPONENT", "value": "driver"}]);
        let mask = Mask::new().unwrap().for_pod(&json!({"spec": {"initContainers": [{"env": env}]}}));
        assert_eq!(mask.cover("driver got leak-pod"), "driver got [REDACTED]");
    }

    #[test]
    fn text_loses_credentials_of_a_standard_form() {
        let mask = Mask::new().unwrap();
        for (text, expected) in [
            ("via socks5://me:p@ss@h:1 ok", "via socks5://[REDACTED]@h:1 ok"),
            ("authorization: Token abc\nok", "authorization: [REDACTED]\nok"),
            ("password: two words\nok", "password: [REDACTED]\nok"),
            ("+ export NGC_API_KEY='a b' ok", "+ export NGC_API_KEY='[REDACTED]' ok"),
            (r#"{"token": "abc", "ok": 1}"#, r#"{"token": "[REDACTED]", "ok": 1}"#),
            ("got eyJhbGci.eyJzdWIi.c2ln and nvapi-a_b", "got [REDACTED] and [REDACTED]"),
            ("a -----BEGIN EC PRIVATE KEY-----\nabc\n-----END EC PRIVATE KEY----- b", "a [REDACTED] b"),
        ] {
            assert_eq!(mask.cover(text), expected);
        }
    }
}
