import pytest

from benchmarks import chat_templates as oracle

TEMPLATES = oracle.templates()


def learnt(name, chat):
    return oracle.learnt(TEMPLATES[name], [chat])[1][0]


@pytest.mark.parametrize(
    "name", ["deepseek_r1_distill", "gemma4_v5", "glm4moe", "gptoss", "llama3_1", "qwen3"]
)
def test_the_oracle_finds_no_fault_under_templates_of_each_habit(name):
    assert oracle.check(name, TEMPLATES[name]) == []


def test_the_oracle_finds_a_lost_stop_a_learnt_result_and_a_wrong_context():
    chat = oracle.CHATS["a tool call"]
    tokenizer, ((call, (context, target)),) = oracle.learnt(TEMPLATES["qwen2_5"], [chat])
    for wrong in ((context, target[:-10]), (context, "Got1x" + target), (context[:-1], target)):
        assert list(oracle.faults("qwen2_5", tokenizer, chat, [call, wrong]))


def test_each_turn_is_learnt_once_without_the_reasoning_that_its_prompt_drops():
    (_, first), (context, second) = learnt(
        "qwen3", oracle.CHATS["reasoning in several turns, field"]
    )
    assert [first, second] == [f"<think>\nMuse{n}x\n</think>\n\nSay{n}x<|im_end|>" for n in (1, 2)]
    assert "Say1x" in context
    assert "Muse1x" not in context


def test_a_vision_processors_template_takes_plain_text_too():
    ((context, target),) = learnt("idefics3", oracle.CHATS["one turn"])
    assert context.endswith("<end_of_utterance>\nAssistant:")
    assert target == " Say1x<end_of_utterance>"
