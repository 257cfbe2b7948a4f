from dataclasses import replace

import pytest

from fournee.training.errors import UserError
from fournee.training.planning.data_size import DataSize
from fournee.training.planning.devices import find_gpu
from fournee.training.planning.formatting import describe
from fournee.training.planning.memory_estimate import estimate_memory
from fournee.training.planning.paper import Rental, plan_on_paper
from tests.training.planning.profiles import experiment
from tests.training.planning.shapes import LLAMA_7B, LLAMA_8B, LLAMA_70B, SMOLLM3, shape


def large_batch(gpu, gpus=1, mfu=None, teacher=None, **sections):
    usual = {
        "data": {"source": "a/b", "max_length": 8192, "validation_size": 0.01, "test_size": 0.01},
        "train": {"steps": 8000, "batch_size": 128},
    }
    wanted = experiment(**usual | sections)
    data = DataSize.of_rows(wanted.data, 799_875, 513, is_text=False, origin="As stated.")
    return plan_on_paper(
        wanted, shape(**SMOLLM3), data, Rental(find_gpu(gpu), gpus, mfu=mfu), teacher
    )


def test_large_batch_takes_a_day_on_one_a100_and_over_8_hours_at_its_very_peak():
    plan = large_batch("a100-80gb")
    assert plan.training_seconds / 3600 == pytest.approx(22, rel=0.03)
    assert plan.passes == pytest.approx(1.3, abs=0.01)
    assert plan.fits
    assert large_batch("a100-80gb", mfu=1).training_seconds / 3600 > 8.6


def test_a_plan_on_paper_says_so_and_gives_its_assumptions():
    text = describe(large_batch("a100-80gb", 4))
    assert text.startswith("An estimate on paper")
    assert "As stated." in text
    assert "40% of its peak" in text


def test_eight_full_samples_with_no_recomputation_do_not_fit_80_gb():
    assert estimate_memory(shape(**SMOLLM3), 8 * 8192).total > 80 * 2**30
    pinned = {"micro_batch_tokens": 8 * 8192, "activation_checkpointing": "off"}
    plan = large_batch("a100-80gb", hardware=pinned)
    assert not plan.fits
    assert plan.remedies


