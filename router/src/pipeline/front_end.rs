//! Decides, for one request, what renders it and what reads its reply.

use baton_protocol::wire::EngineFrontEnd;

use super::error::Error;
use super::request::{Prompt, Request};
use crate::text::TextModel;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum EnginePart {
    Nothing,
    /// The router then reads the reply, since the engine has no parser for it.
    Rendering,
    RenderingAndReading,
}

/// What the decision depends on.
#[derive(Debug, Clone, Copy, Default)]
struct Facts {
    is_chat: bool,
    has_images: bool,
    may_call: bool,
    lacks_tokenizer: bool,
    has_template: bool,
    template_takes_tools: bool,
    engine_has_parsers: bool,
    /// It has a template or a tokenizer mode of its own, or parsers.
    engine_has_own_settings: bool,
}

/// A call would come back as markup in the content.
#[derive(Debug, PartialEq)]
struct NobodyReadsCalls;

pub fn engine_part(
    request: &Request,
    text: &TextModel,
    engine: &EngineFrontEnd,
) -> Result<EnginePart, Error> {
    let template = text.template.as_ref();
    let facts = Facts {
        is_chat: matches!(request.prompts[0], Prompt::Chat(_)),
        has_images: request.has_images(),
        may_call: !request.constraint.names.is_empty(),
        lacks_tokenizer: text.tokenizer_problem.is_some(),
        has_template: template.is_ok(),
        template_takes_tools: template.is_ok_and(|template| template.takes_tools()),
        engine_has_parsers: !engine.parsers.is_empty(),
        engine_has_own_settings: !engine.own_setting.is_empty(),
    };
    decide(facts).map_err(|NobodyReadsCalls| {
        let message = "This request is rendered by the engine, and nothing could read its tool \
                       calls. The pool needs --enable-auto-tool-choice and --tool-call-parser in \
                       its engine.args.";
        Error::invalid("tools", message)
    })
}

fn decide(facts: Facts) -> Result<EnginePart, NobodyReadsCalls> {
    if !facts.is_chat && !facts.lacks_tokenizer {
        return Ok(EnginePart::Nothing);
    }
    if facts.engine_has_parsers || (facts.lacks_tokenizer && !facts.may_call) {
        return Ok(EnginePart::RenderingAndReading);
    }
    if !facts.may_call {
        return Ok(EnginePart::Rendering);
    }
    // The router knows how a model calls only under the model's own template.
    if facts.engine_has_own_settings || !facts.has_template {
        Err(NobodyReadsCalls)
    } else if facts.template_takes_tools {
        Ok(EnginePart::Rendering)
    } else if facts.has_images {
        Err(NobodyReadsCalls)
    } else {
        // The engine would leave the tools out of the prompt. The router describes them.
        Ok(EnginePart::Nothing)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chat_with_tools() -> Facts {
        Facts {
            is_chat: true,
            may_call: true,
            has_template: true,
            template_takes_tools: true,
            ..Facts::default()
        }
    }

    #[test]
    fn the_engine_reads_only_with_a_parser_or_where_the_router_cannot() {
        let chat = chat_with_tools();
        assert_eq!(decide(chat), Ok(EnginePart::Rendering));
        let parsed = Facts {
            engine_has_parsers: true,
            ..chat
        };
        assert_eq!(decide(parsed), Ok(EnginePart::RenderingAndReading));
        let completion = Facts {
            engine_has_parsers: true,
            ..Facts::default()
        };
        assert_eq!(decide(completion), Ok(EnginePart::Nothing));
        let untokenised = Facts {
            lacks_tokenizer: true,
            ..Facts::default()
        };
        assert_eq!(decide(untokenised), Ok(EnginePart::RenderingAndReading));
    }

    #[test]
    fn tools_are_never_dropped_and_calls_never_go_unread() {
        let toolless = Facts {
            template_takes_tools: false,
            ..chat_with_tools()
        };
        assert_eq!(decide(toolless), Ok(EnginePart::Nothing));
        for refused in [
            Facts {
                has_images: true,
                ..toolless
            },
            Facts {
                has_template: false,
                lacks_tokenizer: true,
                ..toolless
            },
            Facts {
                engine_has_own_settings: true,
                ..chat_with_tools()
            },
        ] {
            assert_eq!(decide(refused), Err(NobodyReadsCalls), "{refused:?}");
        }
    }
}
