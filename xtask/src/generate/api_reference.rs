//! The API reference: one table of fields for each kind's spec and status.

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
The default shown is the one that the API server fills in. Capitalised types are Kubernetes' own.
";

pub(super) fn page(definitions: &[Value]) -> String {
    let mut page = Page { text: INTRODUCTION.into(), described: Vec::new() };
    definitions.iter().for_each(|definition| page.add_kind(definition));
    page.text
}

struct Page<'a> {
    text: String,
    /// The objects already written out, by kind and path, so that a repeat can point to the first.
    described: Vec<(&'a str, String, &'a Value)>,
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
        self.text += "\n\n| Field | Type | Default | Description |\n|---|---|---|---|\n";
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
        let type_name = match (own_type, earlier) {
            (Some((_, name)), _) => (*name).into(),
            (None, Some((first_kind, first, _))) if *first_kind == kind => format!("as `{first}`"),
            (None, Some((first_kind, first, _))) => format!("as {first_kind}'s `{first}`"),
            (None, None) => type_name(schema),
        };
        let default = match schema.get("default") {
            Some(value) if value == "" => String::new(),
            Some(value) => code(value),
            None if required => "required".into(),
            None => String::new(),
        };
        let mut description = text(&schema["description"]).split_whitespace().collect::<Vec<_>>().join(" ");
        description += &rules(schema);
        if schema["x-kubernetes-preserve-unknown-fields"] == true {
            description += " Other fields are kept.";
        }
        let description = description.trim().replace('|', "\\|");
        self.text += &format!("| `{path}` | {type_name} | {default} | {description} |\n");

        let Some(children) = fields.as_object().filter(|_| own_type.is_none() && earlier.is_none()) else {
            return;
        };
        let prefix = if is_list { format!("{path}[]") } else { path.clone() };
        if children.len() > 1 {
            self.described.push((kind, path, fields));
        }
        for (name, child) in children {
            let required = items(&object["required"]).any(|field| field == name);
            self.add_field(kind, format!("{prefix}.{name}"), child, required);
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
