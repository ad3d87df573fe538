//! Which pool and revision a conversation gets.

use baton_e2e::{Api, Fleet, Process, Reply, Worker, baton, eventually, run};
use futures::future::join_all;

use super::*;

/// Workers 0 to 2 have one revision, and workers 3 to 5 another.
struct Revisions {
    routers: Vec<(Process, Api)>,
    workers: Vec<Worker>,
    _models: [TinyModel; 2],
    _fleet: Fleet,
}

impl Revisions {
    async fn start() -> Self {
        let fleet = Fleet::default();
        // The Simulated engine reads no weights, so their configurations must differ.
        let models = [4096, 8192].map(|context| TinyModel::with_context(1, context));
        let mut workers = Vec::new();
        for model in &models {
            let pool = pool("w", model, json!({"engine": {"kind": "Simulated"}}));
            workers.extend(fleet.workers(&pool, 3).await);
        }
        let first = [workers[0].address];
        Self {
            routers: join_all((0..2).map(|_| fleet.router(json!({}), &first))).await,
            workers,
            _models: models,
            _fleet: fleet,
        }
    }

    /// Gives the pool `pool` and the canary `trial` these workers.
    async fn arrange(&mut self, stable: &[usize], trial: &[usize], percent: Option<u8>) {
        let addresses = Vec::from_iter(self.workers.iter().map(|worker| worker.address));
        let mut membership = Fleet::membership(&addresses);
        membership.pools[0].awaited = 0;
        let mut canary = membership.pools[0].clone();
        canary.name = "trial".into();
        canary.canary_percent = percent;
        membership.pools.push(canary);
        for index in trial {
            membership.endpoints[*index].pool = "trial".into();
        }
        let chosen = stable.iter().chain(trial);
        membership.endpoints = chosen
            .map(|index| membership.endpoints[*index].clone())
            .collect();
        let mut wanted = Vec::from_iter(membership.endpoints.iter().map(|one| one.id.clone()));
        wanted.sort();
        for (router, api) in &mut self.routers {
            Fleet::set_membership(router, &membership).await;
            eventually("the router has followed", async || {
                let topology = api.topology().await;
                let workers = topology["workers"].as_array().unwrap().iter();
                let ready = workers.filter(|worker| worker["state"] == "Ready");
                let has_workers = ready.map(|worker| &worker["id"]).eq(&wanted);
                (has_workers && topology["pools"][1]["canary_percent"] == json!(percent))
                    .then_some(())
            })
            .await;
        }
    }

    /// Asks the routers in turn, and gives each conversation's `header`.
    async fn turn(&self, conversations: usize, turn: usize, header: &str) -> Vec<String> {
        let api = &self.routers[turn % 2].1;
        let replies = join_all((0..conversations).map(|number| api.ask(turn_of(number, turn))));
        let value = |reply: &Reply| reply.header(header).unwrap().to_owned();
        replies.await.iter().map(value).collect()
    }
}

/// All conversations have one system prompt.
fn turn_of(conversation: usize, turn: usize) -> Value {
    let mut messages = vec![json!({"role": "system", "content": "Be brief. ".repeat(40)})];
    for earlier in 0..=turn {
        if earlier > 0 {
            messages.push(json!({"role": "assistant", "content": "Yes."}));
        }
        let content = format!("{conversation} asks question {earlier}, which fills a block.");
        messages.push(json!({"role": "user", "content": content}));
    }
    json!({"messages": messages, "max_tokens": 1})
}

fn count(values: &[String], wanted: &str) -> usize {
    values.iter().filter(|value| *value == wanted).count()
}

