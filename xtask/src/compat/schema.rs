//! The fields of the CRDs, and the values of the chart.

use serde_json::Value;

use crate::json::{items, members, text};

pub(super) fn of_crd(crd: &Value) -> Vec<String> {
    let names = &crd["spec"]["names"];
    let kind = text(&names["kind"]);
    let mut facts = vec![format!("crd {kind} is called {}", text(&crd["metadata"]["name"]))];
    facts.extend(items(&names["shortNames"]).map(|name| format!("crd {kind} is called {}", text(name))));
    for version in items(&crd["spec"]["versions"]).filter(|version| version["served"] == true) {
        let schema = &version["schema"]["openAPIV3Schema"];
        add_field(&mut facts, &format!("crd {kind}/{} ", text(&version["name"])), schema, schema);
    }
    facts
}

pub(super) fn of_chart_schema(schema: &Value) -> Vec<String> {
    let mut facts = Vec::new();
    add_field(&mut facts, "chart schema ", schema, schema);
    facts
}

/// The keys of `values.yaml`. The schema leaves some of them open.
pub(super) fn of_chart_defaults(values: &Value) -> Vec<String> {
    let mut facts = Vec::new();
    add_keys(&mut facts, "chart value ", values);
    facts
}

fn add_keys(facts: &mut Vec<String>, parent: &str, values: &Value) {
    for (key, value) in members(values) {
        let path = format!("{parent}.{key}");
        add_keys(facts, &path, value);
        facts.push(path);
    }
}

/// Adds what `schema` accepts at `path` and below. References are looked up in `document`.
fn add_field(facts: &mut Vec<String>, path: &str, schema: &Value, document: &Value) {
    let types = items(&schema["type"]).map(text).chain(schema["type"].as_str());
    facts.extend(types.map(|name| format!("{path}: {name}")));
    facts.extend(items(&schema["enum"]).map(|value| format!("{path} = {value}")));
    if schema["x-kubernetes-int-or-string"] == true {
        facts.extend([format!("{path}: integer"), format!("{path}: string")]);
    }
    if schema["x-kubernetes-preserve-unknown-fields"] == true {
        facts.push(format!("{path} keeps unknown fields"));
    }

    let reference = text(&schema["$ref"]).strip_prefix('#').and_then(|pointer| document.pointer(pointer));
    for part in items(&schema["allOf"]).chain(reference) {
        add_field(facts, path, part, document);
    }
    for (name, field) in members(&schema["properties"]) {
        add_field(facts, &format!("{path}.{name}"), field, document);
    }
    for (keyword, suffix) in [("items", "[]"), ("additionalProperties", ".*")] {
        if schema[keyword].is_object() {
            add_field(facts, &format!("{path}{suffix}"), &schema[keyword], document);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::compat::surface::gone;

    fn crd(fields: Value, served: bool) -> Vec<String> {
        let version =
            json!({"name": "v1", "served": served, "schema": {"openAPIV3Schema": {"properties": fields}}});
        of_crd(&json!({"spec": {"names": {"kind": "K"}, "versions": [version]}}))
    }

    #[test]
    fn a_crd_may_not_lose_a_field_its_type_or_a_value() {
        let list_of = |item: Value| json!({"modes": {"type": "array", "items": item}});
        let released = || crd(list_of(json!({"type": "string", "enum": ["a", "b"]})), true);
        let fewer = crd(list_of(json!({"type": "string", "enum": ["a", "c"]})), true);
        assert_eq!(gone(released(), fewer), [r#"crd K/v1 .modes[] = "b""#]);
        let retyped = crd(list_of(json!({"type": "integer", "enum": ["a", "b"]})), true);
        assert_eq!(gone(released(), retyped), ["crd K/v1 .modes[]: string"]);
        assert!(gone(released(), crd(json!({}), true)).contains(&"crd K/v1 .modes: array".into()));
    }

    #[test]
    fn a_crd_may_not_start_pruning_or_stop_serving() {
        let open = || json!({"spec": {"x-kubernetes-preserve-unknown-fields": true}});
        for current in [crd(json!({"spec": {}}), true), crd(open(), false)] {
            assert_eq!(gone(crd(open(), true), current), ["crd K/v1 .spec keeps unknown fields"]);
        }
    }

    #[test]
    fn the_chart_may_not_lose_a_default() {
        let released = of_chart_defaults(&json!({"driver": {"image": "a", "args": []}}));
        let current = of_chart_defaults(&json!({"driver": {"image": "b"}}));
        assert_eq!(gone(released, current), ["chart value .driver.args"]);
    }

    #[test]
    fn the_chart_may_not_narrow_a_value_behind_a_reference() {
        let schema = |types: Value| {
            of_chart_schema(&json!({
                "properties": {"gds": {"allOf": [{"$ref": "#/definitions/image"}]}},
                "definitions": {"image": {"properties": {"version": {"type": types}}}},
            }))
        };
        let lost = gone(schema(json!(["string", "integer"])), schema(json!("string")));
        assert_eq!(lost, ["chart schema .gds.version: integer"]);
    }
}
