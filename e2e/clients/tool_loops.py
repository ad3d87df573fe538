"""Run by tests/clients/agents.rs, against `Parrot::agent` under the name `m`.

Each client has its default settings, and finishes one tool loop without streaming and one with it.
"""

import asyncio
import json

import agents
import anthropic
import openai
import pydantic_ai

QUESTION = "Will it rain?"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
}
calls = []


def forecast(city: str, days: int) -> str:
    """The weather."""
    calls.append((city, days))
    return "Rain"


def with_responses(is_streamed):
    # It then checks every response and event against OpenAI's own types.
    client = openai.OpenAI(max_retries=0, _strict_response_validation=True)
    tools = [{"type": "function", "name": "forecast", "parameters": SCHEMA, "strict": False}]

    def ask(items):
        options = {"model": "m", "instructions": "Be brief.", "input": items, "tools": tools}
        if not is_streamed:
            return client.responses.create(**options)
        with client.responses.stream(**options) as stream:
            text = "".join(event.delta for event in stream if event.type == "response.output_text.delta")
            assert text == stream.get_final_response().output_text
            return stream.get_final_response()

    items = [{"role": "user", "content": QUESTION}]
    thought, message, call = ask(items).output
    assert (thought.content[0].text, message.content[0].text) == ("Look it up.", "On it.")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": forecast(**json.loads(call.arguments))}
    return ask([*items, thought, message, call, result]).output_text


def with_chat_completions(is_streamed):
    client = openai.OpenAI(max_retries=0, _strict_response_validation=True)
    tools = [{"type": "function", "function": {"name": "forecast", "parameters": SCHEMA}}]

    def ask(messages):
        if not is_streamed:
            return client.chat.completions.create(model="m", messages=messages, tools=tools).choices[0].message
        with client.chat.completions.stream(model="m", messages=messages, tools=tools) as stream:
            return stream.get_final_completion().choices[0].message

    messages = [{"role": "user", "content": QUESTION}]
    message = ask(messages)
    (call,) = message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": forecast(**json.loads(call.function.arguments))}
    return ask([*messages, message, result]).content


def with_anthropic(is_streamed):
    client = anthropic.Anthropic(max_retries=0, _strict_response_validation=True)
    assert [model.id for model in client.models.list()] == ["m"]
    options = {"model": "m", "system": "Be brief.", "tools": [{"name": "forecast", "input_schema": SCHEMA}]}

    def ask(messages):
        if not is_streamed:
            return client.messages.create(**options, messages=messages, max_tokens=1024)
        with client.messages.stream(**options, messages=messages, max_tokens=1024) as stream:
            return stream.get_final_message()

    messages = [{"role": "user", "content": QUESTION}]
    first = ask(messages)
    thought, text, call = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Look it up.", "On it.", "tool_use")
    count = client.messages.count_tokens(**options, messages=messages).input_tokens
    assert count == first.usage.input_tokens + first.usage.cache_read_input_tokens
    result = {"type": "tool_result", "tool_use_id": call.id, "content": forecast(**call.input)}
    last = ask([*messages, {"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}])
    assert last.stop_reason == "end_turn"
    return last.content[0].text


async def with_openai_agents(is_streamed):
    agent = agents.Agent(name="Packer", instructions="Be brief.", model="m", tools=[agents.function_tool(forecast)])
    if not is_streamed:
        return (await agents.Runner.run(agent, QUESTION)).final_output
    result = agents.Runner.run_streamed(agent, QUESTION)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def with_pydantic_ai(model, is_streamed):
    agent = pydantic_ai.Agent(model, instructions="Be brief.", tools=[forecast])

    async def read_events(_, events):
        async for _ in events:
            pass

    result = await agent.run(QUESTION, event_stream_handler=read_events if is_streamed else None)
    return result.output


def check(answer):
    assert (answer, calls) == ("Take a coat.", [("Quito", 3)]), (answer, calls)
    calls.clear()


async def main():
    for is_streamed in (False, True):
        check(with_responses(is_streamed))
        check(with_chat_completions(is_streamed))
        check(with_anthropic(is_streamed))
        check(await with_openai_agents(is_streamed))
        check(await with_pydantic_ai("openai:m", is_streamed))
        check(await with_pydantic_ai("anthropic:m", is_streamed))


asyncio.run(main())
