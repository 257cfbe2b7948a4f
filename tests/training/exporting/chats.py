"""Chats with all that an engine can get wrong, and the export source that they give."""

from functools import partial
from pathlib import Path

from fournee.training.data.row import Row
from fournee.training.data.tokens.tokenizer import fit_tokenizer, prompt_ids
from fournee.training.exporting.exchanges import sample_exchanges
from fournee.training.exporting.exporter import ExportSource
from fournee.training.settings.data import DataSettings
from tests.training.data.samples import assistant, system, user


def tool(name, **properties):
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    described = {"name": name, "description": "Is it <hot> & sunny, à: Paris?"}
    return {"type": "function", "function": described | {"parameters": schema}}


def calling(*arguments, content="", **more):
    functions = ({"name": "weather", "arguments": one} for one in arguments)
    calls = [{"id": "abc123xyz", "type": "function", "function": one} for one in functions]
    return assistant(content, tool_calls=calls, **more)


TOOLS = [
    tool(
        "weather",
        place={"type": "string", "description": "It's where", "enum": ["Lyon", '"Nice"']},
        days={"type": "array", "items": {"type": "integer"}},
        latitude={"type": "number"},
    ),
    tool("clock"),
]
ARGUMENTS = {"place": 'Lyon, "<é>"\\', "days": [1, 2], "latitude": 45.764043}
RESULT = {"role": "tool", "tool_call_id": "abc123xyz", "content": '{"sky": "<clear>"}\n'}
ASK, SAY, THINK = user("Ask"), assistant("Say"), assistant("Say", reasoning_content="Hm")
CHATS = [
    ([user(" Ask\n"), assistant("\nSay "), ASK, SAY], None),
    ([system("Rule"), ASK, THINK, ASK, THINK], None),
    ([SAY, ASK, SAY], None),
    ([ASK, SAY, system("Later"), ASK, SAY], None),
    ([ASK, calling(ARGUMENTS), RESULT, SAY, ASK, SAY], TOOLS),
    ([system("Rule"), ASK, calling({}, reasoning_content="Hm"), RESULT, THINK, ASK, SAY], TOOLS),
    ([ASK, calling({}, ARGUMENTS, content="Wait"), RESULT, RESULT, SAY], TOOLS),
]


def source_for(tokenizer, chats, **settings):
    data = DataSettings(source="chats.jsonl", **settings)
    fit_tokenizer(tokenizer, data, "chat")
    rows = [Row("row", messages, tools=tools) for messages, tools in chats]
    encode = partial(prompt_ids, tokenizer, settings=data, kind="chat")
    return ExportSource(
        Path(), tokenizer, "chat", sample_exchanges(rows, tokenizer, encode, 9999), 0
    )
