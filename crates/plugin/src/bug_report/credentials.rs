//! Keeping credentials out of a bug report. No I/O.
//!
//! A value is masked where its name or its form gives it away. Such values are also learned beforehand, with
//! those of Secrets, and then masked wherever they are echoed.

use std::collections::BTreeSet;
use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use percent_encoding::percent_decode_str;
use regex::Regex;
use serde_json::{Map, Value};

use crate::Error;
use crate::fetch::text;

const MASK: &str = "[REDACTED]";
/// Echoes of a shorter value cannot be told from other text.
const SHORTEST_ECHO: usize = 4;
/// A shorter value counts as echoed only where it is a whole word.
const SHORTEST_IN_WORD: usize = 8;

/// Anywhere in a name, these suggest a credential.
const TELLING_PARTS: [&str; 16] = [
    "passw",
    "passcode",
    "reg_code",
    "activation",
    "webhook_url",
    "passphrase",
    "secret",
    "token",
    "credential",
    "auth",
    "licen",
    "regcode",
    "private",
    "cookie",
    "signature",
    "bearer",
];
/// These do at the end of one of its words.
const TELLING_ENDS: [&str; 4] = ["key", "keys", "pass", "pwd"];
/// These do as a whole word.
const TELLING_WORDS: [&str; 9] = ["pw", "pat", "pin", "cred", "creds", "dsn", "sas", "sig", "jwt"];
/// A name that ends so says where a credential is. Masking echoes of that place would blot out useful text.
const PLACES: [&str; 7] = ["pull_secrets", "pull_secret", "name", "file", "path", "dir", "ref"];
/// Objects have many fields such as `key` and `secretName`, so only a field that ends so counts.
const TELLING_FIELDS: [&str; 6] = ["password", "passwd", "passphrase", "token", "apikey", "credentials"];

/// Each ends where a value starts, and captures the value's name.
const LEAD_INS: [&str; 4] = [
    // NAME=value, "name": "value"
    r#"([\w.-]+)\\*["']?[ \t]*[=:][ \t]*"#,
    // --name value
    r"(?m)(?:^|[ \t])--([\w-]+)[ \t]+",
    // An environment variable in YAML or JSON that some text quotes
    r#"(?i)name\\*["']?:[ \t]*\\*["']?([\w.-]+)[\\"',\s]+value\\*["']?:[ \t]*"#,
    r"(Bearer)[ \t]+",
];
/// Each captures a login, or a value whose form gives it away. People do not always escape their passwords.
const FORMS: [&str; 6] = [
    // What comes before a URL's host, with a scheme and without
    r#"://([^\s/:"]*:[^\s"]*|[^\s/"]+)@"#,
    r#"(?m)(?:^|[\s="'])([\w.-]+:[^\s"/@]+)@[\w.-]+(?::\d+)?(?:$|[\s"'/,])"#,
    // curl -u me:password, --proxy-user me:password, PROXY_USER=me:password
    r#"(?i)(?:\s-u|user)[ =]["']?([^\s"':]+:[^\s"']+)"#,
    // docker login -p password, pro attach token
    r"(?:\blogin\b[^\n]*? -p|\b(?:pro|ua) attach) +(\S+)",
    // A JSON Web Token, and a key of NVIDIA's registry
    r"\b(eyJ[\w-]+\.[\w-]+\.[\w-]*)",
    r"\b(nvapi-[\w-]+)",
];
const PRIVATE_KEY: &str = r"(?s)-----BEGIN [A-Z ]*PRIVATE KEY.*?(?:-----END [A-Z ]*-----|\z)";

/// Whether the name of a variable, flag or annotation suggests a credential.
pub(super) fn names_credential(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    let is_telling =
        |word: &str| TELLING_WORDS.contains(&word) || TELLING_ENDS.iter().any(|end| word.ends_with(end));
    TELLING_PARTS.iter().any(|part| name.contains(part))
        || name.split(|c: char| !c.is_ascii_alphabetic()).any(is_telling)
}

fn names_place(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    PLACES.iter().any(|end| name.ends_with(end))
}

pub(super) struct Credentials {
    learned: BTreeSet<String>,
    lead_ins: Vec<Regex>,
    forms: Vec<Regex>,
    private_key: Regex,
}

impl Credentials {
    pub(super) fn new() -> Result<Self, Error> {
        let compile = |pattern: &str| Regex::new(pattern).map_err(|error| Error::Format(error.to_string()));
        Ok(Self {
            learned: BTreeSet::new(),
            lead_ins: LEAD_INS.into_iter().map(compile).collect::<Result<_, _>>()?,
            forms: FORMS.into_iter().map(compile).collect::<Result<_, _>>()?,
            private_key: compile(PRIVATE_KEY)?,
        })
    }

