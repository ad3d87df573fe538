use baton_crds::{Router, WorkerPool};
use serde_json::{Value, from_value, json};

use super::deployment::RECORD_ANNOTATION;
use super::*;

/// Each of the `changes` replaces a field of the spec.
fn pool(changes: Value) -> WorkerPool {
    let mut spec = json!({"router": "chat", "model": {"name": "m"}});
    for (field, value) in changes.as_object().unwrap() {
        spec[field] = value.clone();
    }
    let metadata = json!({"name": "p", "namespace": "n", "uid": "u"});
    from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
}

fn operator(image: &str) -> OperatorImage {
    OperatorImage {
        name: image.into(),
        pull_policy: "Never".into(),
        cuda_name: None,
        has_fixed_user: true,
        upgrades_pods: false,
    }
}

fn deployment<K: Owner>(owner: &K, operator_image: &str, live: Option<&Value>) -> Value {
    under(&operator(operator_image), owner, live)
}

fn under<K: Owner>(operator: &OperatorImage, owner: &K, live: Option<&Value>) -> Value {
    let live = live.map(|live| from_value(live.clone()).unwrap());
    DeploymentPlan::new(owner, operator, live.as_ref())
        .into_child()
        .object
}

fn build(changes: Value, operator_image: &str, live: Option<&Value>) -> Value {
    deployment(&pool(changes), operator_image, live)
}

fn container(deployment: &Value) -> &Value {
    &deployment["spec"]["template"]["spec"]["containers"][0]
}

/// Null if the main container does not have it.
fn variable(deployment: &Value, name: &str) -> Value {
    let mut variables = container(deployment)["env"].as_array().unwrap().iter();
    let found = variables.find(|variable| variable["name"] == name);
    found.cloned().unwrap_or_default()["value"].take()
}

#[test]
fn gpus_become_a_limit_and_choose_the_cuda_image() {
    let built = build(json!({"gpus": 2}), "baton:1", None);
    assert_eq!(
        container(&built)["resources"]["limits"]["nvidia.com/gpu"],
        "2"
    );
    assert_eq!(container(&built)["image"], "baton:1-cuda");
}

#[test]
fn an_external_engine_runs_in_its_stock_image_with_a_copy_of_baton() {
    for (kind, image) in [
        ("VLLM", "vllm/vllm-openai:v0.35.0"),
        ("SGLang", "lmsysorg/sglang:v1.0.1"),
    ] {
        let built = build(
            json!({"gpus": 2, "engine": {"kind": kind}}),
            "baton:1",
            None,
        );
        let worker = container(&built);
        assert_eq!(
            [&worker["image"], &worker["command"][0]],
            [image, "/opt/baton/baton"]
        );
        assert_eq!(worker["resources"]["limits"]["nvidia.com/gpu"], "2");
        assert_eq!(
            built["spec"]["template"]["spec"]["initContainers"][0]["image"],
            "baton:1"
        );
    }
}

#[test]
fn vllms_kernels_are_kept_on_the_models_claim() {
    let vllm = json!({"kind": "VLLM"});
    let model = json!({"name": "m", "cacheClaimName": "models"});
    let built = build(json!({"engine": vllm, "model": model}), "baton:1", None);
    let claim_folder = variable(&built, "HF_HOME");
    let expected = format!("{}/baton/kernels/vllm", claim_folder.as_str().unwrap());
    assert_eq!(variable(&built, "VLLM_CACHE_ROOT"), expected);

    let without_a_claim = build(json!({"engine": vllm}), "baton:1", None);
    assert_eq!(variable(&without_a_claim, "VLLM_CACHE_ROOT"), Value::Null);
}

#[test]
fn scaling_and_an_operator_upgrade_restart_nothing() {
    let first = build(json!({}), "baton:1", None);
    let later = build(
        json!({"replicas": 5, "router": "other", "rollout": {"maxSurge": 3}}),
        "baton:2",
        Some(&first),
    );
    assert_eq!(later["spec"]["template"], first["spec"]["template"]);
    assert_eq!(later["spec"]["replicas"], 5);
}

