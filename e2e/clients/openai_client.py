"""Run by tests/clients.rs, against SmolLM2 under the name `m`."""

import unittest
from typing import Literal

import openai
import pydantic

# It then checks every response against OpenAI's own types.
client = openai.OpenAI(max_retries=0, _strict_response_validation=True)
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "m", "temperature": 0}


class City(pydantic.BaseModel):
    name: Literal["Paris", "Lyon"]
    is_capital: bool


class Client(unittest.TestCase):
    def test_models(self):
        self.assertEqual([model.id for model in client.models.list()], [client.models.retrieve("m").id])

    def test_a_stream_adds_up_to_the_whole_answer(self):
        options = {**GREEDY, "messages": QUESTION, "logprobs": True, "top_logprobs": 2, "n": 2}
        whole = client.chat.completions.create(**options)
        with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
            added = stream.get_final_completion()
        for answer in (whole, added):
            self.assertEqual(
                [choice.message.content for choice in answer.choices], 2 * ["The capital of France is Paris."]
            )
            self.assertEqual(answer.usage.total_tokens, whole.usage.total_tokens)
            self.assertEqual(answer.choices[1].logprobs.content, whole.choices[0].logprobs.content)

    def test_completions(self):
        answer = client.completions.create(**GREEDY, prompt=["1, 2, 3,", "a, b, c,"], stop=",", logprobs=1)
        self.assertEqual([choice.text for choice in answer.choices], [" 4", " d"])

    def test_structured_output(self):
        answer = client.chat.completions.parse(**GREEDY, messages=QUESTION, response_format=City)
        self.assertEqual(answer.choices[0].message.parsed.name, "Paris")

    def test_a_tool_call_and_its_result(self):
        options = {**GREEDY, "tools": [openai.pydantic_function_tool(City)], "parallel_tool_calls": False}
        with client.chat.completions.stream(**options, messages=QUESTION, tool_choice="required") as stream:
            message = stream.get_final_completion().choices[0].message
        (call,) = message.tool_calls
        self.assertIsInstance(call.function.parsed_arguments, City)
        result = {"role": "tool", "tool_call_id": call.id, "content": "Paris"}
        answer = client.chat.completions.create(**options, messages=[*QUESTION, message, result], max_tokens=5)
        self.assertTrue(answer.choices[0].message.content)

    def test_errors_have_their_types(self):
        with self.assertRaises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
        with self.assertRaises(openai.NotFoundError):
            client.chat.completions.create(model="other", messages=QUESTION)
        with self.assertRaises(openai.BadRequestError) as caught:
            client.chat.completions.create(**GREEDY, messages=QUESTION, max_completion_tokens=9000, stream=True)
        self.assertEqual(
            (caught.exception.code, caught.exception.param), ("context_length_exceeded", "max_completion_tokens")
        )


unittest.main()
