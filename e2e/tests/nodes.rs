//! Workers that span nodes or have data-parallel ranks, on real vLLM and SGLang. Their processes
//! listen on every address, so `e2e/run nodes` runs this in a network namespace.

use baton_e2e::TinyModel;
use baton_e2e::conformance::Subject;
use baton_e2e::conformance::groups::*;
use serde_json::{Value, json};

fn model() -> TinyModel {
    TinyModel::for_transformers(json!({}))
}

fn vllm(model: &TinyModel) -> Subject {
    Subject::vllm(model, TinyModel::BLOCK_BYTES)
}

fn sglang(model: &TinyModel) -> Subject {
    Subject::sglang(model, TinyModel::BLOCK_BYTES)
}

/// In 16 bits, rounding would decide a random model's choices, and it differs with the ranks.
fn with_args(args: &[&str]) -> Value {
    json!({"engine": {"args": ([&["--dtype", "float32"], args].concat())}})
}

#[tokio::test]
async fn vllm_with_a_pipeline_stage_on_each_node() {
    two_nodes_give_the_ids_of_one(&vllm(&model()), with_args(&[]), json!({})).await;
}

#[tokio::test]
async fn vllm_with_a_tensor_rank_on_each_node() {
    let group = with_args(&["--tensor-parallel-size", "2"]);
    two_nodes_give_the_ids_of_one(&vllm(&model()), with_args(&[]), group).await;
}

#[tokio::test]
async fn vllm_loses_a_follower() {
    a_killed_followers_stream_is_taken_over(&vllm(&model()), with_args(&[])).await;
}

#[tokio::test]
async fn vllm_with_two_data_parallel_ranks_on_one_node() {
    each_data_parallel_rank_is_routed_to(&vllm(&model()), with_args(&["-dp", "2"])).await;
}

#[tokio::test]
async fn vllm_with_a_data_parallel_rank_on_each_node() {
    let mut changes = with_args(&["-dp", "2"]);
    changes["nodes"] = json!(2);
    each_data_parallel_rank_is_routed_to(&vllm(&model()), changes).await;
}

#[tokio::test]
async fn sglang_with_a_tensor_rank_on_each_node() {
    let group = with_args(&["--tp-size", "2"]);
    two_nodes_give_the_ids_of_one(&sglang(&model()), with_args(&[]), group).await;
}

#[tokio::test]
async fn sglang_with_a_pipeline_stage_on_each_node_loses_a_follower() {
    a_killed_followers_stream_is_taken_over(&sglang(&model()), with_args(&[])).await;
}

#[tokio::test]
async fn sglang_with_two_data_parallel_ranks_on_one_node() {
    each_data_parallel_rank_is_routed_to(&sglang(&model()), with_args(&["--dp-size", "2"])).await;
}
