//! The rules of the crate, as tables.

use gpu_driver_api::{Reason, keys};
use gpu_driver_model::cordon::{Holder, cordon, release};
use gpu_driver_model::eviction::{Rules, screen};
use gpu_driver_model::{Claims, DisruptionBudget, Labels, Node, NodePatch, Pod, Selector, operands, syntax};
use serde_json::{Value, from_value, json};

type Step = fn(&Node, Holder, &mut NodePatch);

fn after(step: Step, holder: Holder, cordoned: bool, records: &[(Holder, &str)]) -> (Node, NodePatch) {
    let mut node = Node::default();
    node.unschedulable = cordoned;
    node.annotations = records.iter().map(|(holder, value)| (holder.record(), value)).collect();
    let mut patch = NodePatch::default();
    step(&node, holder, &mut patch);
    patch.apply(&mut node);
    (node, patch)
}

#[test]
fn both_holders_follow_the_cordon_table() {
    let table = [
        (cordon as Step, false, None, true, Some("false")),
        (cordon, false, Some("true"), true, Some("false")),
        (cordon, true, None, true, Some("true")),
        (cordon, true, Some("false"), true, Some("false")),
        (cordon, true, Some("true"), true, Some("true")),
        (release, true, Some("false"), false, None),
        (release, false, Some("false"), false, None),
        (release, true, Some("true"), true, None),
        (release, true, Some("False?"), true, None),
        (release, true, None, true, None),
    ];
    for holder in [Holder::Operator, Holder::Manager] {
        for (row, (step, cordoned, record, then_cordoned, then_record)) in table.into_iter().enumerate() {
            let (node, patch) = after(step, holder, cordoned, record.map(|value| (holder, value)).as_slice());
            assert_eq!(
                (node.unschedulable, node.annotations.get(holder.record())),
                (then_cordoned, then_record),
                "row {row}"
            );
            assert_eq!(patch.is_empty(), (cordoned, record) == (then_cordoned, then_record), "row {row}");
        }
    }
}

#[test]
fn a_cordon_passes_between_manager_and_operator() {
    for record in ["true", "false"] {
        let (node, _) = after(cordon, Holder::Operator, true, &[(Holder::Manager, record)]);
        assert_eq!(node.annotations, Labels::from_iter([(keys::OPERATOR_CORDON, record)]));
    }
    let (node, _) =
        after(release, Holder::Operator, true, &[(Holder::Operator, "false"), (Holder::Manager, "true")]);
    assert!(node.unschedulable);
    assert_eq!(node.annotations, Labels::from_iter([(keys::MANAGER_CORDON, "false")]));
}

#[test]
fn an_annotation_that_the_node_hides_is_always_written() {
    let key = "example.com/note";
    let node: Node = from_value(json!({"metadata": {"annotations": {key: "old"}}})).unwrap();
    assert!(!node.annotations.contains(key));
    for values in [&[None][..], &[Some("new")], &[Some("new"), None]] {
        let mut patch = NodePatch::default();
        values.iter().for_each(|value| patch.annotate(&node, key, *value));
        assert_eq!(patch.to_json("1")["metadata"]["annotations"], json!({key: values.last()}));
    }
}

#[test]
fn an_annotation_that_the_node_shows_is_written_only_to_change_it() {
    for key in [keys::PROGRESS, keys::AUTOSCALER_GUARDS[0].0, keys::AUTOSCALER_GUARDS[1].0] {
        for stored in [None, Some("old")] {
            let annotations = stored.map_or(json!({}), |value| json!({key: value}));
            let node: Node = from_value(json!({"metadata": {"annotations": annotations}})).unwrap();
            for wanted in [None, Some("old"), Some("new")] {
                let mut patch = NodePatch::default();
                patch.annotate(&node, key, wanted);
                assert_eq!(patch.is_empty(), wanted == stored, "{key}: {stored:?} to {wanted:?}");
            }
        }
    }
}

#[test]
fn selectors_read_as_kubectl_reads_them() {
    let labels = Labels::from_iter([("app", "train"), ("a.io/gpus", "8"), ("empty", "")]);
    for (text, matches) in [
        (" ", true),
        ("app=train, !test", true),
        ("app == train,a.io/gpus>4", true),
        ("app in (serve, train),tier notin (x,y),empty=", true),
        ("app!=train", false),
        ("tier", false),
        ("a.io/gpus<8", false),
    ] {
        let selector: Selector = text.parse().unwrap();
        assert_eq!(selector.matches(&labels), matches, "{text}");
        assert_eq!(selector.to_string().parse(), Ok(selector));
    }
    for text in ["app=a b", "app=,", "=x", "app in (a", "app is (a)", "!", "a>b", "A_/b", "a=b=c", "é"] {
        assert!(text.parse::<Selector>().is_err(), "{text}");
    }
}

