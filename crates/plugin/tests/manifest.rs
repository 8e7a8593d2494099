//! Manifests as people save them.

use std::io::Read;

use gpu_driver_plugin::Manifest;
use serde_json::{Value, json};

const DRIVER: &str = "apiVersion: nvidia.com/v1alpha1\nkind: NVIDIADriver\nmetadata:\n  name: a\nspec:\n  version: 580.65.06\n";

fn driver() -> Value {
    json!({
        "apiVersion": "nvidia.com/v1alpha1", "kind": "NVIDIADriver",
        "metadata": {"name": "a"}, "spec": {"version": "580.65.06"},
    })
}

fn read(source: impl Read) -> Result<Vec<Value>, String> {
    Manifest::read("in.yaml", source)
        .map(|manifest| manifest.objects().to_vec())
        .map_err(|error| error.to_string())
}

#[test]
fn every_way_of_saving_gives_the_same_object() {
    let saved = format!(
        "{}status: {{state: ready}}\n",
        DRIVER.replace("  name: a", "  name: a\n  uid: u\n  resourceVersion: '7'")
    );
    let report =
        "Release \"a\" has been upgraded. Happy Helming!\nNAME: a\nREVISION: 2\nHOOKS:\n---\nkind: Job\n";
    let forms: [Vec<u8>; 14] = [
        format!("{report}MANIFEST:\n---\n{DRIVER}\nNOTES:\nFollow it with: kubectl: get\n").into(),
        format!("```yaml\n{DRIVER}```\n").into(),
        format!("// exported\n{:#}", driver()).into(),
        DRIVER.replacen(": ", ":\u{a0} ", 1).into(),
        DRIVER.replace("  ", "\u{a0}\u{a0}").into(),
        DRIVER.replacen("  ", "\t", 1).into(),
        DRIVER.into(),
        format!("\u{feff}{}", DRIVER.replace('\n', "\r\n")).into(),
        format!("\u{feff}{DRIVER}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        format!("# Source: chart\n---\n---\n{DRIVER}...\n---\n# nothing\n").into(),
        DRIVER.trim_end().into(),
        saved.into(),
        format!("{:#}", driver()).into(),
        json!({"apiVersion": "v1", "kind": "List", "items": [driver()]}).to_string().into(),
    ];
    for form in forms {
        assert_eq!(read(&form[..]), Ok(vec![driver()]), "{}", String::from_utf8_lossy(&form));
    }
}

#[test]
fn the_files_in_a_valid_config_map_are_not_tidied() {
    let objects = read("apiVersion: v1\nkind: ConfigMap\ndata:\n  a: |\n    b:\u{a0}c\n    \td\n".as_bytes());
    assert_eq!(objects.unwrap()[0]["data"]["a"], "b:\u{a0}c\n\td\n");
}

#[test]
fn other_kinds_and_modest_aliases_are_read() {
    let other =
        "apiVersion: v1\nkind: ConfigMap\nmetadata: {labels: &l {a: b}, annotations: {<<: *l, c: d}}\n";
    let objects = read(format!("{other}---\n{DRIVER}").as_bytes()).unwrap();
    assert_eq!(objects[0]["metadata"]["annotations"], json!({"a": "b", "c": "d"}));
    assert_eq!(objects[1], driver());
}

#[test]
fn what_cannot_be_used_is_refused_with_the_place() {
    for (text, expected) in [
        (&b"kind: [unclosed\n"[..], "not valid YAML"),
        (b"apiVersion: v1\nkind: A\nkind: B\n", "line 3"),
        (b"driver:\n  version: 580\n", "in.yaml: document 1 has no apiVersion"),
        (b"{apiVersion: v1, kind: A}\n---\njust words\n", "document 2 is not a Kubernetes object"),
        (b"kind: caf\xe9\n", "not UTF-8"),
    ] {
        let error = read(text).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
}

#[test]
fn endless_input_is_refused() {
    assert!(read(std::io::repeat(b'#')).unwrap_err().contains("larger than 16 MiB"));
}

#[test]
fn runaway_aliases_are_refused() {
    let levels = |depth: usize| {
        let level = |n: usize| format!("a{n}: &a{n} [{}]\n", vec![format!("*a{}", n - 1); 9].join(", "));
        format!("apiVersion: v1\nkind: A\na0: &a0 [x]\n{}", (1..=depth).map(level).collect::<String>())
    };
    let long_text = format!("a: &a {}\nb: [{}]\n", "x".repeat(100_000), vec!["*a"; 10_000].join(", "));
    let many_documents = format!("{}---\n", levels(4)).repeat(100);
    for text in [levels(30), long_text, many_documents] {
        let error = read(text.as_bytes()).map(|objects| objects.len()).unwrap_err();
        assert!(error.contains("aliases expand too far"), "{error}");
    }
}

#[test]
fn what_would_take_much_memory_is_refused_with_the_limit() {
    let list =
        format!("{{apiVersion: v1, kind: List, items: [{}]}}", "{apiVersion: v1, kind: A},".repeat(10_001));
    for (text, limit) in [
        // Spread over documents, each of which is within the limit.
        (format!("{}---\n", "- a: b\n".repeat(1000)).repeat(1100), "more than 250000 keys and values"),
        ("---\na: b\n".repeat(10_001), "more than 10000 documents"),
        (list, "limit of 10000 objects"),
        ("- ".repeat(100_000), "more than 64 levels"),
        ("[".repeat(100_000), "more than 64 levels"),
    ] {
        let error = read(text.as_bytes()).map(|objects| objects.len()).unwrap_err();
        assert!(error.contains(limit), "{error}");
    }
}
