//! The quickstart, with the real model.

use baton_e2e::{SMOLLM2, merged};
use baton_protocol::topology::{Worker, WorkerState};
use serde_json::{Value, json};

use crate::kubectl::*;

pub async fn test() {
    serves().await;
    scales().await;
    keeps_blocks_on_a_node_and_clears_them().await;
    run("kubectl delete -f examples/quickstart.yaml").await;
}

async fn ask_through_the_service() -> Result<Value, String> {
    let messages = json!([{"role": "user", "content": "What is the capital of France?"}]);
    post(
        "chat",
        "chat/completions",
        json!({"model": SMOLLM2, "temperature": 0, "messages": messages}),
    )
    .await
}

/// As shipped, with the model mounted from the node.
fn quickstart() -> Value {
    let items = documents(include_str!("../../../examples/quickstart.yaml")).into_iter();
    list(items.map(|item| {
        if item["kind"] == "WorkerPool" {
            merged(item, model_from_node())
        } else {
            item
        }
    }))
}

async fn serves() {
    apply(quickstart()).await.unwrap();
    run("kubectl wait baton --all --for=condition=Ready --timeout=180s").await;
    let answer = ask_through_the_service().await.unwrap();
    assert_eq!(
        answer["choices"][0]["message"]["content"],
        "The capital of France is Paris."
    );

    let router = pod_names("serving.baton.dev/router=chat").await.remove(0);
    let admin =
        format!("kubectl get --raw /api/v1/namespaces/{NAMESPACE}/pods/{router}:9000/proxy");
    assert!(
        run(&format!("{admin}/metrics"))
            .await
            .contains("baton_responses_total{code=\"200\",model=")
    );
    assert!(
        attempt(&format!("{admin}/topology"), "").await.is_err(),
        "the topology needs the fleet token"
    );

    let explanation = baton(&format!("explain {}", answer["id"].as_str().unwrap()))
        .await
        .unwrap();
    assert!(
        explanation.contains("* chat-decode-") && explanation.contains(" chat-prefill-"),
        "{explanation}"
    );

    run("kubectl wait workerpool/chat-decode --for=condition=ReplyFormatKnown --timeout=60s").await;
    run("kubectl wait workerpool/chat-prefill --for=condition=Paired --timeout=60s").await;
    let decode_pool = get("workerpool/chat-decode").await;
    assert_eq!(decode_pool["status"]["frontEnd"], "Baton");

    let table = run("kubectl get baton")
        .await
        .split_whitespace()
        .collect::<Vec<_>>()
        .join(" ");
    assert!(
        table.contains("NAME ROUTER ROLE MODEL DESIRED AVAILABLE READY REASON AGE"),
        "{table}"
    );
    assert!(
        table.contains(&format!(
            "chat-prefill chat Prefill {SMOLLM2} 1 1 True RolledOut"
        )),
        "{table}"
    );
    assert_eq!(
        attempt("kubectl diff -f -", &quickstart().to_string()).await,
        Ok(String::new())
    );
}

async fn scales() {
    const DECODERS: &str = "serving.baton.dev/pool=chat-decode";
    let first = pod_names(DECODERS).await;
    run("kubectl scale workerpool chat-decode --replicas 2").await;
    await_reason("workerpool/chat-decode", "RolledOut").await;
    let scale = get("workerpool chat-decode --subresource scale").await;
    assert_eq!(
        scale["status"],
        json!({"replicas": 2, "selector": DECODERS})
    );
    assert!(
        pod_names(DECODERS).await.contains(&first[0]),
        "scaling restarted a worker"
    );

    run("kubectl scale workerpool chat-decode --replicas 0").await;
    eventually("the router has no decode worker", async || {
        ask_through_the_service().await.err()
    })
    .await;
    let models = run(&format!(
        "kubectl get --raw /api/v1/namespaces/{NAMESPACE}/services/chat:8000/proxy/v1/models"
    ))
    .await;
    assert!(models.contains(SMOLLM2), "an empty pool is still known");

    run("kubectl scale workerpool chat-decode --replicas 1").await;
    await_reason("workerpool/chat-decode", "RolledOut").await;
    let answer = ask_through_the_service().await.unwrap();
    assert_eq!(
        answer["usage"]["prompt_tokens_details"]["cached_tokens"], 32,
        "a new decode pod gets the prefill pod's cached blocks"
    );
}

async fn keeps_blocks_on_a_node_and_clears_them() {
    const PREFILLERS: &str = "serving.baton.dev/pool=chat-prefill";
    let node = node_of_first_pod(PREFILLERS).await;
    let folder = format!("{}-blocks", setting("BATON_E2E_MODEL"));
    let on_node = json!({
        "kvCache": {"disk": {"size": "64Mi", "path": folder}},
        "podTemplate": {"spec": {"nodeName": node}},
    });
    patch("workerpool/chat-prefill", on_node).await;
    let in_pod = json!({"kvCache": {"disk": {"size": "64Mi"}}});
    patch("workerpool/chat-decode", in_pod).await;
    // The old pods have passed their blocks on.
    await_blocks_on_each_disk(2).await;
    baton("clear").await.unwrap();
    await_blocks_on_each_disk(0).await;
    ask_through_the_service().await.unwrap();
    await_blocks_on_each_disk(2).await;
    for replicas in [0, 1] {
        run(&format!(
            "kubectl scale workerpool chat-prefill --replicas {replicas}"
        ))
        .await;
        eventually("the pool has scaled", async || {
            (count_pods(PREFILLERS).await == replicas).then_some(())
        })
        .await;
    }
    await_blocks_on_each_disk(2).await;
    assert_eq!(
        baton("clear").await.unwrap().matches(" cleared\n").count(),
        2
    );
    assert_eq!(
        ask_through_the_service().await.unwrap()["usage"]["prompt_tokens_details"]["cached_tokens"],
        0
    );
    assert!(
        baton("status absent")
            .await
            .unwrap_err()
            .contains("{\"chat\"}")
    );
}

async fn await_blocks_on_each_disk(blocks: usize) {
    let has_them =
        |worker: &Worker| worker.state == WorkerState::Ready && worker.cached_blocks.disk == blocks;
    let what = format!("both workers have {blocks} blocks on disk");
    eventually(&what, async || {
        let topology = topology("chat").await;
        let has_only_two = topology.workers.len() == 2 && topology.unreachable.is_empty();
        (has_only_two && topology.workers.iter().all(has_them)).then_some(())
    })
    .await;
}
