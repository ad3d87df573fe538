//! What every engine must do with `echo` and `logprobs`.

use serde_json::{Value, json};

use crate::{Api, merged};

/// A text must get the log-probabilities with which it was generated, though its blocks are cached
/// by then. `request` has token ids as its prompt.
pub async fn scores_a_text_as_it_generated_it(api: &Api, request: Value, tolerance: f64) {
    let options = json!({"logprobs": 2, "return_tokens_as_token_ids": true});
    let request = merged(request, options);
    let generated = api.ask(request.clone()).await;
    let prompt_length = generated.prompt_token_ids().len();
    let text = [generated.prompt_token_ids(), generated.token_ids()].concat();
    let generated = &generated.parts[0]["choices"][0]["logprobs"];

    for max_tokens in [0, 2] {
        let echo = json!({"prompt": text, "echo": true, "max_tokens": max_tokens, "n": 2});
        let reply = api.ask(merged(request.clone(), echo)).await;
        assert_eq!(reply.usage()["completion_tokens"], 2 * max_tokens);
        for choice in reply.parts[0]["choices"].as_array().unwrap() {
            let scored = &choice["logprobs"];
            let scores = scored["token_logprobs"].as_array().unwrap();
            assert_eq!(scores.len(), text.len() + max_tokens);
            assert!(scores[0].is_null() && scored["top_logprobs"][0].is_null());
            assert!(scores[1..].iter().all(Value::is_number));
            for (index, position) in (prompt_length..text.len()).enumerate() {
                let name = format!("token_id:{}", text[position]);
                assert_eq!(scored["tokens"][position], name);
                assert_eq!(scored["top_logprobs"][position][name], scores[position]);
                let expected = generated["token_logprobs"][index].as_f64().unwrap();
                let score = scores[position].as_f64().unwrap();
                assert!((score - expected).abs() <= tolerance, "{score} {expected}");
            }
        }
    }
}
