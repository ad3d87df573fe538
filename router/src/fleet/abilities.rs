//! What only some workers can do, by their engine or their version. A worker ignores a field that
//! it does not know, so an order that needs one must not reach it.

use baton_protocol::wire::Hello;

use super::order::SharedOrder;

/// Whether it can do all that an order rendered by Baton's own front end may need.
pub(super) fn takes_any_text_order(hello: &Hello) -> bool {
    hello.follows_grammars && hello.reads_min_tokens && hello.scores_prompts
}

pub(super) fn can_prefill(hello: &Hello, order: &SharedOrder) -> bool {
    order.images.is_empty() || hello.engine_front_end.is_some()
}

pub(super) fn can_decode(hello: &Hello, order: &SharedOrder) -> bool {
    let decode = &order.decode;
    let reads_alike = match (&decode.engine_reading, &hello.engine_front_end) {
        (None, _) => true,
        (Some(_), Some(own)) => order
            .engine
            .as_ref()
            .is_some_and(|e| e.digest == own.digest),
        (Some(_), None) => false,
    };
    can_prefill(hello, order)
        && reads_alike
        && (decode.grammar.is_empty() || hello.follows_grammars)
        && (decode.min_tokens == 0 || hello.reads_min_tokens)
        && (!decode.scores_prompt || hello.scores_prompts)
}