@pytest.mark.parametrize("gpu", ["a100-40gb", "rtx-4090"])
def test_what_is_offered_for_a_small_card_fits_it(gpu):
    plan = large_batch(gpu)
    assert not plan.fits
    offers = [remedy.split() for remedy in plan.remedies]
    (gpus,) = (int(words[1].rstrip(",")) for words in offers if words[0] == "--gpus")
    (card,) = (words[1] for words in offers if words[0] == "--gpu")
    assert large_batch(gpu, gpus).fits
    assert not large_batch(gpu, gpus // 2).fits
    assert large_batch(card).fits
    assert any("lora" in remedy for remedy in plan.remedies)
    assert any("offload" in remedy for remedy in plan.remedies)
    assert large_batch(gpu, hardware={"offload": True}).fits


def test_more_gpus_are_faster_but_not_in_proportion():
    one, eight, many = (large_batch("h100", gpus).training_seconds for gpus in (1, 8, 64))
    assert one / 8 < eight < one / 6
    assert eight / 8 < many < eight / 6


def test_a_step_of_grpo_pays_for_writing_and_learning_every_answer():
    rewarded = {"steps": 100, "batch_size": 8, "rewards": ["final_number"]}
    plan, plain = (
        large_batch("h200", train=t) for t in (rewarded, {"steps": 100, "batch_size": 8})
    )
    prompts, answers = 100 * 8 * 513, 100 * 8 * 8 * 256
    assert plan.tokens == pytest.approx(prompts + answers, rel=1e-3)
    learning, waiting = plan.tokens / plain.tokens_per_second, 100 * 256 * 0.03
    assert plan.training_seconds == pytest.approx(1.5 * learning + waiting, rel=0.02)
    assert "Every answer runs to its limit of 256 tokens" in " ".join(plan.assumptions)


def test_a_teacher_takes_its_time_and_its_memory_on_every_card():
    teacher = replace(shape(**LLAMA_7B), trainable=0)
    pinned = {"micro_batch_tokens": 8192, "activation_checkpointing": "on", "strategy": "full"}
    distill = {"steps": 100, "teacher": "a/large", "distill": {"answers": "data"}}
    taught = large_batch("h200", 4, teacher=teacher, train=distill, hardware=pinned)
    alone = large_batch("h200", 4, train={"steps": 100}, hardware=pinned)
    assert taught.peak_memory_bytes - alone.peak_memory_bytes == 2 * teacher.parameters
    slower = 1 + 6.6 / 3.1 / 2  # its forward pass, at half the cost of a step of its size
    assert taught.training_seconds / alone.training_seconds == pytest.approx(slower, rel=0.02)
    assert large_batch("a100-80gb", train={"steps": 100}).fits
    assert not large_batch(
        "a100-80gb", teacher=replace(teacher, parameters=14 * 10**9), train=distill
    ).fits


def test_a_budget_is_planned_on_paper_too():
    plan = large_batch("a100-80gb", train={"dollars": 50}, cost={"per_hour": 2})
    assert 45 < plan.dollars < 50


def test_a_length_in_passes_needs_the_size_of_the_data():
    rental = Rental(find_gpu("h100"))
    with pytest.raises(UserError, match=r"data\.size"):
        plan_on_paper(experiment(), shape(**SMOLLM3), None, rental)
    assert (
        plan_on_paper(experiment(train={"steps": 9}), shape(**SMOLLM3), None, rental).passes is None
    )


def test_no_remedy_is_one_that_the_engine_refuses():
    eight_bit = {"steps": 100, "optimizer": "adamw-8bit"}
    plan = large_batch("l4", 8, train=eight_bit)
    assert not plan.fits
    assert not [remedy for remedy in plan.remedies if "--gpus" in remedy or "offload" in remedy]


def test_qlora_on_70b_fits_one_card_through_every_stage_on_a_small_host():
    wanted = experiment(model={"name": "a/b", "lora": {"quantize": True}}, train={"steps": 9})
    model = replace(shape(**LLAMA_70B), trainable=2 * 10**8, quantized=True)
    plan = plan_on_paper(wanted, model, None, Rental(find_gpu("h100")))
    assert plan.fits and not [warning for warning in plan.warnings if "from the host" in warning]
    assert max(stage.host_memory_bytes for stage in plan.footprints.values()) < 4e9
    assert plan.footprints["train"].disk_bytes == pytest.approx(2 * 141e9, rel=0.05)
    assert "evaluate: 3.0 GiB of host memory" in describe(plan)
    assert "GiB on the host" in describe(plan)


def test_a_sharded_model_that_one_card_cannot_hold_is_evaluated_from_the_host():
    wanted = experiment(model={"name": "a/b", "lora": {}}, train={"steps": 9})
    model = replace(shape(**LLAMA_70B), trainable=2 * 10**8)
    plan = plan_on_paper(wanted, model, None, Rental(find_gpu("h100"), 8))
    assert plan.fits and "from the host for every token" in plan.warnings[0]
    assert plan.footprints["evaluate"].host_memory_bytes == pytest.approx(78e9, rel=0.03)


def test_pure_bf16_is_advised_where_it_makes_a_run_fit():
    def plan(**train):
        wanted = experiment(train={"steps": 9, **train}, data={"source": "a", "max_length": 4096})
        return plan_on_paper(wanted, shape(**LLAMA_8B), None, Rental(find_gpu("h100")))

    assert not plan().fits
    assert any(r.startswith("--set train.precision=pure-bf16 (") for r in plan().remedies)
    assert plan(precision="pure-bf16").fits


def test_word_dropout_on_other_data_than_labels_is_warned_of():
    plan = large_batch("a100-80gb", train={"passes": 2, "word_dropout": 0.2})
    assert any("A run on other data refuses it" in warning for warning in plan.warnings)
