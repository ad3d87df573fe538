//! Under load, a key rotates, a quota changes, and a canary goes from 0 to 100%.

use std::cell::{Cell, RefCell};

use baton_e2e::{Api, Process, Reply};
use serde_json::json;

use crate::kubectl::*;

const ROUTER: &str = "router/shared";
const CANARY: &str = "workerpool/trial";

pub async fn test() {
    set_keys("old").await;
    let spec = json!({"replicas": 2, "apiKeysSecretRef": {"name": "shared-keys"}});
    let resources = [
        resource("Router", "shared", spec),
        simulated_pool("stable", "shared", json!({})),
        simulated_pool("trial", "shared", json!({"canary": {"percent": 0}})),
    ];
    apply(list(resources)).await.unwrap();
    for resource in [ROUTER, "workerpool/stable", CANARY] {
        await_reason(resource, "RolledOut").await;
    }
    let pods = own_pods().await;
    let (_proxy, api) = connect().await;

    let key = Cell::new("old");
    let is_over = Cell::new(false);
    let pools = RefCell::new(Vec::new());
    let load = async {
        while !is_over.get() {
            let reply = ask(&api, key.get()).await;
            assert_eq!(reply.status, 200, "{}", reply.raw);
            pools
                .borrow_mut()
                .push(reply.header("x-baton-pool").unwrap().to_owned());
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    };
    let changes = async {
        rotate(&api, &key).await;
        change_quota(&api).await;
        assert!(pools.take().iter().all(|pool| pool == "stable"));
        for (percent, expected) in [(10, 1..=30), (100, 100..=100)] {
            set_canary(percent).await;
            pools.take();
            eventually("100 more have been served", async || {
                (pools.borrow().len() > 100).then_some(())
            })
            .await;
            let on_canary = pools.take()[1..=100]
                .iter()
                .filter(|pool| *pool == "trial")
                .count();
            assert!(expected.contains(&on_canary), "{on_canary} at {percent}%");
        }
        is_over.set(true);
    };
    tokio::join!(load, changes);
    assert_eq!(own_pods().await, pods);
    run("kubectl delete router/shared workerpool/stable workerpool/trial secret/shared-keys").await;
}

async fn own_pods() -> [Vec<String>; 2] {
    let workers = pod_names("serving.baton.dev/pool=stable").await;
    let canaries = pod_names("serving.baton.dev/pool=trial").await;
    [router_pods().await, [workers, canaries].concat()]
}

async fn router_pods() -> Vec<String> {
    let status = get(ROUTER).await["status"].take();
    pod_names(status["selector"].as_str().unwrap()).await
}

/// Through the API server to the Router's Service, and so to each of its replicas.
async fn connect() -> (Process, Api) {
    let mut command = tokio::process::Command::new("kubectl");
    let mut proxy = Process::spawn(command.args(["proxy", "--port", "0"]));
    let greeting = proxy.line("Starting to serve on").await;
    let address = greeting.rsplit(' ').next().unwrap();
    let url = format!("http://{address}/api/v1/namespaces/{NAMESPACE}/services/shared:8000/proxy");
    (proxy, Api::new(&url, ""))
}

/// In Anthropic's dialect, since the API server keeps `Authorization` for itself.
async fn ask(api: &Api, key: &str) -> Reply {
    let content = format!("Question {}", fastrand::u32(..));
    let body =
        json!({"model": "m", "max_tokens": 2, "messages": [{"role": "user", "content": content}]});
    api.with_header("x-api-key", key)
        .post("/v1/messages", body.to_string())
        .await
}

/// Whether twenty requests in a row satisfy `holds`, which both replicas then do.
async fn on_every_replica(api: &Api, key: &str, holds: impl Fn(&Reply) -> bool) -> Option<()> {
    for _ in 0..20 {
        holds(&ask(api, key).await).then_some(())?;
    }
    Some(())
}

async fn set_keys(keys: &str) {
    let metadata = json!({"name": "shared-keys"});
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"team": keys}});
    apply(secret).await.unwrap();
}

/// The kubelet would otherwise take a minute to update the pods' copies.
async fn hasten_keys() {
    let pods = router_pods().await.join(" ");
    let nonce = fastrand::u32(..);
    run(&format!(
        "kubectl annotate --overwrite pods {pods} test/nonce={nonce}"
    ))
    .await;
}

async fn rotate(api: &Api, key: &Cell<&str>) {
    for (keys, probed, status) in [("old\nnew", "new", 200), ("new", "old", 401)] {
        set_keys(keys).await;
        hasten_keys().await;
        eventually(&format!("the key {probed} gets {status}"), async || {
            on_every_replica(api, probed, |reply| reply.status == status).await
        })
        .await;
        key.set("new");
    }
}

async fn change_quota(api: &Api) {
    for quota in ["1000000", "2000000"] {
        let tenant = json!({"name": "team", "tokensPerMinute": quota.parse::<u64>().unwrap()});
        patch(ROUTER, json!({"tenants": [tenant]})).await;
        let has_it = |reply: &Reply| reply.header("x-ratelimit-limit-tokens") == Some(quota);
        eventually("the quota holds", async || {
            on_every_replica(api, "new", has_it).await
        })
        .await;
    }
    assert_eq!(condition(&get(ROUTER).await, "KeysValid")["status"], "True");
}

async fn set_canary(percent: u8) {
    patch(CANARY, json!({"canary": {"percent": percent}})).await;
    eventually("routers confirm the share", async || {
        (condition(&get(CANARY).await, "CanaryInForce")["status"] == "True").then_some(())
    })
    .await;
}