    /// Learns a value that is known to be secret, in the forms in which programs print it.
    pub(super) fn learn_secret(&mut self, value: &str) {
        let whole = value.trim();
        if whole.len() < SHORTEST_ECHO || ["true", "false"].contains(&whole) {
            return;
        }
        let quoted = Value::from(whole).to_string();
        let lines = whole.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_IN_WORD);
        self.learned.extend(lines.chain([whole, &quoted[1..quoted.len() - 1]]).map(Into::into));
        self.learned.insert(STANDARD_NO_PAD.encode(value));
        self.learned.insert(percent_decode_str(whole).decode_utf8_lossy().into());
    }

    /// Learns what in a setting looks like a credential.
    pub(super) fn learn_setting(&mut self, name: &str, value: &str) {
        if names_credential(name) && !names_place(name) {
            self.learn_secret(value);
        }
        for (inner_name, range) in self.named_values(value) {
            if !names_place(inner_name) {
                self.learn_secret(&value[range]);
            }
        }
        // A proxy may be given without a scheme.
        let is_bare_proxy = name.to_ascii_lowercase().contains("proxy") && !value.contains("://");
        let bare_login = value.rsplit_once('@').filter(|_| is_bare_proxy).map(|(login, _)| login);
        let user_login =
            Some(value).filter(|_| name.to_ascii_lowercase().ends_with("user") && value.contains(':'));
        let given = self.by_form(value).into_iter().map(|range| &value[range]);
        for login in given.chain(bare_login).chain(user_login) {
            self.learn_secret(&format!("{login}@"));
            self.learn_secret(login);
            self.learn_secret(login.split_once(':').map_or("", |(_, password)| password));
        }
    }

    /// Learns from an object, and then takes out its copies of itself, which add size and nothing else.
    pub(super) fn learn_and_trim(&mut self, object: &mut Value) {
        if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
            metadata.remove("managedFields");
        }
        for_each_text("", object, &mut |place, value| match place {
            Place::Setting(name) => self.learn_setting(name, value),
            Place::Other if value.contains("://") => self.learn_setting("", value),
            Place::Other => {}
        });
        if let Some(annotations) = object.pointer_mut("/metadata/annotations").and_then(Value::as_object_mut)
        {
            annotations.remove("kubectl.kubernetes.io/last-applied-configuration");
        }
    }

    pub(super) fn mask_object(&self, object: &mut Value) {
        for_each_text("", object, &mut |place, value| {
            *value = match place {
                Place::Setting(name) if names_credential(name) && !value.is_empty() => MASK.into(),
                _ => self.mask_text(value),
            }
        });
    }

    pub(super) fn mask_text(&self, text: &str) -> String {
        let mut ranges = self.by_form(text);
        ranges.extend(self.named_values(text).into_iter().map(|(_, range)| range));
        ranges.extend(self.private_key.find_iter(text).map(|key| key.range()));
        ranges.extend(self.learned.iter().flat_map(|value| echoes(value, text)));
        ranges.sort_by_key(|range| range.start);
        let (mut masked, mut done) = (String::new(), 0);
        for range in ranges.into_iter().filter(|range| !range.is_empty()) {
            if range.start > done || masked.is_empty() {
                masked.extend([&text[done..range.start], MASK]);
            }
            done = done.max(range.end);
        }
        masked + &text[done..]
    }

    fn by_form(&self, text: &str) -> Vec<Range<usize>> {
        let found = self.forms.iter().flat_map(|form| form.captures_iter(text));
        found.filter_map(|found| Some(found.get(1)?.range())).collect()
    }

    /// The values in a text that follow a name which suggests a credential, with those names.
    fn named_values<'a>(&self, text: &'a str) -> Vec<(&'a str, Range<usize>)> {
        let lead_ins = self.lead_ins.iter().flat_map(|lead_in| lead_in.captures_iter(text));
        let named = lead_ins.filter_map(|found| Some((found.get(1)?.as_str(), found.get(0)?.end())));
        named
            .filter(|(name, _)| names_credential(name))
            .map(|(name, at)| (name, value_at(text, at)))
            .collect()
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

/// The value that starts at `start`: what is within its quotes, which may be escaped. Without quotes it is one
/// word or, after a colon as in YAML and HTTP, the rest of the line.
fn value_at(text: &str, start: usize) -> Range<usize> {
    let rest = &text[start..];
    let Some(quote) = ["\"", "'", "\\\""].into_iter().find(|quote| rest.starts_with(quote)) else {
        let follows_colon = text[..start].ends_with([' ', '\t']) && text[..start].trim_end().ends_with(':');
        return match follows_colon {
            true => start..end_of_entry(text, start),
            false => start..start + rest.find(char::is_whitespace).unwrap_or(rest.len()),
        };
    };
    let inside = &rest[quote.len()..];
    let closing = inside.match_indices(quote).map(|(at, _)| at).find(|at| !inside[..*at].ends_with('\\'));
    let start = start + quote.len();
    start..start + closing.or_else(|| inside.find('\n')).unwrap_or(inside.len())
}

/// The end of the line or, if the value is a block of YAML, of the lines that are indented further.
fn end_of_entry(text: &str, start: usize) -> usize {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let own_indent = indent(text[..start].rsplit('\n').next().unwrap_or_default());
    let mut lines = text[start..].split('\n');
    let first = lines.next().unwrap_or_default();
    let block = lines.take_while(|line| first.starts_with(['|', '>']) && indent(line) > own_indent);
    start + first.len() + block.map(|line| line.len() + 1).sum::<usize>()
}

/// Where in an object a string is.
#[derive(Clone, Copy)]
enum Place<'a> {
    /// It is the value of a variable, argument or annotation, whose name may be empty.
    Setting(&'a str),
    Other,
}

/// Visits every string of `value`, which is the object's field `field`. That includes those within JSON that a
/// string holds, as annotations and `status.rollout.lastReady.pod` do.
fn for_each_text(field: &str, value: &mut Value, visit: &mut dyn FnMut(Place, &mut String)) {
    match value {
        Value::Object(members) => for_each_member(field, members, visit),
        Value::Array(items) => {
            let mut flag = String::new();
            for item in items {
                let is_flag = text(item).starts_with('-') && !text(item).contains('=');
                let next_flag = if is_flag { text(item).to_owned() } else { String::new() };
                match item {
                    Value::String(argument) if matches!(field, "args" | "command") => {
                        visit_text(Place::Setting(if is_flag { "" } else { &flag }), argument, visit);
                    }
                    _ => for_each_text(field, item, visit),
                }
                flag = next_flag;
            }
        }
        Value::String(string) => visit_text(Place::Other, string, visit),
        _ => {}
    }
}

fn for_each_member(field: &str, members: &mut Map<String, Value>, visit: &mut dyn FnMut(Place, &mut String)) {
    let variable = members.get("name").map(text).unwrap_or_default().to_owned();
    for (key, member) in members {
        let is_setting = matches!(field, "annotations" | "env") && key != "name"
            || TELLING_FIELDS.iter().any(|end| key.to_ascii_lowercase().ends_with(end))
            // Kubernetes writes its fields in camel case, so this is somebody's own.
            || key.contains(['_', '-']) && field != "labels" && names_credential(key);
        match member {
            // A variable's JSON is anybody's, and its fields can have any names, so it also counts as text.
            Value::String(value) if key == "value" => {
                visit(Place::Setting(&variable), value);
                if value.trim_start().starts_with(['{', '[']) {
                    visit_text(Place::Other, value, visit);
                }
            }
            Value::String(value) if is_setting => {
                visit_text(Place::Setting(key.rsplit('/').next().unwrap_or(key)), value, visit);
            }
            _ => for_each_text(key, member, visit),
        }
    }
}

fn visit_text(place: Place, string: &mut String, visit: &mut dyn FnMut(Place, &mut String)) {
    let is_credential = matches!(place, Place::Setting(name) if names_credential(name));
    let may_hold_json = !is_credential && string.trim_start().starts_with(['{', '[']);
    if may_hold_json && let Ok(mut inner) = serde_json::from_str::<Value>(string) {
        for_each_text("", &mut inner, visit);
        *string = inner.to_string();
    } else {
        visit(place, string);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn no_copy_of_a_credential_survives() {
        let env = |name: &str, value: &str| json!([{"name": name, "value": value}]);
        let holding = |value: &str| json!({"install": {"env": env("NGC_API_KEY", value)}}).to_string();
        let mut object = json!({
            "metadata": {
                "managedFields": [{"fieldsV1": {"v:\"leak-managed\"": {}}}],
                "annotations": {
                    "kubectl.kubernetes.io/last-applied-configuration": holding("leak-applied"),
                    "nvidia.com/gpu-driver.memory": json!({"lastReady": {"pod": holding("leak-memory")}}).to_string(),
                    "example.com/api-token": "leak-annotation",
                    "example.com/values": "env:\n- name: DB_PASS\n  value: leak-yaml\n",
                },
            },
            "spec": {
                "env": [
                    {"name": "REPO_PASSWORD", "value": "leak \"quoted\" and spaced"},
                    {"name": "HTTPS_PROXY", "value": "http://me:leak%40url/x@proxy.example:3128"},
                    {"name": "http_proxy", "value": "me:leak-bare@proxy.example:3128"},
                    {"name": "PROXY_USER", "value": "me:leak-user"},
                    {"name": "OPTIONS", "value": "--verbose --token=leak-option"},
                    {"name": "CONFIG", "value": r#"{"repo": {"client_secret": "leak-json"}}"#},
                ],
                "args": ["--password", "leak-argument", "--accept-license", "--kept"],
                "unknown": {"password": "leak-field"},
            },
            "status": {"rollout": {"lastReady": {"pod": holding("leak-last-ready")}}},
        });
        let mut credentials = Credentials::new().unwrap();
        credentials.learn_and_trim(&mut object);
        credentials.learn_secret("first leak-line\nsecond leak-line\n");
        credentials.mask_object(&mut object);
        let json = object.to_string();
        assert!(!json.contains("leak"), "{json}");
        assert!(["NGC_API_KEY", "proxy.example:3128", "--kept"].iter().all(|it| json.contains(it)), "{json}");

        for echo in [
            "leak-applied",
            "leak-memory",
            "leak-last-ready",
            "leak-annotation",
            "leak-yaml",
            "leak@url/x",
            "leak-bare",
            "leak-option",
            "leak-json",
            "leak-argument",
            "leak-field",
            "second leak-line",
            r#"leak \"quoted\" and spaced"#,
            "bGVhay1tZW1vcnk",
        ] {
            assert_eq!(credentials.mask_text(&format!("ü {echo}.")), "ü [REDACTED].", "{echo}");
        }
    }

    #[test]
    fn text_loses_credentials_that_no_object_holds() {
        let credentials = Credentials::new().unwrap();
        for (text, expected) in [
            ("+ export SCC_REGCODE='a b' x", "+ export SCC_REGCODE='[REDACTED]' x"),
            ("GET https://h/p?a=1&sig=abc ok", "GET https://h/p?a=1&sig=[REDACTED] ok"),
            ("via socks5://me:p@ss@h:1 ok", "via socks5://[REDACTED]@h:1 ok"),
            ("authorization: Token abc\nok", "authorization: [REDACTED]\nok"),
            ("password: two words\nok", "password: [REDACTED]\nok"),
            (" password: |\n  one\n  two\n ok: 1", " password: [REDACTED]\n ok: 1"),
            ("curl -u me:abc --proxy-user me:abc ok", "curl -u [REDACTED] --proxy-user [REDACTED] ok"),
            (
                "docker login -u me -p abc; pro attach abc",
                "docker login -u me -p [REDACTED] pro attach [REDACTED]",
            ),
            ("OPTS=proxy=me:abc@host ok", "OPTS=proxy=[REDACTED]@host ok"),
            ("SUSE_REG_CODE=abc ACTIVATION_CODE=abc", "SUSE_REG_CODE=[REDACTED] ACTIVATION_CODE=[REDACTED]"),
            ("got eyJhbGci.eyJzdWIi.c2ln and nvapi-a_b", "got [REDACTED] and [REDACTED]"),
            ("pulling driver:580@sha256:0123abcd", "pulling driver:580@sha256:0123abcd"),
            ("login --password abc ok", "login --password [REDACTED] ok"),
            (
                r#"{\"name\":\"A_TOKEN\",\"value\":\"abc\"}"#,
                r#"{\"name\":\"A_TOKEN\",\"value\":\"[REDACTED]\"}"#,
            ),
            ("a -----BEGIN EC PRIVATE KEY-----\nabc\n-----END EC PRIVATE KEY----- b", "a [REDACTED] b"),
        ] {
            assert_eq!(credentials.mask_text(text), expected);
        }
    }

    #[test]
    fn ordinary_settings_stay_readable() {
        let mut object = json!({
            "env": [{"name": "DRIVER_VERSION", "value": "580.65.06"}, {"name": "PATH", "value": "/bin"}],
            "image": "registry.example/driver:580@sha256:abc",
            "tolerations": [{"key": "nvidia.com/gpu", "value": "present"}],
            "secretEnv": "licence",
            "pod": r#"{"install":{"licenceSecret":"licence"},"tolerations":[{"key":"nvidia.com/gpu"}]}"#,
        });
        let (mut credentials, before) = (Credentials::new().unwrap(), object.clone());
        credentials.learn_setting("VALIDATOR_PULL_SECRETS", "registry");
        credentials.learn_secret("vers");
        credentials.learn_and_trim(&mut object);
        credentials.mask_object(&mut object);
        assert_eq!(object, before);
    }
}