#[test]
fn pausing_a_label_can_be_undone() {
    for value in ["true", "custom"] {
        let paused = operands::paused(value).unwrap();
        assert_eq!((operands::paused(&paused), operands::restored(&paused)), (None, Some(value.into())));
    }
    assert_eq!(["", "false"].map(operands::paused), [None, None]);
    assert_eq!(operands::restored("a_paused-for-driver-upgrade_b").as_deref(), Some("a_b"));
}

fn pod(owner: &str, spec: Value) -> Pod {
    let owners = if owner.is_empty() { json!([]) } else { json!([{"kind": owner, "controller": true}]) };
    from_value(json!({
        "metadata": {"name": "p", "namespace": "n", "labels": {"app": "a"}, "ownerReferences": owners},
        "spec": spec,
        "status": {"phase": "Running", "containerStatuses": [{"ready": true}]},
    }))
    .unwrap()
}

#[test]
fn gpu_pods_are_found_by_any_container_and_by_claim() {
    let claim = |name: &str, device: Value| {
        from_value(json!({"metadata": {"name": name, "namespace": "n"}, "status": {"allocation": {"devices": {"results": [device]}}}})).unwrap()
    };
    let claims = Claims::from_iter([
        claim("gpu", json!({"driver": "gpu.nvidia.com"})),
        claim("admin", json!({"driver": "gpu.nvidia.com", "adminAccess": true})),
        claim("nic", json!({"driver": "nic.example.com"})),
    ]);
    let claiming = |name: &str| json!({"resourceClaims": [{"resourceClaimName": name}]});
    for (spec, uses_gpu) in [
        (json!({"containers": [{"resources": {"limits": {"nvidia.com/gpu.shared": "1"}}}]}), true),
        (json!({"initContainers": [{"resources": {"requests": {"nvidia.com/mig-1g.5gb": "1"}}}]}), true),
        (json!({"containers": [{"resources": {"limits": {"nvidia.com/gpu": "0", "cpu": "1"}}}]}), false),
        (claiming("gpu"), true),
        (claiming("unknown"), true),
        (claiming("admin"), false),
        (claiming("nic"), false),
    ] {
        assert_eq!(pod("Job", spec.clone()).uses_gpu(&claims), uses_gpu, "{spec}");
    }
}

#[test]
fn the_screen_names_what_blocks_an_eviction() {
    let budget = |allowed: i32| -> DisruptionBudget {
        from_value(json!({
            "metadata": {"name": "b", "namespace": "n"},
            "spec": {"selector": {"matchLabels": {"app": "a"}}},
            "status": {"disruptionsAllowed": allowed},
        }))
        .unwrap()
    };
    let (strict, loose) = (Rules::default(), Rules::new(true, true));
    let scratch = json!({"volumes": [{"emptyDir": {}}]});
    for (pod, rules, budgets, expected) in [
        (pod("", json!({})), strict, vec![], Some(Reason::UnmanagedPod)),
        (pod("Job", scratch.clone()), strict, vec![], Some(Reason::EmptyDirPod)),
        (pod("", scratch), loose, vec![budget(1)], None),
        (pod("DaemonSet", json!({})), loose, vec![], Some(Reason::DaemonSetPod)),
        (pod("Job", json!({})), loose, vec![budget(0)], Some(Reason::DisruptionBudget)),
        (pod("Job", json!({})), loose, vec![budget(1), budget(1)], Some(Reason::DisruptionBudget)),
    ] {
        assert_eq!(screen(&[&pod], rules, &budgets).err().map(|obstacle| obstacle.reason), expected);
    }
}

#[test]
fn outside_text_becomes_one_short_line() {
    assert_eq!(syntax::one_line("a\x1b[2J\r\n  b"), "a [2J b");
    assert!(syntax::one_line(&"é".repeat(1000)).len() < 410);
}

#[test]
fn required_affinity_without_terms_selects_no_node() {
    let selects = |affinity: Value| {
        let scheduling = gpu_driver_model::Scheduling::new(None, Some(&from_value(affinity).unwrap()));
        scheduling.unwrap().selects("gpu", &Labels::default())
    };
    assert!(selects(json!({})));
    for required in [json!({}), json!({"nodeSelectorTerms": []}), json!({"nodeSelectorTerms": [{}]})] {
        assert!(!selects(json!({"requiredDuringSchedulingIgnoredDuringExecution": required})));
    }
}
