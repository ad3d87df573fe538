//! A parrot that can finish a tool loop.

use super::Parrot;

/// The template writes it after a tool's result. It is longer than the parrot looks back.
const CUE: &str = "The result has come, so answer now.<|im_start|>assistant\n";
/// As Qwen3's, with the reasoning of earlier answers kept.
const TEMPLATE: &str = "{{ tools | tojson }}{% for message in messages %}\
    <|im_start|>{{ message.role }}\n\
    {% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}\
    {{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>\n\
    {\"name\": \"{{ call.function.name }}\", \"arguments\": {{ call.function.arguments | tojson }}}\n\
    </tool_call>{% endfor %}<|im_end|>{% endfor %}\
    {% if add_generation_prompt %}{% if messages[-1].role == 'tool' %}CUE\
    {% else %}<|im_start|>assistant\n{% endif %}{% endif %}";
const CALL: &str = "<think>Look it up.</think>On it.<tool_call>\n\
    {\"name\": \"forecast\", \"arguments\": {\"city\": \"Quito\", \"days\": 3}}\n</tool_call>";

impl Parrot {
    /// It thinks "Look it up.", says "On it." and calls `forecast` for Quito and 3 days. After a
    /// tool's result it says "Take a coat."
    pub fn agent() -> Self {
        let says = format!("{CALL}</s>{CUE}Take a coat.");
        Self::new(&TEMPLATE.replace("CUE", CUE), &says)
    }
}