#[tokio::test]
async fn a_canary_gets_its_share_of_conversations_whatever_its_workers() {
    // With another revision, and with the same.
    for trial in [&[3, 4, 5][..], &[1, 2]] {
        let mut stack = Revisions::start().await;
        stack.arrange(&[0], trial, Some(0)).await;
        assert_eq!(count(&stack.turn(50, 0, "x-baton-pool").await, "trial"), 0);

        stack.arrange(&[0], trial, Some(10)).await;
        let at_ten = stack.turn(300, 0, "x-baton-pool").await;
        assert!((18..=42).contains(&count(&at_ten, "trial")), "{at_ten:?}");
        assert_eq!(stack.turn(300, 1, "x-baton-pool").await, at_ten);

        stack.arrange(&[0], trial, Some(50)).await;
        let at_half = stack.turn(300, 2, "x-baton-pool").await;
        assert!((130..=170).contains(&count(&at_half, "trial")));
        assert!(
            at_ten
                .iter()
                .zip(&at_half)
                .all(|(old, new)| old == new || new == "trial")
        );

        stack.arrange(&[0], trial, Some(100)).await;
        assert_eq!(count(&stack.turn(50, 3, "x-baton-pool").await, "trial"), 50);
        stack.arrange(&[0], &[], Some(100)).await;
        assert_eq!(count(&stack.turn(50, 4, "x-baton-pool").await, "pool"), 50);
    }
}

#[tokio::test]
async fn a_conversation_keeps_its_revision_while_a_rollout_adds_workers() {
    let mut stack = Revisions::start().await;
    stack.arrange(&[0, 1, 2, 3], &[], None).await;
    let first = stack.turn(100, 0, "x-baton-revision").await;
    let new = stack.routers[0].1.workers().await[3]["revision"].take();
    assert!((12..=38).contains(&count(&first, new.as_str().unwrap())));
    for (turn, workers) in [(1, &[0, 1, 2, 3, 4][..]), (2, &[0, 1, 2, 3, 4, 5])] {
        stack.arrange(workers, &[], None).await;
        assert_eq!(stack.turn(100, turn, "x-baton-revision").await, first);
    }
}

#[tokio::test]
async fn a_header_asks_for_a_pool_and_the_choice_is_explained() {
    let [old, new] = [1, 2].map(TinyModel::new);
    let stack = Up::start(&[
        router(json!({})),
        pool("stable", &old, json!({})),
        pool("trial", &new, json!({"canary": {"percent": 0}})),
        pool("empty", &new, json!({"replicas": 0})),
    ])
    .await;
    let asking = |pool| stack.with_header("x-baton-pool", pool);
    let usual = stack.ask(chat(json!({}))).await;
    let tried = asking("trial").ask(chat(json!({}))).await;
    assert_ne!(tried.token_ids(), usual.token_ids());
    let revision = tried.header("x-baton-revision").unwrap();
    assert_ne!(usual.header("x-baton-revision"), Some(revision));

    let show = async |arguments: &[&str]| {
        run(baton().args(arguments).args(["--url", &stack.admin_url]))
            .await
            .unwrap()
    };
    let explained = show(&["explain", tried.header("x-request-id").unwrap()]).await;
    let why = format!("revision {revision} in the pool trial, because its x-baton-pool header");
    assert!(
        explained.contains(&why) && !explained.contains("only possible"),
        "{explained}"
    );
    let status = show(&["status"]).await;
    let row = status
        .lines()
        .find(|line| line.starts_with("trial "))
        .unwrap();
    assert!(row.contains(revision) && row.ends_with("0%"), "{status}");
    for pool in ["stable", "trial"] {
        let labels = format!("{{model=\"m\",pool=\"{pool}\"}}");
        let count = format!("baton_time_to_first_token_seconds_count{labels}");
        assert_eq!(stack.metric(&count).await, 1.0);
    }

    let unknown = asking("trail").try_ask(chat(json!({}))).await;
    assert_eq!(unknown.status, 400);
    assert!(unknown.error().contains(r#"["empty", "stable", "trial"]"#));
    let unserved = asking("empty").try_ask(chat(json!({}))).await;
    assert_eq!(unserved.status, 503);
    assert!(unserved.error().contains("the pool empty has none"));
}
