"""Only the words of a row's own text are left out, and whole."""

import random
from statistics import fmean

import pytest

from fournee.training.batching.examples import answered
from fournee.training.batching.word_dropout import ChatsWithWordDropout
from fournee.training.data.store import write_store
from tests.tiny import CHATML, WORDS, tiny_tokenizer
from tests.training.data.known_templates import sentencepiece_with

INSTRUCTED = "Sort this order by its shelf: {}\nAnswer with one shelf."


def texts(rows=40):
    draw = random.Random(0)
    return [" ".join(draw.sample([*WORDS, "日本語", "l'été,", "3.50€"], 9)) for _ in range(rows)]


def examples_of(folder, tokenizer, chats, seed=0):
    def encode(text):
        return tokenizer.encode(text, add_special_tokens=False)

    prompts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
    samples = [answered(encode(prompt), encode("top shelf")) for prompt in prompts]
    return ChatsWithWordDropout(write_store(folder, samples, "chat", 512), tokenizer, 0.2, seed)


def asked(text, system=None):
    return [{"role": "system", "content": system}] * bool(system) + [
        {"role": "user", "content": text}
    ]


@pytest.mark.parametrize("make_tokenizer", [tiny_tokenizer, sentencepiece_with])
@pytest.mark.parametrize("frame", ["{}", INSTRUCTED])
def test_a_fifth_of_the_words_go_and_the_template_instruction_and_answer_stay(
    tmp_path, make_tokenizer, frame
):
    tokenizer = make_tokenizer(CHATML)
    examples = examples_of(tmp_path, tokenizer, [asked(frame.format(text)) for text in texts()])
    missing = []
    for index, text in enumerate(texts()):
        whole = examples.get(index, 0)
        before, after = tokenizer.decode(whole.ids).split(text)
        for epoch in range(1, 11):
            ids, mask = examples.get(index, epoch)
            spelt = tokenizer.decode(ids)
            assert spelt.startswith(before.rstrip(" ")) and spelt.endswith(after)
            kept = spelt.removeprefix(before.rstrip(" ")).removesuffix(after).split()
            assert kept == [word for word in text.split() if word in kept]
            assert ids[mask].tolist() == whole.ids[whole.mask].tolist()
            missing += [word not in kept for word in text.split()[1:]]
    assert fmean(missing) == pytest.approx(0.2, abs=0.02)


def test_system_prompts_that_differ_stay_whole(tmp_path):
    tokenizer, systems = tiny_tokenizer(), ["Sort by the first word", "You sort by the last word"]
    chats = [asked(text, systems[n % 2]) for n, text in enumerate(texts())]
    examples = examples_of(tmp_path, tokenizer, chats)
    drawn = [tokenizer.decode(examples.get(n, 1).ids) for n in range(40)]
    assert all(systems[n % 2] in spelt for n, spelt in enumerate(drawn))
    assert any(text not in spelt for text, spelt in zip(texts(), drawn, strict=True))


def test_a_text_with_no_spaces_stays_whole(tmp_path):
    chats = [asked(text) for text in ("CC(=O)Oc1ccccc1", "今日はパンを買った。", "a")]
    examples = examples_of(tmp_path, tiny_tokenizer(), chats)
    assert {(n, len(examples.get(n, epoch).ids)) for n in range(3) for epoch in range(20)} == set(
        enumerate(examples.sizes)
    )


def test_a_draw_follows_from_the_seed_and_the_epoch_alone(tmp_path):
    tokenizer, chats = tiny_tokenizer(), [asked(text) for text in texts()]

    def drawn(seed, epoch, order):
        examples = examples_of(tmp_path, tokenizer, chats, seed)
        return {index: examples.get(index, epoch).ids.tolist() for index in order}

    first = drawn(1, 1, range(40))
    assert first == drawn(1, 1, reversed(range(40)))
    assert drawn(2, 1, range(40)) != first != drawn(1, 2, range(40))