#[test]
fn a_template_that_an_earlier_operator_made_is_kept() {
    let mut first = build(json!({}), "baton:1", None);
    let record = &mut first["metadata"]["annotations"][RECORD_ANNOTATION];
    *record = record
        .as_str()
        .unwrap()
        .replace("BATON_LOG_FORMAT", "EARLIER")
        .replace(r#""gpus":0,"#, "")
        .into();
    assert!(
        container(&build(json!({}), "baton:2", Some(&first)))
            .to_string()
            .contains("EARLIER")
    );
}

#[test]
fn a_change_that_restarts_pods_takes_up_the_new_image() {
    let first = build(json!({}), "baton:1", None);
    assert_eq!(
        container(&build(json!({"role": "Decode"}), "baton:2", Some(&first)))["image"],
        "baton:2"
    );
    let pinned = build(json!({"image": "mine:7"}), "baton:2", Some(&first));
    assert_eq!(container(&pinned)["image"], "mine:7");
    assert_eq!(
        container(&build(json!({"image": ""}), "baton:2", Some(&pinned)))["image"],
        "baton:2"
    );
}

#[test]
fn a_pod_template_merges_by_name_and_cannot_change_the_selector() {
    let overrides = json!({"podTemplate": {
        "metadata": {"labels": {"team": "a", "serving.baton.dev/pool": "other"}},
        "spec": {
            "containers": [
                {"name": "sidecar", "image": "s"},
                {"name": "worker", "env": [{"name": "RUST_LOG", "value": "debug"}]},
            ],
            "volumes": [{"name": "baton-model-cache", "hostPath": {"path": "/models"}}],
        },
    }});
    let built = build(overrides, "baton:1", None);
    let template = &built["spec"]["template"];
    assert_eq!(
        template["metadata"]["labels"],
        json!({"team": "a", "serving.baton.dev/pool": "p"})
    );
    assert_eq!(template["spec"]["containers"][1]["name"], "sidecar");
    assert_eq!(
        template["spec"]["volumes"][1],
        json!({"name": "baton-model-cache", "hostPath": {"path": "/models"}})
    );
    let names: Vec<_> = container(&built)["env"]
        .as_array()
        .unwrap()
        .iter()
        .map(|variable| &variable["name"])
        .collect();
    assert_eq!(names[0], "BATON_SPEC");
    assert_eq!(names[names.len() - 1], "RUST_LOG");
}

#[test]
fn the_spec_reaches_the_process_without_being_expanded() {
    let changes = json!({"model": {"name": "$(BATON_ID)"}});
    let built = build(changes.clone(), "baton:1", None);
    let config = container(&built)["env"][0]["value"].as_str().unwrap();
    assert!(!config.contains('$'));
    assert_eq!(
        serde_json::from_str::<baton_crds::WorkerPoolSpec>(config).unwrap(),
        pool(changes).spec.for_process().with_a_block_size()
    );
}

#[test]
fn dropping_a_block_size_of_16_restarts_only_vllm_which_then_chooses() {
    let spec =
        |kind, size: Value| json!({"engine": {"kind": kind}, "kvCache": {"blockSize": size}});
    let native = build(spec("Native", json!(16)), "baton:1", None);
    let dropped = build(spec("Native", Value::Null), "baton:2", Some(&native));
    assert_eq!(dropped, native);

    let vllm = build(spec("VLLM", json!(16)), "baton:1", None);
    let dropped = build(spec("VLLM", Value::Null), "baton:1", Some(&vllm));
    let chooses = |deployment| variable(deployment, "BATON_ENGINE_CHOOSES_BLOCK_SIZE");
    assert_eq!(chooses(&vllm), Value::Null);
    assert_eq!(chooses(&dropped), "true");
    let process_spec = |deployment| variable(deployment, "BATON_SPEC");
    assert_eq!(process_spec(&dropped), process_spec(&vllm));
}

#[test]
fn a_branch_is_resolved_by_a_copy_of_the_worker_after_every_other_init_container() {
    let mirror = json!({"name": "HF_ENDPOINT", "value": "http://mirror"});
    let pod = json!({
        "containers": [{"name": "worker", "env": [mirror]}],
        "initContainers": [{"name": "mine", "image": "mine"}],
    });
    let changes = json!({"engine": {"kind": "VLLM"}, "podTemplate": {"spec": pod}});
    let built = build(changes, "baton:1", None);
    let resolver = &built["spec"]["template"]["spec"]["initContainers"][2];
    assert_eq!(resolver["name"], "resolve-model");
    assert!(resolver["env"].as_array().unwrap().contains(&mirror));
    for field in ["image", "command", "volumeMounts", "securityContext"] {
        assert_eq!(resolver[field], container(&built)[field]);
    }
    assert!(resolver["readinessProbe"].is_null());
}

#[test]
fn a_worker_waits_for_a_commit_only_if_its_pod_resolves_one() {
    let own_command = json!({"spec": {"containers": [{"name": "worker", "command": ["mine"]}]}});
    for changes in [
        json!({"model": {"name": "m", "path": "/m"}}),
        json!({"model": {"name": "m", "revision": "a".repeat(40)}}),
        json!({"podTemplate": own_command}),
    ] {
        let built = build(changes, "baton:1", None);
        assert!(built["spec"]["template"]["spec"]["initContainers"].is_null());
        assert_eq!(variable(&built, "BATON_COMMIT_FILE"), Value::Null);
    }
}

#[test]
fn only_the_operators_own_image_is_expected_to_have_a_health_port() {
    for changes in [json!({}), json!({"gpus": 1}), json!({"image": "baton:1"})] {
        let built = build(changes, "baton:1", None);
        let worker = container(&built);
        assert_eq!(worker["livenessProbe"]["httpGet"]["port"], "health");
        assert_eq!(worker["readinessProbe"]["httpGet"]["path"], "/readyz");
    }
    let with_image = |list: &str, name| json!({"spec": {list: [{"name": name, "image": "old"}]}});
    let vllm = json!({"kind": "VLLM"});
    for (changes, program) in [
        (json!({"image": "old"}), "baton"),
        (
            json!({"podTemplate": with_image("containers", "worker")}),
            "baton",
        ),
        (json!({"image": "old", "engine": vllm}), "/opt/baton/baton"),
        (
            json!({"podTemplate": with_image("initContainers", "install-baton"), "engine": vllm}),
            "/opt/baton/baton",
        ),
    ] {
        let built = build(changes, "baton:1", None);
        let worker = container(&built);
        assert_eq!(worker["args"], json!(["worker"]));
        assert_eq!(worker["startupProbe"]["tcpSocket"]["port"], "grpc");
        for (probe, path) in [("livenessProbe", "/healthz"), ("readinessProbe", "/readyz")] {
            let command = json!([program, "--version", "--probe", path]);
            assert_eq!(worker[probe]["exec"]["command"], command);
        }
    }
}

#[test]
fn a_pod_template_may_tune_a_probe_or_bring_its_own() {
    let own = json!({"tcpSocket": {"port": "grpc"}, "initialDelaySeconds": 600});
    let worker =
        json!({"name": "worker", "livenessProbe": own, "readinessProbe": {"periodSeconds": 9}});
    let changes = json!({"podTemplate": {"spec": {"containers": [worker]}}});
    let built = build(changes, "baton:1", None);
    assert_eq!(container(&built)["livenessProbe"], own);
    let readiness = &container(&built)["readinessProbe"];
    assert_eq!(readiness["periodSeconds"], 9);
    assert_eq!(readiness["httpGet"]["port"], "health");
}

/// Each line of the file has a resource, and the children that the first release made for it with
/// the image `baton:1`. Never regenerate it.
#[test]
fn the_children_of_the_first_release_stay_as_they_are() {
    fn check<K: Owner>(recorded: &Value) {
        let owner: K = from_value(recorded["resource"].clone()).unwrap();
        let others = owner.supporting_children().into_iter();
        let mut others: Value = others.map(|child| child.object).collect();
        // A pool's Service has gained a port since, which restarts nothing.
        if owner.is_pool() {
            let added = others[0]["spec"]["ports"].as_array_mut().unwrap().pop();
            assert_eq!(added.unwrap()["name"], "transfer");
        }
        assert_eq!(others, recorded["others"]);

        let live = &recorded["deployment"];
        assert_eq!(deployment(&owner, "baton:2", Some(live)), *live);

        // Its next pods may still run the first release, which refuses what it does not know.
        let fresh = deployment(&owner, "baton:2", None);
        let spec_variable = |deployment| container(deployment)["env"][0].clone();
        assert_eq!(spec_variable(&fresh), spec_variable(live));
        assert_eq!(container(&fresh)["args"], container(live)["args"]);
    }
    for line in include_str!("released.jsonl").lines() {
        let mut recorded: Value = serde_json::from_str(line).unwrap();
        if recorded["resource"]["kind"] == "Router" {
            check::<Router>(&recorded);
        } else {
            check::<WorkerPool>(&recorded);
            // As the API server stored it, under the first release's CRD.
            let block_size = &mut recorded["resource"]["spec"]["kvCache"]["blockSize"];
            if block_size.is_null() {
                *block_size = json!(16);
            }
            check::<WorkerPool>(&recorded);
        }
    }
}

#[test]
fn a_rollout_and_a_budget_take_percentages_count_groups_and_restart_nothing() {
    let first = build(json!({}), "baton:1", None);
    let changes =
        json!({"rollout": {"maxSurge": "25%"}, "disruptionBudget": {"minAvailable": "50%"}});
    let later = build(changes.clone(), "baton:2", Some(&first));
    assert_eq!(later["spec"]["template"], first["spec"]["template"]);
    assert_eq!(
        later["spec"]["strategy"]["rollingUpdate"]["maxSurge"],
        "25%"
    );

    let budget = |pool: WorkerPool| pool.supporting_children().pop().unwrap().object["spec"].take();
    let of_pods = budget(pool(changes.clone()));
    assert_eq!(
        [&of_pods["minAvailable"], &of_pods["maxUnavailable"]],
        [&json!("50%"), &Value::Null]
    );
    let mut in_groups = pool(changes).with_replicas(5);
    in_groups.spec.nodes = Some(2);
    assert_eq!(budget(in_groups)["minAvailable"], 8);
}

#[test]
fn requests_and_volumes_follow_the_spec_unless_the_pod_template_has_its_own() {
    let cache = json!({"device": "1Gi", "host": "2Gi", "disk": {"size": "20Gi"}});
    let built = build(
        json!({"kvCache": cache, "engine": {"threads": 4}}),
        "baton:1",
        None,
    );
    let requests = json!({"cpu": "1000m", "ephemeral-storage": "22592Mi", "memory": "3664Mi"});
    assert_eq!(
        container(&built)["resources"],
        json!({"requests": requests})
    );
    let volumes = built["spec"]["template"]["spec"]["volumes"].to_string();
    assert!(volumes.contains(r#""sizeLimit":"21568Mi""#), "{volumes}");
    assert!(
        !container(&built)["env"]
            .to_string()
            .contains("BATON_CPU_REQUEST")
    );

    let own = json!({"limits": {"memory": "400Mi"}, "requests": {"cpu": "3"}});
    let pod = json!({"spec": {"containers": [{"name": "worker", "resources": own}]}});
    let built = build(
        json!({"kvCache": cache, "podTemplate": pod}),
        "baton:1",
        None,
    );
    let requests = &container(&built)["resources"]["requests"];
    assert_eq!(
        [&requests["cpu"], &requests["memory"]],
        [&json!("3"), &Value::Null]
    );
    assert!(
        container(&built)["env"]
            .to_string()
            .contains("BATON_CPU_REQUEST")
    );
}

#[test]
fn a_gpu_resource_is_granted_and_tolerated_and_a_pool_without_one_sees_no_gpu() {
    let spot = json!({"key": "spot", "operator": "Exists"});
    let changes = json!({
        "gpus": 2, "gpuResource": "amd.com/gpu", "engine": {"kind": "VLLM"},
        "podTemplate": {"spec": {"tolerations": [spot]}},
    });
    let built = build(changes, "baton:1", None);
    assert_eq!(
        container(&built)["resources"]["limits"],
        json!({"amd.com/gpu": "2"})
    );
    let pod = &built["spec"]["template"]["spec"];
    assert_eq!(
        [&pod["tolerations"][0]["key"], &pod["tolerations"][1]["key"]],
        ["spot", "amd.com/gpu"]
    );
    assert_eq!(
        pod["topologySpreadConstraints"][0]["topologyKey"],
        "kubernetes.io/hostname"
    );

    let visible = |deployment: &Value| variable(deployment, "NVIDIA_VISIBLE_DEVICES");
    assert_eq!(visible(&built), Value::Null);
    assert_eq!(visible(&build(json!({}), "baton:1", None)), "void");
    let worker = json!({"name": "worker", "resources": {"limits": {"nvidia.com/gpu": 1}}});
    let by_hand = json!({"podTemplate": {"spec": {"containers": [worker]}}});
    assert_eq!(visible(&build(by_hand, "baton:1", None)), Value::Null);
}

#[test]
fn an_image_given_by_digest_gets_no_suffix() {
    let mut operator = operator("baton:1@sha256:abc");
    let image = |operator: &_| {
        container(&under(operator, &pool(json!({"gpus": 1})), None))["image"].clone()
    };
    assert_eq!(image(&operator), "baton:1@sha256:abc");
    operator.cuda_name = Some("baton@sha256:def".into());
    assert_eq!(image(&operator), "baton@sha256:def");
}

#[test]
fn an_upgrade_of_pods_moves_all_but_those_that_pin_an_image() {
    let upgrading = OperatorImage {
        upgrades_pods: true,
        ..operator("baton:2")
    };
    for (changes, expected) in [
        (json!({}), "baton:2"),
        (json!({"image": "baton:1"}), "baton:1"),
    ] {
        let first = build(changes.clone(), "baton:1", None);
        assert_eq!(
            container(&under(&upgrading, &pool(changes), Some(&first)))["image"],
            expected
        );
    }
}

#[test]
fn a_cluster_that_chooses_users_gets_pods_that_name_none() {
    let on_openshift = OperatorImage {
        has_fixed_user: false,
        ..operator("baton:1")
    };
    let built = under(
        &on_openshift,
        &pool(json!({"engine": {"kind": "VLLM"}})),
        None,
    );
    assert!(!built.to_string().contains("65532"));
    assert_eq!(
        built["spec"]["template"]["spec"]["securityContext"]["runAsNonRoot"],
        true
    );
}
