//! The API reference: the fields of each kind's spec and status, each described once.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::json::{items, text};

/// Fields whose types Kubernetes documents itself.
const KUBERNETES_TYPES: [(&str, &str); 4] = [
    ("conditions", "list of Condition"),
    ("nodeAffinity", "NodeAffinity"),
    ("podSecurityContext", "PodSecurityContext"),
    ("tolerations", "list of Toleration"),
];

const INTRODUCTION: &str = "# API reference

All kinds are cluster-scoped. ConfigMaps and Secrets named in a spec are in the operator's namespace.
A default is the one that the API server fills in. Capitalised types are Kubernetes' own. A field that several
sections share is described once, and the later sections name it. ClusterPolicy and GPUCluster keep fields that are not listed.
";

pub(super) fn page(definitions: &[Value]) -> String {
    let mut page = Page { text: INTRODUCTION.into(), described: Vec::new(), fields: Vec::new() };
    definitions.iter().for_each(|definition| page.add_kind(definition));
    page.text
}

struct Page<'a> {
    text: String,
    /// The objects already written out, by kind and path, so that a repeat can point to the first.
    described: Vec<(&'a str, String, &'a Value)>,
    /// The fields already written out: the kind and path of the parent, the name, and the schema.
    fields: Vec<(&'a str, String, &'a str, &'a Value)>,
}

impl<'a> Page<'a> {
    fn add_kind(&mut self, definition: &'a Value) {
        let (names, version) = (&definition["spec"]["names"], &definition["spec"]["versions"][0]);
        let (kind, group) = (text(&names["kind"]), text(&definition["spec"]["group"]));
        let schema = &version["schema"]["openAPIV3Schema"];
        self.text += &format!("\n## {kind}\n\n`apiVersion: {group}/{}`.", text(&version["name"]));
        let short_names: Vec<_> = items(&names["shortNames"]).map(code).collect();
        if !short_names.is_empty() {
            self.text += &format!(" Short names: {}.", short_names.join(", "));
        }
        self.text += &rules(schema);
        self.text += "\n\n";
        for part in ["spec", "status"] {
            self.add_field(kind, part.into(), &schema["properties"][part], false);
        }
    }

    fn add_field(&mut self, kind: &'a str, path: String, schema: &'a Value, required: bool) {
        let own_type = KUBERNETES_TYPES.iter().find(|(name, _)| path.rsplit('.').next() == Some(name));
        let is_list = schema["type"] == "array";
        let object = if is_list { &schema["items"] } else { schema };
        let fields = &object["properties"];
        let earlier = self.described.iter().find(|(_, _, described)| *described == fields);
        let place = |other_kind: &str, path: &str| match other_kind == kind {
            true => format!("`{path}`"),
            false => format!("{other_kind} `{path}`"),
        };
        let mut facts = vec![match (own_type, earlier) {
            (Some((_, name)), _) => (*name).into(),
            (None, Some((first_kind, first, _))) => format!("as {}", place(first_kind, first)),
            (None, None) => type_name(schema),
        }];
        facts.retain(|name| name != "object");
        facts.extend(match schema.get("default") {
            Some(value) => (value != "").then(|| format!("default {}", code(value))),
            None => required.then(|| "required".into()),
        });
        let facts = if facts.is_empty() { String::new() } else { format!(" ({})", facts.join("; ")) };
        let description = text(&schema["description"]).split_whitespace().collect::<Vec<_>>().join(" ");
        self.text += &format!("- `{path}`{facts}: {description}{}", rules(schema));

        let children = fields.as_object().filter(|_| own_type.is_none() && earlier.is_none());
        let (mut shared, mut own) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (name, child) in children.into_iter().flatten() {
            match self.fields.iter().find(|(.., known, schema)| known == name && *schema == child) {
                Some((first_kind, parent, ..)) if children.is_some_and(|all| all.len() > 1) => {
                    shared.entry(place(first_kind, parent)).or_default().push(format!("`{name}`"));
                }
                _ => own.push((name, child)),
            }
        }
        for (place, names) in shared {
            self.text += &format!(" Has {} as {place} does.", names.join(", "));
        }
        self.text += "\n";

        if children.is_some_and(|all| all.len() > 1) {
            self.described.push((kind, path.clone(), fields));
        }
        let prefix = if is_list { format!("{path}[]") } else { path };
        for (name, child) in own {
            let required = items(&object["required"]).any(|field| field == name);
            self.add_field(kind, format!("{prefix}.{name}"), child, required);
            self.fields.push((kind, prefix.clone(), name, child));
        }
    }
}

fn type_name(schema: &Value) -> String {
    if schema["enum"].is_array() {
        return items(&schema["enum"]).map(code).collect::<Vec<_>>().join(", ");
    }
    match (text(&schema["type"]), &schema["additionalProperties"], schema["minimum"].as_f64()) {
        ("", ..) => "integer or string".into(),
        ("array", ..) => format!("list of {}", type_name(&schema["items"])),
        ("object", values @ Value::Object(_), _) => format!("map of {}", type_name(values)),
        (name, _, Some(minimum)) => format!("{name} ≥ {minimum}"),
        (name, ..) => name.into(),
    }
}

fn rules(schema: &Value) -> String {
    let messages = items(&schema["x-kubernetes-validations"]).filter_map(|rule| rule["message"].as_str());
    messages.map(|message| format!(" Rule: {}.", message.trim_end_matches('.'))).collect()
}

fn code(value: &Value) -> String {
    value.as_str().map_or_else(|| format!("`{value}`"), |text| format!("`{text}`"))
}
