//! Reading the YAML or JSON that a person is about to apply.

mod pasted;

use std::io::Read;

use serde_json::Value;

use crate::Error;

const MOST_BYTES: usize = 16 << 20;
/// A small map takes a hundred times its text in memory, so bytes alone are no limit. This many values take
/// at most about 150 MiB, and leave room for all that a large chart renders.
const MOST_VALUES: usize = 250_000;
/// Each may cost two requests.
const MOST_OBJECTS: usize = 10_000;
const MOST_LEVELS: usize = 64;
const GIVE_LESS: &str = "give only the driver resources";
/// How many values YAML aliases may add to a file: far more than a real manifest needs, yet quick to expand.
const MOST_REPEATED_VALUES: usize = 200_000;
/// What `kubectl get -o yaml` adds to an object's metadata.
const SERVER_FIELDS: [&str; 6] =
    ["creationTimestamp", "generation", "managedFields", "resourceVersion", "selfLink", "uid"];

/// The objects of one or more files.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Manifest {
    objects: Vec<Value>,
}

impl Manifest {
    /// Reads any number of documents and `List`s, in UTF-8 or, after a byte order mark, UTF-16.
    /// It also takes what `helm upgrade --dry-run` prints. `name` is for errors.
    pub fn read(name: &str, source: impl Read) -> Result<Self, Error> {
        let mut manifest = Self::default();
        let read = documents(source).and_then(|documents| {
            documents.into_iter().enumerate().try_for_each(|(index, document)| {
                manifest.add(document).map_err(|problem| format!("document {} {problem}", index + 1))
            })
        });
        read.map(|()| manifest).map_err(|problem| Error::Manifest { name: name.into(), problem })
    }

    /// Adds the objects of a later file.
    pub fn append(&mut self, mut later: Self) {
        self.objects.append(&mut later.objects);
    }

    /// Its objects in order, without their status and what else the API server writes.
    pub fn objects(&self) -> &[Value] {
        &self.objects
    }

    fn add(&mut self, document: Value) -> Result<(), String> {
        let mut members = match document {
            Value::Null => return Ok(()),
            Value::Object(members) => members,
            _ => return Err("is not a Kubernetes object; begin it with `apiVersion:` and `kind:`".into()),
        };
        if let Some(field) =
            ["apiVersion", "kind"].iter().find(|key| !members.get(**key).is_some_and(Value::is_string))
        {
            return Err(format!(
                "has no {field}; add it or, for Helm values, give the output of `helm template`"
            ));
        }
        if members["kind"].as_str().is_some_and(|kind| kind.ends_with("List"))
            && let Some(Value::Array(items)) = members.remove("items")
        {
            return items.into_iter().enumerate().try_for_each(|(index, item)| {
                self.add(item).map_err(|problem| format!("item {} {problem}", index + 1))
            });
        }
        if self.objects.len() == MOST_OBJECTS {
            return Err(format!("is beyond the limit of {MOST_OBJECTS} objects; {GIVE_LESS}"));
        }
        members.remove("status");
        if let Some(Value::Object(metadata)) = members.get_mut("metadata") {
            metadata.retain(|key, _| !SERVER_FIELDS.contains(&key.as_str()));
        }
        self.objects.push(members.into());
        Ok(())
    }
}

/// Reads a file of Helm values, in any form that [`Manifest::read`] takes. `name` is for errors.
pub fn read_values(name: &str, source: impl Read) -> Result<Value, Error> {
    let invalid = |problem| Error::Manifest { name: name.into(), problem };
    let mut values = serde_json::json!({});
    for document in documents(source).map_err(invalid)?.into_iter().filter(|it| !it.is_null()) {
        let Value::Object(members) = document else {
            return Err(invalid("it is not a map of Helm values".into()));
        };
        members.into_iter().for_each(|(key, value)| values[key] = value);
    }
    Ok(values)
}

fn documents(source: impl Read) -> Result<Vec<Value>, String> {
    let mut bytes = Vec::new();
    source.take(MOST_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(|error| error.to_string())?;
    if bytes.len() > MOST_BYTES {
        return Err(format!("it is larger than 16 MiB; {GIVE_LESS}"));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    if malformed || text.contains('\0') {
        return Err("it is not UTF-8 text; save it as UTF-8".into());
    }
    let mut text = pasted::without_helms_report(&text).map_or(text, Into::into);
    if text.starts_with('{') {
        // kubectl prints several objects one after another.
        text = text.replace("\n}\n{", "\n}\n---\n{").into();
    }
    if pasted::has_false_indents(&text) {
        return parse(&pasted::tidied(&text));
    }
    // Other valid YAML is taken as it is, since a ConfigMap's files may hold anything.
    parse(&text).or_else(|problem| match pasted::tidied(&text) {
        tidied if tidied.lines().eq(text.lines()) => Err(problem),
        tidied => parse(&tidied),
    })
}

fn parse(text: &str) -> Result<Vec<Value>, String> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_nodes: MOST_VALUES,
            max_events: 4 * MOST_VALUES,
            max_documents: MOST_OBJECTS,
            max_depth: MOST_LEVELS,
            max_total_scalar_bytes: 2 * text.len() + MOST_BYTES,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: MOST_REPEATED_VALUES },
        legacy_octal_numbers: true,
        emit_comments: false,
        with_snippet: false,
    };
    serde_saphyr::from_multiple_with_options(text, options).map_err(|error| in_words(&error))
}

fn in_words(error: &serde_saphyr::Error) -> String {
    use serde_saphyr::Error::*;
    use serde_saphyr::budget::BudgetBreach as Breach;

    let line = error.location().map(|at| format!(" at line {}", at.line())).unwrap_or_default();
    let too_deep = format!("it is nested more than {MOST_LEVELS} levels deep{line}; {GIVE_LESS}");
    match error {
        Budget { breach: Breach::Nodes { .. } | Breach::Events { .. }, .. } => {
            format!("it has more than {MOST_VALUES} keys and values; {GIVE_LESS}")
        }
        Budget { breach: Breach::Documents { .. }, .. } => {
            format!("it has more than {MOST_OBJECTS} documents; {GIVE_LESS}")
        }
        Budget { breach: Breach::Depth { .. }, .. } => too_deep,
        // The scanner looks ahead through brackets, and can reach a limit of its own first.
        _ if error.to_string().contains("recursion limit exceeded") => too_deep,
        Budget { .. }
        | AliasError { .. }
        | AliasReplayLimitExceeded { .. }
        | AliasExpansionLimitExceeded { .. }
        | AliasReplayStackDepthExceeded { .. } => format!(
            "its aliases expand too far{line}: the limits are 50000 aliases, 10000 merges, and \
             {MOST_REPEATED_VALUES} values or 16 MiB added; write the repeated parts out, or remove them"
        ),
        _ => format!(
            "it is not valid YAML: {}",
            error.render_with_formatter(&serde_saphyr::UserMessageFormatter)
        ),
    }
}
